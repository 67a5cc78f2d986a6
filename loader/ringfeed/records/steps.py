"""The steps behind `map_batches`, `filter`, `select` and `mix`. `Step` documents their members."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ringfeed_readers.forks import cached_property

from ..batch.arrays import stream_of, to_arrow
from ..order.rules import StepFacts, derive
from ..runtime.blocks import joined, rows_at
from ..runtime.functions import UserFunction


@dataclass(frozen=True)
class Map:
    """Replaces a chunk's rows by what a user's function makes of them."""

    function: UserFunction
    batch_size: int | None
    schema: pa.Schema | None  # of the function's output, once settled
    declared: bool  # the user gave the schema, so columns are cast to it
    growth: float | None = None  # its output's bytes for each input byte, once it has been tried
    keep: bool = False  # the input's other columns stay

    rowwise = False
    values = ()

    @property
    def facts(self) -> StepFacts:
        growth = self.growth + 1 if self.keep and self.growth is not None else self.growth
        return StepFacts(growth, self.batch_size or 0)

    @property
    def name(self) -> str:
        keep = ", keep=True" if self.keep else ""
        return f"map_batches({self.function.name}, {self.batch_size}{keep})"

    @property
    def contents(self) -> Any:
        return self.function.function, self.schema if self.declared else None

    @property
    def random(self) -> bool:
        return self.function.takes_rng or self.function.draws

    def schema_after(self, given: pa.Schema | None) -> pa.Schema | None:
        if not self.keep or self.schema is None:
            return self.schema
        return given and merged(joined([], given), joined([], self.schema)).schema

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        output = self.output(batch, seed)
        return merged(batch, output) if self.keep else output

    def output(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        """Call the function on each slice of a batch, and join the columns that it returns."""
        size = self.batch_size or max(len(batch), 1)
        starts = range(0, max(len(batch), 1), size)
        outputs = [self._called(batch[i : i + size], derive(seed, i)) for i in starts]
        schema = self.schema
        if schema is None:
            schema = widest([output.schema for output in outputs])
        outputs = [self._conformed(output, schema) for output in outputs]
        return outputs[0] if len(outputs) == 1 else joined(outputs, schema)

    def _called(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        output = self._batch_of(self.function(batch, seed))
        if self.keep and len(output) != len(batch):
            raise ValueError(
                f"With keep=True, {self.function.name} must give a row for each of its "
                f"{len(batch)}, not {len(output)}. Change the number of rows in a step of its own."
            )
        return output

    def _batch_of(self, result: Any) -> pa.RecordBatch:
        is_ready = isinstance(result, pa.RecordBatch | pa.Table | Mapping)
        if not is_ready and (stream := stream_of(result)) is not None:
            result = stream.read_all()
        if isinstance(result, pa.Table):
            result = joined(result.to_batches(), result.schema)
        if isinstance(result, Mapping):
            names, columns = list(result), list(result.values())
        elif isinstance(result, pa.RecordBatch):
            if not self.declared:
                return result
            names, columns = result.schema.names, result.columns
        else:
            raise TypeError(
                f"{self.function.name} must return a RecordBatch, a Table, a frame or a dict of "
                f"columns, not {type(result).__name__}."
            )
        types = {field.name: field.type for field in self.schema or () if self.declared}
        if self.declared and sorted(names) != sorted(types):
            raise TypeError(f"schema= names {list(types)}, but {self.function.name} gave {names}.")
        arrays = [self._array(n, c, types.get(n)) for n, c in zip(names, columns, strict=True)]
        return pa.RecordBatch.from_arrays(arrays, names)

    def _array(self, name: str, values: Any, kind: pa.DataType | None) -> pa.Array:
        try:
            array = to_arrow(values, kind)
            return array if kind is None or array.type == kind else array.cast(kind)
        except (pa.ArrowException, OverflowError) as error:
            raise TypeError(f'Column "{name}" from {self.function.name}: {error}') from error

    def _conformed(self, batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        """Cast a call's output to the schema, where only columns that had no values differ."""
        if batch.schema.equals(schema, check_metadata=True):
            return batch
        if not len(batch):
            return joined([], schema)
        fits = False
        with suppress(pa.ArrowException):
            fits = pa.unify_schemas([schema, batch.schema]).types == schema.types
        if fits and sorted(batch.schema.names) == sorted(schema.names):
            return batch.select(schema.names).cast(schema)
        raise TypeError(
            f"{self.function.name} gave the columns\n{batch.schema.remove_metadata()}\n"
            f"but earlier\n{schema.remove_metadata()}\n"
            "Pass schema= to map_batches, to settle their types."
        )


def merged(given: pa.RecordBatch, output: pa.RecordBatch) -> pa.RecordBatch:
    """Add the output's columns. Each replaces a column of its name, or else goes last."""
    for field, column in zip(output.schema, output.columns, strict=True):
        if (place := given.schema.get_field_index(field.name)) >= 0:
            given = given.set_column(place, field, column)
        else:
            given = given.append_column(field, column)
    return given


def widest(schemas: list[pa.Schema]) -> pa.Schema:
    """The first schema, with its null types filled in from the others where they agree."""
    if any(not schema.equals(schemas[0]) for schema in schemas):
        with suppress(pa.ArrowException):
            return pa.unify_schemas(schemas)
    return schemas[0]


@dataclass(frozen=True)
class Filter:
    """Keeps the rows for which a user's function returns true."""

    function: UserFunction

    rowwise = False
    facts = StepFacts()
    values = ()

    @property
    def name(self) -> str:
        return f"filter({self.function.name})"

    @property
    def random(self) -> bool:
        return self.function.takes_rng or self.function.draws

    @property
    def contents(self) -> Any:
        return self.function.function

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        return _rows_where(batch, self.function(batch, seed), self.name)


@dataclass(frozen=True)
class _ExpressionFilter:
    """Keeps the rows for which a pyarrow expression is true."""

    contents: Any  # the expression

    rowwise, random = True, False
    facts = StepFacts(uses=())

    @cached_property
    def name(self) -> str:
        return f"filter({self.contents})"

    @property
    def values(self) -> list[Any]:
        """The sets of the expression's `isin`s, of which its printed form shows only the ends."""
        # pyarrow pickles an expression as an Arrow file, with a column for each call's options.
        _, (stored,) = self.contents.__reduce__()
        options = (column[0] for column in pa.ipc.open_file(stored).get_batch(0).columns)
        fields = (
            field for one in options if isinstance(one, pa.StructScalar) for field in one.values()
        )
        return [field.values for field in fields if isinstance(field, pa.ListScalar)]

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        from pyarrow import acero

        # pyarrow can't filter every type, so it only computes the mask.
        table = acero.TableSourceNodeOptions(pa.Table.from_batches([batch]))
        project = acero.ProjectNodeOptions([self.contents], ["keep"])
        plan = acero.Declaration("project", project, [acero.Declaration("table_source", table)])
        return _rows_where(batch, plan.to_table(use_threads=False)["keep"], self.name)


def filter_of(condition: Any) -> Filter | _ExpressionFilter:
    import pyarrow.compute as pc

    if isinstance(condition, pc.Expression):
        return _ExpressionFilter(condition)
    return Filter(UserFunction(condition))


def _rows_where(batch: pa.RecordBatch, mask: Any, step: str) -> pa.RecordBatch:
    """The rows for which `mask` is true. A null is not true."""
    mask = to_arrow(mask, None) if hasattr(mask, "__len__") else pa.nulls(0)
    if len(mask) != len(batch) or mask.type not in (pa.bool_(), pa.null()):
        raise TypeError(
            f"{step} must give a bool for each of its {len(batch)} rows, not {len(mask)} of "
            f"{mask.type}."
        )
    is_kept = mask.cast(pa.bool_()).fill_null(False).to_numpy(zero_copy_only=False)
    return rows_at(batch, np.flatnonzero(is_kept))


@dataclass(frozen=True)
class _Select:
    """Keeps some columns, in a given order and under given names."""

    columns: tuple[tuple[str, str], ...]  # each new name, and the old
    passed_on: frozenset[str]  # the control columns, which are kept too

    rowwise, random = True, False
    values = contents = ()

    @property
    def facts(self) -> StepFacts:
        uses = tuple(old for _, old in self.columns)
        needs = (*uses, *self.passed_on)
        return StepFacts(keeps_rows=True, uses=uses, needs=needs, drops_others=True)

    @property
    def name(self) -> str:
        words = (new if new == old else f"{old} as {new}" for new, old in self.columns)
        return f"select({', '.join(words)})"

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        known = batch.schema.names
        columns = [*self.columns, *((name, name) for name in known if name in self.passed_on)]
        for _, old in columns:
            if known.count(old) != 1:
                found = "several columns" if old in known else "no column"
                raise ValueError(f'select finds {found} "{old}" among {known}.')
        chosen = batch.select([old for _, old in columns])
        fields = (f.with_name(new) for f, (new, _) in zip(chosen.schema, columns, strict=True))
        return pa.RecordBatch.from_arrays(chosen.columns, schema=pa.schema(fields))


def select_of(columns: Iterable[str] | Mapping[str, str], hidden: frozenset[str]) -> _Select:
    if isinstance(columns, str):
        columns = [columns]
    if isinstance(columns, set | frozenset) or not isinstance(columns, Iterable):
        raise TypeError(f"select takes a list of names, or a dict of new to old, not {columns!r}.")
    pairs = tuple(columns.items() if isinstance(columns, Mapping) else ((n, n) for n in columns))
    if not all(isinstance(name, str) for pair in pairs for name in pair):
        raise TypeError(f"select takes columns' names, not {columns!r}.")
    names = [new for new, _ in pairs]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"select needs at least one column, and each name once, unlike {names}.")
    return _Select(pairs, hidden - set(names))


@dataclass(frozen=True)
class Align:
    """Gives a source of a mix the columns that all of them share."""

    schema: pa.Schema

    name = "mix"
    rowwise = True
    random = False
    facts = StepFacts(keeps_rows=True, uses=())
    values = contents = ()

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        return batch.select(self.schema.names).cast(self.schema)
