"""`select`: keeping some columns, in a given order and under given names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pyarrow as pa

from ..order.rules import StepFacts


@dataclass(frozen=True)
class Select:
    columns: tuple[tuple[str, str], ...]  # each new name, and the old
    passed_on: frozenset[str]  # control columns, which stay where there are any

    rowwise, random = True, False
    facts = StepFacts(keeps_rows=True)
    values = contents = ()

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


def select_of(columns: Iterable[str] | Mapping[str, str], hidden: frozenset[str]) -> Select:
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
    return Select(pairs, hidden - set(names))
