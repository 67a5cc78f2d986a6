"""The members of a zip archive, each as a file that is read from its start."""

import struct
import zipfile
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from ..errors import ReadError, read_error
from .compression import Decompressed
from .file import File
from .streams import Stream

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its magic, and the lengths of its name and its extras
_USUAL_HEADER_BYTES = 1 << 10
_ENCRYPTED = 1  # a bit of an entry's flags
_READ_BYTES = 256 << 10
_COPY_AGAIN = "Copy it again."


@dataclass(frozen=True, slots=True, kw_only=True)
class ZipMember(File):
    """A file in an archive. Its `path` goes on from the archive's, and its `size` is packed."""

    archive: File
    entry: zipfile.ZipInfo = field(compare=False, repr=False)
    inner_codec: str | None = None  # set if the member is itself compressed, as a.csv.gz is

    @property
    def is_seekable(self) -> bool:
        return False

    def check_version(self) -> None:
        self.archive.check_version()

    def open(self, start: int = 0, stop: int | None = None) -> Stream:
        unpacked = _Unpacked(self)
        return Decompressed(self.path, self.inner_codec, unpacked) if self.inner_codec else unpacked


def members_of(archive: File) -> list[ZipMember]:
    """An archive's files, sorted as a folder's are."""
    if not archive.is_seekable:
        cause = "a zip archive is read from its end, so it can't be piped or compressed whole"
        raise ReadError(archive.path, cause, remedy="Store it as a plain file.")
    if not archive.size:
        return []
    try:
        with closing(archive.open_random()) as stored, zipfile.ZipFile(stored) as opened:
            entries = [entry for entry in opened.infolist() if not entry.filename.endswith("/")]
    except Exception as error:  # a damaged directory can raise nearly anything
        raise read_error(error, archive.path, "can't be read as zip", None, _COPY_AGAIN) from error
    return [
        ZipMember(
            f"{archive.path}/{entry.filename}",
            entry.compress_size,
            "zip",
            archive.filesystem,
            keys=archive.keys,
            version=archive.version,
            archive=archive,
            entry=entry,
        )
        for entry in sorted(entries, key=lambda entry: entry.filename.split("/"))
    ]


class _Unpacked:
    """A `Stream` of a stored or deflated member. Python can't bound what other methods expand to.

    It skips the member's header itself. `ZipFile.open` would read the archive's whole directory
    again for each member, and would fetch from a store with no read-ahead.
    """

    def __init__(self, member: ZipMember) -> None:
        entry, self._path, self._offset = member.entry, member.path, 0
        is_usual = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if entry.flag_bits & _ENCRYPTED or not is_usual:
            cause = "is encrypted" if is_usual else "is packed by another method than deflate"
            raise ReadError(member.path, cause, remedy="Unpack the archive first.")
        if not 0 <= entry.header_offset < (member.archive.size or 0):
            raise ReadError(member.path, "lies outside its archive", remedy=_COPY_AGAIN)
        stop = entry.header_offset + _USUAL_HEADER_BYTES + entry.compress_size
        self._stored = member.archive.open_binary(entry.header_offset, stop)
        self._size = entry.file_size
        try:
            header = self._stored.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
            magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
            if magic != b"PK\x03\x04":
                raise ReadError(member.path, "its header is damaged", remedy=_COPY_AGAIN)
            self._stored.read(name_bytes + extra_bytes)
            self._file = zipfile.ZipExtFile(self._stored, "r", entry)
        except BaseException:
            self._stored.close()
            raise

    def readinto(self, buffer: Any, /) -> int:
        room = memoryview(buffer).cast("B")
        try:
            data = self._file.read(min(len(room), _READ_BYTES))
            if len(room) and not data and self._offset < self._size:
                raise EOFError("it is shorter than the archive says")
        except Exception as error:
            what = "can't be unpacked"
            raise read_error(error, self._path, what, self._offset, _COPY_AGAIN) from error
        room[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def close(self) -> None:
        self._stored.close()
