"""A digest of what a source holds, by which a state knows data that was rewritten at its size.

It is the same for a copy, on a disk or in a store. Saved states hold it, so it never changes.
"""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from typing import Any

import pyarrow as pa
from isal.isal_zlib import crc32

from ringfeed_readers.errors import ReadError
from ringfeed_readers.find.folders import Folder
from ringfeed_readers.io.file import File, ZipMember
from ringfeed_readers.reader import REMOTE_THREADS, Split

from ..order.rules import digest
from ..order.state import CONTENTS
from ..runtime.blocks import joined
from ..source import Source
from .cache_files import CacheReader
from .sources import DatasetIndices, TableReader, TakenSource

_SAMPLED_FILES = 128
_LOCAL_FILES = 2048  # as a disk answers sooner than a store
_BLOCKS = 16  # that a few files share. Each of many files gives one
_BLOCK_BYTES = 16 << 10
_CODEC_HEADER_BYTES = 16  # gzip's holds the time at which it was written
_TABLE_RUNS = 256
_FEWEST_RUN_ROWS = 4096


def contents_of(source: Source) -> dict[str, str | None]:
    """Facts for a state. One is None if it adds nothing to the others, or can't be read here."""
    reader = source.scan.reader
    if isinstance(source, TakenSource):
        return contents_of(source.taken.inner)
    if isinstance(reader, TableReader):
        return {CONTENTS: _of_table(reader)}
    if isinstance(reader, DatasetIndices):
        return {CONTENTS: reader.chosen}
    facts: dict[str, str | None] = {}
    # A host with files of its own may be given the states of other hosts.
    is_shared = source.traits.is_replayable and source.scope == "world"
    if is_shared and not isinstance(reader, CacheReader):
        with suppress(ReadError, OSError):  # a checkpoint must be saved, whatever became of them
            facts[CONTENTS] = _of_files(source.files, _SAMPLED_FILES)
            if len(source.files) > _SAMPLED_FILES and not source.traits.is_remote:
                facts[f"{CONTENTS} on a disk"] = _of_files(source.files, _LOCAL_FILES)
    return facts


def _of_table(table: TableReader) -> str:
    """All its values, in runs that don't depend on how the table was cut into batches."""
    rows, crc = max(len(table) // _TABLE_RUNS, _FEWEST_RUN_ROWS), 0
    for start in range(0, len(table), rows):
        run = Split(table.source.files[0], start, min(start + rows, len(table)), 0)
        batches = list(table.read(run, table.schema()))
        columns = [
            column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
            for column in joined(batches, batches[0].schema).columns
        ]
        crc = crc32(pa.record_batch(columns, batches[0].schema.names).serialize(), crc)
    return f"{crc:08x}"


def _of_files(files: tuple[File, ...], most: int) -> str:
    sample: list[File] = []
    for file in _spread(files, most):
        if isinstance(file, Folder):
            sample += map(file.file, _spread(range(file.count), max(1, most // len(files))))
        else:
            sample.append(file)
    blocks = max(1, _BLOCKS // len(sample))
    with ThreadPoolExecutor(REMOTE_THREADS) as threads:  # a mounted folder may be slow too
        return digest(list(threads.map(lambda file: _of_file(file, blocks), sample)))


def _spread(items: Sequence[Any], most: int) -> list[Any]:
    count = min(len(items), most)
    return [items[number * (len(items) - 1) // max(count - 1, 1)] for number in range(count)]


def _of_file(file: File, blocks: int) -> str:
    """A hash of the middle of each of that many equal parts of a file's stored bytes.

    A CRC-32 would not do, as it is the same for all data that is followed by its own CRC-32.
    """
    if isinstance(file, ZipMember):
        return str(file.entry.CRC)
    first, size, ranges = _CODEC_HEADER_BYTES if file.compression else 0, file.size or 0, []
    if size <= first:
        return ""
    for start, stop in pairwise(first + (size - first) * n // blocks for n in range(blocks + 1)):
        margin = max(stop - start - _BLOCK_BYTES, 0) // 2
        ranges.append((start + margin, stop - margin))
    with file.open_random(ranges, gap=0) as stored:
        data = b"".join(stored.read_at(stop - start, start) for start, stop in ranges)
    return hashlib.sha256(data).hexdigest()
