"""Words for the lines that the JSON parser refuses."""

from typing import NamedTuple

import pyarrow as pa

from ... import _json, _lines
from ..._json import Cause
from ...errors import ReadError
from ...framing.lines import LF, line_number
from ...reader import Frame
from .plan import Place
from .types import suggest

_SHOWN_BYTES = 60
_MEND = 'Mend the line, or pass on_error="skip".'
_CONVERT = "JSON Lines has one whole object on each line: convert the file with `jq -c {}`."
_ENCODING = 'Convert the file to UTF-8, or read it with format="lines" and its encoding=.'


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
    if b"\0" in head[:2] and head.strip(b"\0").startswith(b"{"):
        return "the text is not UTF-8, and may be UTF-16", _ENCODING
    if fault.cause is Cause.TOO_DEEP:
        return f"the JSON is nested over {_json.MAX_DEPTH} deep, which is the limit", _MEND
    if fault.cause is Cause.SURROGATE:
        return f"a key has half of a surrogate pair, which UTF-8 can't hold: {rest}", _MEND
    if fault.cause is Cause.NOT_OBJECT and head.startswith(b"["):
        return "this is a JSON array, not an object", _CONVERT.format("'.[]'")
    if fault.cause is Cause.NOT_OBJECT:
        return f"the line is not a JSON object: {rest}", f"Check format=. {_MEND}"
    if fault.cause is Cause.UNFINISHED:
        cause = "the line ends inside an object, so it is cut short or pretty-printed"
        return cause, f"{_MEND} {_CONVERT.format('.')}"
    if frame.data[fault.at - 1 : fault.at + 1].tobytes() == b"\r{":
        return "lines end in CR alone", "Convert the file to LF or CRLF."
    return f"the JSON is invalid at byte {fault.at - fault.line_start + 1}: {rest}", _MEND


def bad_value(frame: Frame, fault: Fault, place: Place, column: pa.Field) -> tuple[str, str]:
    """The cause and the remedy for a value that its column can't take."""
    value = frame.data[fault.at : fault.end].tobytes()
    subject = "has items of" if place.name == column.name and len(place.path) > 1 else "is"
    cause = f'column "{place.name}" {subject} {place.type}, but holds {_shown(value)}'
    if fault.cause is Cause.SURROGATE:
        cause += ", with half of a surrogate pair, which UTF-8 can't hold"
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
