"""A cache's files: building them safely, and reading them as a source.

    FOLDER/ringfeed-KEY/part-00000.arrow, ...   Arrow IPC files, each of one record batch
    FOLDER/ringfeed-KEY/_manifest.json          each part's rows, bytes and CRC-32, and the inputs
    FOLDER/.ringfeed-KEY.partial/               the parts, journals and logs of an unfinished build
    FOLDER/.ringfeed-KEY.lock                   held by the processes that build
    FOLDER/.ringfeed-KEY.checked/               an empty file for each part that had its CRC-32

One rename makes a cache whole, and it never changes afterwards. Only the files of an unfinished
build are ever deleted. Format 1 has no inputs.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
from isal.isal_zlib import crc32

from ringfeed_readers.errors import ReadError
from ringfeed_readers.forks import cached_property
from ringfeed_readers.io.file import File
from ringfeed_readers.io.versions import LocalVersion
from ringfeed_readers.memory import Indices, view_file
from ringfeed_readers.places import Places
from ringfeed_readers.reader import Source

from .cache_inputs import Input
from .sources import PieceReader

VERSION = 2
_MANIFEST = "_manifest.json"


class PartFile(NamedTuple):
    rows: int
    size: int
    crc: int


class Manifest(NamedTuple):
    version: int
    parts: list[PartFile]
    inputs: list[Input]


def part_name(number: int) -> str:
    return f"part-{number:05}.arrow"


class CacheFolder:
    """The files of the cache with one key, whether it is whole or still being built."""

    def __init__(self, folder: Path, key: str) -> None:
        self.key, self.path = key, folder / f"ringfeed-{key}"
        self.partial = folder / f".ringfeed-{key}.partial"

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers get no manifest, whose inputs may be a file for each row."""
        return CacheFolder, (self.path.parent, self.key)

    @property
    def is_whole(self) -> bool:
        return self.path.is_dir()

    def damaged(self, path: Path, cause: str) -> ReadError:
        return ReadError(str(path), cause, remedy=f"Delete {self.path} to build the cache again.")

    @cached_property
    def manifest(self) -> Manifest:
        path = self.path / _MANIFEST
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["version"]) > VERSION:
                cause = f"has format version {version}, and this ringfeed reads up to {VERSION}"
                raise ReadError(str(path), cause, remedy="Upgrade ringfeed.")
            inputs = [Input(*one) for one in stored["inputs"]] if version > 1 else []
            return Manifest(version, [PartFile(*map(int, one)) for one in stored["parts"]], inputs)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise self.damaged(path, f"the cache's manifest can't be read: {error}") from error

    @contextmanager
    def locked(self, *, alone: bool) -> Iterator[None]:
        """Join the builders, or wait until no other is left. A process's death frees its lock."""
        import fcntl

        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.partial.with_suffix(".lock"), "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing alone would leave it with any fork

    def finish(self, parts: dict[Path, PartFile], inputs: list[Input]) -> None:
        """Make the cache whole from these parts. No other builder may be left."""
        shutil.rmtree(whole := self.partial / "whole", ignore_errors=True)
        whole.mkdir()
        for number, path in enumerate(parts):
            path.rename(whole / part_name(number))
        manifest = Manifest(VERSION, list(parts.values()), inputs)
        with written(whole / _MANIFEST) as file:
            file.write(json.dumps(manifest._asdict()).encode() + b"\n")
        whole.rename(self.path)
        shutil.rmtree(self.partial, ignore_errors=True)

    def check(self, number: int, pages: pa.Buffer, crc: int, since: float) -> None:
        """Raise unless a part has its CRC-32. Any process's check `since` that time will do.

        A disk decays without changing a file's times, so no check serves a later reader.
        """
        path = self.path / part_name(number)
        mark = self.partial.with_suffix(".checked") / str(number)
        with suppress(OSError):
            if max(path.stat().st_ctime, since) < mark.stat().st_mtime <= time.time():
                return
        if crc32(pages) != crc:
            raise self.damaged(path, "is damaged: its checksum is not the manifest's")
        with suppress(OSError):  # the folder may be read-only
            mark.parent.mkdir(exist_ok=True)
            mark.touch()


class Entry(NamedTuple):
    """A line of a journal."""

    part: PartFile | None  # None if the stretch's last chunks had no rows
    place: Any  # from which the stretch goes on, or None at its end
    log: str  # the name of the log that holds its builder's inputs


class Journal:
    """The finished parts of one stretch of a build. Whoever holds its lock may add to them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: IO[str] | None = None
        self.entries: list[Entry] = []

    @property
    def is_finished(self) -> bool:
        return bool(self.entries) and self.entries[-1].place is None

    def part_path(self, number: int) -> Path:
        return self._path.with_name(f"{self._path.stem}-{part_name(number)}")

    def claim(self, is_current: Callable[[str], bool]) -> bool:
        """Take the lock, unless another builder has it, and keep the entries that still hold."""
        import fcntl

        self._file, self.entries, end = open(self._path, "a+"), [], 0  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self._file.seek(0)
        with suppress(FileNotFoundError, ValueError):  # as a killed builder leaves them
            for line in self._file:
                numbers, place, log = json.loads(line)
                part = numbers and PartFile(*numbers)
                is_whole = not part or self.part_path(len(self.entries)).stat().st_size == part.size
                if not (line.endswith("\n") and is_whole and is_current(log)):
                    break
                self.entries.append(Entry(part, place, log))
                end += len(line)
        self._file.seek(end)
        self._file.truncate()
        return True

    def add(self, entry: Entry) -> None:
        print(json.dumps(entry), file=self._file, flush=True)
        self.entries.append(entry)

    def close(self) -> None:
        import fcntl

        file, self._file = self._file, None
        if file is not None:
            fcntl.flock(file, fcntl.LOCK_UN)
            file.close()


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
        self._folder, self._parts, self._opened = folder, folder.manifest.parts, time.time()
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
        self._folder.check(number, pages, self._parts[number].crc, self._opened)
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
