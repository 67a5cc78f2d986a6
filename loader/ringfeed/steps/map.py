"""`map_batches`: replacing a chunk's rows by what a user's function makes of them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..memory.arrow_blocks import joined
from ..order.rules import StepFacts
from ..order.seeds import derive
from .arrays import to_arrow
from .functions import UserFunction


@dataclass(frozen=True)
class Map:
    function: UserFunction
    batch_size: int | None
    schema: pa.Schema | None  # of its output, once settled
    declared: bool  # the user gave the schema, so columns are cast to it
    growth: float | None = None  # of a sample's bytes, once it has been tried

    rowwise = False
    values = ()

    @property
    def facts(self) -> StepFacts:
        return StepFacts(self.growth, self.batch_size or 0)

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
        return outputs[0] if len(outputs) == 1 else joined(outputs, schema)

    def _batch_of(self, result: Any) -> pa.RecordBatch:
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
            array = to_arrow(values, kind)
            return array if kind is None or array.type == kind else array.cast(kind)
        except (pa.ArrowException, OverflowError) as error:
            raise TypeError(f'Column "{name}" from {self.function.name}: {error}') from error

    def _conformed(self, batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        """Only a column with no values to show its type, such as empty lists, takes another."""
        if batch.schema.equals(schema, check_metadata=True):
            return batch
        if not len(batch):
            return joined([], schema)
        if sorted(batch.schema.names) == sorted(schema.names) and _fits(batch.schema, schema):
            return batch.select(schema.names).cast(schema)
        raise TypeError(
            f"{self.function.name} gave the columns\n{batch.schema.remove_metadata()}\n"
            f"but earlier\n{schema.remove_metadata()}\n"
            "Pass schema= to map_batches, to settle their types."
        )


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
