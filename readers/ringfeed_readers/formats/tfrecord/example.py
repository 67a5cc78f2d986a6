"""Examples and SequenceExamples as Arrow columns: the schema of a sample, and a decoder for it."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa

from ... import _tfrecord
from ...errors import ReadError, damaged
from ...reader import Frame, Source
from .errors import CONTEXT_SUFFIX, LISTS_SUFFIX, bad_record, misfit
from .types import NO_KIND, inferred_type, layout_of

_CONTEXT, _LISTS = 1, 2  # numbered as in a SequenceExample
_SUFFIXES = {_CONTEXT: CONTEXT_SUFFIX, _LISTS: LISTS_SUFFIX}
_MAX_WARNINGS = 100

# By part and key, each kind in order of appearance, with the place of its first record.
_Sightings = dict[tuple[int, str], dict[int, tuple[Frame, int]]]


def infer_schema(frames: Iterable[Frame], source: Source, sequences: bool) -> pa.Schema:
    """A column for each feature in the frames or in `source.types`, sorted by name."""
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
                    f"{key + CONTEXT_SUFFIX!r} or {key + LISTS_SUFFIX!r}."
                )
            if shared or asked or key.endswith((CONTEXT_SUFFIX, LISTS_SUFFIX)):
                name = qualified
        type = columns.setdefault(name, inferred_type(next(iter(kinds), NO_KIND), steps=steps))
        if selected is None or name in selected:
            field = pa.field(name, type)
            for kind, (frame, offset) in kinds.items():
                if kind != layout_of(field, sequences).kind:
                    damaged(misfit(frame, offset, "kind", field, kind, steps))
    for name, type in source.types.items():
        if selected is None or name in selected:
            layout_of(pa.field(name, type), sequences)
    return pa.schema(sorted(columns.items()))


def _survey(frames: Iterable[Frame], sequences: bool) -> _Sightings:
    sightings: _Sightings = {}
    refusal, sound = None, False
    for frame in frames:
        keys, faults, foreign = _tfrecord.survey(frame.data, sequences)
        for cause, offset, _, _ in faults:
            error = bad_record(frame, offset, cause, sequences)
            damaged(error)
            if refusal is None and cause != "crc":
                refusal = error
        if foreign >= 0:
            refusal = refusal or bad_record(frame, foreign, "malformed", sequences)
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


class Decoder:
    """Decodes frames into one schema's columns. It can't be pickled."""

    def __init__(self, schema: pa.Schema, sequences: bool, *, warn: bool) -> None:
        self.schema, self._sequences, self._warn = schema, sequences, warn
        self._warned: set[str] = set()
        layouts = [layout_of(field, sequences) for field in schema]
        fields = [f.with_type(layout.type) for f, layout in zip(schema, layouts, strict=True)]
        self._decoded = pa.schema(fields, schema.metadata)
        self._of_steps = [min(layout.levels[1:], default=1) < 0 for layout in layouts]
        columns = {name: index for index, name in enumerate(schema.names)}
        self._plan = _tfrecord.Plan(
            [(layout.kind, layout.text, layout.large, layout.levels) for layout in layouts],
            _routes(columns, CONTEXT_SUFFIX) if sequences else columns,
            _routes(columns, LISTS_SUFFIX) if sequences else None,
        )

    def decode(self, frame: Frame) -> pa.RecordBatch:
        """The frame's rows, less those that `damaged` lets it leave out."""
        try:
            batch, faults, unknown = self._plan.decode(frame.data, self._import)
        except OverflowError:
            cause = f"a chunk would decode to over {_tfrecord.MAX_BATCH_BYTES >> 30} GiB"
            remedy = "Select fewer features with columns=, or check the shapes in schema=."
            raise ReadError(frame.file.path, cause, frame.offset, remedy=remedy) from None
        for cause, offset, column, found in faults:
            if column < 0:
                damaged(bad_record(frame, offset, cause, self._sequences))
            else:
                steps = cause != "only_steps" and (self._of_steps[column] or "steps" in cause)
                damaged(misfit(frame, offset, cause, self.schema.field(column), found, steps))
        if self._warn:
            self._warn_of(unknown)
        return batch

    def _warn_of(self, unknown: Iterable[str]) -> None:
        for key in unknown:
            if key not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(key)
                warnings.warn(  # the text names no file, so that it can be shown once
                    f"Feature {key!r} is left out: the schema was settled without it. "
                    "Name it in schema= to read it.",
                    stacklevel=1,
                )

    def _import(self, address: int) -> pa.RecordBatch:
        return pa.RecordBatch._import_from_c(address, self._decoded)


def _routes(columns: dict[str, int], suffix: str) -> dict[str, int]:
    """The column of each key in one part of a SequenceExample. A qualified name wins."""
    bare = {n: i for n, i in columns.items() if not n.endswith((CONTEXT_SUFFIX, LISTS_SUFFIX))}
    return bare | {n.removesuffix(suffix): i for n, i in columns.items() if n.endswith(suffix)}
