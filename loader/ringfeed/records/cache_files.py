"""A cache's files, in format 1: building them safely, and reading them as a source.

    FOLDER/ringfeed-KEY/part-00000.arrow, ...   Arrow IPC files, each of one record batch
    FOLDER/ringfeed-KEY/_manifest.json          the version, and each part's rows, bytes and CRC-32
    FOLDER/.ringfeed-KEY.partial/               the same while it is built, with a journal
    FOLDER/.ringfeed-KEY.lock                   held by the process that builds

One rename makes a cache whole, and it never changes afterwards. Only the files of an unfinished
build are ever deleted.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from ringfeed_readers.errors import ReadError
from ringfeed_readers.io.file import File
from ringfeed_readers.io.versions import LocalVersion
from ringfeed_readers.memory import Indices, view_file
from ringfeed_readers.places import Places
from ringfeed_readers.reader import Source

from .sources import PieceReader

_VERSION = 1
_MANIFEST, _JOURNAL = "_manifest.json", "_journal.jsonl"


class PartFile(NamedTuple):
    rows: int
    size: int
    crc: int


def part_name(number: int) -> str:
    return f"part-{number:05}.arrow"


class CacheFolder:
    """The files of the cache with one key, whether it is whole or still being built."""

    def __init__(self, folder: Path, key: str) -> None:
        self.key, self.path = key, folder / f"ringfeed-{key}"
        self.partial = folder / f".ringfeed-{key}.partial"

    @property
    def is_whole(self) -> bool:
        return self.path.is_dir()

    def damaged(self, path: Path, cause: str) -> ReadError:
        return ReadError(str(path), cause, remedy=f"Delete {self.path} to build the cache again.")

    def parts(self) -> list[PartFile]:
        path = self.path / _MANIFEST
        try:
            manifest = json.loads(path.read_bytes())
            if (version := manifest["version"]) > _VERSION:
                cause = f"has format version {version}, and this ringfeed reads up to {_VERSION}"
                raise ReadError(str(path), cause, remedy="Upgrade ringfeed.")
            return [PartFile(*map(int, part)) for part in manifest["parts"]]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise self.damaged(path, f"the cache's manifest can't be read: {error}") from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for any other process that builds this cache. A process's death frees the lock."""
        import fcntl

        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.partial.with_suffix(".lock"), "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing alone would leave it with any fork

    def resume(self, rules: Any) -> tuple[list[PartFile], Any]:
        """Return the parts that a build under these rules finished, and its place after them."""
        self.partial.mkdir(exist_ok=True)
        parts: list[PartFile] = []
        entries, place = [rules], None
        with suppress(FileNotFoundError, ValueError), open(self.partial / _JOURNAL) as journal:
            if json.loads(journal.readline()) == rules:
                for numbers, after in map(json.loads, journal):
                    part = PartFile(*numbers)
                    if (self.partial / part_name(len(parts))).stat().st_size != part.size:
                        break
                    parts.append(part)
                    entries.append([part, after])
                    place = after
        self._replace(_JOURNAL, "".join(json.dumps(entry) + "\n" for entry in entries))
        self._remove_all_but({_JOURNAL, *map(part_name, range(len(parts)))})
        return parts, place

    def note(self, part: PartFile, place: Any) -> None:
        """Record that the next part is on the disk, and that the build goes on from `place`."""
        with open(self.partial / _JOURNAL, "a") as journal:
            journal.write(json.dumps([part, place]) + "\n")

    def finish(self, parts: list[PartFile]) -> None:
        self._replace(_MANIFEST, json.dumps({"version": _VERSION, "parts": parts}) + "\n")
        self._remove_all_but({*map(part_name, range(len(parts)))})
        self.partial.rename(self.path)
        (self.path / _JOURNAL).unlink()

    def _replace(self, name: str, text: str) -> None:
        with written(self.partial / name) as file:
            file.write(text.encode())

    def _remove_all_but(self, kept: set[str]) -> None:
        for pattern in ("part-*.arrow", ".*.writing"):
            for path in self.partial.glob(pattern):
                if path.name not in kept:
                    path.unlink()


@contextmanager
def written(path: Path) -> Iterator[Any]:
    """Open a file to write, which gets its name only once all of it is on the disk."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}.writing")
    try:
        with open(unfinished, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        advice = "The cache can't be written. Its finished parts are kept for the next try"
        raise OSError(error.errno, f"{error.strerror or error}. {advice}", str(path)) from error
    finally:
        unfinished.unlink(missing_ok=True)


class CacheReader(PieceReader):
    """Reads a whole cache by mapping its parts."""

    def __init__(self, folder: CacheFolder) -> None:
        self._folder, self._parts = folder, folder.parts()
        files = tuple(self._file(number, part) for number, part in enumerate(self._parts))
        super().__init__(Source(files), [part.rows for part in self._parts])

    def schema(self) -> pa.Schema:
        return self.piece(0).batch.schema

    def identity(self) -> str:
        """Name the contents and not the key, as each host may have cached its own copy."""
        digest = hashlib.sha256(repr([tuple(part) for part in self._parts]).encode())
        return f"a cache of {len(self)} rows, {digest.hexdigest()[:16]}"

    def row_places(self, indices: Indices) -> Places:
        return Places.within(None, indices)

    def open_piece(self, number: int) -> pa.RecordBatch:
        with self.source.files[number].open_random() as stream:
            pages = view_file(stream)
        try:
            batch = pa.ipc.open_file(pages).get_batch(0)
            batch.validate()
            if len(batch) != self._parts[number].rows:
                raise pa.ArrowInvalid("it has other rows than the manifest says")
        except (pa.ArrowException, OSError) as error:
            path = self._folder.path / part_name(number)
            raise self._folder.damaged(path, f"is damaged: {error}") from error
        return batch

    def _file(self, number: int, part: PartFile) -> File:
        path = self._folder.path / part_name(number)
        try:
            status = path.stat()
        except FileNotFoundError:
            raise self._folder.damaged(path, "is missing from its cache") from None
        if status.st_size != part.size:
            raise self._folder.damaged(path, f"has {status.st_size:,} bytes, not {part.size:,}")
        return File(str(path), part.size, version=LocalVersion.of(status))
