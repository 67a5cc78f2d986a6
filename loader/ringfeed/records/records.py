"""`Records`, which says what the data is, and `read` and `mix`, which make it."""

import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import pyarrow as pa

from ringfeed_readers.reader import MAX_RECORD_BYTES
from ringfeed_readers.scan import open_scan, scan_of, source_for

from ..batch.arrays import stream_of
from ..batch.columns import TensorId
from ..batch.encoded import checked_root
from ..engine.read import batches_in_order
from ..errors import printable_errors, require_int
from ..order.interleave import apportion
from ..runtime.blocks import joined
from ..runtime.functions import UserFunction
from ..source import Source
from .cache import cached
from .cache_key import table_recipe
from .pack import Pack, has_packed_rows, packed_columns
from .plan import AddStep, Arranged, KeepPart, Operation, Origin, Plan, Take
from .probe import AddProbe, Probe
from .sources import TableReader
from .split import ByValue, parts_of
from .steps import Align, Map, filter_of, select_of
from .tokenize import Tokenize, tokenizer_of

_REPR_COLUMNS = 50
_REPR_WIDTH = 100
_RESOLUTION = 1 << 30  # a mix's weights become whole numbers that add up to about this


class Records:
    """Rows in files, as `read` gives them. It is immutable, and reads nothing until asked."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @property
    @printable_errors()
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

    def tokenize_chat(
        self,
        column: str,
        tokenizer: Any,
        *,
        tools: str | None = None,
        train_on: Literal["assistant", "last"] = "assistant",
        prefix: str = "",
    ) -> "Records":
        """Replace a column of messages by `input_ids`, and `labels` on the assistant's turns.

        The ids are those of the `transformers` tokenizer's `apply_chat_template`, and the labels
        are -100 elsewhere. `tools` names a column, and `prefix` starts the new columns' names.
        A chat with nothing to train on, or whose turns can't be proved, is a bad row.
        """
        from .chats import AddChats, TokenizeChat, chat_format_of  # Jinja is slow to import

        if not all(isinstance(name, str) for name in (column, prefix, tools or "")):
            raise TypeError("tokenize_chat's column, tools and prefix must each be one name.")
        if train_on not in ("assistant", "last"):
            raise ValueError(f'train_on must be "assistant" or "last", not {train_on!r}.')
        step = TokenizeChat(column, chat_format_of(tokenizer), tools, train_on, prefix)
        hidden = self._plan.hidden - {column}
        return Records(self._plan.after(AddChats(step, hidden), hidden=hidden))

    def pack(
        self,
        column: str | Sequence[str],
        length: int,
        *,
        eos: float | Mapping[str, float] | None = None,
        pad: float | Mapping[str, float] = 0,
        split: bool = True,
        truncate: bool = False,
        attention_mask: bool | None = None,
        labels: str | None = "labels",
    ) -> "Records":
        """Pack token lists into rows of `length`, with `eos` after each if given.

        `column` may be a list of aligned columns, and `eos` and `pad` dicts by column. The rows
        have those columns, `position_ids`, and `attention_mask` if asked. With `split=False`
        each document stays in one row, and a longer one is an error unless `truncate` is set.
        The column that `labels` names is int64, with -100 as padding and at each document's start.

        >>> from ringfeed import read
        >>> _ = (tmp_path / "a.jsonl").write_text('{"ids": [5, 6]}\\n{"ids": [7, 8, 9]}\\n')
        >>> rows = read(tmp_path).pack("ids", 4, eos=1).head().to_pydict()
        >>> rows["ids"], rows["position_ids"]
        ([[5, 6, 1, 7], [8, 9, 1, 0]], [[0, 1, 2, 0], [0, 1, 2, 0]])
        >>> read(tmp_path).pack("ids", 4, split=False).head().to_pydict()
        {'ids': [[5, 6, 0, 0], [7, 8, 9, 0]], 'position_ids': [[0, 1, 0, 0], [0, 1, 2, 0]]}
        """
        if truncate and split:
            raise ValueError(
                "pack loses no token unless split=False, so truncate=True needs that too."
            )
        columns, labels = packed_columns(column, eos, pad, labels)
        length = require_int("length", length, 1)
        step = Pack(columns, length, bool(split), bool(truncate), bool(attention_mask), labels)
        plain, _ = packed_columns([one.name for one in columns], eos, pad, None)
        had_mask = attention_mask is None or step.attention_mask
        former = replace(step, columns=plain, attention_mask=had_mask, labels=None)
        return Records(self._plan.after(AddStep(step, frozenset(), former)))

    def probe(self, column: str, *, root: str | os.PathLike[str] | None = None) -> "Records":
        """Add `width`, `height`, `aspect` and `seconds`, those that apply, from media's headers.

        `column` and `root` are as `Image`'s. The new columns replace any of their names.

        >>> from ringfeed import read
        >>> import PIL.Image
        >>> PIL.Image.new("RGB", (6, 4)).save(tmp_path / "a.png")
        >>> read(tmp_path).probe("bytes").head().select(["width", "aspect"]).to_pylist()
        [{'width': 6, 'aspect': 1.5}]
        """
        if not isinstance(column, str):
            raise TypeError(f"probe takes a column's name, not {column!r}.")
        step = Probe(column, checked_root("probe", root))
        add = AddStep if self._plan.mix else AddProbe  # a mix's sources must keep one schema
        return Records(self._plan.after(add(step, self._plan.hidden)))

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
        self,
        fractions: Sequence[float],
        *,
        seed: int = 0,
        by: str | None = None,
        root: str | os.PathLike[str] | None = None,
    ) -> tuple["Records", ...]:
        """Disjoint parts of about these sizes, which together hold every row.

        A row's part depends only on the seed and on where the row was read: its file's path below
        `root`, and its offset. `root` defaults to the folder that `read` was given, or to the one
        that a list has in common. With `by`, a row's part depends on that column's value.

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
        top = None if root is None else os.fspath(root)
        kept = (
            KeepPart(p, top) if by is None else AddStep(ByValue(p, by), plan.hidden) for p in parts
        )
        return tuple(Records(plan.after(keep, splits=(*plan.splits, kind))) for keep in kept)

    def cache(
        self, folder: str | os.PathLike[str], *, key: Any = None, version: int = 2
    ) -> "Records":
        """The same rows, from Arrow files in `folder` that are written once, at the first use.

        Other files, options, code or captured values get another cache, and so does a change in
        a file or an environment variable that a step reads. `key` stands for what can't be seen,
        such as a service that a step calls. `version=1` is for states saved on that format.

        >>> from ringfeed import read
        >>> read(pa.table({"a": [1, 2]})).cache(tmp_path).head().to_pydict()
        {'a': [1, 2]}
        """
        self._refuse_pipes("cache()")
        return Records(cached(self._plan, folder, key, version))

    @printable_errors()
    def head(self, n: int = 5) -> pa.Table:
        """The first `n` rows, read in this process. Of a mix, each source's in turn."""
        self._refuse_pipes("head()")
        batches, shares = [], apportion(require_int("n", n, 0), self._plan.weights)
        for source, left in zip(self._plan.ready, shares, strict=True):
            with closing(batches_in_order(source)) as chunks:
                while left and (batch := next(chunks, None)) is not None:
                    batches.append(batch[:left])
                    left -= len(batches[-1])
        return pa.Table.from_batches([joined(batches, self.schema)])

    @printable_errors()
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
        (source,) = self._plan.ready
        reader = pa.RecordBatchReader.from_batches(self.schema, batches_in_order(source))
        return reader.__arrow_c_stream__(requested_schema)

    def _refuse_pipes(self, what: str) -> None:
        if self._plan.has_pipe:
            raise TypeError(f"{what} would use up the pipe's rows. Iterate over a Loader.")

    def __repr__(self) -> str:
        from .preview import as_text, preview_of

        return f"Records: {as_text(preview_of(self._plan), _REPR_WIDTH, _REPR_COLUMNS)}"

    def _repr_html_(self) -> str:
        from .preview import as_html, preview_of

        return as_html(preview_of(self._plan), _REPR_COLUMNS)


def plan_of(records: Records) -> Plan:
    """All that the rest of the package may know of some records."""
    return records._plan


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
) -> Records:
    """Describe the rows of some files. Only a sample is read now, to settle the schema.

    `paths` is a file, folder, glob, brace pattern, URI or FIFO, or a list of them. It may also be
    an Arrow table or a frame, whose rows are copied now. `format` defaults from the suffix, and
    `options` are that format's own. A column written `^name` is read for filters and transforms,
    but not delivered. `__file__` and `__offset__` tell where each row is. With `cache_dir`, a
    store's bytes are kept there as they are read, up to `cache_bytes`.

    >>> _ = (tmp_path / "words.txt").write_text("to\\nbe\\n")
    >>> read(tmp_path / "*.txt").head().to_pydict()
    {'text': ['to', 'be']}
    """
    names, hidden = control_columns(columns)
    if (stream := stream_of(paths)) is not None:
        given = {"format": format, "filesystem": filesystem, "cache_dir": cache_dir, **options}
        if unused := [name for name, value in given.items() if value is not None]:
            raise TypeError(f"A table is no file, so it takes no {unused[0]}=.")
        reader = TableReader(stream, source_for((), names, schema, skips_errors(on_error)))
        recipe_of = partial(table_recipe, reader)
        return Records(Plan.of(scan_of("table", reader), hidden, max_errors, None, recipe_of))
    if type(paths).__module__.partition(".")[0] == "datasets":
        raise TypeError(
            'For a Hugging Face data set, pass its Arrow table, dataset.with_format("arrow")[:], '
            "or give the data set itself to Loader."
        )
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
    return Records(Plan.of(scan, hidden, max_errors))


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


def mix(records: Sequence[Records], weights: Sequence[float]) -> Records:
    """Draw from each source in proportion to its weight, by rows, in every batch.

    A source that runs out begins another whole pass, so a loader needs `steps_per_epoch`.

    >>> from ringfeed import Loader, read
    >>> _ = (tmp_path / "a.txt").write_text("a\\n"), (tmp_path / "b.txt").write_text("b\\n")
    >>> both = mix([read(tmp_path / "a.txt"), read(tmp_path / "b.txt")], weights=[3, 1])
    >>> [b["text"].to_pylist() for b in Loader(both, 4, steps_per_epoch=1, num_workers=0)]
    [['a', 'a', 'a', 'b']]
    """
    records, weights = list(records), [float(weight) for weight in weights]
    if not all(isinstance(source, Records) for source in records):
        raise TypeError("mix takes a list of what ringfeed.read() gives.")
    if len(records) != len(weights):
        raise ValueError(f"mix has {len(records)} sources, but {len(weights)} weights.")
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise ValueError(f"Weights must be finite, not negative and not all 0, unlike {weights}.")
    plans, shares, given = [], [], list[float]()
    for plan, weight in zip(map(plan_of, records), weights, strict=True):
        given += [weight * (part / sum(plan.given_weights)) for part in plan.given_weights]
        if plan.schema is None:
            raise ValueError("To mix a pipe, give its columns: map_batches(fn, schema=...).")
        if weight:
            plans.append(plan)
            parts = (weight / sum(weights) * part / sum(plan.weights) for part in plan.weights)
            shares += [max(1, round(share * _RESOLUTION)) for share in parts]
    mixed = _Mixed(tuple(plans))
    plan = Plan(
        mixed,
        mixed.sources()[0].hidden,  # which also refuses sources that differ
        has_pipe=any(plan.has_pipe for plan in plans),
        splits=tuple(split for plan in plans for split in plan.splits),
        mix=tuple(shares),
        # A whole weight becomes an int, so that it prints as it was written.
        given_weights=tuple(int(weight) if weight.is_integer() else weight for weight in given),
    )
    return Records(plan)


@dataclass(frozen=True)
class _Mixed(Origin):
    plans: tuple[Plan, ...]

    def sources(self) -> tuple[Source, ...]:
        settled = [one for plan in self.plans for one in plan.settled]
        schemas = [schema for _, schema in settled]
        common = _common(schemas, [source.hidden for source, _ in settled])
        hidden = frozenset().union(*(source.hidden for source, _ in settled))
        aligned = []
        for source, schema in settled:
            steps = source.steps if common.equals(schema) else (*source.steps, Align(common))
            aligned.append(replace(source, hidden=hidden, steps=steps))
        return tuple(aligned)

    def split(self, earlier: tuple[Operation, ...], keep: KeepPart) -> Arranged:
        return Arranged(_Mixed(tuple(plan.after(keep) for plan in self.plans)), earlier)

    def with_random_access(self) -> Origin:
        return _Mixed(tuple(plan.with_random_access() for plan in self.plans))

    def former(self) -> Origin:
        is_same = all(plan.former is plan for plan in self.plans)
        return self if is_same else _Mixed(tuple(plan.former for plan in self.plans))


def _common(schemas: list[pa.Schema], hidden: list[frozenset[str]]) -> pa.Schema:
    """The delivered columns, which must match, and the control columns that all sources have."""
    # Packed rows need no mask, but a cache of format 1 may hold one.
    spare = {"attention_mask"} if has_packed_rows(schemas[0], ()) else set()
    shown = [sorted(set(s.names) - h - spare) for s, h in zip(schemas, hidden, strict=True)]
    if any(names != shown[0] for names in shown):
        raise ValueError(f"The sources of a mix must have the same columns, not {shown}.")
    names = [name for name in schemas[0].names if all(name in s.names for s in schemas)]
    try:
        shared = [pa.schema([s.field(name) for name in names], s.metadata) for s in schemas]
        return pa.unify_schemas(shared, promote_options="permissive")
    except pa.ArrowException as error:
        raise TypeError(
            f"The sources of a mix must have types in common: {error}. Give each the same schema=, "
            'in which "json" takes any JSON value.'
        ) from error
