"""`map_batches`: replacing a chunk's rows by what a user's function makes of them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..memory.arrow_blocks import joined
from ..order.rules import StepFacts
from ..order.seeds import derive
from .arrays import stream_of, to_arrow
from .functions import UserFunction


@dataclass(frozen=True)
class Map:
    function: UserFunction
    batch_size: int | None
    schema: pa.Schema | None  # of the function's output, once settled
    declared: bool  # the user gave the schema, so columns are cast to it
    growth: float | None = None  # of a sample's bytes, once it has been tried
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
        return self.function.takes_rng

    def schema_after(self, given: pa.Schema | None) -> pa.Schema | None:
        if not self.keep or self.schema is None:
            return self.schema
        return given and _merged(joined([], given), joined([], self.schema)).schema

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        output = self.output(batch, seed)
        return _merged(batch, output) if self.keep else output

    def output(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        """The function's own columns."""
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


def _merged(given: pa.RecordBatch, output: pa.RecordBatch) -> pa.RecordBatch:
    """A column of the output takes the place of one with its name, or else goes last."""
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


def _fits(given: pa.Schema, schema: pa.Schema) -> bool:
    try:
        return bool(pa.unify_schemas([schema, given]).types == schema.types)
    except pa.ArrowException:
        return False
