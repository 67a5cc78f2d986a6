"""What the RecordIO kernels fill, as a record batch, and their faults as errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from math import prod
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from ...errors import ReadError, damaged
from ...memory import Bytes
from ...reader import Frame
from ..common import no_columns

Fault: TypeAlias = tuple[int, int, int, int]  # cause, offset, column, what was found
Table: TypeAlias = tuple[int, list[tuple[Bytes, Bytes, Bytes, Bytes]], list[Fault]]


class Kind(IntEnum):
    """The kernels' types of value, as numbered in recordio_table.h."""

    FLOAT32 = 1
    FLOAT64 = 2
    INT32 = 3
    INT64 = 4
    UINT64 = 5
    BYTES = 6
    TEXT = 7


TYPES = {
    Kind.FLOAT32: pa.float32(),
    Kind.FLOAT64: pa.float64(),
    Kind.INT32: pa.int32(),
    Kind.INT64: pa.int64(),
    Kind.UINT64: pa.uint64(),
    Kind.BYTES: pa.large_binary(),
    Kind.TEXT: pa.large_string(),
}

_DAMAGED = "The file is damaged: write it again."
_RETYPE = "Pass schema= with a type that holds it."
# In the order of Cause, in recordio.h.
_FAULTS = (
    (
        "a record has several parts, and the two RecordIO dialects would join them differently",
        'Pass dialect="dmlc" if MXNet or dmlc wrote it, or dialect="sagemaker" if AWS tools did.',
    ),
    ("a record's parts are not cut as dmlc's writer cuts them", 'Pass dialect="sagemaker".'),
    ("a record is too short for its MXNet header and labels", "Check payload=."),
    ("a record is not a SageMaker protobuf Record", "Check payload= and dialect=."),
    ('column "{name}" is text, but is not UTF-8 here', "Pass schema= with a binary type for it."),
    ('column "{name}" holds {kind} here, which its type can\'t', _RETYPE),
    (
        'column "{name}" must hold {count} value(s), but holds {found} here',
        "Give it a list type in schema=.",
    ),
    ('column "{name}" holds a number here that its type would change', _RETYPE),
    ('column "{name}" is sparse here, but has no shape', _DAMAGED),
    ('column "{name}" has a shape here that can\'t hold its {found} value(s)', _DAMAGED),
    (
        'column "{name}" has keys here that repeat, or don\'t fit its shape or its values',
        _DAMAGED,
    ),
    (
        'column "{name}" would expand to {found:,} numbers here, past max_record_bytes',
        "Pass sparse=True, or raise max_record_bytes=.",
    ),
)


@dataclass(frozen=True)
class Column:
    """How a kernel is to fill a column. The caller casts the result to the schema's own type."""

    name: str
    kind: Kind
    shape: tuple[int, ...] | None = ()  # () is a scalar, and None a list of any length

    @property
    def count(self) -> int:
        return -1 if self.shape is None else prod(self.shape)


def shape_and_value(type: pa.DataType) -> tuple[tuple[int, ...] | None, pa.DataType]:
    """A row's shape, as in `Column`, and the type of its values.

    >>> shape_and_value(pa.list_(pa.int32(), 3))
    ((3,), DataType(int32))
    """
    if isinstance(type, pa.BaseExtensionType):
        type = type.storage_type
    if pa.types.is_null(type):
        return None, type
    if isinstance(type, pa.ListType | pa.LargeListType | pa.ListViewType | pa.LargeListViewType):
        return None, type.value_type
    shape = []
    while pa.types.is_fixed_size_list(type):
        shape.append(type.list_size)
        type = type.value_type
    return tuple(shape), type


def fault_error(frame: Frame, fault: Fault, columns: Sequence[Column] = ()) -> ReadError:
    code, offset, index, found = fault
    cause, remedy = _FAULTS[code]
    if index >= 0:
        kind = "bytes" if found == Kind.BYTES else "numbers"
        column = columns[index]
        cause = cause.format(name=column.name, count=column.count, found=found, kind=kind)
    return ReadError(frame.file.path, cause, frame.offset + offset, remedy=remedy)


def to_batch(frame: Frame, table: Table, columns: Sequence[Column]) -> pa.RecordBatch:
    """The table's rows, once its faults are reported."""
    rows, filled, faults = table
    for fault in faults:
        damaged(fault_error(frame, fault, columns))
    if not columns:  # records with no entries are still rows
        return no_columns(rows)
    arrays = [_array(column, *buffers) for column, buffers in zip(columns, filled, strict=True)]
    return pa.RecordBatch.from_arrays(arrays, [column.name for column in columns])


def _array(column: Column, valid: Bytes, offsets: Bytes, values: Bytes, data: Bytes) -> pa.Array:
    rows, type = len(valid), TYPES[column.kind]
    validity = None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    buffers = [pa.py_buffer(values)]
    if column.kind >= Kind.BYTES:
        buffers.append(pa.py_buffer(data))
    if column.shape == ():
        return pa.Array.from_buffers(type, rows, [validity, *buffers])
    array = pa.Array.from_buffers(type, int(offsets.view(np.int64)[-1]), [None, *buffers])
    if column.shape is None:
        buffers = [validity, pa.py_buffer(offsets)]
        return pa.Array.from_buffers(pa.large_list(type), rows, buffers, children=[array])
    for depth in reversed(range(len(column.shape))):
        type, length = pa.list_(array.type, column.shape[depth]), rows * prod(column.shape[:depth])
        array = pa.Array.from_buffers(type, length, [None if depth else validity], children=[array])
    return array
