"""A shape is (height, width)."""

import numpy as np
import numpy.typing as npt

MAX_PIXELS: int  # of an image that is read
LONGEST_SIDE: int  # of an image that is delivered

class Cropping:
    @staticmethod
    def random(
        shape: tuple[int, int], flip: bool, scale: tuple[float, ...], ratio: tuple[float, ...]
    ) -> Cropping: ...
    @staticmethod
    def centre(
        shape: tuple[int, int], flip: bool, resized: tuple[int, int] = ..., shorter: int = ...
    ) -> Cropping:
        """The image is first resized to `resized`, or in proportion to a `shorter` side."""

class Batch:
    """The bytes of `[B, H, W, 3]` items: uint8, or entries of the `[3, 256]` table `levels`."""

    def __init__(
        self,
        cropping: Cropping,
        seed: int,
        out: npt.NDArray[np.uint8],
        levels: npt.NDArray[np.uint8] | None,
        portable: bool = False,
    ) -> None: ...
    def decode(self, offsets: npt.NDArray[np.int64], data: npt.NDArray[np.uint8]) -> list[int]:
        """Write each row that is a common JPEG, and list the others."""

    def box(self, row: int, shape: tuple[int, int]) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of what the row takes from an image of this shape."""

    def resize(self, row: int, shape: tuple[int, int], pixels: npt.NDArray[np.uint8]) -> None:
        """Write the row from the RGB pixels of its `box`."""
