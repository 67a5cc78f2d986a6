"""`read` and `Records`: what the data is."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, Literal

import pyarrow as pa

from ringfeed_readers.reader import MAX_RECORD_BYTES
from ringfeed_readers.scan import Scan, open_scan

from .blocks import joined
from .counters import Counters
from .job import Feed, Job
from .ranks import Scope
from .read_tasks import in_file_order
from .seeds import generators_kept
from .tensor_id import TensorId

_COUNT_IN_PROCESS_BYTES = 64 << 20


def read(
    paths: Any,
    format: str | None = None,
    *,
    columns: Sequence[str] | None = None,
    schema: pa.Schema | Mapping[str, Any] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    max_errors: int = 100,
    compression: str | None = "infer",
    filesystem: Any = None,
    file_creation_timeout: float = 0,
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Any,
) -> "Records":
    """Describe the rows of some files. Only a sample is read now, to settle the schema.

    `paths` is a file, folder, glob, brace pattern, URI or FIFO, or a list of them. `format`
    defaults from the suffix, and `options` are that format's own. A column written `^name` is
    read for filters and transforms, but not delivered.

    >>> _ = (tmp_path / "words.txt").write_text("to\\nbe\\n")
    >>> read(tmp_path / "*.txt").head().to_pydict()
    {'text': ['to', 'be']}
    """
    names, hidden = control_columns(columns)
    scan = open_scan(
        paths,
        format,
        columns=names,
        schema=schema,
        skip_errors=skips_errors(on_error),
        compression=compression,
        filesystem=filesystem,
        file_creation_timeout=file_creation_timeout,
        max_record_bytes=max_record_bytes,
        **options,
    )
    return records_of(scan, hidden, max_errors)


def skips_errors(on_error: str) -> bool:
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise' or 'skip', not {on_error!r}.")
    return on_error == "skip"


def control_columns(columns: Sequence[Any] | None) -> tuple[list[str] | None, frozenset[str]]:
    """The columns to read, and those of them that are not delivered."""
    if columns is None:
        return None, frozenset()
    names, hidden, shown = [], set[str](), set[str]()
    for column in [columns] if isinstance(columns, str) else columns:
        control = column.index < 0 if isinstance(column, TensorId) else column.startswith("^")
        name = column.name if isinstance(column, TensorId) else column[control:]
        (hidden if control else shown).add(name)
        names.append(name)
    if not shown and not hidden:
        raise ValueError("columns is empty. Name some, or leave it out to read them all.")
    return list(dict.fromkeys(names)), frozenset(hidden - shown)


def records_of(
    scan: Scan, hidden: frozenset[str], max_errors: int, scope: Scope | None = None
) -> "Records":
    piped = any(file.is_pipe for file in scan.source.files)
    scope = scope or ("rank" if piped else "world")
    return Records((Feed(scan, scan.reader.splits(), (), hidden, max_errors, scope),))


class Records:
    """Rows in files, as `read` gives them. It is immutable, and reads nothing until asked."""

    def __init__(self, feeds: tuple[Feed, ...], weights: tuple[int, ...] | None = None) -> None:
        self._feeds, self._weights = feeds, weights
        # Rows by split and chunk, for each size of chunk, seed and epoch that has been counted.
        self._counts: dict[tuple[int, int, int], Sequence[Sequence[int]]] = {}
        self._total: int | None = None

    @property
    def schema(self) -> pa.Schema:
        """The delivered columns. Of a pipe, just those that `schema=` named."""
        schema = self._full_schema
        if schema is None:
            schema = pa.schema(self._feeds[0].scan.source.types.items())
        hidden = self._feeds[0].hidden
        return pa.schema([f for f in schema if f.name not in hidden], schema.metadata)

    @cached_property
    def _full_schema(self) -> pa.Schema | None:
        """With the control columns. None until a pipe is read."""
        return self._feeds[0].scan.schema

    def head(self, n: int = 5) -> pa.Table:
        """The first `n` rows, read in this process."""
        self._refuse_pipes("head")
        batches, rows = [], 0
        visible = Job(self._feeds, hidden=self._feeds[0].hidden).visible
        with generators_kept(), closing(in_file_order(self._feeds[0])) as chunks:
            while rows < n and (batch := next(chunks, None)) is not None:
                batches.append(visible(batch[: n - rows]))
                rows += len(batches[-1])
        return pa.Table.from_batches([joined(batches, self.schema)])

    def count(self) -> int:
        """The number of rows: from metadata where it tells, else by reading. It is remembered."""
        from .counting import count_chunks
        from .pool import InlinePool, ProcessPool, default_workers

        self._refuse_pipes("count")
        if self._weights is not None:
            raise TypeError("A mix is endless. Count its sources.")
        if self._total is None:
            feed, job = self._feeds[0], Job(self._feeds)
            small = sum(split.size for split in feed.splits) <= _COUNT_IN_PROCESS_BYTES
            listed = len(feed.table) and feed.scan.reader.count(feed.table[0]) is not None
            workers = 0 if small or (listed and not feed.steps) else default_workers()
            pool = ProcessPool(job, Counters(), workers) if workers else InlinePool(job, Counters())
            with closing(pool):
                counts = count_chunks(pool, 0, progress=True)
            self._counts[feed.table.chunk_bytes, 0, 0] = counts
            self._total = sum(map(sum, counts))
        return self._total

    def _refuse_pipes(self, method: str) -> None:
        if any(feed.has_pipe for feed in self._feeds):
            raise TypeError(f"{method}() would use up the pipe's rows. Iterate over a Loader.")

    def __repr__(self) -> str:
        scan = self._feeds[0].scan
        return f"Records({scan.format}, {len(scan.source.files)} files)\n{self.schema}"
