"""`Plan`, which `Records` holds: where its sources come from, and what is done to each of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from operator import is_
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from ringfeed_readers.errors import ReadError, Unavailable
from ringfeed_readers.find.folders import common_folder
from ringfeed_readers.forks import cached_property
from ringfeed_readers.reader import Frame
from ringfeed_readers.scan import Scan

from ..engine.counting import RowCounts, count_all
from ..engine.read import chunks_in_order, chunks_of
from ..job import Job
from ..order.rules import SPLITTING, RowSizes
from ..runtime.blocks import joined, plan_copy, wire_schema
from ..runtime.functions import UserFunction, generators_kept
from ..runtime.ranks import Scope
from ..source import Source, Step, source_of
from ..workers.tasks import TaskContext
from .cache_inputs import Input
from .cache_key import files_recipe
from .sources import TakenSource, no_random_access, with_random_access
from .split import ByIdentity, HashRange, lead_of
from .steps import Filter, Map, widest

_SAMPLE_ROWS = 1024
_SAMPLE_CHUNKS = 64
_SAMPLE_BYTES = 64 << 10


@dataclass(frozen=True)
class AddStep:
    step: Step
    hidden: frozenset[str]  # after it
    former: Step | None = None  # for `Plan.former`, if the same call made another step then

    @property
    def recipe(self) -> Any:
        return self.step.name, self.step.contents

    def __call__(self, source: Source) -> Source:
        return replace(source, steps=(*source.steps, self.step), hidden=self.hidden).narrowed()


@dataclass(frozen=True)
class Take:
    rows: int

    @property
    def recipe(self) -> str:
        return f"take({self.rows})"

    def __call__(self, source: Source) -> Source:
        first = source.first_rows(self.rows) or TakenSource.of(*_settle(source), self.rows)
        return replace(first, narrowed_by=(*first.narrowed_by, self.recipe))


@dataclass(frozen=True)
class KeepPart:
    """Keeps one part of a split. It chooses among the rows as they are read, before any step."""

    part: HashRange
    root: str | None = None  # from `root=`
    lead: str = ""  # the folders below the root that all the files are in, once an origin has it

    @property
    def recipe(self) -> str:
        """It shows no empty `lead`, as states of formats 1 and 2 always had that one."""
        return f"split({self.part}, in {self.lead})" if self.lead else f"split({self.part})"

    def __call__(self, source: Source) -> Source:
        choice = ByIdentity(self.part, common_folder(source.files).removesuffix(self.lead))
        kept = source.only(choice, keeps_few=self.part.share < 0.5)
        return replace(kept, narrowed_by=(*kept.narrowed_by, self.recipe))


# What a method of `Records` does to each source, once its rows are first needed. Its `recipe` is
# all that decides what it does. Caches are found by that, so its form never changes.
Operation: TypeAlias = AddStep | Take | KeepPart


class Arranged(NamedTuple):
    """An origin and its operations as they are carried out, which a split may change."""

    origin: "Origin"
    operations: tuple[Operation, ...]


class Origin(ABC):
    """Makes a plan's sources, which may take long. So it is asked only at their first use."""

    @abstractmethod
    def sources(self) -> tuple[Source, ...]: ...

    def recipe(self) -> Any:
        """All that decides its rows, for a cache's key."""
        raise TypeError("These rows differ from epoch to epoch, so they can't be cached.")

    def split(self, earlier: tuple[Operation, ...], keep: KeepPart) -> Arranged:
        """How to keep one part of the rows that some operations make of these sources."""
        return Arranged(self, (*earlier, keep))

    def inputs(self) -> list[Input]:
        """What else decides its rows, but was found only as they were made."""
        return []

    def unbuilt_cache(self) -> str | None:
        """The folder of a cache that `sources` would have to build."""
        return None

    def with_random_access(self) -> "Origin":
        return self

    def former(self) -> "Origin":
        return self


@dataclass(frozen=True)
class _Given(Origin):
    source: Source
    recipe_of: Callable[[Scan], Any]

    def sources(self) -> tuple[Source, ...]:
        return (self.source,)

    def recipe(self) -> Any:
        return self.recipe_of(self.source.scan)

    def split(self, earlier: tuple[Operation, ...], keep: KeepPart) -> Arranged:
        return super().split(earlier, replace(keep, lead=lead_of(self.source.files, keep.root)))

    def with_random_access(self) -> Origin:
        source = with_random_access(self.source)
        return self if source is self.source else replace(self, source=source)


@dataclass(frozen=True)
class Plan:
    """An origin and the operations after it, with what is known of them without reading."""

    origin: Origin
    hidden: frozenset[str]  # the control columns, which are the same for all sources
    has_pipe: bool = False
    scope: Scope = "world"  # of a plan that isn't a mix
    max_errors: int = 0  # the bad rows that steps may leave out, even after a cache
    random_step: str | None = None  # the name of one that takes `rng`
    splits: tuple[tuple[int, bool], ...] = ()  # each one's seed, and whether it was by a column
    mix: tuple[int, ...] | None = None  # the sources' weights, if they are mixed
    given_weights: tuple[float, ...] = (1,)  # as the user wrote them, those of 0 too
    counts: RowCounts = field(default_factory=RowCounts, compare=False)
    operations: tuple[Operation, ...] = ()
    parent: "Plan | None" = None  # without the last operation. Its sources needn't be made again

    @classmethod
    def of(
        cls,
        scan: Scan,
        hidden: frozenset[str] = frozenset(),
        max_errors: int = 0,
        scope: Scope | None = None,
        recipe_of: Callable[[Scan], Any] = files_recipe,
    ) -> "Plan":
        piped = any(file.is_pipe for file in scan.source.files)
        scope = scope or ("rank" if piped else "world")
        scan = scan.with_splitting(SPLITTING)
        max_errors = max_errors if scan.source.skip_errors else 0
        source = source_of(scan, hidden=hidden, max_errors=max_errors, scope=scope)
        return cls(_Given(source, recipe_of), hidden, piped, scope, max_errors)

    @cached_property
    def arranged(self) -> Arranged:
        if self.parent is None:
            return Arranged(self.origin, self.operations)
        (origin, earlier), last = self.parent.arranged, self.operations[-1]
        if isinstance(last, KeepPart):
            return origin.split(earlier, last)
        return Arranged(origin, (*earlier, last))

    @cached_property
    def sources(self) -> tuple[Source, ...]:
        """The sources as they were described, whose maps may not have their schemas yet."""
        (origin, operations), parent = self.arranged, self.parent
        if parent is None or parent.arranged.origin is not origin:
            sources = origin.sources()
        else:
            sources = parent.ready if "settled" in vars(parent) else parent.sources
            operations = operations[-1:]
        for operation in operations:
            sources = tuple(map(operation, sources))
        return sources

    def recipe(self) -> Any:
        """All that decides the rows. Caches are found by it, so its form never changes."""
        recipe = self.arranged.origin.recipe()
        for operation in self.arranged.operations:
            recipe = recipe, operation.recipe
        return recipe

    @property
    def functions(self) -> list[Any]:
        """The users' functions in its steps."""
        steps = (one.step for one in self.arranged.operations if isinstance(one, AddStep))
        return [step.function.function for step in steps if isinstance(step, Map | Filter)]

    def with_functions(self, change: Callable[[UserFunction], UserFunction]) -> "Plan":
        """The same plan, none of which has been carried out, with each function replaced."""
        origin, operations = self.arranged
        changed = tuple(
            replace(one, step=replace(one.step, function=change(one.step.function)))
            if isinstance(one, AddStep) and isinstance(one.step, Map | Filter)
            else one
            for one in operations
        )
        return replace(self, origin=origin, operations=changed, parent=None)

    @cached_property
    def former(self) -> "Plan":
        """What the same program meant to the releases that saved states of formats 1 and 2.

        Splits stay as they are. A state reaches only its own part's loader, and if that part
        alone went back to other rows, it would share some with the other parts.
        """
        origin, operations = self.arranged
        changed = tuple(
            AddStep(one.former, one.hidden) if isinstance(one, AddStep) and one.former else one
            for one in operations
        )
        if (earlier := origin.former()) is origin and all(map(is_, changed, operations)):
            return self
        return replace(self, origin=earlier, operations=changed, parent=None, counts=RowCounts())

    @property
    def weights(self) -> tuple[int, ...]:
        return self.mix or (1,)

    @cached_property
    def settled(self) -> list["Settled"]:
        """Finding a map's schema runs it, so that waits until it is needed."""
        return [_settle(source) for source in self.sources]

    @property
    def ready(self) -> tuple[Source, ...]:
        """The sources, with their maps' schemas known."""
        return tuple(source for source, _ in self.settled)

    @property
    def schema(self) -> pa.Schema | None:
        """The schema with the control columns. It is None until a pipe is read."""
        return self.settled[0].schema

    @property
    def delivered_schema(self) -> pa.Schema:
        schema = self.schema
        if schema is None:
            schema = pa.schema(self.sources[0].scan.source.types.items())
        return pa.schema([f for f in schema if f.name not in self.hidden], schema.metadata)

    @property
    def total(self) -> int | None:
        """The rows, if they were counted or metadata tells them."""
        return self._listed_rows if self.counts.total is None else self.counts.total

    @cached_property
    def _listed_rows(self) -> int | None:
        return None if self.mix else self.sources[0].listed_rows()

    def after(self, operation: Operation, **changes: Any) -> "Plan":
        """The plan in which one more thing is done to every source."""
        operations = (*self.operations, operation)
        if isinstance(operation, AddStep):
            changes["hidden"] = operation.hidden
        return replace(self, operations=operations, parent=self, counts=RowCounts(), **changes)

    def then(self, step: Step, hidden: frozenset[str] | None = None) -> "Plan":
        hidden = self.hidden if hidden is None else hidden
        random_step = step.name if step.random else self.random_step
        return self.after(AddStep(step, hidden), random_step=random_step)

    def with_random_access(self) -> "Plan":
        """A plan of the same rows, whose sources are all indexed."""
        plan, (own, operations) = self, self.arranged
        if (origin := own.with_random_access()) is not own:
            plan = replace(
                self, origin=origin, operations=operations, parent=None, counts=RowCounts()
            )
            plan.counts.total = self.counts.total
        if not all(source.traits.is_indexed for source in plan.sources):
            raise no_random_access("take comes after a step that may change the number of rows")
        return plan

    def count(self) -> int:
        if self.total is None:
            (source,) = self.ready
            job = Job.in_file_order(source)
            self.counts.total = sum(map(sum, self.counts.of(job, 0, lambda _: count_all(job))))
        assert self.total is not None
        return self.total


class Settled(NamedTuple):
    source: Source  # with each map's schema set
    schema: pa.Schema | None  # after its steps. A pipe's may stay unknown


def _settle(source: Source) -> Settled:
    """Try a source's steps on its first rows, to find their schemas and sizes."""
    if not source.steps:
        return Settled(source, source.scan.schema)
    rows = source.steps[0].facts.call_rows
    schema, done = source.scan.schema, replace(source, steps=())
    done = done.with_splitting(replace(SPLITTING, row_multiple=rows or 1))
    if source.traits.is_replayable and not (source.rowwise or source.row_sizes):
        done = replace(done, row_sizes=_row_sizes(done))
    for step in source.steps:
        if isinstance(step, Map):
            if step.schema is None and source.traits.is_replayable:
                step = _tried(step, done, schema)
            schema = step.schema_after(schema)
        elif schema is not None and (step.rowwise or not isinstance(step, Filter)):
            schema = step(joined([], schema), 0).schema
        done = replace(done, steps=(*done.steps, step))
    return Settled(done, schema)


def _row_sizes(source: Source) -> RowSizes | None:
    """Measure the first rows. Returns None if there are none, or if they are damaged."""
    job = Job.in_file_order(source, chunk_bytes=_SAMPLE_BYTES)
    context, rows, stored, decoded = TaskContext(job), 0, 0, 0
    try:
        for number in range(min(len(job.table), _SAMPLE_CHUNKS)):
            chunk, batches = next(chunks_of(context, number), (None, []))
            if chunk is None:
                continue
            size, is_one_chunk = job.table.shape(number)
            weight = sum(map(_weight, batches))
            if isinstance(chunk.content, Frame):
                size = len(chunk.content.data)
            elif not is_one_chunk:
                size = weight
            rows, stored, decoded = rows + sum(map(len, batches)), stored + size, decoded + weight
            if rows and 2 * stored >= _SAMPLE_BYTES:
                break
    except Unavailable:
        raise
    except ReadError:
        pass  # it is raised when its turn comes
    return RowSizes(max(stored / rows, 1), decoded / rows) if rows else None


def _tried(step: Map, before: Source, given: pa.Schema) -> Map:
    """Try a map on the first chunk, and on more only while a column has shown no values."""
    schemas, taken, made = [], 0, 0
    with generators_kept(), closing(chunks_in_order(replace(before, hidden=frozenset()))) as read:
        chunks = (batch for batches, _ in read for batch in batches)
        for chunk in islice(chunks, _SAMPLE_CHUNKS):
            sample = chunk[: step.batch_size or _SAMPLE_ROWS]
            output = step.output(sample, 0)
            if len(output):
                taken, made = taken + _weight(sample), made + _weight(output)
                schemas.append(output.schema)
                if not any(map(_has_null_type, widest(schemas).types)):
                    break
        schema = widest(schemas) if schemas else step.output(joined([], given), 0).schema
    return replace(step, schema=schema, growth=made / taken if taken else None)


def _weight(batch: pa.RecordBatch) -> int:
    """The bytes of a batch's rows, however its buffers are laid out."""
    return plan_copy([batch], wire_schema(batch.schema)).weight


def _has_null_type(kind: pa.DataType) -> bool:
    members = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_null(kind) or any(map(_has_null_type, members))
