"""`read` and `Records`: what the data is."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal

import pyarrow as pa

from ringfeed_readers.indexed import IndexedReader
from ringfeed_readers.reader import MAX_RECORD_BYTES
from ringfeed_readers.scan import Scan, open_scan

from ..errors import require_int
from ..job import Feed
from ..memory.arrow_blocks import joined
from ..order.cursors import apportion
from ..order.ranks import Scope
from ..order.rules import SPLITTING
from ..steps.filter import filter_of
from ..steps.functions import UserFunction
from ..steps.map import Map
from ..steps.pack import pack_of
from ..steps.tokenize import Tokenize
from ..steps.tokenizer import tokenizer_of
from ..tasks.sequential import batches_in_order
from ..tensors import TensorId
from .plan import Plan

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
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
    file_creation_timeout: float = 0,
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Any,
) -> "Records":
    """Describe the rows of some files. Only a sample is read now, to settle the schema.

    `paths` is a file, folder, glob, brace pattern, URI or FIFO, or a list of them. `format`
    defaults from the suffix, and `options` are that format's own. A column written `^name` is
    read for filters and transforms, but not delivered. With `cache_dir`, a store's bytes are kept
    there as they are read, up to `cache_bytes`.

    >>> _ = (tmp_path / "words.txt").write_text("to\\nbe\\n")
    >>> read(tmp_path / "*.txt").head().to_pydict()
    {'text': ['to', 'be']}
    """
    names, hidden = control_columns(columns)
    if cache_bytes is not None:
        cache_bytes = require_int("cache_bytes", cache_bytes, 1)
        if cache_dir is None:
            raise ValueError("cache_bytes limits a cache. Pass cache_dir= too.")
    scan = open_scan(
        paths,
        format,
        columns=names,
        schema=schema,
        skip_errors=skips_errors(on_error),
        compression=compression,
        filesystem=filesystem,
        cache_dir=cache_dir,
        cache_bytes=cache_bytes,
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
        name = column.name if isinstance(column, TensorId) else column.removeprefix("^")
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
    scan = scan.with_splitting(SPLITTING)
    plan = Plan((Feed(scan, scan.reader.splits(), (), hidden, max_errors, scope),))
    if isinstance(scan.reader, IndexedReader) and not scan.source.skip_errors:
        plan.counts.total = len(scan.reader)
    return Records(plan)


class Records:
    """Rows in files, as `read` gives them. It is immutable, and reads nothing until asked."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @property
    def schema(self) -> pa.Schema:
        """The delivered columns. Of a pipe, just those that `schema=` named."""
        return self._plan.delivered_schema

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
        size = None if batch_size is None else require_int("batch_size", batch_size, 1)
        given = None if schema is None else pa.schema(schema)
        step = Map(UserFunction(fn), size, given, declared=given is not None)
        return Records(self._plan.then(step))

    def filter(self, expression_or_fn: Any) -> "Records":
        """Keep the rows for which a pyarrow expression, or a function of a batch, gives true.

        >>> import pyarrow.compute as pc
        >>> _ = (tmp_path / "a.txt").write_text("to\\n\\nbe\\n")
        >>> read(tmp_path).filter(pc.field("text") != "").count()
        2
        """
        return Records(self._plan.then(filter_of(expression_or_fn)))

    def tokenize(
        self,
        column: str,
        tokenizer: Any,
        *,
        into: str = "input_ids",
        add_special_tokens: bool = False,
    ) -> "Records":
        """Replace a column of text by its ids, as `list<int32>`. A null stays null.

        `tokenizer` is the path of a `tokenizer.json`, or a `tokenizers` or `transformers` object.
        Its saved padding and truncation are ignored.

        >>> from tokenizers import Tokenizer, models, pre_tokenizers
        >>> words = Tokenizer(models.WordLevel({"?": 0, "to": 1, "be": 2}, unk_token="?"))
        >>> words.pre_tokenizer = pre_tokenizers.Whitespace()
        >>> _ = (tmp_path / "a.txt").write_text("to be\\nor\\n")
        >>> read(tmp_path).tokenize("text", words).head().to_pydict()
        {'input_ids': [[1, 2], [0]]}
        """
        if not (isinstance(column, str) and isinstance(into, str)):
            raise TypeError(f"tokenize takes one column's name, not {column!r} and {into!r}.")
        step = Tokenize(column, into, tokenizer_of(tokenizer, bool(add_special_tokens)))
        return Records(self._plan.then(step, hidden=self._plan.hidden - {column}))

    def pack(
        self,
        column: str | Sequence[str],
        length: int,
        *,
        eos: float | Mapping[str, float] | None = None,
        pad: float | Mapping[str, float] = 0,
        split: bool = True,
        truncate: bool = False,
        attention_mask: bool = True,
    ) -> "Records":
        """Pack token lists into rows of `length`, with `eos` after each if given.

        `column` may be a list of aligned columns, and `eos` and `pad` dicts by column. The rows
        have those columns, `position_ids` and `attention_mask`, and no others. With `split=False`
        each document stays in one row, and a longer one is an error unless `truncate` is set.

        Given a mask, Hugging Face models attend across documents: pass `attention_mask=False`.

        >>> _ = (tmp_path / "a.jsonl").write_text('{"ids": [5, 6]}\\n{"ids": [7, 8, 9]}\\n')
        >>> rows = read(tmp_path).pack("ids", 4, eos=1).head().to_pydict()
        >>> rows["ids"], rows["position_ids"]
        ([[5, 6, 1, 7], [8, 9, 1, 0]], [[0, 1, 2, 0], [0, 1, 2, 0]])
        >>> read(tmp_path).pack("ids", 4, split=False, attention_mask=False).head().to_pydict()
        {'ids': [[5, 6, 0, 0], [7, 8, 9, 0]], 'position_ids': [[0, 1, 0, 0], [0, 1, 2, 0]]}
        """
        step = pack_of(
            column,
            length,
            eos=eos,
            pad=pad,
            split=split,
            truncate=truncate,
            attention_mask=attention_mask,
        )
        return Records(self._plan.then(step, hidden=frozenset()))

    def head(self, n: int = 5) -> pa.Table:
        """The first `n` rows, read in this process. Of a mix, each source's in turn."""
        self._refuse_pipes("head()")
        batches, shares = [], apportion(require_int("n", n, 0), self._plan.weights)
        for feed, left in zip(self._plan.ready, shares, strict=True):
            with closing(batches_in_order(feed)) as chunks:
                while left and (batch := next(chunks, None)) is not None:
                    batches.append(batch[:left])
                    left -= len(batches[-1])
        return pa.Table.from_batches([joined(batches, self.schema)])

    def count(self) -> int:
        """The number of rows: from metadata where it tells, else by reading. It is remembered."""
        self._refuse_pipes("count()")
        if self._plan.mix:
            raise TypeError("A mix is endless. Count its sources.")
        return self._plan.count()

    def __arrow_c_schema__(self) -> Any:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """Every row in file order, for pyarrow, DuckDB or Polars. It is read here, as they ask.

        >>> _ = (tmp_path / "a.txt").write_text("to\\nbe\\n")
        >>> pa.table(read(tmp_path)).to_pydict()
        {'text': ['to', 'be']}
        """
        self._refuse_pipes("An Arrow stream")
        if self._plan.mix:
            raise TypeError("A mix is endless. Stream its sources, or take its head().")
        (feed,) = self._plan.ready
        reader = pa.RecordBatchReader.from_batches(self.schema, batches_in_order(feed))
        return reader.__arrow_c_stream__(requested_schema)

    def _refuse_pipes(self, what: str) -> None:
        if self._plan.has_pipe:
            raise TypeError(f"{what} would use up the pipe's rows. Iterate over a Loader.")

    def __repr__(self) -> str:
        from ..display.text import as_text
        from .preview import preview_of

        return f"Records: {as_text(preview_of(self._plan), _REPR_WIDTH, _REPR_COLUMNS)}"

    def _repr_html_(self) -> str:
        from ..display.page import as_html
        from .preview import preview_of

        return as_html(preview_of(self._plan), _REPR_COLUMNS)


def plan_of(records: Records) -> Plan:
    """All that the rest of the package may know of some records."""
    return records._plan
