"""What `Records` holds: where its sources come from, and what is known of their rows."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import pyarrow as pa

from ringfeed_readers.indexed import IndexedReader
from ringfeed_readers.scan import Scan

from ..job import Feed, Job
from ..order.ranks import Scope
from ..order.rules import SPLITTING
from ..steps import Step
from .caching.recipes import source_recipe
from .counts import RowCounts, count_all, listed_rows
from .schema import Settled, settle
from .sources.mapped import no_random_access, with_random_access
from .sources.operations import AddStep, Operation


class Origin(Protocol):
    """It makes a plan's sources, which may take long. So it is asked only at their first use."""

    def feeds(self) -> tuple[Feed, ...]: ...

    def recipe(self) -> Any:
        """All that decides its rows, for a cache's key."""

    def unbuilt_cache(self) -> str | None:
        """The folder of a cache that `feeds` would have to build."""

    def with_random_access(self) -> "Origin": ...


@dataclass(frozen=True)
class Listed:
    listed: tuple[Feed, ...]

    def feeds(self) -> tuple[Feed, ...]:
        return self.listed

    def recipe(self) -> Any:
        (feed,) = self.listed
        return source_recipe(feed.scan)

    def unbuilt_cache(self) -> None:
        return None

    def with_random_access(self) -> Origin:
        if all(isinstance(feed.reader, IndexedReader) for feed in self.listed):
            return self
        return Listed(tuple(map(with_random_access, self.listed)))


@dataclass(frozen=True)
class _Derived:
    parent: "Plan"
    operation: Operation

    def feeds(self) -> tuple[Feed, ...]:
        parent = self.parent
        return tuple(
            map(self.operation, parent.ready if "settled" in vars(parent) else parent.feeds)
        )

    def recipe(self) -> Any:
        return self.parent.origin.recipe(), self.operation.recipe

    def unbuilt_cache(self) -> str | None:
        return self.parent.origin.unbuilt_cache()

    def with_random_access(self) -> Origin:
        origin = self.parent.origin.with_random_access()
        if origin is self.parent.origin:
            return self
        return _Derived(replace(self.parent, origin=origin), self.operation)


@dataclass(frozen=True)
class Plan:
    origin: Origin
    hidden: frozenset[str]  # the control columns, which are the same for all sources
    has_pipe: bool = False
    scope: Scope = "world"  # of a plan that isn't a mix
    random_step: str | None = None  # the name of one that takes `rng`
    splits: tuple[tuple[int, bool], ...] = ()  # each one's seed, and whether it was by a column
    mix: tuple[int, ...] | None = None  # the sources' weights, if they are mixed
    given_weights: tuple[float, ...] = (1,)  # as the user wrote them, those of 0 too
    counts: RowCounts = field(default_factory=RowCounts, compare=False)

    @classmethod
    def of(
        cls,
        scan: Scan,
        hidden: frozenset[str] = frozenset(),
        max_errors: int = 0,
        scope: Scope | None = None,
    ) -> "Plan":
        piped = any(file.is_pipe for file in scan.source.files)
        scope = scope or ("rank" if piped else "world")
        scan = scan.with_splitting(SPLITTING)
        feed = Feed(scan, scan.splits(), (), hidden, max_errors, scope)
        return cls(Listed((feed,)), hidden, piped, scope)

    @cached_property
    def feeds(self) -> tuple[Feed, ...]:
        """As they were described."""
        return self.origin.feeds()

    @property
    def weights(self) -> tuple[int, ...]:
        return self.mix or (1,)

    @cached_property
    def settled(self) -> list[Settled]:
        """Finding a map's schema runs it, so that waits until it is needed."""
        return [settle(feed) for feed in self.feeds]

    @property
    def ready(self) -> tuple[Feed, ...]:
        """The sources, with their maps' schemas known."""
        return tuple(source.feed for source in self.settled)

    @property
    def schema(self) -> pa.Schema | None:
        """With the control columns. None until a pipe is read."""
        return self.settled[0].schema

    @property
    def delivered_schema(self) -> pa.Schema:
        schema = self.schema
        if schema is None:
            schema = pa.schema(self.feeds[0].scan.source.types.items())
        return pa.schema([f for f in schema if f.name not in self.hidden], schema.metadata)

    @property
    def total(self) -> int | None:
        """The rows, if they were counted or metadata tells them."""
        return self._listed_rows if self.counts.total is None else self.counts.total

    @cached_property
    def _listed_rows(self) -> int | None:
        return None if self.mix else listed_rows(self.feeds[0])

    def after(self, operation: Operation, **changes: Any) -> "Plan":
        """With something done to every source."""
        return replace(self, origin=_Derived(self, operation), counts=RowCounts(), **changes)

    def then(self, step: Step, hidden: frozenset[str] | None = None) -> "Plan":
        hidden = self.hidden if hidden is None else hidden
        random_step = step.name if step.random else self.random_step
        return self.after(AddStep(step, hidden), hidden=hidden, random_step=random_step)

    def with_random_access(self) -> "Plan":
        """The same rows, from indexed sources."""
        plan = self
        if (origin := self.origin.with_random_access()) is not self.origin:
            plan = replace(self, origin=origin, counts=RowCounts())
            plan.counts.total = self.counts.total
        if not all(isinstance(feed.reader, IndexedReader) for feed in plan.feeds):
            raise no_random_access("take comes after a step that may change the number of rows")
        return plan

    def count(self) -> int:
        if self.total is None:
            (feed,) = self.ready
            job = Job.in_file_order(feed)
            self.counts.total = sum(map(sum, self.counts.of(job, 0, lambda _: count_all(job))))
        assert self.total is not None
        return self.total
