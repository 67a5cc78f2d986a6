"""`filter`: keeping some of a chunk's rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..memory import arrow_blocks
from ..order.rules import StepFacts
from .arrays import to_arrow
from .functions import UserFunction


@dataclass(frozen=True)
class Filter:
    condition: Any  # a pyarrow expression, or a UserFunction

    facts = StepFacts()

    @property
    def values(self) -> list[Any]:
        """The sets of an expression's `isin`s, of which its printed form shows only the ends."""
        if not self.rowwise:
            return []
        # pyarrow pickles an expression as an Arrow file, with a column for each call's options.
        _, (stored,) = self.condition.__reduce__()
        options = (column[0] for column in pa.ipc.open_file(stored).get_batch(0).columns)
        fields = (
            field for one in options if isinstance(one, pa.StructScalar) for field in one.values()
        )
        return [field.values for field in fields if isinstance(field, pa.ListScalar)]

    @property
    def name(self) -> str:
        return f"filter({self.condition if self.rowwise else self.condition.name})"

    @property
    def rowwise(self) -> bool:
        return not isinstance(self.condition, UserFunction)

    @property
    def random(self) -> bool:
        return not self.rowwise and self.condition.takes_rng

    @property
    def contents(self) -> Any:
        return self.condition if self.rowwise else self.condition.function

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        keep = self._by_expression(batch) if self.rowwise else self._by_function(batch, seed)
        return arrow_blocks.rows_at(batch, keep)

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
        mask = to_arrow(mask, None) if hasattr(mask, "__len__") else pa.nulls(0)
        if len(mask) != rows or mask.type not in (pa.bool_(), pa.null()):
            raise TypeError(
                f"{self.name} must give a bool for each of its {rows} rows, not {len(mask)} of "
                f"{mask.type}."
            )
        return np.flatnonzero(mask.cast(pa.bool_()).fill_null(False).to_numpy(zero_copy_only=False))


def filter_of(condition: Callable[..., Any] | Any) -> Filter:
    import pyarrow.compute as pc

    return Filter(condition if isinstance(condition, pc.Expression) else UserFunction(condition))
