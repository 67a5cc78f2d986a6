"""A PNG's pixels, by the library that ringfeed uses for them."""

from pyspng import load as whole_png

__all__ = ["whole_png"]
