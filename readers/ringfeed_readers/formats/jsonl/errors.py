"""Words for the lines that the JSON parser refuses."""

from typing import NamedTuple

import pyarrow as pa

from ... import _json, _lines
from ..._json import Cause
from ...errors import ReadError
from ...framing.lines import LF, line_number
from ...reader import Frame
from ...schemas.json.plan import Place
from ...schemas.json.types import suggest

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
