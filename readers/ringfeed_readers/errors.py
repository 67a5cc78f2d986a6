"""`ReadError`, what tells damage from a shortage, and how a reader steps over damage."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# What a damaged file's offsets and lengths can draw from the system. No other errno is damage.
_ERRNOS_OF_DAMAGE = (errno.EINVAL, errno.EOVERFLOW)
# Codecs and Arrow's threads report a shortage in words only.
_SHORTAGE_IN_WORDS = re.compile(
    r"(out of|not enough|insufficient) memory|bad_alloc|allocation.(failed|error)"
    r"|alloc of size \d+ failed|failed to launch worker thread|can't start new thread",
    re.IGNORECASE,
)
_ABSURD_ALLOCATION = re.compile(r"alloc of size \d{15}")  # 100 TB, which only damage asks for
_REMEDIES: dict[int | None, str] = {
    errno.EMFILE: "Raise the limit on open files, with `ulimit -n`.",
    errno.ENFILE: "Raise the system's limit on open files, fs.file-max.",
    errno.ENOMEM: "Give the process more memory, or lower num_workers= or max_record_bytes=.",
    errno.EACCES: "Check its permissions.",
}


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


class Doubt(Unavailable):
    """The data could be read in more than one way. The remedy is the line that settles which."""


def is_shortage(error: BaseException) -> bool:
    """Whether the machine or the store is at fault, so that another try could read the same bytes.

    >>> is_shortage(OSError(errno.EIO, "Input/output error")), is_shortage(OSError("bad header"))
    (True, False)
    """
    if isinstance(error, ReadError):
        return isinstance(error, Unavailable)
    if _ABSURD_ALLOCATION.search(str(error)):
        return False
    if isinstance(error, MemoryError):  # pyarrow's too
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno not in _ERRNOS_OF_DAMAGE
    return bool(_SHORTAGE_IN_WORDS.search(str(error)))


def read_error(
    error: BaseException, file: str, what: str, offset: int | None = None, remedy: str | None = None
) -> ReadError:
    """The `ReadError` for what the system or a library raised: `Unavailable` if it is a shortage.

    `remedy` is the advice for damage. A shortage has its own.

    >>> print(read_error(OSError(errno.EMFILE, "Too many open files"), "a.csv", "can't be opened"))
    a.csv: can't be opened: Too many open files. Raise the limit on open files, with `ulimit -n`.
    """
    if isinstance(error, ReadError):
        return error
    detail = getattr(error, "strerror", None) or str(error) or type(error).__name__
    cause = f"{what}: {' '.join(detail.split())[:300]}"
    if not is_shortage(error):
        return ReadError(file, cause, offset, remedy=remedy)
    number = getattr(error, "errno", None) or errno.ENOMEM
    remedy = _REMEDIES.get(number, "Check the disk or the mount, and run again.")
    return Unavailable(file, cause, offset, remedy=remedy)


@contextmanager
def ignoring_damage() -> Iterator[None]:
    """End the block quietly at damage that will be met again in its turn. A shortage is raised."""
    try:
        yield
    except Unavailable:
        raise
    except ReadError:
        pass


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
