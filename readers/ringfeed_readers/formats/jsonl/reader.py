"""JSON Lines: an object on each line, and a column for each key."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ... import _json, _lines
from ...errors import ReadError, damaged, ignoring_damage, skipping
from ...files.file import File
from ...files.transcoding import needs_transcoding, open_utf8
from ...framing.lines import LF, line_frames, without_bom
from ...framing.located import LocatingReader
from ...indexed import Indices
from ...reader import Frame, Source, Split
from ...schemas.json.plan import Plan
from ...schemas.json.types import infer_field
from ..common import DecoderCache, refused_rows
from .doubts import has_untyped_place, warn_of_types, warn_of_wrapped_rows
from .errors import Fault, bad_cast, bad_line, bad_value, locate

# On a schema whose one column holds each line's value.
_BARE = {b"ringfeed.rows": b"values"}
_PROBES, _PROBE_BYTES = 32, 256 << 10


class JsonlFormat(LocatingReader):
    r"""A row for each line that isn't blank, with the values that Python's `json` gives.

    >>> from ringfeed_readers import File
    >>> text = b'{"x": 1, "tags": ["a"]}\n\n{"x": 2.5}\n'
    >>> frame = Frame(File("a.jsonl", len(text)), 0, np.frombuffer(text, np.uint8))
    >>> reader = JsonlFormat(Source(()))
    >>> reader.decode(frame, reader.infer([frame])).to_pydict()
    {'x': [1.0, 2.5], 'tags': [['a'], None]}
    """

    suffixes: ClassVar[tuple[str, ...]] = (".jsonl", ".ndjson", ".json")

    def __init__(self, source: Source, *, encoding: str = "utf-8") -> None:
        super().__init__(source)
        self.encoding, self._transcodes = encoding, needs_transcoding(encoding)
        # A field's metadata says whether it holds JSON text.
        self._plans: DecoderCache[Plan] = DecoderCache(check_metadata=True)
        self._partly_sampled: list[File] = []
        self._typed_by_probes = False

    def splits(self) -> list[Split]:
        return [Split.whole(file, divisible=self._is_divisible(file)) for file in self.source.files]

    def frames(self, split: Split) -> Iterator[Frame]:
        opening = partial(open_utf8, split.file, self.encoding) if self._transcodes else None
        return line_frames(split, LF, self.source.max_record_bytes, open_stream=opening)

    def infer(self, frames: Iterable[Frame]) -> pa.Schema:
        source, survey = self.source, _json.Survey(self.source.columns)
        path, is_first, rows = "", True, 0
        files = len(source.sample_files())
        for frame in map(without_bom, frames):
            path = frame.file.path
            if is_first and (bare := _holds_bare_values(frame)) is not None:
                survey.bare, is_first = bare, False
            for fault in map(Fault._make, survey.add(frame.data, source.skip_errors)):
                self._refuse(frame, fault, bad_line(frame, fault))
            if rows <= files:
                rows += len(self.starts(frame))
        if survey.shape()[0] & _json.Seen.UNWIELDY:
            cause = f"the rows have over {_json.MAX_COLUMNS:,} different keys, which is the limit"
            raise ReadError(path, cause, remedy="Pass columns=.")
        fields = self._fields(survey)
        if rows == files and not self._partly_sampled and self._may_wrap_rows():
            warn_of_wrapped_rows([*fields.values()], bare=survey.bare)
        # A declared key may be too rare for the sample to hold it.
        fields |= {name: pa.field(name, type) for name, type in source.types.items()}
        Plan(pa.schema(source.types), source.types, False)  # refuses types that JSON can't fill
        return pa.schema(fields.values(), _BARE if survey.bare else None)

    def _is_divisible(self, file: File) -> bool:
        return file.is_seekable and not self._transcodes

    def _may_wrap_rows(self) -> bool:
        return not self.source.types and self.source.columns is None

    def _fields(self, survey: _json.Survey) -> dict[str, pa.Field]:
        """The inferred columns. Those that the files' starts don't type are sought further on."""
        source, (_, _, shapes) = self.source, survey.shape()
        fields = {name: infer_field(name, shape) for name, shape in shapes.items()}
        inferred = [name for name in source.columns or fields if name not in source.types]
        inferred = [name for name in inferred if name in fields]
        if untyped := [name for name in inferred if has_untyped_place(fields[name].type)]:
            for frame in self._probes():
                survey.add(frame.data, True)
            _, _, further = survey.shape()
            for name in untyped:
                field = infer_field(name, further[name])
                self._typed_by_probes |= field != fields[name]
                fields[name], shapes[name] = field, further[name]
        is_whole = not self._partly_sampled and len(source.sample_files()) == sum(
            file.size != 0 for file in source.files
        )
        warn_of_types([(fields[name], shapes[name]) for name in inferred], is_whole=is_whole)
        return fields

    def _first_frames(self, file: File, share: int) -> list[Frame]:
        frames = super()._first_frames(file, share)
        end = frames[-1].offset + len(frames[-1].data) if frames else 0
        if end >= share and not (self._is_divisible(file) and end == file.size):
            self._partly_sampled.append(file)
        return frames

    def _probes(self) -> list[Frame]:
        """Short runs of lines, evenly spread up to the ends of the files that can be cut."""
        sampled = set(self._partly_sampled)
        files = [f for f in self.source.files if f in sampled and self._is_divisible(f)]
        files = files[:: max(1, len(files) // _PROBES)]
        frames: list[Frame] = []
        for file in files:
            whole, places = Split.whole(file), max(1, _PROBES // len(files))
            for place in range(places):
                stop = whole.stop * (place + 1) // places
                with ignoring_damage(), skipping(True):  # it is met again in its turn
                    frames += self.frames(
                        replace(whole, start=max(0, stop - _PROBE_BYTES), stop=stop)
                    )
        return frames

    def starts(self, frame: Frame) -> Indices:
        first = without_bom(frame).offset - frame.offset
        return np.frombuffer(_json.starts(frame.data[first:]), np.int64) + first

    def decode(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        frame, plan = without_bom(frame), self._plan_for(schema)
        try:
            batch, faults, unknown, starts, lone_surrogates = plan.native.decode(
                frame.data, self.source.skip_errors, plan.import_batch
            )
        except _json.TooLarge:
            cause = "these lines are too long, or have too many absent values, for one batch"
            raise ReadError(frame.file.path, cause, frame.offset, remedy="Pass columns=.") from None
        if self._typed_by_probes:
            self.source.note_correction(frame.file, "a column is null at the files' starts")
        if lone_surrogates:
            self.source.note_correction(frame.file, "a string has half of a surrogate pair")
            warnings.warn(
                "A JSON string has half of a surrogate pair, as a cut emoji does. UTF-8 can't hold "
                "that, so U+FFFD stands in its place. pa.json_() in schema= keeps it as written.",
                stacklevel=1,
            )
        if plan.casts:  # first, because its rows lie before a fault that stopped the parser
            batch = self._cast(batch, plan, frame, np.frombuffer(starts, np.uint32))
        for fault in map(Fault._make, faults):
            if fault.node < 0:
                self._refuse(frame, fault, bad_line(frame, fault))
            else:
                place = plan.places[fault.node]
                self._refuse(frame, fault, bad_value(frame, fault, place, schema[place.path[0]]))
        for node, key in unknown:
            name = f"{plan.places[node].name}.{key}" if node else key
            warnings.warn(  # the text names no file, so that it can be shown once
                f"Key {name!r} is left out: the schema was settled without it. "
                "Name it in schema= to read it.",
                stacklevel=1,
            )
        return batch

    def _plan_for(self, schema: pa.Schema) -> Plan:
        def make() -> Plan:
            bare = _BARE.items() <= (schema.metadata or {}).items()
            return Plan(schema, self.source.types, self.source.columns is not None, bare)

        return self._plans.get(schema, make)

    def _refuse(self, frame: Frame, fault: Fault, words: tuple[str, str]) -> None:
        if not self.source.skip_errors:  # then the parser stopped at this line
            raise locate(frame, fault, words, recount=True)
        damaged(locate(frame, fault, words, recount=False))

    def _cast(self, batch: pa.RecordBatch, plan: Plan, frame: Frame, starts: Any) -> pa.RecordBatch:
        """The batch in the declared types that JSON lacks, less the rows that can't take them."""
        try:
            return plan.in_schema(batch)
        except pa.ArrowInvalid:
            refused: dict[int, int] = {}
            for index, type in plan.casts.items():
                for row in refused_rows(batch.column(index), partial(_casts_to, type)):
                    refused.setdefault(row, index)
                    if not self.source.skip_errors:
                        break
        for row, index in sorted(refused.items()):
            at = int(starts[row])
            fault = Fault(_json.Cause.MISFIT, _lines.count(frame.data[:at], LF), at, at, at, -1)
            self._refuse(frame, fault, bad_cast(plan.schema[index], batch[index][row : row + 1]))
        return plan.in_schema(batch.take(np.delete(np.arange(len(batch)), list(refused))))


def _holds_bare_values(frame: Frame) -> bool | None:
    """Whether none of its lines is an object. None if it is blank."""
    starts = np.frombuffer(_json.starts(frame.data), np.int64)
    if not len(starts):
        return None
    return not (frame.data[starts] == ord("{")).any()


def _casts_to(type: pa.DataType, array: pa.Array) -> bool:
    try:
        pa.concat_arrays([array]).cast(type)  # a copy, or a slice's cast could see its neighbours
    except pa.ArrowInvalid:
        return False
    return True
