"""`mix`: several sources as one endless stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import pyarrow as pa

from ..order.rules import StepFacts
from ..source import Source
from .plan import Origin, Plan
from .records import Records, plan_of

_RESOLUTION = 1 << 30


@dataclass(frozen=True)
class Align:
    """Gives a source of a mix the columns that all of them share."""

    schema: pa.Schema

    name = "mix"
    rowwise = True
    random = False
    facts = StepFacts(keeps_rows=True)
    values = contents = ()

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        return batch.select(self.schema.names).cast(self.schema)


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
    return Records(
        Plan(
            mixed,
            mixed.sources()[0].hidden,  # which also refuses sources that differ
            has_pipe=any(plan.has_pipe for plan in plans),
            splits=tuple(split for plan in plans for split in plan.splits),
            mix=tuple(shares),
            given_weights=tuple(map(_plainly, given)),
        )
    )


@dataclass(frozen=True)
class _Mixed(Origin):
    plans: tuple[Plan, ...]

    def sources(self) -> tuple[Source, ...]:
        settled = [one for plan in self.plans for one in plan.settled]
        common = _common(
            [schema for _, schema in settled], [source.hidden for source, _ in settled]
        )
        hidden = frozenset().union(*(source.hidden for source, _ in settled))
        aligned = []
        for source, schema in settled:
            steps = source.steps if common.equals(schema) else (*source.steps, Align(common))
            aligned.append(replace(source, hidden=hidden, steps=steps))
        return tuple(aligned)

    def recipe(self) -> NoReturn:
        raise TypeError("A mix is endless. Cache its sources.")

    def with_random_access(self) -> Origin:
        return _Mixed(tuple(plan.with_random_access() for plan in self.plans))


def _plainly(weight: float) -> float:
    """A whole weight becomes an int, so that it prints as it was written."""
    return int(weight) if weight.is_integer() else weight


def _common(schemas: list[pa.Schema], hidden: list[frozenset[str]]) -> pa.Schema:
    """The delivered columns, which must match, and the control columns that all sources have."""
    shown = [sorted(set(s.names) - h) for s, h in zip(schemas, hidden, strict=True)]
    if any(names != shown[0] for names in shown):
        raise ValueError(f"The sources of a mix must have the same columns, not {shown}.")
    names = [name for name in schemas[0].names if all(name in s.names for s in schemas)]
    try:
        shared = [pa.schema([s.field(name) for name in names], s.metadata) for s in schemas]
        return pa.unify_schemas(shared, promote_options="permissive")
    except pa.ArrowException as error:
        raise TypeError(f"The sources of a mix must have types in common: {error}") from error
