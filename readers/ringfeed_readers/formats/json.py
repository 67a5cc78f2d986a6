"""The `jsonl` and `json` formats: an object for each row, and a column for each key.

The kernel parses lines. A JSON document is rewritten with a row on each line while it is read.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from .. import _json, _lines
from .._json import Cause, Seen, Stop
from ..errors import Doubt, ReadError, damaged, ignoring_damage, skipping
from ..framing import (
    LF,
    LineCut,
    cut_frames,
    error_in,
    line_at,
    line_frames,
    line_number,
    without_bom,
)
from ..io.file import File, needs_transcoding, open_utf8
from ..io.streams import Leftover, read_fully
from ..json_value import JSON_VALUE
from ..memory import Indices
from ..reader import CHUNK_BYTES, Frame, FramedReader, Source, Split
from ..schemas import refuse_new_columns, refuse_new_member, refuse_unrelated, spell_schema
from .common import DecoderCache, refused_rows
from .json_types import JsonMember, JsonPlan, has_untyped_member, infer_columns, infer_field

_GLANCE_BYTES = 16 << 10
_BARE = {b"ringfeed.rows": b"values"}  # marks a schema whose one column holds each line's value
_PROBES, _PROBE_BYTES = 32, 256 << 10
_SHOWN_BYTES = 60
_MANY_ITEMS = 100  # a list this long may hold a file's rows, and not just a part of one row
_HEAD_BYTES = 64 << 10  # the start of a file, which tells a document from JSON Lines
_PIECE_BYTES = 256 << 10  # a read is this small so that it is rewritten in the CPU's cache
_MEND = 'Mend the line, or pass on_error="skip".'
_DOCUMENT = 'If the file is one JSON document, or is indented, pass format="json".'
_ENCODING = "Pass the file's encoding=."
_TOO_DEEP = f"the JSON is nested over {_json.MAX_DEPTH} deep, which is the limit"
_STOPS = {
    Stop.SYNTAX: ("the JSON is invalid", "Mend it, or check format= and encoding=."),
    Stop.AFTER_ARRAY: (
        "more follows the array that the file starts with",
        'If it has an array on each line, pass format="jsonl".',
    ),
    Stop.TOO_DEEP: (_TOO_DEEP, "Check the file."),
    Stop.NOT_ARRAY: ("the value of {field} is not an array", "Check field=."),
    Stop.NO_FIELD: ("this is no object with the key {field}", "Check field=, or leave it out."),
    Stop.CUT: ("the file ends inside a JSON value", "Copy it again."),
}


class _LineFault(NamedTuple):
    """A line that the kernel left out. Offsets count from the frame's start."""

    cause: Cause
    line_index: int
    line_start: int
    at: int
    end: int  # where the value that starts at `at` ends, if there is a node
    node: int  # the plan's node, or -1 if the line is at fault whatever the schema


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
    field: str | None = None  # only documents can hold their rows under a key

    def __init__(self, source: Source, *, encoding: str = "utf-8") -> None:
        super().__init__(source)
        self.encoding, self._transcodes = encoding, needs_transcoding(encoding)
        self._plans: DecoderCache[JsonPlan] = DecoderCache(check_metadata=True)
        self._partly_sampled: list[File] = []
        self._typed_by_probes = False  # only `_check_format1` needs this

    def splits(self) -> list[Split]:
        return [Split.whole(file, divisible=self._is_divisible(file)) for file in self.source.files]

    def frames(self, split: Split) -> Iterator[Frame]:
        opening = partial(open_utf8, split.file, self.encoding) if self._transcodes else None
        return line_frames(split, LF, self.source.max_record_bytes, open_stream=opening)

    def infer(self, frames: Iterable[Frame]) -> pa.Schema:
        source, survey = self.source, _json.Survey(self.source.columns)
        path, rows, files = "", 0, len(source.sample_files())
        firsts: list[Frame] = []  # the frames with rows, while there may be only one in each file
        keys: dict[str, list[str]] = {}  # of each file's first rows
        for frame in map(without_bom, frames):
            path = frame.file.path
            if path not in keys:
                keys[path] = infer_columns(frame.data[:_GLANCE_BYTES]).names
            if not rows:  # the lines are bare values if the first frame of rows has no object
                starts = self.record_starts(frame)
                survey.bare = len(starts) > 0 and ord("{") not in frame.data[starts]
            for fault in map(_LineFault._make, survey.add(frame.data, source.skip_errors)):
                self._refuse(frame, fault, _bad_line(frame, fault))
            if rows <= files and (count := len(self.record_starts(frame))):
                rows += count
                firsts.append(frame)
        if survey.shape()[0] & Seen.UNWIELDY:
            cause = f"the rows have over {_json.MAX_COLUMNS:,} different keys, which is the limit"
            raise ReadError(path, cause, remedy="Pass columns=.")
        fields = self._fields(survey)
        # A declared key may be too rare for the sample to hold it.
        fields |= {name: pa.field(name, type) for name, type in source.types.items()}
        JsonPlan(pa.schema(source.types), source.types)  # refuses types that JSON can't fill
        schema = pa.schema(fields.values(), _BARE if survey.bare else None)
        if 0 < rows == files and not source.types and source.columns is None and not self.field:
            self._refuse_wrapped_rows(firsts, schema, bare=survey.bare)
        refuse_unrelated(keys, source)
        return schema

    def record_starts(self, frame: Frame) -> Indices:
        first = without_bom(frame).offset - frame.offset
        return np.frombuffer(_json.starts(frame.data[first:]), np.int64) + first

    def decode(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        frame, source = without_bom(frame), self.source
        bare = _BARE.items() <= (schema.metadata or {}).items()
        strict = source.skip_errors and not source.splitting.cleans_text
        make = partial(JsonPlan, schema, source.types, not source.takes_new_columns, bare, strict)
        plan = self._plans.get(schema, make, key=(strict, source.takes_new_columns))
        try:
            batch, faults, unknown, starts, lone_surrogates = plan.native.decode(
                frame.data, source.skip_errors, plan.import_batch
            )
        except _json.TooLarge:
            cause = "these lines are too long, or have too many absent values, for one batch"
            raise error_in(frame, 0, cause, "Pass columns=.") from None
        self._check_format1(frame.file, lone_surrogates)
        if plan.casts:  # before the faults, because the rows precede one that stops the parser
            batch = self._cast(batch, plan, frame, starts)
        for fault in map(_LineFault._make, faults):
            if fault.node < 0:
                self._refuse(frame, fault, _bad_line(frame, fault))
            else:
                member = plan.members[fault.node]
                is_new = pa.types.is_null(member.field.type) and not strict  # as a new key is
                self._refuse(frame, fault, _bad_value(frame, fault, member), is_damage=not is_new)
        for node, key in unknown:
            if not node:
                refuse_new_columns(infer_columns(frame.data), schema, frame.file)
                continue
            member = plan.members[node]
            column = member.column.name
            refuse_new_member(f"{member.name}.{key}", column, JSON_VALUE, frame.file, source)
        return batch

    def _may_wrap_rows(self, file: File, *, bare: bool) -> bool:
        return bare or _is_named_json(file)

    def _refuse_wrapped_rows(self, frames: list[Frame], schema: pa.Schema, *, bare: bool) -> None:
        """Refuse files of one row each, if a list in that row may hold their real rows."""
        file, lengths = frames[0].file, Counter[str]()
        if not self._may_wrap_rows(file, bare=bare):
            return
        is_alone = len(frames) == 1
        for batch in (self.decode(frame, schema) for frame in frames):
            for field, column in zip(schema, batch.columns, strict=True):
                if pa.types.is_list(field.type):
                    lengths[field.name] += len(column.values)
        names, columns = [], f"columns={json.dumps(schema.names, ensure_ascii=False)}"
        for name, length in lengths.most_common():
            holds_objects = _is_object(schema.field(name).type.value_type)
            is_long = length >= _MANY_ITEMS * len(frames)
            if (holds_objects and (is_alone or is_long)) or (is_alone and is_long and not bare):
                names.append(json.dumps(name, ensure_ascii=False))
        if names:
            options = 'format="json"' if bare else " or ".join(f"field={name}" for name in names)
            remedy = f"Pass {options} if the rows are in that list, or {columns} if not."
            raise Doubt(file.path, "the whole file is one row, which holds a list", remedy=remedy)
        is_keyed = bool(schema) and all(map(_is_object, schema.types))  # as pandas writes a table
        if is_alone and not bare and (is_keyed or any(map(_holds_rows, schema.types))):
            remedy = f"Write its rows as an array or as JSON Lines, or pass {columns} for one row."
            raise Doubt(file.path, "the whole file is one row of nested objects", remedy=remedy)

    def _is_divisible(self, file: File) -> bool:
        return file.is_seekable and not self._transcodes

    def _fields(self, survey: _json.Survey) -> dict[str, pa.Field]:
        """Infer the columns. Those that the files' starts leave untyped are sought further on."""
        source, (_, _, shapes) = self.source, survey.shape()
        fields = {name: infer_field(name, shape) for name, shape in shapes.items()}
        inferred = [name for name in source.columns or fields if name not in source.types]
        inferred = [name for name in inferred if name in fields]
        if untyped := [name for name in inferred if has_untyped_member(fields[name].type)]:
            for frame in self._probes():
                survey.add(frame.data, True)
            _, _, further = survey.shape()
            for name in untyped:
                field = infer_field(name, further[name])
                self._typed_by_probes |= field != fields[name]
                fields[name] = field
        return fields

    def _first_frames(self, file: File, share: int) -> list[Frame]:
        frames = super()._first_frames(file, share)
        end = frames[-1].offset + len(frames[-1].data) if frames else 0
        if end >= share and not (self._is_divisible(file) and end == file.size):
            self._partly_sampled.append(file)
        return frames

    def _probes(self) -> list[Frame]:
        """Read short runs of lines, evenly spread up to the ends of the files that can be cut."""
        sampled = set(self._partly_sampled)
        files = [f for f in self.source.files if f in sampled and self._is_divisible(f)]
        files = files[:: max(1, len(files) // _PROBES)]
        frames: list[Frame] = []
        for file in files:
            whole, places = Split.whole(file), max(1, _PROBES // len(files))
            for place in range(places):
                stop = whole.stop * (place + 1) // places
                probe = replace(whole, start=max(0, stop - _PROBE_BYTES), stop=stop)
                with ignoring_damage(), skipping(True):  # damage is met again in its turn
                    frames += self.frames(probe)
        return frames

    def _refuse(
        self, frame: Frame, fault: _LineFault, words: tuple[str, str], *, is_damage: bool = True
    ) -> None:
        error = self._error(frame, fault, *words)
        if not is_damage:
            raise Doubt(error.file, error.cause, error.offset, error.line, error.remedy)
        if not self.source.skip_errors:  # then the parser stopped at this line
            raise error
        damaged(error)

    def _error(self, frame: Frame, fault: _LineFault, cause: str, remedy: str) -> ReadError:
        line = line_number(frame, fault.line_index, recount=not self.source.skip_errors)
        return error_in(frame, fault.at, cause, remedy, line)

    def _cast(
        self, batch: pa.RecordBatch, plan: JsonPlan, frame: Frame, starts: bytes
    ) -> pa.RecordBatch:
        """Cast to the declared types that JSON lacks, and refuse the rows that can't take them."""
        try:
            return plan.in_schema(batch)
        except pa.ArrowInvalid:
            refused: dict[int, int] = {}
            for index, type in plan.casts.items():
                for row in refused_rows(batch.column(index), partial(_cast_to, type)):
                    refused.setdefault(row, index)
                    if not self.source.skip_errors:
                        break
        for row, index in sorted(refused.items()):
            at = int(np.frombuffer(starts, np.uint32)[row])
            fault = _LineFault(Cause.MISFIT, _lines.count(frame.data[:at], LF), at, at, at, -1)
            self._refuse(frame, fault, _bad_cast(plan.schema[index], batch[index][row : row + 1]))
        return plan.in_schema(batch.take(np.delete(np.arange(len(batch)), list(refused))))

    def _check_format1(self, file: File, lone_surrogates: int) -> None:
        """Refuse a state of format 1 where the release that saved it skipped other rows."""
        if self._typed_by_probes:
            self.source.note_correction(file, "a column is null at the files' starts")
        if lone_surrogates:
            self.source.note_correction(file, "a string has half of a surrogate pair")


class JsonFormat(JsonlFormat):
    """A row for each item of a file's array, or of the one under `field`, or for each object.

    >>> import ringfeed
    >>> _ = (tmp_path / "a.json").write_text('{"version": 1, "data": [{"q": "a"}, {"q": "b"}]}')
    >>> ringfeed.read(tmp_path / "a.json", field="data").head().to_pydict()
    {'q': ['a', 'b']}
    """

    suffixes = (".json",)

    def __init__(
        self, source: Source, *, field: str | None = None, encoding: str = "utf-8"
    ) -> None:
        super().__init__(source, encoding=encoding)
        if not isinstance(field, str | None):
            raise ValueError(f"field must be a key of the document, not {field!r}.")
        self.field = field

    def frames(self, split: Split) -> Iterator[Frame]:
        limit = self.source.max_record_bytes
        open_stream = partial(_AsLines, split.file, self.field, self.encoding)
        return cut_frames(split, LineCut(LF, limit), limit, open_stream=open_stream)

    def _is_divisible(self, file: File) -> bool:
        return False

    def _may_wrap_rows(self, file: File, *, bare: bool) -> bool:
        return _head(file, self.encoding).startswith("{")

    def _first_frames(self, file: File, share: int) -> list[Frame]:
        """Count the file's share of the sample from its first row, which may lie far into it."""
        split = replace(Split.whole(file), chunk_bytes=min(share, CHUNK_BYTES))
        frames, size = [], 0
        with skipping(self.source.skip_errors):
            for frame in self.frames(split):
                if size or len(self.record_starts(frame)):
                    frames.append(frame)
                    size += len(frame.data)
                if size >= share:
                    break
        return frames

    def _error(self, frame: Frame, fault: _LineFault, cause: str, remedy: str) -> ReadError:
        """Number the line by reading the file, because a frame's lines aren't the file's."""
        cause, remedy = (text.replace("the line", "the row") for text in (cause, remedy))
        recount = not self.source.skip_errors and not self._transcodes
        line = line_at(frame.file, frame.offset + fault.at) if recount else None
        return error_in(frame, fault.at, cause, remedy, line)


class _AsLines:
    """A `Stream` of a file's rows, each on a line. The rows before damage precede its error."""

    def __init__(self, file: File, field: str | None, encoding: str) -> None:
        self._file, self._field, self._offset = file, field, 0
        spellings = [] if field is None else [field, json.dumps(field)[1:-1]]
        self._documents = _json.Documents(spellings)
        self._ready = Leftover()
        self._stream = open_utf8(file, encoding)

    def readinto(self, buffer: Any, /) -> int:
        documents = self._documents
        if self._ready:
            return self._ready.move_to(buffer)
        if documents.stop is Stop.FINE:
            room = np.frombuffer(buffer, np.uint8)[:_PIECE_BYTES]
            if count := self._stream.readinto(room):
                count = documents.rewrite(room[:count])
                self._offset += count
            else:
                documents.finish()
            if count and (crowded := documents.crowded):
                self._ready = Leftover(np.insert(room[:count], crowded, LF).data)
                return self._ready.move_to(buffer)
            if count or documents.stop is Stop.FINE:
                return count
        cause, remedy = _STOPS[documents.stop]
        cause = cause.format(field=json.dumps(self._field))
        raise ReadError(self._file.path, cause, self._offset, remedy=remedy)

    def close(self) -> None:
        self._stream.close()


def holds_documents(source: Source, encoding: str) -> bool:
    """Whether a sampled file named `.json` isn't JSON Lines. Only one remote file is read."""
    files = [file for file in source.sample_files() if _is_named_json(file)]
    files = files[:1] + [file for file in files[1:] if not file.is_remote]
    return any(_starts_document(_head(file, encoding)) for file in files)


def _is_object(type: pa.DataType) -> bool:
    return bool(pa.types.is_struct(type) or type == JSON_VALUE)


def _holds_rows(type: pa.DataType) -> bool:
    """Whether there is a list of objects at any depth."""
    if pa.types.is_list(type):
        return _is_object(type.value_type)
    return pa.types.is_struct(type) and any(_holds_rows(field.type) for field in type)


def _is_named_json(file: File) -> bool:
    return "json" in file.path.rpartition("/")[2].lower().split(".")[1:]


def _head(file: File, encoding: str) -> str:
    head, count = bytearray(_HEAD_BYTES), 0
    with ignoring_damage(), closing(open_utf8(file, encoding)) as stream:
        count = read_fully(stream, head)
    return head[:count].decode("utf-8-sig", errors="replace").lstrip()


def _starts_document(text: str) -> bool:
    r"""Whether a file starts as a document. JSON Lines whose first line is broken don't.

    >>> [_starts_document(text) for text in ['{\n "a": [', '{"a": 1}\n', '{"a": 1\n{"a": 2}']]
    [True, False, False]
    """
    if not text.startswith("{"):
        return text.startswith("[")
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        starts_row = error.colno == 1 and text[error.pos : error.pos + 1] in ("{", "")
        return error.lineno > 1 and not starts_row
    except (RecursionError, ValueError):
        return False
    return "\n" in text[:end] or text[end:].lstrip(" \t").startswith("{")


def _cast_to(type: pa.DataType, array: pa.Array) -> pa.Array | None:
    with suppress(pa.ArrowInvalid):  # the copy keeps a slice's cast from seeing its neighbours
        return pa.concat_arrays([array]).cast(type)
    return None


def _bad_line(frame: Frame, fault: _LineFault) -> tuple[str, str]:
    """Give the cause and the remedy for a line that no schema could take."""
    end = _lines.find(frame.data, LF, fault.at)
    rest = _shown(frame.data[fault.at : end][: _SHOWN_BYTES + 1].tobytes())
    head = frame.data[fault.line_start : end][:_SHOWN_BYTES].tobytes().strip()
    if fault.cause is Cause.NOT_UTF8:
        return f"the text is not UTF-8 at byte 0x{frame.data[fault.at]:02x}", _ENCODING
    if b"\0" in head[:2]:
        return "the text is not UTF-8, and may be UTF-16", _ENCODING
    if fault.cause is Cause.TOO_DEEP:
        return _TOO_DEEP, _MEND
    if fault.cause is Cause.NOT_OBJECT:
        remedy = f"{_MEND} {_DOCUMENT}" if head == b"[" else _MEND
        return f"the row is not a JSON object, as others are: {rest}", remedy
    if fault.cause is Cause.UNFINISHED:
        cause = "the line ends inside a value, so it is cut short or indented"
        return cause, f"{_MEND} {_DOCUMENT}"
    if frame.data[fault.at - 1 : fault.at + 1].tobytes() == b"\r{":
        return "lines end in CR alone", "Convert the file to LF or CRLF."
    cause = f"the JSON is invalid at byte {fault.at - fault.line_start + 1}: {rest}"
    return cause, f"Check format=. {_MEND}"


def _bad_value(frame: Frame, fault: _LineFault, member: JsonMember) -> tuple[str, str]:
    """Give the cause and the remedy for a value that its column can't take."""
    value = frame.data[fault.at : fault.end].tobytes()
    subject = "has items of" if member.name == member.column.name and member.path else "is"
    cause = f'column "{member.name}" {subject} {member.field.type}, but holds {_shown(value)}'
    return cause, f"Pass {spell_schema({member.column.name: member.column_type_for(value)})}."


def _bad_cast(column: pa.Field, value: pa.Array) -> tuple[str, str]:
    """Give the cause and the remedy for a parsed value that Arrow can't cast to its column."""
    shown = _shown(repr(value[0].as_py()).encode())
    cause = f'column "{column.name}" is {column.type}, but holds {shown}'
    wider = pa.string() if value.type == pa.string() else JSON_VALUE
    return cause, f"Pass {spell_schema({column.name: wider})}."


def _shown(text: bytes) -> str:
    shown = text[:_SHOWN_BYTES].decode(errors="ignore").rstrip()
    return shown + "…" if len(text) > _SHOWN_BYTES else shown
