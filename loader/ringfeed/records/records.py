"""`Records`: what the data is."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa

from ..errors import require_int
from ..memory.arrow_blocks import joined
from ..order.cursors import apportion
from ..steps.filter import filter_of
from ..steps.functions import UserFunction
from ..steps.map import Map
from ..steps.pack import pack_of
from ..steps.parts import ByValue, parts_of
from ..steps.select import select_of
from ..steps.tokenize import Tokenize
from ..steps.tokenizer import tokenizer_of
from ..tasks.sequential import batches_in_order
from .cached import cached
from .plan import Plan
from .sources.operations import AddStep, KeepPart, Take

_REPR_COLUMNS = 50
_REPR_WIDTH = 100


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
        keep: bool = False,
        schema: pa.Schema | Mapping[str, Any] | None = None,
        batch_size: int | None = None,
    ) -> "Records":
        """Replace each chunk's rows, in a worker and before the shuffle, by any number of others.

        `fn` takes a RecordBatch of at most `batch_size` rows, and `rng` if it has that parameter.
        It returns a RecordBatch, a Table, a frame or a dict of columns. With `keep`, it returns a
        row for each, and the input's other columns stay. A class is built once per worker.
        Without `schema`, the output's comes from running `fn` here on the first rows.

        >>> from ringfeed import read
        >>> _ = (tmp_path / "a.txt").write_text("to be\\nor\\n")
        >>> def words(batch):
        ...     return {"word": " ".join(batch["text"].to_pylist()).split()}
        >>> read(tmp_path).map_batches(words).head().to_pydict()
        {'word': ['to', 'be', 'or']}
        """
        size = None if batch_size is None else require_int("batch_size", batch_size, 1)
        given = None if schema is None else pa.schema(schema)
        step = Map(UserFunction(fn), size, given, declared=given is not None, keep=bool(keep))
        return Records(self._plan.then(step))

    def filter(self, expression_or_fn: Any) -> "Records":
        """Keep the rows for which a pyarrow expression, or a function of a batch, gives true.

        >>> from ringfeed import read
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

        >>> from ringfeed import read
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

        >>> from ringfeed import read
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

    def select(self, columns: Sequence[str] | Mapping[str, str]) -> "Records":
        """Keep these columns, in this order. A dict gives each new name with the old one.

        >>> from ringfeed import read
        >>> read(pa.table({"a": [1], "b": [2]})).select({"y": "b"}).head().to_pydict()
        {'y': [2]}
        """
        step = select_of(columns, self._plan.hidden)
        return Records(self._plan.then(step, hidden=step.passed_on))

    def take(self, n: int) -> "Records":
        """The first `n` rows, as `head` has them. They are found at the first use.

        >>> from ringfeed import read
        >>> read(pa.table({"a": [1, 2, 3]})).take(2).count()
        2
        """
        self._refuse_pipes("take()")
        if self._plan.mix:
            raise TypeError("A mix is endless. Take from its sources, or pass steps_per_epoch=.")
        return Records(self._plan.after(Take(require_int("n", n, 0))))

    def split(
        self, fractions: Sequence[float], *, seed: int = 0, by: str | None = None
    ) -> tuple["Records", ...]:
        """Disjoint parts of about these sizes, which together hold every row.

        A row's part depends only on the seed and on where the row was read: its file's path below
        the files' common folder, and its offset. With `by`, it depends on that column's value.

        >>> from ringfeed import read
        >>> train, check = read(pa.table({"a": range(1000)})).split([0.9, 0.1])
        >>> train.count() + check.count()
        1000
        """
        plan, kind = self._plan, (operator.index(seed), by is not None)
        if not isinstance(by, str | None):
            raise TypeError(f"by must be a column's name, not {by!r}.")
        if by is None and plan.has_pipe:
            raise TypeError("A pipe's rows may come elsewhere in each pass. Split it with by=.")
        parts = parts_of(fractions, kind[0], plan.splits.count(kind))
        kept = (KeepPart(p) if by is None else AddStep(ByValue(p, by), plan.hidden) for p in parts)
        return tuple(Records(plan.after(keep, splits=(*plan.splits, kind))) for keep in kept)

    def cache(self, folder: str | os.PathLike[str], *, key: Any = None) -> "Records":
        """The same rows, from Arrow files in `folder` that are written once, at the first use.

        Other files, options, code or captured values get another cache. `key` stands for what
        can't be seen, such as a file that a step opens.

        >>> from ringfeed import read
        >>> read(pa.table({"a": [1, 2]})).cache(tmp_path).head().to_pydict()
        {'a': [1, 2]}
        """
        self._refuse_pipes("cache()")
        return Records(cached(self._plan, folder, key))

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

        >>> from ringfeed import read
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
