"""TFRecord files: their records as bytes, or decoded as Examples or SequenceExamples."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from pyarrow import types

from .. import _tfrecord
from .._tfrecord import LARGE_LIST, LIST
from ..errors import ReadError, damaged, skipping
from ..framing import LostFraming, RecordReader, error_in, marked_frames, too_long
from ..memory import Bytes, Indices, allocate
from ..reader import Bookmark, Frame, FramedReader, Source, Split
from ..schemas import refuse_new_columns, spell
from .common import DecoderCache

_PAYLOADS = ("example", "sequence_example", "bytes")
_RECORDS = pa.schema({"record": pa.large_binary()})

_NO_KIND, _BYTES, _FLOAT, _INT64 = range(4)  # a feature's kinds, numbered as in a Feature
_VALUE_TYPES = (pa.null(), pa.large_binary(), pa.float32(), pa.int64())
_KIND_NAMES = ("no", "bytes", "float", "int64")

_CONTEXT, _LISTS = 1, 2  # the parts of a SequenceExample, numbered as its fields are
_CONTEXT_SUFFIX, _LISTS_SUFFIX = "@context", "@feature_lists"
_SUFFIXES = {_CONTEXT: _CONTEXT_SUFFIX, _LISTS: _LISTS_SUFFIX}

# For each part and key, the kinds in order of appearance, each with the first record that has it.
_Sightings = dict[tuple[int, str], dict[int, tuple[Frame, int]]]


class TFRecordFormat(FramedReader):
    """The `tfrecord` format. `payload` is "example", "sequence_example" or "bytes".

    >>> TFRecordFormat(Source(()), payload="bytes").schema()
    record: large_binary
    """

    suffixes = (".tfrecord", ".tfrecords", ".tfrec")

    def __init__(self, source: Source, *, payload: str = "example") -> None:
        super().__init__(source)
        if payload not in _PAYLOADS:
            known = ", ".join(map(repr, _PAYLOADS))
            raise ValueError(f"Unknown payload {payload!r}. Known: {known}.")
        self.payload, self._sequences = payload, payload == "sequence_example"
        self._decoders: DecoderCache[_ExampleDecoder] = DecoderCache()

    def frames(self, split: Split) -> Iterator[Frame]:
        return self.chunks_after(split, None, ())

    def chunks_after(
        self, split: Split, schema: pa.Schema | None, bookmark: Bookmark
    ) -> Iterator[Frame]:
        return _frames(split, self.source.max_record_bytes, bookmark)

    def infer(self, frames: Iterable[Frame]) -> pa.Schema:
        if self.payload == "bytes":
            return _RECORDS
        return _infer_schema(frames, self.source, self._sequences)

    def record_starts(self, frame: Frame) -> Indices:
        return np.frombuffer(_tfrecord.starts(frame.data), np.int64)

    def decode(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        if self.payload == "bytes":
            return _payloads(frame)
        make = partial(_ExampleDecoder, schema, self._sequences)
        batch, has_unknown = self._decoders.get(schema, make).decode(frame)
        if has_unknown and self.source.takes_new_columns:
            with skipping(True):  # the frame's damage has been reported
                refuse_new_columns(self.infer([frame]), schema, frame.file)
        return batch


class TFRecordReader(RecordReader):
    """The records of a TFRecord file or FIFO, untouched, with both CRCs checked.

    >>> path = tmp_path / "a.tfrecord"
    >>> _ = path.write_bytes(bytes(8) + bytes.fromhex("29039807 d8ea82a2"))
    >>> with TFRecordReader(path) as reader:
    ...     reader.read_record(), reader.read_record()
    (b'', None)

    The first read opens the file, and waits up to `file_creation_timeout` seconds for it.
    """

    def _open(self, split: Split) -> Generator[Frame, None, None]:
        return _frames(split, self.max_record_bytes)

    def _unpack(self, frame: Frame) -> list[bytes | ReadError]:
        found = _tfrecord.records(frame.data)
        return [one if isinstance(one, bytes) else _bad_record(frame, one, "crc") for one in found]


def _frames(split: Split, limit: int, after: Bookmark = ()) -> Generator[Frame, None, None]:
    """Cut a file into frames, checking each header's CRC. `limit` bounds a payload's size."""

    def cut(data: Bytes, target: int, final: bool) -> int:
        end, bad_header, over_limit = _tfrecord.cut(data, target, min(limit, 2**63))
        if bad_header:
            remedy = "The file is damaged or isn't a TFRecord: check format= and compression=."
            raise LostFraming(end, "a record's length doesn't match its CRC", remedy)
        if over_limit:
            raise too_long(end, limit)
        return end

    return marked_frames(split, cut, limit, after)


def _payloads(frame: Frame) -> pa.RecordBatch:
    offsets = allocate(8 * (_tfrecord.count(frame.data) + 1)).view(np.int64)
    values = allocate(len(frame.data))
    rows, bad = _tfrecord.copy_payloads(frame.data, offsets, values)
    for offset in bad:
        damaged(_bad_record(frame, offset, "crc"))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values[: offsets[rows]])]
    column = pa.Array.from_buffers(pa.large_binary(), rows, buffers)
    return pa.RecordBatch.from_arrays([column], schema=_RECORDS)


def _infer_schema(frames: Iterable[Frame], source: Source, sequences: bool) -> pa.Schema:
    """Make a column for each feature in the frames or in `source.types`, sorted by name."""
    sightings = _survey(frames, sequences)
    selected = None if source.columns is None else set(source.columns)
    columns = dict(source.types)
    for (part, key), kinds in sightings.items():
        name, steps = key, part == _LISTS
        if sequences:
            shared = (_CONTEXT, key) in sightings and (_LISTS, key) in sightings
            qualified = key + _SUFFIXES[part]
            asked = qualified in source.types or qualified in (selected or ())
            if shared and key in source.types:
                raise ValueError(
                    f"{key!r} is both a feature and a feature list. In schema=, name it "
                    f"{key + _CONTEXT_SUFFIX!r} or {key + _LISTS_SUFFIX!r}."
                )
            if shared or asked or key.endswith((_CONTEXT_SUFFIX, _LISTS_SUFFIX)):
                name = qualified
        type = columns.setdefault(name, _inferred_type(next(iter(kinds), _NO_KIND), steps=steps))
        if selected is None or name in selected:
            field = pa.field(name, type)
            for kind, (frame, offset) in kinds.items():
                if kind != _layout_of(field, sequences).kind:
                    damaged(_misfit(frame, offset, "kind", field, kind, steps))
    for name, type in source.types.items():
        if selected is None or name in selected:
            _layout_of(pa.field(name, type), sequences)
    return pa.schema(sorted(columns.items()))


def _survey(frames: Iterable[Frame], sequences: bool) -> _Sightings:
    sightings: _Sightings = {}
    refusal, sound = None, False
    for frame in frames:
        keys, faults, foreign = _tfrecord.survey(frame.data, sequences)
        for cause, offset, _, _ in faults:
            error = _bad_record(frame, offset, cause, sequences)
            damaged(error)
            if refusal is None and cause != "crc":
                refusal = error
        if foreign >= 0:
            refusal = refusal or _bad_record(frame, foreign, "malformed", sequences)
        place = replace(frame, data=frame.data[:0].copy())
        for part, key, first in keys:
            sound = True
            kinds = sightings.setdefault((part, key), {})
            for offset, kind in sorted((at, kind) for kind, at in enumerate(first) if kind):
                if offset >= 0:
                    kinds.setdefault(kind, (place, offset))
    if refusal and not sound:  # the payload option is wrong, and skipping would lose every row
        raise refusal
    return sightings


def _inferred_type(kind: int, *, steps: bool = False) -> pa.DataType:
    """The column type for a feature of this kind or, with `steps`, for a feature list.

    >>> print(_inferred_type(_FLOAT), _inferred_type(_NO_KIND))
    large_list<item: float> null
    """
    feature = pa.large_list(_VALUE_TYPES[kind]) if kind else pa.null()
    return pa.large_list(feature) if steps else feature


class _ExampleDecoder:
    """Decodes frames into one schema's columns. It can't be pickled."""

    def __init__(self, schema: pa.Schema, sequences: bool) -> None:
        self.schema, self._sequences = schema, sequences
        layouts = [_layout_of(field, sequences) for field in schema]
        fields = [f.with_type(layout.type) for f, layout in zip(schema, layouts, strict=True)]
        decoded = pa.schema(fields, schema.metadata)
        self._import = partial(pa.RecordBatch._import_from_c, schema=decoded)
        self._of_steps = [min(layout.levels[1:], default=1) < 0 for layout in layouts]
        columns = {name: index for index, name in enumerate(schema.names)}
        self._plan = _tfrecord.Plan(
            [(layout.kind, layout.text, layout.large, layout.levels) for layout in layouts],
            _routes(columns, _CONTEXT_SUFFIX) if sequences else columns,
            _routes(columns, _LISTS_SUFFIX) if sequences else None,
        )

    def decode(self, frame: Frame) -> tuple[pa.RecordBatch, bool]:
        """Give the rows, and whether they have a feature that the schema lacks."""
        try:
            batch, faults, unknown = self._plan.decode(frame.data, self._import)
        except OverflowError:
            cause = f"a chunk would decode to over {_tfrecord.MAX_BATCH_BYTES >> 30} GiB"
            remedy = "Select fewer features with columns=, or check the shapes in schema=."
            raise error_in(frame, 0, cause, remedy) from None
        for cause, offset, column, found in faults:
            if column < 0:
                damaged(_bad_record(frame, offset, cause, self._sequences))
            else:
                steps = cause != "only_steps" and (self._of_steps[column] or "steps" in cause)
                damaged(_misfit(frame, offset, cause, self.schema.field(column), found, steps))
        return batch, bool(unknown)


def _routes(columns: dict[str, int], suffix: str) -> dict[str, int]:
    """Map each key in one part of a SequenceExample to its column. A qualified name wins."""
    bare = {n: i for n, i in columns.items() if not n.endswith((_CONTEXT_SUFFIX, _LISTS_SUFFIX))}
    return bare | {n.removesuffix(suffix): i for n, i in columns.items() if n.endswith(suffix)}


@dataclass(frozen=True)
class _FeatureLayout:
    """How the kernel writes a column. If `type` isn't the one asked for, the caller casts it."""

    type: pa.DataType
    kind: int
    text: bool = False
    large: bool = False
    levels: tuple[int, ...] = ()  # outermost first: a fixed size, LIST or LARGE_LIST


def _layout_of(field: pa.Field, sequences: bool) -> _FeatureLayout:
    """Find the layout nearest to a column's type, or refuse a type that no feature has."""
    layout = _layout(field.type)
    # Only a feature's own length may vary, and that of a feature list around it.
    varying = 2 if sequences else 1
    if layout is None or 0 in layout.levels or min(layout.levels[varying:], default=1) < 0:
        raise ValueError(
            f"Column {field.name!r} can't be {spell(field.type)}. A feature is a number, bytes or "
            "a string, or a list or fixed shape of them. A list of those needs "
            'payload="sequence_example".'
        )
    return layout


def _layout(type: pa.DataType) -> _FeatureLayout | None:
    if isinstance(type, pa.BaseExtensionType):
        stored = _layout(type.storage_type)
        return replace(stored, type=type) if stored and stored.type == type.storage_type else stored
    if types.is_dictionary(type):
        return _layout(type.value_type)
    if not types.is_nested(type) and not types.is_fixed_size_list(type):
        return _value_layout(type)
    if not hasattr(type, "value_field") or types.is_map(type):
        return None
    inner = _layout(type.value_type)
    if inner is None:
        return None
    item = type.value_field.with_type(inner.type)
    if types.is_fixed_size_list(type):
        type, level = pa.list_(item, type.list_size), type.list_size
    elif types.is_list(type):
        type, level = pa.list_(item), LIST
    else:
        type, level = pa.large_list(item), LARGE_LIST
    return replace(inner, type=type, levels=(level, *inner.levels))


def _value_layout(type: pa.DataType) -> _FeatureLayout:
    if types.is_null(type):
        return _FeatureLayout(type, _NO_KIND)
    if types.is_floating(type) or types.is_decimal(type):
        return _FeatureLayout(pa.float32(), _FLOAT)
    if types.is_integer(type) or types.is_boolean(type) or types.is_temporal(type):
        return _FeatureLayout(pa.int64(), _INT64)
    if types.is_string(type) or types.is_binary(type):
        return _FeatureLayout(type, _BYTES, text=types.is_string(type))
    if types.is_large_string(type) or types.is_string_view(type):
        return _FeatureLayout(pa.large_string(), _BYTES, text=True, large=True)
    return _FeatureLayout(pa.large_binary(), _BYTES, large=True)


def _bad_record(frame: Frame, offset: int, fault: str, sequences: bool = False) -> ReadError:
    """Make the error for a fault that is no column's: "crc", "sequence" or "malformed"."""
    if fault == "crc":
        cause = "a record's payload doesn't match its CRC"
        remedy = 'Copy the file again, or pass on_error="skip".'
    elif fault == "sequence":
        cause = "a record is a SequenceExample, not an Example"
        remedy = 'Pass payload="sequence_example".'
    else:
        cause = f"a record isn't a tf.train.{'SequenceExample' if sequences else 'Example'}"
        remedy = 'Pass payload="bytes" to get the records as they are.'
    return error_in(frame, offset, cause, remedy)


def _misfit(
    frame: Frame, offset: int, cause: str, field: pa.Field, found: int, steps: bool
) -> ReadError:
    """Make the error for a feature that doesn't fit its column.

    `found` is the feature's kind or its count. `steps` says that it is known to be a feature list.
    """
    name, layout = field.name, _layout_of(field, True)
    if cause == "shared":
        remedy = f'Name the columns "{name}{_CONTEXT_SUFFIX}" and "{name}{_LISTS_SUFFIX}".'
        return error_in(frame, offset, f'"{name}" is both a feature and a feature list', remedy)
    kind = layout.kind
    if cause == "kind":
        what, kind = f"holds {_KIND_NAMES[found]} values", found
    elif cause == "count":
        what = f"has {found} value{'' if found == 1 else 's'}"
    elif cause == "steps":
        what = f"has {found} step{'' if found == 1 else 's'}"
    elif cause == "utf8":
        what, kind = "holds bytes that aren't UTF-8", _BYTES
    elif cause == "only_steps":
        what, kind = "is in the context", found
    else:
        what = "is a feature list"
    remedy = f'Pass schema={{"{name}": {spell(_inferred_type(kind, steps=steps))}}}'
    remedy += ", or leave it out of columns=." if cause == "kind" else "."
    cause = f'feature "{name}" {what}, but its column is {spell(field.type)}'
    return error_in(frame, offset, cause, remedy)
