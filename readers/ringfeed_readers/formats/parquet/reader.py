"""The `parquet` format: a split per row group, cut into chunks by arithmetic on the footer."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from ...errors import ReadError
from ...files.file import File
from ...reader import SAMPLE_FILES, Reader, Source, Split
from ..common import FileCache, changed, chunk_rows, for_each, reading, recut, sampled_schema
from .decoding import PREFETCH_BYTES, decode
from .footer import Footer, Group, load_footer

_EVERY_GROUP = 2**31  # the `stop` of a split whose file hasn't been opened
_FOOTER_CACHE_BYTES = 16 << 20  # as stored
_DECODE_BYTES = 2 << 20  # decoded in one call
_ASSUMED_RATIO = 3


class ParquetFormat(Reader):
    """Parquet files. Only the selected columns are read, and page checksums are verified.

    >>> ParquetFormat(Source(files=())).splits()
    []
    """

    suffixes = (".parquet", ".parq", ".pq")

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        for file in source.files:
            if not file.is_seekable:
                cause = "Parquet is read from its end, so it can't be piped or compressed whole"
                raise ReadError(file.path, cause, remedy="Store it as a plain file.")
        self._footers: FileCache[Footer] = FileCache(_FOOTER_CACHE_BYTES)

    def schema(self) -> pa.Schema:
        widened: dict[str, dict[str, pa.DataType]] = {}

        def schema_of(file: File) -> pa.Schema:
            footer = self._footer(file)
            widened[file.path] = self._int96_types(footer)
            return footer.schema

        schema = sampled_schema(self.source, schema_of)
        # Unifying would choose nanoseconds, which are what these columns overflow.
        types = {name: type for path in sorted(widened) for name, type in widened[path].items()}
        return pa.schema([f.with_type(types.get(f.name, f.type)) for f in schema], schema.metadata)

    def splits(self) -> list[Split]:
        files = [file for file in self.source.files if file.size]
        if len(files) > self.source.splitting.listed_files:
            return [_whole(file) for file in files]
        splits = []
        for file, groups in zip(files, for_each(files, self._all_groups), strict=True):
            if isinstance(groups, ReadError):  # it is raised, or skipped, when its turn comes
                splits.append(_whole(file))
            else:
                kept = (group for group in groups if group.rows or not group.consistent)
                splits += [Split(file, g.index, g.index + 1, g.size) for g in kept]
        return splits

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        return self.chunks(split, schema, 0)

    def chunks(
        self, split: Split, schema: pa.Schema | None, first: int
    ) -> Iterator[pa.RecordBatch]:
        for footer, group in self._groups(split):
            counts = chunk_rows(group.rows, group.size, split.chunk_bytes)
            with reading(split.file, f"row group {group.index}", group.offset):
                if not group.consistent:
                    raise pa.ArrowInvalid("its columns disagree with its number of rows")
                if first < len(counts):
                    step = counts[0] * max(1, _DECODE_BYTES // split.chunk_bytes)
                    for number, chunk in enumerate(recut(decode(footer, group, step), counts)):
                        if number >= first:
                            yield chunk
            first = max(0, first - len(counts))

    def count(self, split: Split) -> list[int] | None:
        """None for a damaged footer, so that reading the split is what reports it."""
        try:
            groups = [group for _, group in self._groups(split)]
        except ReadError:
            return None
        if not all(group.consistent for group in groups):
            return None
        return [rows for g in groups for rows in chunk_rows(g.rows, g.size, split.chunk_bytes)]

    def open_bytes(self, *, fetching: bool) -> int:
        """Judged by the first file alone, so that it costs one footer."""
        largest = 1
        for file in self.source.sample_files()[:1]:
            with suppress(ReadError):
                for group in self._all_groups(file):
                    fetched = min(group.stored, PREFETCH_BYTES) if fetching else 0
                    held = group.decoder_bytes + min(group.size, _DECODE_BYTES) + fetched
                    largest = max(largest, held)
        return largest

    def _all_groups(self, file: File) -> list[Group]:
        return self._footer(file).groups

    def _groups(self, split: Split) -> Iterator[tuple[Footer, Group]]:
        if not split.file.size:
            return
        footer = self._footer(split.file)
        if len(footer.groups) < split.stop < _EVERY_GROUP:
            raise changed(split.file)
        for group in footer.groups[split.start : split.stop]:
            yield footer, group

    def _footer(self, file: File) -> Footer:
        return self._footers.get(
            file,
            lambda file: load_footer(file, self.source.columns),
            lambda footer: footer.metadata.serialized_size,
        )

    def _int96_types(self, footer: Footer) -> dict[str, pa.DataType]:
        """The INT96 columns whose first values already need microseconds."""
        names = {leaf.column for leaf in footer.leaves if leaf.is_int96} - set(self.source.types)
        if not names:
            return {}
        sample = replace(footer, leaves=[x for x in footer.leaves if x.column in names])
        share = self.source.sample_bytes // min(len(self.source.files), SAMPLE_FILES)
        stored = {(f.name, f.type) for f in footer.schema}
        types: dict[str, pa.DataType] = {}
        with suppress(ReadError), reading(footer.file, "a sample"):  # damage waits for its turn
            for group in footer.groups:
                for batch in decode(sample, group, 8192):
                    types |= {
                        f.name: f.type for f in batch.schema if (f.name, f.type) not in stored
                    }
                    share -= batch.get_total_buffer_size()
                    if share <= 0:
                        return types
        return types


def _whole(file: File) -> Split:
    return Split(file, 0, _EVERY_GROUP, (file.size or 0) * _ASSUMED_RATIO)
