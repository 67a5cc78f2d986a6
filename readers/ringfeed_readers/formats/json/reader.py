"""JSON Lines: an object on each line, and a column for each key."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from ... import _json, _lines
from ..._json import Cause, Seen
from ...arrays import Indices
from ...errors import ReadError, damaged, ignoring_damage, printable, skipping
from ...io.file import File
from ...io.transcoding import needs_transcoding, open_utf8
from ...reader import Frame, FramedReader, Source, Split
from ..common import DecoderCache, refused_rows
from ..json_types import Place, Plan, infer_field, is_json_text, spell_with, suggest
from ..line_frames import LF, line_frames, line_number, without_bom

# Words for the lines that the JSON parser refuses.

_SHOWN_BYTES = 60
_MEND = 'Mend the line, or pass on_error="skip".'
_DOCUMENT = 'If the file is one JSON document, or is indented, pass format="json".'
_ENCODING = "Pass the file's encoding=."
TOO_DEEP = f"the JSON is nested over {_json.MAX_DEPTH} deep, which is the limit"


class Fault(NamedTuple):
    """A line that was left out. Offsets count from the frame's start."""

    cause: Cause
    line_index: int
    line_start: int
    at: int
    end: int  # of the value at `at`, if there is a node
    node: int  # of the plan, or -1 if the line is at fault whatever the schema


def locate(frame: Frame, fault: Fault, words: tuple[str, str], *, recount: bool) -> ReadError:
    """The error for a cause and a remedy. Only with `recount` is the file read again for a line."""
    line = None
    if frame.line is not None:
        line = frame.line + fault.line_index
    elif recount:
        line = line_number(frame, fault.line_start)
    cause, remedy = words
    return ReadError(frame.file.path, cause, frame.offset + fault.at, line, remedy)


def bad_line(frame: Frame, fault: Fault) -> tuple[str, str]:
    """The cause and the remedy for a line that no schema could take."""
    end = _lines.find(frame.data, LF, fault.at)
    rest = _shown(frame.data[fault.at : end][: _SHOWN_BYTES + 1].tobytes())
    head = frame.data[fault.line_start : end][:_SHOWN_BYTES].tobytes().strip()
    if fault.cause is Cause.NOT_UTF8:
        return f"the text is not UTF-8 at byte 0x{frame.data[fault.at]:02x}", _ENCODING
    if b"\0" in head[:2]:
        return "the text is not UTF-8, and may be UTF-16", _ENCODING
    if fault.cause is Cause.TOO_DEEP:
        return TOO_DEEP, _MEND
    if fault.cause is Cause.NOT_OBJECT:
        remedy = f"{_MEND} {_DOCUMENT}" if head == b"[" else _MEND
        return f"the row is not a JSON object, as others are: {rest}", remedy
    if fault.cause is Cause.UNFINISHED:
        return (
            "the line ends inside a value, so it is cut short or indented",
            f"{_MEND} {_DOCUMENT}",
        )
    if frame.data[fault.at - 1 : fault.at + 1].tobytes() == b"\r{":
        return "lines end in CR alone", "Convert the file to LF or CRLF."
    return (
        f"the JSON is invalid at byte {fault.at - fault.line_start + 1}: {rest}",
        f"Check format=. {_MEND}",
    )


def bad_value(frame: Frame, fault: Fault, place: Place, column: pa.Field) -> tuple[str, str]:
    """The cause and the remedy for a value that its column can't take."""
    value = frame.data[fault.at : fault.end].tobytes()
    subject = "has items of" if place.name == column.name and len(place.path) > 1 else "is"
    cause = f'column "{place.name}" {subject} {place.type}, but holds {_shown(value)}'
    return cause, f'Pass schema={{"{column.name}": {suggest(column, place.path[1:], value)}}}.'


def bad_cast(column: pa.Field, value: pa.Array) -> tuple[str, str]:
    """The cause and the remedy for one parsed value that Arrow can't give its declared type."""
    shown = _shown(repr(value[0].as_py()).encode())
    cause = f'column "{column.name}" is {column.type}, but holds {shown}'
    wider = "pa.string()" if value.type == pa.string() else "pa.json_()"
    return cause, f'Pass schema={{"{column.name}": {wider}}}.'


def _shown(text: bytes) -> str:
    shown = text[:_SHOWN_BYTES].decode(errors="ignore").rstrip()
    return shown + "…" if len(text) > _SHOWN_BYTES else shown


# Warnings about a sample whose inferred types are true to it, and may still surprise.

Shape = tuple[int, "Shape | None", dict[str, "Shape"]]


class _Place(NamedTuple):
    column: pa.Field
    name: str
    path: tuple[int, ...]  # of child indices, below the column
    field: pa.Field
    seen: int

    def declared_as(self, type: pa.DataType) -> str:
        return f'schema={{"{self.column.name}": {spell_with(self.column, self.path, type)}}}'


def has_untyped_place(type: pa.DataType) -> bool:
    """Whether somewhere in it, the sample held only nulls or empty lists."""
    children = (type.field(index).type for index in range(type.num_fields))
    return pa.types.is_null(type) or any(map(has_untyped_place, children))


def warn_of_types(columns: list[tuple[pa.Field, Shape]], *, is_whole: bool) -> None:
    """One warning for each kind of doubt. `is_whole` says that the sample was all the data."""
    places = [
        place
        for column, shape in columns
        for place in _places(_Place(column, column.name, (), column, shape[0]), shape)
    ]
    if mixed := [p for p in places if is_json_text(p.field) and p.seen & Seen.STRING]:
        _warn(
            mixed,
            "holds strings beside other values, so it is JSON text and its strings keep their "
            f"quotes. Pass {mixed[0].declared_as(pa.string())} to drop them, or "
            f"{mixed[0].declared_as(pa.json_())} to keep them",
        )
    if apart := [p for p in places if pa.types.is_struct(p.field.type) and p.seen & Seen.DISJOINT]:
        _warn(
            apart,
            "holds objects that share no keys, so each gains the others' keys as nulls. Pass "
            f"{apart[0].declared_as(pa.json_())} to keep them as they are",
        )
    if not is_whole and (empty := [p for p in places if pa.types.is_null(p.field.type)]):
        _warn(
            empty,
            "is null or empty throughout the sample, so a later value would be an error. Give it "
            f"a type, as in {empty[0].declared_as(pa.string())}, or leave it out of columns=",
        )


def warn_of_wrapped_rows(columns: list[pa.Field], *, bare: bool) -> None:
    """For files of one row each."""
    names = [
        column.name
        for column in columns
        if pa.types.is_list(column.type) and pa.types.is_struct(column.type.value_type)
    ]
    if names:
        option = 'format="json"' if bare else f'field="{names[0]}"'
        text = f'Each file is one row, whose "{names[0]}" is a list of objects'
        warnings.warn(printable(f"{text}. If those are the rows, pass {option}."), stacklevel=2)


def _places(place: _Place, shape: Shape) -> Iterator[_Place]:
    yield place
    type, (_, item, members) = place.field.type, shape
    for index in range(type.num_fields):
        child = type.field(index)
        name, inner = place.name, item
        if pa.types.is_struct(type):
            name, inner = f"{name}.{child.name}", members[child.name]
        assert inner
        yield from _places(_Place(place.column, name, (*place.path, index), child, inner[0]), inner)


def _warn(places: list[_Place], text: str) -> None:
    first, *others = (f'"{place.name}"' for place in places)
    more = f" The same goes for {', '.join(others[:8])}." if others else ""
    warnings.warn(printable(f"Column {first} {text}.{more}"), stacklevel=3)


# On a schema whose one column holds each line's value.
_BARE = {b"ringfeed.rows": b"values"}
_PROBES, _PROBE_BYTES = 32, 256 << 10


class JsonlFormat(FramedReader):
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
                rows += len(self.record_starts(frame))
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

    def record_starts(self, frame: Frame) -> Indices:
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
