"""One input file, and the ways to open it."""

import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from .compression import Decompressed
from .fetching.random_access import GAP_BYTES
from .local import LocalStream, wait_for
from .streams import RawFile, Stream
from .versions import LocalVersion, ObjectVersion, opening_failed

_BUFFER_BYTES = 64 << 10


@dataclass(frozen=True, slots=True)
class File:
    """A file to read. It holds nothing open, so it can be sent to a worker."""

    path: str
    size: int | None  # as stored; None for a pipe
    compression: str | None = None
    filesystem: Any = None  # a `remote.Store`, or None for a local file
    creation_timeout: float = 0
    descriptor: int | None = None  # of an inherited pipe, which is read in place of `path`
    keys: tuple[tuple[str, str | None], ...] = ()  # its Hive partition's names and values
    # What it was when it was listed. Equal files may differ in this, as a copy's does.
    version: LocalVersion | ObjectVersion | None = field(
        default=None, compare=False, repr=False, kw_only=True
    )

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

    def open(self, start: int = 0, stop: int | None = None) -> Stream:
        """The file's bytes, decompressed. Only a seekable file can start past 0.

        `stop` is where the caller expects to stop. A store fetches past it only on demand.
        """
        stored: Stream
        if self.is_remote:
            stored = self.filesystem.open(self.path, self.size, self.version, start, stop)
        elif isinstance(self.version, LocalVersion):
            stored = LocalStream(self.path, self.size, start, version=self.version)
        else:
            if self.descriptor is None:
                wait_for(self.path, self.creation_timeout)
            stored = LocalStream(self.path, self.size, start, self.descriptor)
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
        return io.BufferedReader(RawFile(self.open(start, stop)), _BUFFER_BYTES)

    def open_random(
        self, ranges: Iterable[tuple[int, int]] = (), gap: int = GAP_BYTES
    ) -> pa.NativeFile:
        """Random access to a seekable file. A store fetches `ranges` at once, and holds them.

        Ranges that are up to `gap` bytes apart take one request.
        """
        if self.is_remote:
            return self.filesystem.open_random(self.path, self.size, self.version, ranges, gap)
        try:
            opened = pa.OSFile(self.path)
        except OSError as error:
            raise opening_failed(error, self.path) from error
        if isinstance(self.version, LocalVersion):
            self.version.check(self.path, opened.fileno())
        return opened
