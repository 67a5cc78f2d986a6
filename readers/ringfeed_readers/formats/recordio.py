"""RecordIO files: their records as bytes, as MXNet's image records, or as SageMaker's tensors."""

import os
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import pairwise
from math import prod
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from .. import _recordio
from ..errors import Doubt, ReadError, damaged
from ..framing import FrameEnd, LostFraming, RecordReader, error_in, marked_frames, too_long
from ..memory import BINARY_TYPES, LIST_CLASSES, TEXT_TYPES, Bytes, Indices
from ..reader import MAX_RECORD_BYTES, Bookmark, Frame, FramedReader, Source, Split
from ..schemas import refuse_new_columns
from .common import no_columns

_Fault: TypeAlias = tuple[int, int, int, int]  # cause, offset, column, what was found
_Table: TypeAlias = tuple[int, list[tuple[Bytes, Bytes, Bytes, Bytes]], list[_Fault]]


class _ValueKind(IntEnum):
    """The kernels' types of value, as numbered in recordio_table.h."""

    FLOAT32 = 1
    FLOAT64 = 2
    INT32 = 3
    INT64 = 4
    UINT64 = 5
    BYTES = 6
    TEXT = 7


class _Aspect(IntEnum):
    """What a column takes from an entry of a SageMaker Record, as numbered in sagemaker.h."""

    DENSE = 0
    STORED = 1
    KEYS = 2
    SHAPE = 3
    CONTENT_TYPE = 4


_DIALECTS = (None, "dmlc", "sagemaker")  # in the order of Dialect, in recordio.h
_DIALECT_OF_PAYLOAD = {"bytes": None, "mxnet": "dmlc", "sagemaker": "sagemaker"}
_BAD_MAGIC, _BAD_FLAG, _TOO_LONG = 1, 2, 3
_EITHER_DIALECT = 0  # among the `_FAULTS`
_MIN_EXPANDED_CELLS = 1 << 16
_MXNET = pa.schema(
    {
        "label": pa.large_list(pa.float32()),
        "id": pa.uint64(),
        "id2": pa.uint64(),
        "image": pa.large_binary(),
    }
)
_TYPES = {
    _ValueKind.FLOAT32: pa.float32(),
    _ValueKind.FLOAT64: pa.float64(),
    _ValueKind.INT32: pa.int32(),
    _ValueKind.INT64: pa.int64(),
    _ValueKind.UINT64: pa.uint64(),
    _ValueKind.BYTES: pa.large_binary(),
    _ValueKind.TEXT: pa.large_string(),
}

_FEATURES, _LABEL = 1, 2  # the field numbers of a SageMaker Record's two maps
_STRINGS = {3: "uid", 4: "metadata", 5: "configuration"}
_MARKS = {_FEATURES: "@features", _LABEL: "@label"}
_LABEL_PREFIX = "label_"
_SUFFIXES = {_Aspect.KEYS: ".keys", _Aspect.SHAPE: ".shape", _Aspect.CONTENT_TYPE: ".content_type"}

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
class _KernelColumn:
    """How a kernel is to fill a column. The caller casts the result to the schema's own type."""

    name: str
    kind: _ValueKind
    shape: tuple[int, ...] | None = ()  # () is a scalar, and None a list of any length

    @property
    def count(self) -> int:
        return -1 if self.shape is None else prod(self.shape)


class RecordIOFormat(FramedReader):
    """The `recordio` format. `payload` is "bytes", "mxnet" or "sagemaker".

    >>> RecordIOFormat(Source(()), payload="mxnet").schema().names
    ['label', 'id', 'id2', 'image']

    `sparse=True` keeps SageMaker's sparse features as values, keys and shape. `attribute_names`
    makes a row of each run of that many records, as an augmented manifest needs.
    """

    suffixes = (".rec", ".recordio", ".pbr")

    def __init__(
        self,
        source: Source,
        *,
        payload: str = "bytes",
        dialect: str | None = None,
        sparse: bool = False,
        attribute_names: Sequence[str] | None = None,
    ) -> None:
        super().__init__(source)
        if payload not in _DIALECT_OF_PAYLOAD:
            known = ", ".join(map(repr, _DIALECT_OF_PAYLOAD))
            raise ValueError(f"Unknown payload {payload!r}. Known: {known}.")
        if sparse and payload != "sagemaker":
            raise ValueError(f"sparse=True needs payload='sagemaker', not {payload!r}.")
        if attribute_names is not None and payload != "bytes":
            raise ValueError(f"attribute_names needs payload='bytes', not {payload!r}.")
        self.payload, self.sparse = payload, bool(sparse)
        self._dialect = _dialect_number(dialect or _DIALECT_OF_PAYLOAD[payload])
        self._records = _record_columns(attribute_names, source)

    def frames(self, split: Split) -> Iterator[Frame]:
        return self.chunks_after(split, None, ())

    def chunks_after(
        self, split: Split, schema: pa.Schema | None, bookmark: Bookmark
    ) -> Iterator[Frame]:
        if self.payload == "sagemaker":
            return self._divided_frames(split, bookmark)
        return _frames(split, self.source.max_record_bytes, len(self._records), bookmark)

    def infer(self, frames: Iterable[Frame]) -> pa.Schema:
        if self.payload == "sagemaker":
            return _sagemaker_schema(frames, self.source, self._dialect, self.sparse)
        if self.payload == "mxnet":
            return _MXNET
        return pa.schema({column.name: _TYPES[column.kind] for column in self._records})

    def record_starts(self, frame: Frame) -> Indices:
        return np.frombuffer(_recordio.starts(frame.data, len(self._records)), np.int64)

    def decode(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        if self.payload == "bytes":
            is_text = [column.kind == _ValueKind.TEXT for column in self._records]
            table = _recordio.decode_bytes(frame.data, self._dialect, is_text)
            for code, offset, _, _ in table[2]:
                if code == _EITHER_DIALECT and self.source.splitting.cleans_text:
                    cause, remedy = _FAULTS[code]  # an older state goes on skipping such records
                    raise Doubt(frame.file.path, cause, frame.offset + offset, remedy=remedy)
            return _to_batch(frame, table, self._records)
        if self.payload == "mxnet":
            return self._decode_mxnet(frame, schema)
        return self._decode_sagemaker(frame, schema)

    def _divided_frames(self, split: Split, bookmark: Bookmark) -> Iterator[Frame]:
        """Cut frames into parts, because a few stored bytes can expand to a wide row.

        A part's bookmark ends with the number of bytes that its frame has left.
        """
        cells, limit = max(split.chunk_bytes, _MIN_EXPANDED_CELLS), self.source.max_record_bytes
        end, left = bookmark[:-1], bookmark[-1] if bookmark else 0
        if left:
            with closing(_frames(replace(split, chunk_bytes=left), limit, after=end)) as frames:
                rest = next(frames)
            end, parts = rest.bookmark, self._parts(cells, rest)
            del rest
            yield from parts
        with closing(_frames(split, limit, after=end)) as frames:
            for parts in map(partial(self._parts, cells), frames):
                yield from parts

    def _parts(self, cells: int, frame: Frame) -> Iterator[Frame]:
        """Divide a frame. Each part is let go as it is given, so that none is pinned afterwards."""
        ends = _recordio.divide(frame.data, self._dialect, self.sparse, cells)
        parts: deque[Frame] = deque()
        for start, stop in pairwise([0, *ends]):
            part = Frame(frame.file, frame.offset + start, frame.data[start:stop])
            bookmark = (*FrameEnd.of(part), len(frame.data) - stop) if frame.bookmark else ()
            parts.append(replace(part, bookmark=bookmark))
        return (parts.popleft() for _ in ends)

    def _decode_mxnet(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        names = schema.names
        shape = None
        if "label" in names:
            shape, _ = _shape_and_value(schema.field("label").type)
        label = _KernelColumn("label", _ValueKind.FLOAT32, shape)
        table = _recordio.decode_mxnet(frame.data, self._dialect, label.count, "image" in names)
        ids = [_KernelColumn(name, _ValueKind.UINT64) for name in ("id", "id2")]
        return _to_batch(frame, table, [label, *ids, _KernelColumn("image", _ValueKind.BYTES)])

    def _decode_sagemaker(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        columns, routes = [], []
        for name, type in zip(schema.names, schema.types, strict=True):
            field, key, aspect = _route(name, self.sparse)
            shape, value = _shape_and_value(type)
            kind = _ValueKind.INT64 if aspect in (_Aspect.KEYS, _Aspect.SHAPE) else _kind(value)
            columns.append(_KernelColumn(name, kind, shape))
            routes.append((field, key, aspect, kind, columns[-1].count))
        limit = min(self.source.max_record_bytes, 2**62)
        table, unknown = _recordio.decode_sagemaker(frame.data, self._dialect, routes, limit)
        if unknown and self.source.takes_new_columns:
            refuse_new_columns(self.infer([frame]), schema, frame.file)
        return _to_batch(frame, table, columns)


class RecordIOReader(RecordReader):
    """The records of a RecordIO file or FIFO, with their parts joined and otherwise untouched.

    >>> path = tmp_path / "a.rec"
    >>> _ = path.write_bytes(bytes.fromhex("0a23d7ce 03000000") + b"one ")
    >>> with RecordIOReader(path) as reader:
    ...     reader.read_record(), reader.read_record()
    (b'one', None)

    `dialect` is "dmlc" or "sagemaker". Without it, a record of several parts that either could
    have written is an error. The first read opens the file, and waits up to
    `file_creation_timeout` seconds for it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        dialect: str | None = None,
        file_creation_timeout: float = 120,
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> None:
        super().__init__(
            path, file_creation_timeout=file_creation_timeout, max_record_bytes=max_record_bytes
        )
        self._dialect = _dialect_number(dialect)

    def _open(self, split: Split) -> Generator[Frame, None, None]:
        return _frames(split, self.max_record_bytes)

    def _unpack(self, frame: Frame) -> list[bytes | ReadError]:
        found = _recordio.records(frame.data, self._dialect)
        return [item if isinstance(item, bytes) else _fault_error(frame, item) for item in found]


def _frames(
    split: Split, limit: int, group: int = 1, after: Bookmark = ()
) -> Generator[Frame, None, None]:
    """Cut a file into frames of whole rows. A row is `group` records, of at most `limit` bytes."""

    def cut(data: Bytes, target: int, final: bool) -> int:
        end, stop = _recordio.cut(data, target, min(limit, 2**63), group)
        if stop == _TOO_LONG:
            raise too_long(end, limit)
        if stop == _BAD_MAGIC:
            remedy = "The file is damaged or isn't RecordIO: check format= and compression=."
            raise LostFraming(end, "a record doesn't start with RecordIO's magic number", remedy)
        if stop == _BAD_FLAG:
            cause = "a record's parts are not marked first, middle and last, in that order"
            raise LostFraming(end, cause, "The file is damaged: copy it again.")
        if final and group > 1 and not end:
            cause = f"the data ends inside a row of {group} records"
            raise LostFraming(0, cause, "Check attribute_names= against the job's AttributeNames.")
        return end

    return marked_frames(split, cut, limit, after)


def _dialect_number(dialect: str | None) -> int:
    if dialect not in _DIALECTS:
        raise ValueError(f"Unknown dialect {dialect!r}. Known: 'dmlc', 'sagemaker'.")
    return _DIALECTS.index(dialect)


def _record_columns(names: Sequence[str] | None, source: Source) -> list[_KernelColumn]:
    """Make a column for each record of a row. An attribute that ends with `-ref` holds bytes."""
    if names is None:
        return [_KernelColumn("record", _ValueKind.BYTES)]
    if isinstance(names, str) or not names or len(set(names)) < len(names):
        raise ValueError(f"attribute_names must be a list of distinct names, not {names!r}.")
    columns = []
    for name in names:
        unread = source.columns is not None and name not in source.columns
        binary = source.types.get(name) in (pa.binary(), pa.large_binary())
        kind = _ValueKind.BYTES if name.endswith("-ref") or unread or binary else _ValueKind.TEXT
        columns.append(_KernelColumn(name, kind))
    return columns


def _sagemaker_schema(
    frames: Iterable[Frame], source: Source, dialect: int, sparse: bool
) -> pa.Schema:
    """Make a column for each entry of the sampled Records, and for each name in `schema=`."""
    seen: dict[tuple[int, str], int] = defaultdict(int)
    first = None
    for frame in frames:
        first = first or frame
        for field, key, saw in _recordio.survey(frame.data, dialect):
            seen[field, key] |= saw
    if first and not seen:  # decode a frame, to raise at once if no record parses
        table, _ = _recordio.decode_sagemaker(first.data, dialect, [], 0)
        _to_batch(first, table, [])
    types = {}
    for (field, key), saw in sorted(seen.items()):
        name = _column_name(field, key)
        kinds = [kind for kind in _ValueKind if saw & (1 << kind)]  # a survey sets a bit for each
        types[name] = pa.large_string() if field in _STRINGS else _tensor_type(kinds)
        keyed = sparse and field == _FEATURES and _ValueKind.BYTES not in kinds
        if keyed:
            types[name + _SUFFIXES[_Aspect.KEYS]] = pa.large_list(pa.int64())
        if keyed or saw & _recordio.SAW_MATRIX:
            types[name + _SUFFIXES[_Aspect.SHAPE]] = pa.large_list(pa.int64())
        if saw & _recordio.SAW_CONTENT_TYPE:
            types[name + _SUFFIXES[_Aspect.CONTENT_TYPE]] = pa.large_string()
    types |= source.types
    if sparse:  # stored values mean nothing without their keys, so a named feature gets them too
        for name, type in source.types.items():
            _, _, aspect = _route(name, sparse)
            _, value = _shape_and_value(type)
            if aspect == _Aspect.STORED and _kind(value) < _ValueKind.BYTES:
                for added in (_Aspect.KEYS, _Aspect.SHAPE):
                    types.setdefault(name + _SUFFIXES[added], pa.large_list(pa.int64()))
    return pa.schema(types)


def _tensor_type(kinds: list[_ValueKind]) -> pa.DataType:
    if not kinds:
        return pa.null()
    # float64 holds all three kinds of number exactly. Bytes among numbers fail when decoded.
    numbers = [kind for kind in kinds if kind != _ValueKind.BYTES]
    return pa.large_list(_TYPES[_ValueKind.FLOAT64 if len(numbers) > 1 else kinds[0]])


def _column_name(field: int, key: str) -> str:
    """Name an entry's column. A key that could pass for another column is marked with its map."""
    if field in _STRINGS:
        return _STRINGS[field]
    reserved = field == _FEATURES and (key.startswith(_LABEL_PREFIX) or key in _STRINGS.values())
    if reserved or key.endswith((*_SUFFIXES.values(), *_MARKS.values())):
        return key + _MARKS[field]
    return key if field == _FEATURES else _LABEL_PREFIX + key


def _route(name: str, sparse: bool) -> tuple[int, str, _Aspect]:
    """Undo `_column_name`, so that a schema alone tells any process how to decode."""
    aspect = next((a for a, suffix in _SUFFIXES.items() if name.endswith(suffix)), _Aspect.DENSE)
    name = name.removesuffix(_SUFFIXES.get(aspect, ""))
    field, key = _entry(name)
    if aspect == _Aspect.DENSE and sparse and field == _FEATURES:
        aspect = _Aspect.STORED
    return field, key, aspect


def _entry(name: str) -> tuple[int, str]:
    for field, string in _STRINGS.items():
        if name == string:
            return field, ""
    for field, mark in _MARKS.items():
        if name.endswith(mark):
            return field, name.removesuffix(mark)
    if name.startswith(_LABEL_PREFIX):
        return _LABEL, name.removeprefix(_LABEL_PREFIX)
    return _FEATURES, name


def _kind(value: pa.DataType) -> _ValueKind:
    """Choose the kind to decode to, so that a cast to `value` changes nothing or fails."""
    if value in TEXT_TYPES:
        return _ValueKind.TEXT
    if value in BINARY_TYPES or pa.types.is_fixed_size_binary(value):
        return _ValueKind.BYTES
    if pa.types.is_integer(value) or pa.types.is_temporal(value):
        return _ValueKind.INT32 if value == pa.int32() else _ValueKind.INT64
    return _ValueKind.FLOAT32 if value == pa.float32() else _ValueKind.FLOAT64


def _shape_and_value(type: pa.DataType) -> tuple[tuple[int, ...] | None, pa.DataType]:
    """Take a type apart into a `_KernelColumn.shape` and the type of its values.

    >>> _shape_and_value(pa.list_(pa.int32(), 3))
    ((3,), DataType(int32))
    """
    if isinstance(type, pa.BaseExtensionType):
        type = type.storage_type
    if pa.types.is_null(type):
        return None, type
    if isinstance(type, LIST_CLASSES):
        return None, type.value_type
    shape = []
    while pa.types.is_fixed_size_list(type):
        shape.append(type.list_size)
        type = type.value_type
    return tuple(shape), type


def _to_batch(frame: Frame, table: _Table, columns: Sequence[_KernelColumn]) -> pa.RecordBatch:
    """Report the faults of a table that a kernel filled, and wrap its buffers as a batch."""
    rows, filled, faults = table
    for fault in faults:
        damaged(_fault_error(frame, fault, columns))
    if not columns:  # records with no entries are still rows
        return no_columns(rows)
    arrays = [_array(column, *buffers) for column, buffers in zip(columns, filled, strict=True)]
    return pa.RecordBatch.from_arrays(arrays, [column.name for column in columns])


def _array(
    column: _KernelColumn, valid: Bytes, offsets: Bytes, values: Bytes, data: Bytes
) -> pa.Array:
    rows, type = len(valid), _TYPES[column.kind]
    validity = None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    buffers = [pa.py_buffer(values)]
    if column.kind >= _ValueKind.BYTES:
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


def _fault_error(frame: Frame, fault: _Fault, columns: Sequence[_KernelColumn] = ()) -> ReadError:
    code, offset, index, found = fault
    cause, remedy = _FAULTS[code]
    if index >= 0:
        kind = "bytes" if found == _ValueKind.BYTES else "numbers"
        column = columns[index]
        cause = cause.format(name=column.name, count=column.count, found=found, kind=kind)
    return error_in(frame, offset, cause, remedy)
