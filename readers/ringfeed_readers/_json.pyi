from collections.abc import Callable, Sequence
from enum import Enum, IntEnum
from typing import Any, TypeAlias

from .memory import Bytes

MAX_DEPTH: int
MAX_COLUMNS: int

class TooLarge(ValueError):
    """A frame's rows don't fit in one batch."""

class Cause(Enum):
    SYNTAX = 0
    UNFINISHED = 1
    NOT_OBJECT = 2
    NOT_UTF8 = 3
    TOO_DEEP = 4
    MISFIT = 5

class Stop(Enum):
    FINE = 0
    SYNTAX = 1
    AFTER_ARRAY = 2
    TOO_DEEP = 3
    NOT_ARRAY = 4
    NO_FIELD = 5
    CUT = 6

class Kind(Enum):
    NULL = 0
    BOOL = 1
    INT = 2
    UINT = 3
    FLOAT = 4
    STRING = 5
    JSON = 6
    LIST = 7
    FIXED_LIST = 8
    MAP = 9
    STRUCT = 10
    TEXT = 11

class Seen(IntEnum):
    BOOL = 1
    INTEGER = 2
    FLOAT = 4
    STRING = 8
    ARRAY = 16
    OBJECT = 32
    NOT_INT64 = 64
    NOT_UINT64 = 128
    NOT_DOUBLE = 256
    UNWIELDY = 512
    DISJOINT = 1024

_Fault: TypeAlias = tuple[Cause, int, int, int, int, int]  # as json_errors.Fault
_Shape: TypeAlias = tuple[int, _Shape | None, dict[str, _Shape]]  # Seen bits, item, members

def starts(frame: Bytes, /) -> bytes:
    """As int64, where the value starts on each line that isn't blank."""

class Documents:
    """Rewrites a stream of documents as lines. `field` has each spelling of a key, or none."""

    crowded: list[int]  # the last call's rows that still need a line feed before them
    stop: Stop

    def __init__(self, field: Sequence[str], /) -> None: ...
    def rewrite(self, data: Bytes) -> int:
        """In place. It gives the number of bytes before a `stop`."""

    def finish(self) -> None: ...

class Survey:
    """The kinds of value in a sample. Columns that `wanted` leaves out are only named."""

    bare: bool  # a line is no object, but the value of the column "value"

    def __init__(self, wanted: Sequence[str] | None) -> None: ...
    def add(self, frame: Bytes, keep_going: bool, /) -> list[_Fault]: ...
    def shape(self) -> _Shape: ...

class Plan:
    """Nodes of (kind, size, declared, name, children), the row first and parents before children.

    If `selective`, a row's other keys aren't reported. If `bare`, a line is the first column.
    """

    def __init__(
        self,
        nodes: Sequence[tuple[Kind, int, bool, str, list[int]]],
        selective: bool,
        bare: bool,
        /,
    ) -> None: ...
    def decode(
        self, frame: Bytes, keep_going: bool, importer: Callable[[int], Any], portable: bool = False
    ) -> tuple[Any, list[_Fault], list[tuple[int, str]], bytes, int]:
        """What `importer` makes of an ArrowArray's address, the lines left out, the unknown keys
        by node, each row's offset as a uint32, and the number of lone surrogates."""
