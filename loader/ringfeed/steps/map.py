"""What `map_batches`, `filter` and `mix` do to each chunk, before the shuffle."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from .._gather import Gather, Rows
from ..memory import arrow_blocks as blocks
from ..memory.ring import Heap
from .functions import UserFunction, derive


@dataclass(frozen=True)
class Map:
    function: UserFunction
    batch_size: int | None
    schema: pa.Schema | None  # of its output, once settled
    declared: bool  # the user gave the schema, so columns are cast to it

    rowwise = False
    min_chunk_bytes = 0

    @property
    def name(self) -> str:
        return f"map_batches({self.function.name}, {self.batch_size})"

    @property
    def random(self) -> bool:
        return self.function.takes_rng

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        size = self.batch_size or max(len(batch), 1)
        starts = range(0, max(len(batch), 1), size)
        outputs = [
            self._batch_of(self.function(batch[i : i + size], derive(seed, i))) for i in starts
        ]
        schema = self.schema
        if schema is None:
            schema = widest([output.schema for output in outputs])
        outputs = [self._conformed(output, schema) for output in outputs]
        return outputs[0] if len(outputs) == 1 else blocks.joined(outputs, schema)

    def _batch_of(self, result: Any) -> pa.RecordBatch:
        if isinstance(result, pa.Table):
            result = blocks.joined(result.to_batches(), result.schema)
        if isinstance(result, Mapping):
            names, columns = list(result), list(result.values())
        elif isinstance(result, pa.RecordBatch):
            if not self.declared:
                return result
            names, columns = result.schema.names, result.columns
        else:
            raise TypeError(
                f"{self.function.name} must return a RecordBatch, a Table or a dict of columns, "
                f"not {type(result).__name__}."
            )
        types = {field.name: field.type for field in self.schema or () if self.declared}
        if self.declared and sorted(names) != sorted(types):
            raise TypeError(f"schema= names {list(types)}, but {self.function.name} gave {names}.")
        arrays = [self._array(n, c, types.get(n)) for n, c in zip(names, columns, strict=True)]
        return pa.RecordBatch.from_arrays(arrays, names)

    def _array(self, name: str, values: Any, kind: pa.DataType | None) -> pa.Array:
        try:
            array = _to_arrow(values, kind)
            return array if kind is None or array.type == kind else array.cast(kind)
        except (pa.ArrowException, OverflowError) as error:
            raise TypeError(f'Column "{name}" from {self.function.name}: {error}') from error

    def _conformed(self, batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        """Only a column with no values to show its type, such as empty lists, takes another."""
        if batch.schema.equals(schema, check_metadata=True):
            return batch
        if not len(batch):
            return blocks.joined([], schema)
        if sorted(batch.schema.names) == sorted(schema.names) and _fits(batch.schema, schema):
            return batch.select(schema.names).cast(schema)
        raise TypeError(
            f"{self.function.name} gave the columns\n{batch.schema.remove_metadata()}\n"
            f"but earlier\n{schema.remove_metadata()}\n"
            "Pass schema= to map_batches, to settle their types."
        )


def _to_arrow(values: Any, kind: pa.DataType | None) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    if isinstance(values, pa.Array):
        return values
    if hasattr(values, "detach"):
        values = values.detach().numpy()
    if isinstance(values, np.ndarray) and values.ndim > 1:
        flat = pa.array(values.reshape(-1))
        rows = pa.FixedSizeListArray.from_arrays(flat, int(np.prod(values.shape[1:])))
        if values.ndim == 2:
            return rows
        return pa.ExtensionArray.from_storage(
            pa.fixed_shape_tensor(flat.type, values.shape[1:]), rows
        )
    # Given an integer type, pyarrow would cut 1.5 in a list to 1. A cast refuses to.
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        if kind is None:
            raise
        return pa.array(values, kind)


def widest(schemas: list[pa.Schema]) -> pa.Schema:
    """The first schema, with its null types filled in from the others where they agree."""
    if any(not schema.equals(schemas[0]) for schema in schemas):
        with suppress(pa.ArrowException):
            return pa.unify_schemas(schemas)
    return schemas[0]


def _fits(given: pa.Schema, schema: pa.Schema) -> bool:
    try:
        return bool(pa.unify_schemas([schema, given]).types == schema.types)
    except pa.ArrowException:
        return False


@dataclass(frozen=True)
class Filter:
    condition: Any  # a pyarrow expression, or a UserFunction

    min_chunk_bytes = 0

    @property
    def name(self) -> str:
        return f"filter({self.condition if self.rowwise else self.condition.name})"

    @property
    def rowwise(self) -> bool:
        return not isinstance(self.condition, UserFunction)

    @property
    def random(self) -> bool:
        return not self.rowwise and self.condition.takes_rng

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        keep = self._by_expression(batch) if self.rowwise else self._by_function(batch, seed)
        if len(keep) == len(batch):
            return batch
        rows, form = Rows(), blocks.form_of(batch.schema)
        rows.add_each(0, keep)
        gather = Gather(form.layout, [blocks.export(batch)], rows)
        return blocks.as_batch(blocks.source_in(blocks.write(gather, Heap())[1]), batch.schema)

    def _by_expression(self, batch: pa.RecordBatch) -> np.ndarray[Any, Any]:
        """pyarrow can't filter every type, so it only says which rows."""
        from pyarrow import acero

        source = acero.TableSourceNodeOptions(pa.Table.from_batches([batch]))
        plan = acero.Declaration.from_sequence(
            [
                acero.Declaration("table_source", source),
                acero.Declaration("project", acero.ProjectNodeOptions([self.condition], ["keep"])),
            ]
        )
        return self._chosen(plan.to_table(use_threads=False)["keep"], len(batch))

    def _by_function(self, batch: pa.RecordBatch, seed: int) -> np.ndarray[Any, Any]:
        return self._chosen(self.condition(batch, seed), len(batch))

    def _chosen(self, mask: Any, rows: int) -> np.ndarray[Any, Any]:
        """The numbers of the rows for which `mask` is true. A null is not true."""
        mask = _to_arrow(mask, None) if hasattr(mask, "__len__") else pa.nulls(0)
        if len(mask) != rows or mask.type not in (pa.bool_(), pa.null()):
            raise TypeError(
                f"{self.name} must give a bool for each of its {rows} rows, not {len(mask)} of "
                f"{mask.type}."
            )
        return np.flatnonzero(mask.cast(pa.bool_()).fill_null(False).to_numpy(zero_copy_only=False))


@dataclass(frozen=True)
class Align:
    """Gives a source of a mix the columns that all of them share."""

    schema: pa.Schema

    name = "mix"
    rowwise, random, min_chunk_bytes = True, False, 0

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        return batch.select(self.schema.names).cast(self.schema)


def filter_of(condition: Callable[..., Any] | Any) -> Filter:
    import pyarrow.compute as pc

    return Filter(condition if isinstance(condition, pc.Expression) else UserFunction(condition))
