"""`mix`: several sources as one endless stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from ..order.rules import StepFacts
from .plan import Plan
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
    values = ()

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
    feeds, schemas, shares, given = [], [], [], list[float]()
    for source, weight in zip(records, weights, strict=True):
        plan = plan_of(source)
        given += [weight * (part / sum(plan.given_weights)) for part in plan.given_weights]
        for (feed, schema), part in zip(plan.settled, plan.weights, strict=True):
            if schema is None:
                raise ValueError("To mix a pipe, give its columns: map_batches(fn, schema=...).")
            if weight:
                feeds.append(feed)
                schemas.append(schema)
                share = weight / sum(weights) * part / sum(plan.weights)
                shares.append(max(1, round(share * _RESOLUTION)))
    common = _common(schemas, [feed.hidden for feed in feeds])
    hidden = frozenset().union(*(feed.hidden for feed in feeds))
    aligned = []
    for feed, schema in zip(feeds, schemas, strict=True):
        steps = feed.steps if schema.equals(common) else (*feed.steps, Align(common))
        aligned.append(replace(feed, hidden=hidden, steps=steps))
    return Records(Plan(tuple(aligned), tuple(shares), tuple(map(_plainly, given))))


def _plainly(weight: float) -> float:
    """So that it prints as it was written."""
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
