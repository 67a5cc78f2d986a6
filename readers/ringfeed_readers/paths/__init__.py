"""Finding the files that a user's paths name."""

from .find import find_files

__all__ = ["find_files"]
