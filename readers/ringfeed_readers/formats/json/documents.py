"""The `json` format: documents, which are rewritten as lines while they are read."""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ... import _json
from ..._json import Stop
from ...errors import ReadError, ignoring_damage, skipping
from ...framing import LF, LineCut, cut_frames, error_in, line_at
from ...io.file import File, open_utf8
from ...io.streams import Leftover, read_fully
from ...reader import CHUNK_BYTES, Frame, Source, Split
from .reader import TOO_DEEP, JsonlFormat, LineFault

_HEAD_BYTES = 64 << 10
_PIECE_BYTES = 256 << 10  # a read is this small so that it is rewritten in the CPU's cache
_STOPS = {
    Stop.SYNTAX: ("the JSON is invalid", "Mend it, or check format= and encoding=."),
    Stop.AFTER_ARRAY: (
        "more follows the array that the file starts with",
        'If it has an array on each line, pass format="jsonl".',
    ),
    Stop.TOO_DEEP: (TOO_DEEP, "Check the file."),
    Stop.NOT_ARRAY: ("the value of {field} is not an array", "Check field=."),
    Stop.NO_FIELD: ("this is no object with the key {field}", "Check field=, or leave it out."),
    Stop.CUT: ("the file ends inside a JSON value", "Copy it again."),
}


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

    def _may_wrap_rows(self) -> bool:
        return self.field is None and super()._may_wrap_rows()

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
                    self._partly_sampled.append(file)
                    break
        return frames

    def _error(self, frame: Frame, fault: LineFault, cause: str, remedy: str) -> ReadError:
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
    for file in files[:1] + [file for file in files[1:] if not file.is_remote]:
        head, count = bytearray(_HEAD_BYTES), 0
        with ignoring_damage(), closing(open_utf8(file, encoding)) as stream:
            count = read_fully(stream, head)
        if _starts_document(head[:count].decode("utf-8-sig", errors="replace").lstrip()):
            return True
    return False


def _is_named_json(file: File) -> bool:
    return "json" in file.path.rpartition("/")[2].lower().split(".")[1:]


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
