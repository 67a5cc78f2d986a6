"""What a file was when it was listed, and whether it still is.

A version belongs to one listing and never enters a saved state, so data that is moved or copied
between runs resumes.
"""

import os
import platform
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from ..errors import ReadError, Unavailable, read_error

_HOST = platform.node()
_END_BYTES = 4 << 10
_SECOND_NS = 10**9
_TAG_KEYS = ("generation", "ETag", "etag", "blob_id", "xet_hash")
_TIME_KEYS = ("mtime", "LastModified", "Last-Modified", "last_modified", "modify", "created")


class LocalVersion(NamedTuple):
    """What `stat` said of a local file."""

    host: str
    size: int
    inode: int
    modified_ns: int
    status_changed_ns: int
    ends: int | None = None  # a checksum of the file's ends, if it may be appended to

    @classmethod
    def of(cls, status: os.stat_result) -> "LocalVersion":
        return cls(_HOST, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)

    def with_ends(self, path: str) -> "LocalVersion":
        """This version with a checksum of the file's ends, so that an append is no change."""
        with suppress(OSError):  # whoever reads the file reports this
            return self._replace(ends=self._checksum_of_ends(path))
        return self

    def check(self, path: str, descriptor: int | None = None) -> None:
        """Raise unless the file at `path`, or its open `descriptor`, still has the listed bytes."""
        try:
            status = os.stat(path if descriptor is None else descriptor)
            if status.st_size != self.size:
                if not self._was_appended_to(path, status):
                    raise resized(path, self.size, status.st_size)
            # Another host may have a copy of its own at the same path, with other times.
            elif self.host == _HOST and not self._is_untouched(status):
                raise rewritten(path)
        except OSError as error:
            raise opening_failed(error, path) from error

    def _is_untouched(self, status: os.stat_result) -> bool:
        """Replacing a file changes both its inode and its ctime. Either alone proves nothing.

        A FUSE mount may number an inode anew, and chmod or a new hard link moves the ctime.
        """
        is_same_file = status.st_ino == self.inode or status.st_ctime_ns == self.status_changed_ns
        return is_same_file and status.st_mtime_ns == self.modified_ns

    def _was_appended_to(self, path: str, status: os.stat_result) -> bool:
        if self.ends is None or status.st_size < self.size:
            return False
        is_same_file = status.st_ino == self.inode or self.host != _HOST
        return is_same_file and self._checksum_of_ends(path) == self.ends

    def _checksum_of_ends(self, path: str) -> int:
        count = min(self.size, _END_BYTES)
        with open(path, "rb", 0) as file:
            first = file.read(count)
            file.seek(self.size - count)
            return zlib.crc32(first + file.read(count))


@dataclass(slots=True)
class ObjectVersion:
    """An object's modification time and tag, where its store tells them."""

    modified_ns: int | None
    tag: str | None = None  # such as an ETag. pyarrow lists none, so the first lookup adds it

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "ObjectVersion":
        """Read fsspec's `info`, pyarrow's `metadata` or HTTP's headers, whose keys all differ.

        >>> ObjectVersion.of({"ETag": b'"9f"', "Last-Modified": b"1970-01-01T00:00:07Z"})
        ObjectVersion(modified_ns=7000000000, tag='9f')
        """
        time = next((info[key] for key in _TIME_KEYS if info.get(key)), None)
        tag = next((info[key] for key in _TAG_KEYS if info.get(key)), None)
        return cls(
            _nanoseconds(time), None if tag is None else _text(tag).removeprefix("W/").strip('"')
        )

    def matches(self, other: "ObjectVersion") -> bool:
        """Whether two versions may be the same one. Tags decide, if both have one.

        S3 gives the time in milliseconds when it lists, and in seconds when it looks up.

        >>> ObjectVersion(7_250_000_000).matches(ObjectVersion(7_000_000_000, "a"))
        True
        >>> ObjectVersion(7_000_000_000, "a").matches(ObjectVersion(7_000_000_000, "b"))
        False
        """
        if self.tag is not None and other.tag is not None:
            return self.tag == other.tag
        ours, theirs = self.modified_ns, other.modified_ns
        if ours is None or theirs is None:
            return True
        is_rounded = ours % _SECOND_NS == 0 or theirs % _SECOND_NS == 0
        return abs(ours - theirs) < _SECOND_NS if is_rounded else ours == theirs


def vanished(path: str) -> Unavailable:
    return _changed(path, "it does not exist any more")


def resized(path: str, listed: int, size: int) -> Unavailable:
    verb = "shrunk" if size < listed else "grown"
    return _changed(path, f"it has {verb} from {listed:,} bytes to {size:,}")


def rewritten(path: str) -> Unavailable:
    return _changed(path, "it was replaced, written to or touched")


def opening_failed(error: OSError, path: str) -> ReadError:
    if isinstance(error, FileNotFoundError):
        return vanished(path)
    return read_error(error, path, "can't be opened")


def _changed(path: str, how: str) -> Unavailable:
    """The error for a file that its splits don't describe any more. It isn't damage."""
    remedy = "Leave files as they are while they are read, and call read() again after a change."
    return Unavailable(path, f"has changed since it was listed: {how}", remedy=remedy)


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _nanoseconds(time: object) -> int | None:
    """A store's time as nanoseconds since 1970, or None if its form is unknown.

    >>> _nanoseconds("Thu, 01 Jan 1970 00:00:07 GMT"), _nanoseconds("19700101000007")
    (7000000000, 7000000000)
    """
    if isinstance(time, bytes | str):
        text = _text(time)
        with suppress(ValueError):
            time = datetime.strptime(text, "%Y-%m-%dT%H:%M:%S%z")
        with suppress(ValueError):  # FTP's
            time = datetime.strptime(text.partition(".")[0] + "Z", "%Y%m%d%H%M%S%z")
        with suppress(ValueError):  # HTTP's
            time = parsedate_to_datetime(text)
    if isinstance(time, datetime):
        time = time.timestamp()
    return round(time * 10**6) * 1000 if isinstance(time, int | float) else None
