from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

class CArray:
    """An ArrowArray of the C data interface, for pyarrow to export to or import from."""

    @property
    def address(self) -> int: ...
    @property
    def rows(self) -> int: ...

def unpack(owner: object, address: int, size: int, /) -> CArray:
    """The batch in a block that `Gather` wrote. `owner` lives as long as any view of it."""

class Layout:
    def __init__(self, schema_capsule: object, /) -> None: ...
    @property
    def has_dictionary(self) -> bool: ...
    @property
    def header_size(self) -> int:
        """The bytes that `write_around` needs before a block's first buffer."""

def write_around(layout: Layout, batch: CArray, block: npt.NDArray[np.uint8], /) -> int:
    """Write the header of a batch whose buffers lie in the block. Returns the bytes used, or 0."""

class Rows:
    """An ordered choice of rows from numbered sources."""

    def __len__(self) -> int: ...
    def add(self, source: int, start: int, length: int, /) -> None: ...
    def add_each(self, source: int, rows: npt.NDArray[np.int64], /) -> None: ...
    def add_chosen(
        self, first: int, lengths: Sequence[int], rows: npt.NDArray[np.int64], /
    ) -> None: ...
    def add_interleaved(
        self, seed: int, first: int, lengths: Sequence[int], start: int, stop: int, /
    ) -> None: ...
    def shuffle(self, seed: int, first: int, /) -> None: ...
    def keep(self, start: int, stop: int, /) -> None: ...

class Gather:
    """A planned copy of `rows`, which it empties, into one block."""

    def __init__(self, layout: Layout, sources: Sequence[CArray], rows: Rows, /) -> None: ...
    @property
    def size(self) -> int: ...
    @property
    def weight(self) -> int: ...
    def write(self, block: npt.NDArray[np.uint8], /) -> None: ...

def permute(seed: int, size: int, indices: npt.NDArray[np.int64], /) -> None:
    """Replace each index by its element of a seeded permutation of range(size)."""
