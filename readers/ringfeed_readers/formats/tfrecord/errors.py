"""The kernel's faults, put into words."""

import pyarrow as pa

from ...errors import ReadError
from ...reader import Frame
from ...schemas.casts import spell
from .types import BYTES, KIND_NAMES, inferred_type, layout_of

CONTEXT_SUFFIX, LISTS_SUFFIX = "@context", "@feature_lists"


def bad_crc(frame: Frame, offset: int) -> ReadError:
    """For the record at `offset` in the frame."""
    remedy = 'Copy the file again, or pass on_error="skip".'
    return _error(frame, offset, "a record's payload doesn't match its CRC", remedy)


def bad_record(frame: Frame, offset: int, cause: str, sequences: bool) -> ReadError:
    """For a fault that no column is to blame for: "crc", "sequence" or "malformed"."""
    if cause == "crc":
        return bad_crc(frame, offset)
    if cause == "sequence":
        remedy = 'Pass payload="sequence_example".'
        return _error(frame, offset, "a record is a SequenceExample, not an Example", remedy)
    cause = f"a record isn't a tf.train.{'SequenceExample' if sequences else 'Example'}"
    return _error(frame, offset, cause, 'Pass payload="bytes" to get the records as they are.')


def misfit(
    frame: Frame, offset: int, cause: str, field: pa.Field, found: int, steps: bool
) -> ReadError:
    """For a feature that doesn't fit its column. `found` is its kind or its count.

    `steps` says that it is known to be a feature list.
    """
    name, layout = field.name, layout_of(field, True)
    if cause == "shared":
        remedy = f'Name the columns "{name}{CONTEXT_SUFFIX}" and "{name}{LISTS_SUFFIX}".'
        return _error(frame, offset, f'"{name}" is both a feature and a feature list', remedy)
    kind = layout.kind
    if cause == "kind":
        what, kind = f"holds {KIND_NAMES[found]} values", found
    elif cause == "count":
        what = f"has {found} value{'' if found == 1 else 's'}"
    elif cause == "steps":
        what = f"has {found} step{'' if found == 1 else 's'}"
    elif cause == "utf8":
        what, kind = "holds bytes that aren't UTF-8", BYTES
    elif cause == "only_steps":
        what, kind = "is in the context", found
    else:
        what = "is a feature list"
    remedy = f'Pass schema={{"{name}": {spell(inferred_type(kind, steps=steps))}}}'
    remedy += ", or leave it out of columns=." if cause == "kind" else "."
    cause = f'feature "{name}" {what}, but its column is {spell(field.type)}'
    return _error(frame, offset, cause, remedy)


def _error(frame: Frame, offset: int, cause: str, remedy: str) -> ReadError:
    return ReadError(frame.file.path, cause, frame.offset + offset, remedy=remedy)
