"""`read` and `Records`: what the data is."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import pyarrow as pa

from ringfeed_readers.reader import MAX_RECORD_BYTES
from ringfeed_readers.scan import Scan, open_scan

from ..errors import whole
from ..job import Feed, Job, Step
from ..memory.arrow_blocks import joined
from ..order.cursors import apportion
from ..order.ranks import Scope
from ..steps.functions import UserFunction
from ..steps.map import Map, filter_of
from ..steps.pack import Pack
from ..tasks.sequential import batches_in_order
from ..tensors.ids import TensorId
from ..workers.counters import Counters
from .schema import settle

_COUNT_IN_PROCESS_BYTES = 64 << 20
_REPR_COLUMNS = 50
_REPR_WIDTH = 100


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
    def _settled(self) -> list[tuple[Feed, pa.Schema | None]]:
        """Each source with its maps' schemas known, and its own, control columns included."""
        return [settle(feed) for feed in self._feeds]

    @property
    def _ready(self) -> tuple[Feed, ...]:
        return tuple(feed for feed, _ in self._settled)

    @property
    def _full_schema(self) -> pa.Schema | None:
        """None until a pipe is read."""
        return self._settled[0][1]

    def map_batches(
        self,
        fn: Callable[..., Any],
        *,
        schema: pa.Schema | Mapping[str, Any] | None = None,
        batch_size: int | None = None,
    ) -> "Records":
        """Replace each chunk's rows, in a worker and before the shuffle, by any number of others.

        `fn` takes a RecordBatch of at most `batch_size` rows, and `rng` if it has that parameter.
        It returns a RecordBatch, a Table or a dict of columns. A class is built once per worker.
        Without `schema`, the output's comes from running `fn` here on the first rows.

        >>> _ = (tmp_path / "a.txt").write_text("to be\\nor\\n")
        >>> def words(batch):
        ...     return {"word": " ".join(batch["text"].to_pylist()).split()}
        >>> read(tmp_path).map_batches(words).head().to_pydict()
        {'word': ['to', 'be', 'or']}
        """
        size = None if batch_size is None else whole("batch_size", batch_size, 1)
        given = None if schema is None else pa.schema(schema)
        return self._then(Map(UserFunction(fn), size, given, declared=given is not None))

    def filter(self, expression_or_fn: Any) -> "Records":
        """Keep the rows for which a pyarrow expression, or a function of a batch, gives true.

        >>> import pyarrow.compute as pc
        >>> _ = (tmp_path / "a.txt").write_text("to\\n\\nbe\\n")
        >>> read(tmp_path).filter(pc.field("text") != "").count()
        2
        """
        return self._then(filter_of(expression_or_fn))

    def pack(self, column: str, length: int, *, eos: int | None = None, pad: int = 0) -> "Records":
        """Pack token lists, in order, into rows of `length`, with `eos` after each if given.

        The rows have that column, `position_ids` and `attention_mask`, and no others.

        >>> _ = (tmp_path / "a.jsonl").write_text('{"ids": [5, 6]}\\n{"ids": [7, 8, 9]}\\n')
        >>> rows = read(tmp_path).pack("ids", 4, eos=1).head().to_pydict()
        >>> rows["ids"], rows["position_ids"]
        ([[5, 6, 1, 7], [8, 9, 1, 0]], [[0, 1, 2, 0], [0, 1, 2, 0]])
        """
        eos = None if eos is None else operator.index(eos)
        step = Pack(column, whole("length", length, 1), eos, operator.index(pad))
        return self._then(step, hidden=frozenset())

    def _then(self, step: Step, **changes: Any) -> "Records":
        feeds = self._ready if "_settled" in vars(self) else self._feeds
        steps = (replace(feed, steps=(*feed.steps, step), **changes) for feed in feeds)
        return Records(tuple(steps), self._weights)

    def head(self, n: int = 5) -> pa.Table:
        """The first `n` rows, read in this process. Of a mix, each source's in turn."""
        self._refuse_pipes("head()")
        batches, shares = [], apportion(whole("n", n, 0), self._weights or (1,))
        for feed, left in zip(self._ready, shares, strict=True):
            with closing(batches_in_order(feed)) as chunks:
                while left and (batch := next(chunks, None)) is not None:
                    batches.append(batch[:left])
                    left -= len(batches[-1])
        return pa.Table.from_batches([joined(batches, self.schema)])

    def count(self) -> int:
        """The number of rows: from metadata where it tells, else by reading. It is remembered."""
        from ..scheduler.counting import count_chunks
        from ..workers.pool import InlinePool, ProcessPool, default_workers

        self._refuse_pipes("count()")
        if self._weights is not None:
            raise TypeError("A mix is endless. Count its sources.")
        if self._total is None:
            feed, job = self._ready[0], Job(self._ready)
            small = sum(split.size for split in feed.splits) <= _COUNT_IN_PROCESS_BYTES
            listed = len(feed.table) and feed.scan.reader.count(feed.table[0]) is not None
            workers = default_workers() if feed.steps or not (small or listed) else 0
            pool = ProcessPool(job, Counters(), workers) if workers else InlinePool(job, Counters())
            with closing(pool):
                counts = count_chunks(pool, 0, progress=True)
            self._counts[feed.table.chunk_bytes, 0, 0] = counts
            self._total = sum(map(sum, counts))
        return self._total

    def __arrow_c_schema__(self) -> Any:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """Every row in file order, for pyarrow, DuckDB or Polars. It is read here, as they ask.

        >>> _ = (tmp_path / "a.txt").write_text("to\\nbe\\n")
        >>> pa.table(read(tmp_path)).to_pydict()
        {'text': ['to', 'be']}
        """
        self._refuse_pipes("An Arrow stream")
        if self._weights is not None:
            raise TypeError("A mix is endless. Stream its sources, or take its head().")
        reader = pa.RecordBatchReader.from_batches(self.schema, batches_in_order(self._ready[0]))
        return reader.__arrow_c_stream__(requested_schema)

    def _refuse_pipes(self, what: str) -> None:
        if any(feed.has_pipe for feed in self._feeds):
            raise TypeError(f"{what} would use up the pipe's rows. Iterate over a Loader.")

    def __repr__(self) -> str:
        from ..display.preview import preview_of
        from ..display.text import as_text

        return f"Records: {as_text(preview_of(self), _REPR_WIDTH, _REPR_COLUMNS)}"

    def _repr_html_(self) -> str:
        from ..display.page import as_html
        from ..display.preview import preview_of

        return as_html(preview_of(self), _REPR_COLUMNS)
