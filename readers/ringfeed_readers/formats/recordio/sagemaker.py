"""SageMaker's protobuf Records as columns: their names, their types, and decoding."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum

import pyarrow as pa

from ... import _recordio
from ...reader import Frame, Source
from .table import TYPES, Column, Kind, shape_and_value, to_batch

_FEATURES, _LABEL = 1, 2  # Record's field numbers
_STRINGS = {3: "uid", 4: "metadata", 5: "configuration"}
_MARKS = {_FEATURES: "@features", _LABEL: "@label"}
_LABEL_PREFIX = "label_"


class _Aspect(IntEnum):
    """What a column takes from its entry, as numbered in sagemaker.h."""

    DENSE = 0
    STORED = 1
    KEYS = 2
    SHAPE = 3
    CONTENT_TYPE = 4


_SUFFIXES = {_Aspect.KEYS: ".keys", _Aspect.SHAPE: ".shape", _Aspect.CONTENT_TYPE: ".content_type"}


def infer_schema(frames: Iterable[Frame], source: Source, dialect: int, sparse: bool) -> pa.Schema:
    """A column for each entry of the sample, and for each that `schema=` names."""
    seen: dict[tuple[int, str], int] = defaultdict(int)
    first = None
    for frame in frames:
        first = first or frame
        for field, key, saw in _recordio.survey(frame.data, dialect):
            seen[field, key] |= saw
    if first and not seen:  # if that is because nothing parses, say so now
        table, _ = _recordio.decode_sagemaker(first.data, dialect, [], 0)
        to_batch(first, table, [])
    types = {}
    for (field, key), saw in sorted(seen.items()):
        name = _name(field, key)
        types[name] = pa.large_string() if field in _STRINGS else _tensor_type(saw)
        keyed = sparse and field == _FEATURES and Kind.BYTES not in _kinds_in(saw)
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
            _, value = shape_and_value(type)
            if aspect == _Aspect.STORED and _kind(value) < Kind.BYTES:
                for added in (_Aspect.KEYS, _Aspect.SHAPE):
                    types.setdefault(name + _SUFFIXES[added], pa.large_list(pa.int64()))
    return pa.schema(types)


class Decoder:
    """Decodes frames into the columns of one schema."""

    def __init__(self, schema: pa.Schema, source: Source, dialect: int, sparse: bool) -> None:
        self._source, self._dialect = source, dialect
        self._columns: list[Column] = []
        self._routes: list[tuple[int, str, int, int, int]] = []
        for name, type in zip(schema.names, schema.types, strict=True):
            field, key, aspect = _route(name, sparse)
            shape, value = shape_and_value(type)
            kind = Kind.INT64 if aspect in (_Aspect.KEYS, _Aspect.SHAPE) else _kind(value)
            self._columns.append(Column(name, kind, shape))
            self._routes.append((field, key, aspect, kind, self._columns[-1].count))

    def decode(self, frame: Frame) -> pa.RecordBatch:
        limit = min(self._source.max_record_bytes, 2**62)
        table, unknown = _recordio.decode_sagemaker(frame.data, self._dialect, self._routes, limit)
        if self._source.columns is not None:
            unknown = []  # the rest is left out on purpose
        for field, key in unknown:
            warnings.warn(  # the text names no file, so that Python shows it once
                f"Column {_name(field, key)!r} is left out: it isn't in the schema, which was "
                "settled without it. Name it in schema= to read it.",
                stacklevel=1,
            )
        return to_batch(frame, table, self._columns)


def _name(field: int, key: str) -> str:
    """A key that could be taken for another column's name is marked with its map."""
    if field in _STRINGS:
        return _STRINGS[field]
    reserved = field == _FEATURES and (key.startswith(_LABEL_PREFIX) or key in _STRINGS.values())
    if reserved or key.endswith((*_SUFFIXES.values(), *_MARKS.values())):
        return key + _MARKS[field]
    return key if field == _FEATURES else _LABEL_PREFIX + key


def _route(name: str, sparse: bool) -> tuple[int, str, _Aspect]:
    """The inverse of `_name`, so that a schema alone tells any process how to decode."""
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


def _kinds_in(saw: int) -> list[Kind]:
    """A survey sets a bit for each kind that it sees."""
    return [kind for kind in Kind if saw & (1 << kind)]


def _tensor_type(saw: int) -> pa.DataType:
    kinds = _kinds_in(saw)
    numbers = [kind for kind in kinds if kind != Kind.BYTES]
    if not kinds:
        return pa.null()
    # float64 holds all three kinds of number exactly. Bytes among numbers fail when decoded.
    return pa.large_list(TYPES[Kind.FLOAT64 if len(numbers) > 1 else kinds[0]])


def _kind(value: pa.DataType) -> Kind:
    """What to decode to, so that a cast to `value` changes nothing or fails."""
    if value in (pa.string(), pa.large_string(), pa.string_view()):
        return Kind.TEXT
    if value in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return Kind.BYTES
    if pa.types.is_fixed_size_binary(value):
        return Kind.BYTES
    if pa.types.is_integer(value) or pa.types.is_temporal(value):
        return Kind.INT32 if value == pa.int32() else Kind.INT64
    return Kind.FLOAT32 if value == pa.float32() else Kind.FLOAT64
