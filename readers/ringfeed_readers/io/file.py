"""`File`, which names one input file, and the streams that it opens as.

A file is read from a disk, a pipe, a store or a zip archive, and its text may be transcoded.
"""

import codecs
import io
import os
import select
import stat
import struct
import time
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ..errors import ReadError, Unavailable, read_error
from .compression import Decompressed
from .fetch import GAP_BYTES, RandomAccess, RemoteStream
from .streams import Leftover, Stream, shrank
from .versions import LocalVersion, ObjectVersion, opening_failed

POLL_SECONDS = 0.01

_BUFFER_BYTES = 64 << 10
_READ_BYTES = 256 << 10  # how much is transcoded or unpacked at a time
_MARK = "ringfeed.mark"  # the name under which `_mark` handles decoding errors

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # a zip member's magic, and two lengths to skip
_USUAL_HEADER_BYTES = 1 << 10
_ENCRYPTED = 1  # a bit of a zip member's flags
_COPY_AGAIN = "Copy it again."


@dataclass(frozen=True, slots=True)
class File:
    """A file to read. It holds nothing open, so it can be sent to a worker."""

    path: str
    size: int | None  # in stored bytes, or None for a pipe
    compression: str | None = None
    filesystem: Any = None  # a `stores.ObjectStore`, or None for a local file
    creation_timeout: float = 0
    descriptor: int | None = None  # an inherited pipe, which is read in place of `path`
    keys: tuple[tuple[str, str | None], ...] = ()  # its Hive partition's names and values
    # What the file was when it was listed. A copy has another version, and still compares equal.
    version: LocalVersion | ObjectVersion | None = field(
        default=None, compare=False, repr=False, kw_only=True
    )
    # The folder in which a search found it, or None if it was named.
    root: str | None = field(default=None, compare=False, repr=False, kw_only=True)

    @property
    def is_pipe(self) -> bool:
        return self.size is None

    @property
    def is_remote(self) -> bool:
        return self.filesystem is not None

    @property
    def is_seekable(self) -> bool:
        return self.size is not None and self.compression is None

    def check_version(self) -> None:
        """Raise if a local file has changed since it was listed. A store checks every read."""
        if isinstance(self.version, LocalVersion):
            self.version.check(self.path)

    def beside(self, path: str) -> "File | None":
        """The plain file at another path of the same disk or store, if it can be looked up."""
        store = self.filesystem
        if store is None:
            return File(path, os.path.getsize(path)) if os.path.isfile(path) else None
        if store.address.label is None:  # the store is one URL
            return None
        info = store.ask(path, lambda client: client.info(store.address.name_of(path)))
        if info is None or info.kind != "file":
            return None
        return File(path, info.size, filesystem=store, version=info.version)

    def open(self, start: int = 0, stop: int | None = None) -> Stream:
        """The file's bytes, decompressed. Only a seekable file can start past 0.

        `stop` is where the caller expects to stop. A store fetches past it only on demand.
        """
        stored = self._open_stored(start, stop)
        if self.compression is None:
            return stored
        return Decompressed(self.path, self.compression, stored, piped=self.is_pipe)

    def open_binary(self, start: int = 0, stop: int | None = None) -> io.BufferedReader:
        r"""What `open` gives, as a standard binary file object. It can't seek.

        >>> import gzip
        >>> size = (tmp_path / "a.gz").write_bytes(gzip.compress(b"one\ntwo\n"))
        >>> with File(str(tmp_path / "a.gz"), size, "gzip").open_binary() as file:
        ...     file.readlines()
        [b'one\n', b'two\n']
        """
        return io.BufferedReader(_RawFile(self.open(start, stop)), _BUFFER_BYTES)

    def open_random(
        self, ranges: Iterable[tuple[int, int]] = (), gap: int = GAP_BYTES
    ) -> pa.NativeFile:
        """Random access to a seekable file. A store fetches `ranges` at once, and holds them.

        Ranges that are up to `gap` bytes apart take one request.
        """
        if self.is_remote:
            fetcher = self.filesystem.fetcher(self.path, self.size, self.version)
            return pa.PythonFile(RandomAccess(fetcher, ranges, gap), "r")
        try:
            opened = pa.OSFile(self.path)
        except OSError as error:
            raise opening_failed(error, self.path) from error
        if isinstance(self.version, LocalVersion):
            self.version.check(self.path, opened.fileno())
        return opened

    def _open_stored(self, start: int, stop: int | None) -> Stream:
        if self.is_remote:
            fetcher = self.filesystem.fetcher(self.path, self.size, self.version)
            return RemoteStream(fetcher, start, stop)
        if isinstance(self.version, LocalVersion):
            return LocalStream(self.path, self.size, start, version=self.version)
        timeout = self.creation_timeout
        if self.descriptor is None and not appears(self.path, timeout):
            cause = f"did not appear within {timeout:g} s" if timeout else "does not exist"
            remedy = "Check the path, or raise file_creation_timeout=."
            raise Unavailable(self.path, cause, remedy=remedy)
        return LocalStream(self.path, self.size, start, self.descriptor)


class _RawFile(io.RawIOBase):
    """Adapts a `Stream` to Python's own file classes, such as `io.BufferedReader`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        return self._stream.readinto(buffer)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._stream.close()


class LocalStream:
    """A `Stream` of a local file from `start` on, of a FIFO, or of an inherited `descriptor`.

    Given a `version`, it refuses a file that has changed, and leaves appended bytes unread. Every
    failure is a `ReadError`.
    """

    def __init__(
        self,
        path: str,
        size: int | None,
        start: int = 0,
        descriptor: int | None = None,
        version: LocalVersion | None = None,
    ) -> None:
        self.is_pipe = size is None
        self._path, self._size, self._offset, self._locked = path, size or 0, start, False
        self._end = version.size if version else None
        try:
            self._file = open(path if descriptor is None else os.dup(descriptor), "rb", 0)  # noqa: SIM115
        except OSError as error:
            raise opening_failed(error, path) from error
        try:
            if version:
                version.check(path, self._file.fileno())
            if start:
                self._file.seek(start)
        except (OSError, Unavailable) as error:
            self._file.close()
            raise read_error(error, path, "can't be opened") from None
        if self.is_pipe and descriptor is None:
            self._claim_fifo()

    def readinto(self, buffer: Any, /) -> int:
        if self._end is not None:
            buffer = memoryview(buffer).cast("B")[: max(0, self._end - self._offset)]
        try:
            while (count := self._file.readinto(buffer)) is None:  # inherited as non-blocking
                self.wait(None)
        except OSError as error:
            raise read_error(error, self._path, "can't be read", self._offset) from error
        if not count and len(buffer) and self._offset < self._size:
            raise shrank(self._path, self._size, self._offset)
        self._offset += count
        return count

    def wait(self, seconds: float | None) -> bool:
        """Wait up to `seconds` for bytes, and return whether a read would now return at once."""
        poll = select.poll()
        poll.register(self._file, select.POLLIN)
        return bool(poll.poll(None if seconds is None else 1000 * seconds))

    def close(self) -> None:
        if self._locked:  # closing alone would leave the lock with any process forked since
            import fcntl

            self._locked = False
            fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()

    def _claim_fifo(self) -> None:
        if not stat.S_ISFIFO(os.fstat(self._file.fileno()).st_mode):
            return
        import fcntl

        with suppress(OSError):  # not every system can lock a FIFO
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                cause = "another reader has this FIFO open, and each would get a part of its bytes"
                remedy = "Give each rank and each loader a FIFO of its own."
                raise Unavailable(self._path, cause, remedy=remedy) from None
            self._locked = True


def appears(path: str, timeout: float) -> bool:
    """Wait up to `timeout` seconds for a local file or FIFO, and return whether it exists."""
    deadline = time.monotonic() + timeout
    while not os.path.exists(path):
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


@contextmanager
def locked(path: str | os.PathLike[str]) -> Iterator[int]:
    """Open or create a file, lock it against all threads and processes, and give its descriptor."""
    import fcntl

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield descriptor
        finally:  # closing alone would leave the lock with any process forked since
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def open_utf8(file: File, encoding: str) -> Stream:
    return Transcoded(file, encoding) if needs_transcoding(encoding) else file.open()


def needs_transcoding(encoding: str) -> bool:
    """Whether `encoding=` names another text encoding than UTF-8.

    >>> needs_transcoding("UTF8"), needs_transcoding("cp1252")
    (False, True)
    """
    try:
        "".encode(encoding)  # refuses codecs that aren't for text, such as "hex"
    except (LookupError, TypeError):
        cause = f"encoding={encoding!r} is not a text encoding"
        raise ValueError(f"{cause}. Pass a Python codec's name.") from None
    return codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig")


class Transcoded:
    """A `Stream` of a file's text in UTF-8.

    Bytes that the encoding refuses come out as a surrogate, which isn't valid UTF-8. So the reader
    finds them later, in a record that it can name or skip.
    """

    def __init__(self, file: File, encoding: str, read_size: int | None = None) -> None:
        self._path, self._encoding = file.path, encoding
        self._size = file.size if file.is_seekable else None  # what is appended is not read
        self._decoder = codecs.getincrementaldecoder(encoding)(_MARK)
        self._raw = memoryview(bytearray(read_size or _READ_BYTES))
        self._ready = Leftover()
        self._offset, self._ended = 0, False
        self._stream = file.open()

    def readinto(self, buffer: Any, /) -> int:
        while not self._ready and not self._ended:
            left = None if self._size is None else self._size - self._offset
            count = self._stream.readinto(self._raw[:left])
            try:
                text = self._decoder.decode(bytes(self._raw[:count]), final=not count)
            except UnicodeError as error:  # such as UTF-16 without a byte order mark
                cause = f"the text is not {self._encoding}: {error}"
                remedy = "Pass the file's encoding=."
                raise ReadError(self._path, cause, self._offset, remedy=remedy) from error
            self._offset += count
            self._ended = count == 0
            self._ready = Leftover(text.encode("utf-8", "surrogatepass"))
        return self._ready.move_to(buffer)

    def close(self) -> None:
        self._stream.close()


def _mark(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


codecs.register_error(_MARK, _mark)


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
