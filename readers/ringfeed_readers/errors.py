"""`ReadError`, and the way a reader reports damage that it can step over."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


class ReadError(Exception):
    """A file can't be read: where, why, and what to do about it.

    >>> print(ReadError("a.csv", "a row has 3 cells, not 2", line=7, remedy="Pass delimiter=."))
    a.csv, line 7: a row has 3 cells, not 2. Pass delimiter=.

    In a compressed file, `offset` counts decompressed bytes.
    """

    def __init__(
        self,
        file: str,
        cause: str,
        offset: int | None = None,
        line: int | None = None,
        remedy: str | None = None,
    ) -> None:
        self.file, self.cause, self.remedy = file, cause, remedy
        self.offset, self.line = offset, line
        place = file
        if line is not None:
            place += f", line {line}"
        elif offset is not None:
            place += f", offset {offset}"
        super().__init__(printable(f"{place}: {cause.rstrip('.')}. {remedy or ''}".rstrip()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.file, self.cause, self.offset, self.line, self.remedy), vars(self)


class Unavailable(ReadError):
    """The bytes may be sound, but can't be had. That is not damage, so it is never skipped."""


def printable(text: str) -> str:
    """Escape control characters, so that text from a file can't steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


_skipped: ContextVar[list[ReadError] | None] = ContextVar("skipped", default=None)


def damaged(error: ReadError) -> None:
    """Report one bad record. This raises it, or returns if the reader is to leave the record out.

    A reader that can't go on (its framing is lost) raises the error itself.
    """
    skipped = _skipped.get()
    if skipped is None or isinstance(error, Unavailable):
        raise error
    skipped.append(error)


@contextmanager
def skipping(enabled: bool) -> Iterator[list[ReadError]]:
    """Collect what `damaged` reports, and a `ReadError` that ends the block, if `enabled`."""
    skipped: list[ReadError] = []
    token = _skipped.set(skipped if enabled else None)
    try:
        yield skipped
    except ReadError as error:
        if not enabled or isinstance(error, Unavailable):
            raise
        skipped.append(error)
    finally:
        _skipped.reset(token)
