import enum
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from .memory import Bytes

_T = TypeVar("_T")
_Dialect: TypeAlias = tuple[int, int, bool]

NO_QUOTE: int
MAX_FRAME_BYTES: int
INTEGER: int
NEGATIVE: int
OVER_INT64: int
INEXACT: int
REAL: int
NON_FINITE: int
BOOLEAN: int
NULL_WORD: int
COMMA_NUMBER: int
OTHER: int

class Stop(enum.Enum):
    NONE = 0
    IN_QUOTE = 1
    RUNAWAY = 2
    TOO_LONG = 3

class Cause(enum.Enum):
    CELL_COUNT = 0
    MISFIT = 1
    NOT_UTF8 = 2

class Kind(enum.Enum):
    INT8 = 0
    INT16 = 1
    INT32 = 2
    INT64 = 3
    UINT8 = 4
    UINT16 = 5
    UINT32 = 6
    UINT64 = 7
    FLOAT32 = 8
    FLOAT64 = 9
    BOOL = 10
    STRING = 11
    BINARY = 12
    UNCAST = 13
    ROW_START = 14

def cut(
    data: Bytes, target: int, final: bool, limit: int, dialect: _Dialect, /
) -> tuple[int, Stop]: ...
def starts(frame: Bytes, dialect: _Dialect, /) -> bytes:
    """As int64, where each record starts."""

def cells(record: bytes, dialect: _Dialect, /) -> list[bytes]: ...
def classify(cell: bytes, decimal: int, null_values: Sequence[str], /) -> int: ...

class Plan:
    def __init__(
        self,
        dialect: _Dialect,
        decimal: int,
        null_values: Sequence[str],
        null_text: bool,
        width: int,
        columns: Sequence[tuple[int, Kind, bool]],
        portable: bool = False,
    ) -> None: ...
    def survey(self, frame: Bytes, /) -> list[int]: ...
    def decode(
        self, frame: Bytes, skip: bool, importer: Callable[[int], _T], /
    ) -> tuple[_T, list[tuple[Cause, int, int, bytes]]]: ...
