"""A CSV column's type from what its cells hold, and how each type is decoded."""

from collections.abc import Iterator

import pyarrow as pa
from pyarrow import types

from ... import _csv
from ..._csv import Kind
from ...schemas.json.cells import parse_cells
from ..common import refused_rows

_NATIVE = {
    pa.int8(): Kind.INT8,
    pa.int16(): Kind.INT16,
    pa.int32(): Kind.INT32,
    pa.int64(): Kind.INT64,
    pa.uint8(): Kind.UINT8,
    pa.uint16(): Kind.UINT16,
    pa.uint32(): Kind.UINT32,
    pa.uint64(): Kind.UINT64,
    pa.float32(): Kind.FLOAT32,
    pa.float64(): Kind.FLOAT64,
    pa.bool_(): Kind.BOOL,
    pa.string(): Kind.STRING,
    pa.binary(): Kind.BINARY,
}
_NUMBERS = _csv.INTEGER | _csv.NEGATIVE | _csv.OVER_INT64 | _csv.INEXACT | _csv.REAL


def type_of(seen: int) -> pa.DataType:
    """The type that changes none of a column's values.

    >>> type_of(_csv.INTEGER | _csv.NULL_WORD), type_of(_csv.INTEGER | _csv.REAL)
    (DataType(int64), DataType(double))
    """
    seen &= ~_csv.NULL_WORD
    if seen == _csv.BOOLEAN:
        return pa.bool_()
    if not seen & _NUMBERS or seen & ~(_NUMBERS | _csv.NON_FINITE):
        return pa.string()
    if seen & (_csv.REAL | _csv.NON_FINITE):
        return pa.string() if seen & _csv.INEXACT else pa.float64()
    if seen & _csv.OVER_INT64:
        return pa.string() if seen & _csv.NEGATIVE else pa.uint64()
    return pa.int64()


def is_comma_numbers(seen: int) -> bool:
    """Whether a column is numbers but for their commas, which may be decimal marks or not."""
    return bool(seen & _csv.COMMA_NUMBER) and not seen & (_csv.OTHER | _csv.BOOLEAN)


def wider_type(type: pa.DataType, seen: int) -> pa.DataType:
    """The type to suggest for a column that holds a cell it can't."""
    if types.is_floating(type):
        wider = type_of(seen | _csv.REAL)
    elif types.is_integer(type):
        wider = type_of(seen | _csv.INTEGER | (_csv.OVER_INT64 if type == pa.uint64() else 0))
    else:
        wider = type
    return pa.string() if wider == type else wider


def decoding(type: pa.DataType) -> tuple[Kind, pa.DataType]:
    """How the kernel reads a column, and the type that it gives."""
    if isinstance(type, pa.BaseExtensionType):
        return decoding(type.storage_type)
    if types.is_dictionary(type):
        return decoding(type.value_type)
    if type in (pa.large_string(), pa.string_view()):
        type = pa.string()
    elif type in (pa.large_binary(), pa.binary_view()):
        type = pa.binary()
    return (_NATIVE[type], type) if type in _NATIVE else (Kind.UNCAST, pa.string())


def cast_text(text: pa.Array, to: pa.DataType) -> pa.Array | None:
    """The cells in a type that Arrow parses, or that JSON fills. None if any is refused."""
    if types.is_nested(to):
        return parse_cells(text, to)
    if types.is_null(to):
        return pa.nulls(len(text)) if text.null_count == len(text) else None
    try:
        if types.is_time(to):  # Arrow parses a time only as part of a timestamp
            import pyarrow.compute as pc

            text = pc.utf8_replace_slice(text, 0, 0, "1970-01-01 ").cast(pa.timestamp(to.unit))
        elif types.is_duration(to):
            text = text.cast(pa.int64())
        return text.cast(to)
    except pa.ArrowInvalid:
        return None


def misfits(text: pa.Array, to: pa.DataType) -> Iterator[int]:
    """The rows that `cast_text` refuses."""
    return refused_rows(text, lambda part: cast_text(part, to) is not None)
