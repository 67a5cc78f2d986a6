"""Cutting a stream into frames of whole records. A format says only where a record ends."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TypeAlias

from .errors import ReadError
from .files import File
from .memory import Bytes, allocate
from .reader import Frame

READ_SIZE = 64 << 10

# cut(data, target, final) -> end. `data` starts at a record. The result is the end of the first
# record that ends at or past `target` or, if none does, of the last whole one (0 if none).
# `final` says that no more data follows, so that an unfinished record is whole or is damage.
Cut: TypeAlias = Callable[[Bytes, int, bool], int]


class LostFraming(Exception):
    """Raised by a `Cut`: the records before `offset` are whole, and the next can't be found."""

    def __init__(self, offset: int, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.offset, self.cause, self.remedy = offset, cause, remedy


def too_long(offset: int, limit: int) -> LostFraming:
    """The refusal of a record over `max_record_bytes`."""
    cause = f"a record is longer than max_record_bytes ({limit:,})"
    return LostFraming(offset, cause, "Check the format, or raise max_record_bytes=.")


def cut_frames(
    file: File, cut: Cut, target: int, max_record_bytes: int, *, eager: bool = False
) -> Iterator[Frame]:
    """Frames of about `target` bytes, whose ends depend on the data and never on read sizes.

    With `eager`, a read that comes short ends a frame, so a slow pipe's records don't wait.
    """
    pending, offset, final = allocate(0), 0, False
    failure: ReadError | None = None
    with closing(file.open()) as stream:
        while len(pending) or not final:
            try:
                end = cut(pending, target, final and not failure) if len(pending) else 0
                if end < target and len(pending) - end > max_record_bytes + READ_SIZE:
                    raise too_long(end, max_record_bytes)
                if final and not end and not failure:
                    raise LostFraming(0, "the file ends inside a record", "Copy it again.")
            except LostFraming as lost:
                end, final = lost.offset, True
                failure = ReadError(file.path, lost.cause, offset + end, remedy=lost.remedy)
                pending = pending[:end]
            if end and (end >= target or final or eager):
                frame, pending = Frame(file, offset, pending[:end]), pending[end:]
                if end > len(pending):  # so that a suspended reader doesn't pin the frame
                    pending = pending.copy()
                offset += end
                yield frame
                del frame
                continue
            if final:
                break
            filled = len(pending)
            room = max(target, end + min(2 * (filled - end), max_record_bytes + READ_SIZE))
            buffer = allocate(max(room, filled) + READ_SIZE)
            buffer[:filled] = pending
            try:
                while not final and filled < len(buffer):
                    count = stream.readinto(buffer[filled:])
                    filled, final = filled + count, not count
                    if eager:
                        break
            except ReadError as error:  # the whole records before it are still delivered
                failure, final = error, True
            pending = buffer[:filled]
            del buffer
    if failure:
        raise failure
