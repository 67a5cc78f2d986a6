import enum
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from .memory import Bytes

_T = TypeVar("_T")
_Dialect: TypeAlias = tuple[str, int, bool, int, bool]  # as options.Dialect
_Spelling: TypeAlias = tuple[int, Sequence[str], str]

NO_QUOTE: int
NO_ESCAPE: int
ABSENT: str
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
    ESCAPED_QUOTE = 3
    EMPTY_ROW = 4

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

def rows_end(data: Bytes, delimiter: str, /) -> int:
    """Where the last lines start, if they hold delimiters and no text. Otherwise the size."""

def cells(record: bytes, dialect: _Dialect, /) -> list[bytes]: ...
def tidy(
    frame: Bytes,
    dialect: _Dialect,
    width: int,
    pads: bool,
    drops_last_cell: bool,
    drops_empty_rows: bool,
) -> bytes:
    """The frame with commas and doubled quotes. `pads` fills short rows with `ABSENT`."""

def classify(cell: bytes, spelling: _Spelling, /) -> int: ...

class Tally:
    """What one column of a sample holds."""

    seen: int
    numbers: int
    others: int
    grouping: str  # the space in a cell that is a number but for that
    dressed: str  # the first cell that is a number but for its sign or unit
    nulls: list[str]  # the null values that it holds
    is_text: bool  # and no mere column of numbers with a few `words` among them

    def words(self) -> list[bytes]: ...

class Plan:
    refuses_empty_rows: bool

    def __init__(
        self,
        dialect: _Dialect,
        spelling: _Spelling,
        text_nulls: Sequence[str],
        width: int,
        columns: Sequence[tuple[int, Kind, bool]],
        portable: bool = False,
    ) -> None: ...
    def survey(self, frame: Bytes, tallies: Sequence[Tally], /) -> int:
        """Add to each column's tally, and count the rows of delimiters alone."""

    def decode(
        self, frame: Bytes, skip: bool, importer: Callable[[int], _T], /
    ) -> tuple[_T, list[tuple[Cause, int, int, bytes]]]: ...
