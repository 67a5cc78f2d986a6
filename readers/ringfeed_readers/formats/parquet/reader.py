"""The `parquet` format: splits of row groups, cut into chunks by arithmetic on the footer."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import pyarrow as pa

from ...errors import ReadError, ignoring_damage
from ...files.file import File
from ...places import NumberingReader
from ...reader import SAMPLE_FILES, Source, Split
from ..common import FileCache, changed, for_each, reading, sampled_schema
from .chunks import Run
from .decoding import decode, held_bytes
from .footer import Footer, Group, load_footer
from .long_rows import must_hold_a_long_row
from .splits import EVERY_GROUP, Layout, groups_in_range, listed, unlisted, whole

_FOOTER_CACHE_BYTES = 16 << 20  # as stored


class ParquetFormat(NumberingReader):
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
        self._file_count = len([file for file in source.files if file.size])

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
        if self._is_cut_by_bytes:
            return unlisted(files, self._sampled_layouts())
        if len(files) > self.source.splitting.listed_files:
            return [whole(file) for file in files]
        found = []
        for file, groups in zip(files, for_each(files, self._all_groups), strict=True):
            if isinstance(groups, ReadError):  # it is raised, or skipped, when its turn comes
                found.append(whole(file))
            else:
                found += listed(file, groups, self.source.splitting.row_multiple)
        return found

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        return self.chunks(split, schema, 0)

    def chunks(
        self, split: Split, schema: pa.Schema | None, first: int
    ) -> Iterator[pa.RecordBatch]:
        for run in self._runs(split):
            yield from run.chunks(schema, first)
            first = max(0, first - len(run.counts))

    def count(self, split: Split) -> list[int] | None:
        """None where the footer foretells an error, so that reading is what reports it."""
        limit = self.source.max_record_bytes
        with ignoring_damage():
            runs = list(self._runs(split))
            groups = [group for run in runs for group in run.groups]
            if all(g.consistent and not must_hold_a_long_row(g, limit) for g in groups):
                return [rows for run in runs for rows in run.counts]
        return None

    def open_bytes(self, *, fetching: bool) -> int:
        """Judged by one row group, the largest of the largest sampled file."""
        files = self.source.sample_files()
        if not self.source.splitting.same_everywhere:
            return self._format_1_open_bytes(files[:1], fetching)
        if files:
            with ignoring_damage():
                footer = self._footer(max(files, key=lambda file: file.size or 0))
                if group := max(footer.groups, key=lambda group: group.size, default=None):
                    return held_bytes(footer, group, fetching=fetching)
        return super().open_bytes(fetching=fetching)

    def _format_1_open_bytes(self, files: list[File], fetching: bool) -> int:
        """Frozen: those states don't hold how many splits were open, which this decided."""
        largest = 1
        with ignoring_damage():
            for footer in map(self._footer, files):
                selected = [leaf.index for leaf in footer.leaves]
                for group in footer.groups:
                    pages = int(footer.contents[group.index, selected, 1].clip(0, 2 << 20).sum())
                    fetched = min(group.stored, 256 << 20) if fetching else 0
                    largest = max(largest, pages + min(group.size, 2 << 20) + fetched)
        return largest

    def _all_groups(self, file: File) -> list[Group]:
        return self._footer(file).groups

    @property
    def _is_cut_by_bytes(self) -> bool:
        splitting = self.source.splitting
        return splitting.cuts_unlisted and self._file_count > splitting.listed_files

    def _sampled_layouts(self) -> list[Layout]:
        """Of the files whose footers settled the schema."""
        files, multiple = self.source.sample_files(), self.source.splitting.row_multiple
        layouts = for_each(files, lambda file: Layout.of(self._footer(file), multiple))
        return [layout for layout in layouts if not isinstance(layout, ReadError)]

    def _runs(self, split: Split) -> Iterator[Run]:
        """A split's row groups, with those together whose rows may share a chunk."""
        if not split.file.size or self._is_reported_elsewhere(split):
            return
        footer, multiple = self._footer(split.file), self.source.splitting.row_multiple
        if self._is_cut_by_bytes:
            groups = groups_in_range(split, footer.groups, multiple)
        elif len(footer.groups) < split.stop < EVERY_GROUP:
            raise changed(split.file)
        else:
            groups = footer.groups[split.start : split.stop]
        for consistent, neighbours in groupby(groups, lambda group: group.consistent):
            if consistent and multiple > 1:
                yield Run(self.source, footer, list(neighbours), split.chunk_bytes)
            else:
                yield from (Run(self.source, footer, [g], split.chunk_bytes) for g in neighbours)

    def _is_reported_elsewhere(self, split: Split) -> bool:
        """An unlisted file's damaged footer is skipped once, by its first split."""
        if not (self._is_cut_by_bytes and self.source.skip_errors and split.start):
            return False
        with ignoring_damage():
            self._footer(split.file)
            return False
        return True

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
        with ignoring_damage(), reading(footer.file, "a sample"):
            for group in footer.groups:
                for batch in decode(sample, group, 8192, self.source.max_record_bytes):
                    types |= {
                        f.name: f.type for f in batch.schema if (f.name, f.type) not in stored
                    }
                    share -= batch.get_total_buffer_size()
                    if share <= 0:
                        return types
        return types
