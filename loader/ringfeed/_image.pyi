"""A shape is (height, width)."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

_Bytes = npt.NDArray[np.uint8]
_Shape = tuple[int, int]
_Box = tuple[int, int, int, int]  # left, top, right and bottom

MAX_PIXELS: int  # of an image that is read
MAX_SIDE: int  # of an image that is read
LONGEST_SIDE: int  # of an image that is delivered

def look_up(pixels: _Bytes, levels: _Bytes, channels: int, out: _Bytes) -> None:
    """Write each pixel's entries of the `[channels, 256]` table `levels`."""

def unfilter(stored: bytearray, out: _Bytes) -> bool:
    """Fill `[H, W, 1 or 3]` from a PNG's inflated rows. False if they don't fit, or are damaged."""

def are_alike(a: _Shape, b: _Shape, /) -> bool:
    """Whether one shape is the other in proportion, but for rounding."""

class Cropping:
    @staticmethod
    def random(
        shape: _Shape,
        flip: bool,
        scale: Sequence[float],
        ratio: Sequence[float],
        interpolation: str,
    ) -> Cropping: ...
    @staticmethod
    def scaled(
        shape: _Shape, flip: bool, resized: _Shape, covers: bool, slides: bool, interpolation: str
    ) -> Cropping:
        """The image is first resized to `resized`, or in proportion until it `covers` that."""

class Batch:
    """The bytes of `[B, H, W, channels]` items: uint8, or entries of the table `levels`.

    `leaders` is `[B, 2]`: the shape of the image whose crop each row follows. A row of zeros is
    given the shape of the first image that is cropped there.
    """

    def __init__(
        self,
        cropping: Cropping,
        seed: int,
        out: _Bytes,
        levels: _Bytes | None,
        portable: bool = False,
        channels: int = 3,
        leaders: npt.NDArray[np.int64] | None = None,
    ) -> None: ...
    def decode(self, offsets: npt.NDArray[np.int64], data: _Bytes, exif: bool) -> list[int]:
        """Write each row that is a common JPEG, and list the others."""

    def box(self, row: int, shape: _Shape) -> _Box:
        """What the row takes from an image of this shape."""

    def kept(self, row: int, shape: _Shape) -> tuple[_Shape, _Box, bool]:
        """The shape that the `box` is resized to, what is kept of that, and whether it flips."""

    def nearest(self, row: int, shape: _Shape) -> tuple[list[int], list[int]]:
        """The image's rows and columns that are delivered, if it is resized by nearest."""

    def resize(self, row: int, shape: _Shape, pixels: _Bytes) -> None:
        """Write the row from the RGB or RGBX pixels of its `box`."""
