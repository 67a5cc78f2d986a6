"""What `Records` holds: where its sources come from, and what is known of their rows."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from ringfeed_readers.errors import ReadError, Unavailable
from ringfeed_readers.folder import common_folder
from ringfeed_readers.reader import SAMPLE_FILES, Frame, IndexedReader, Splitting
from ringfeed_readers.scan import Scan

from ..engine.chunks import OpenSplit, rows_of
from ..engine.read import chunks_in_order
from ..job import Feed, Job
from ..order.rules import SPLITTING, RowSizes
from ..order.shares import Counts
from ..runtime.blocks import joined, plan_copy, wire_schema
from ..runtime.functions import generators_kept
from ..runtime.ranks import Scope
from ..source import Step
from ..workers.tasks import TaskContext
from .cache_key import source_recipe
from .sources import First, TakenReader, chosen, no_random_access, with_random_access
from .split import ByIdentity, Part
from .steps import Filter, Map, widest

# How many rows a source has: what metadata tells at once, and what it takes reading to know.

_COUNT_IN_PROCESS_BYTES = 64 << 20
_LISTED_SPLITS = 4096


class _CountedFor(NamedTuple):
    splitting: Splitting
    chunk_bytes: int
    eager: bool
    permuted: bool
    seed: int = 0
    epoch: int = 0


class RowCounts:
    """The counts of a source's rows, which are dear, and so are shared by all of its loaders."""

    def __init__(self) -> None:
        self.total: int | None = None  # once it is known
        self._known: dict[_CountedFor, Counts] = {}

    def of(
        self, job: Job, epoch: int, count: Callable[[int], Counts], *, eager: bool = False
    ) -> Counts:
        """The rows in a job's chunks. `count` is called with an epoch, if they aren't known."""
        (rules,) = job.rules.sources
        key = _CountedFor(rules.splitting, rules.chunk_bytes, eager, rules.permutes_rows)
        if job.counts_vary:
            key = key._replace(seed=job.rules.settings.seed, epoch=epoch)
        if key not in self._known:
            counts = count(key.epoch)
            if job.counts_vary:
                self._known.clear()
            self._known[key] = counts
        return self._known[key]


def listed_rows(feed: Feed) -> int | None:
    """The rows, where the metadata that settled the schema tells them."""
    reader = feed.reader
    if not feed.keeps_rows or feed.has_pipe:
        return None
    if isinstance(reader, IndexedReader):
        return feed.scan.length
    if isinstance(reader, TakenReader):
        return reader.rows if reader.later is None else None
    if len(reader.source.files) > SAMPLE_FILES or len(feed.splits) > _LISTED_SPLITS:
        return None
    if feed.is_remote and any(split.divisible for split in feed.splits):
        return None  # each of a file's own batches could take a request
    total = 0
    with suppress(Exception):  # damage shows when the rows are read
        for split in feed.splits:
            if (counts := feed.scan.count(split)) is None:
                return None
            total += sum(counts)
        return total
    return None


def count_all(job: Job) -> Counts:
    from ..engine.counting import count_chunks
    from ..engine.scheduler import Scheduler
    from ..workers.processes import open_pool

    feed = job.feed
    is_listed = feed.keeps_rows and len(job.table) > 0 and feed.scan.count(job.table[0]) is not None
    is_quick = is_listed or (not feed.steps and feed.size <= _COUNT_IN_PROCESS_BYTES)
    with closing(Scheduler(open_pool(job, 0 if is_quick else None))) as scheduler:
        return count_chunks(scheduler, 0, progress=True)


# Trying a source's steps on its first rows, to find their schemas and sizes.

_SAMPLE_ROWS = 1024
_SAMPLE_CHUNKS = 64
_SAMPLE_BYTES = 64 << 10


class Settled(NamedTuple):
    feed: Feed  # with each map's schema set
    schema: pa.Schema | None  # after its steps. A pipe's may stay unknown


def settle(feed: Feed) -> Settled:
    if not feed.steps:
        return Settled(feed, feed.scan.schema)
    rows = feed.steps[0].facts.call_rows
    schema, done = feed.scan.schema, replace(feed, steps=())
    done = done.split_by(replace(SPLITTING, row_multiple=rows or 1))
    if not (feed.rowwise or feed.has_pipe or feed.row_sizes):
        done = replace(done, row_sizes=_row_sizes(done))
    for step in feed.steps:
        if isinstance(step, Map):
            if step.schema is None and not feed.has_pipe:
                step = _tried(step, done, schema)
            schema = step.schema_after(schema)
        elif schema is not None and (step.rowwise or not isinstance(step, Filter)):
            schema = step(joined([], schema), 0).schema
        done = replace(done, steps=(*done.steps, step))
    return Settled(done, schema)


def _row_sizes(feed: Feed) -> RowSizes | None:
    """From the first rows. None if there are none, or if they are damaged."""
    job = Job.in_file_order(feed, chunk_bytes=_SAMPLE_BYTES)
    context, rows, stored, decoded = TaskContext(job), 0, 0, 0
    try:
        for number in range(min(len(job.table), _SAMPLE_CHUNKS)):
            if (chunk := OpenSplit(job, 0, number).read()) is None:
                continue
            batches = rows_of(context, 0, chunk, None)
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


def _tried(step: Map, before: Feed, given: pa.Schema) -> Map:
    """On the first chunk, and on more only while a column has shown no values."""
    schemas, taken, made = [], 0, 0
    with generators_kept(), closing(chunks_in_order(replace(before, hidden=frozenset()))) as read:
        chunks = (batch for chunk in read for batch in chunk.batches)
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
    """Its rows' bytes, however its buffers are laid out."""
    return plan_copy([batch], wire_schema(batch.schema)).weight


def _has_null_type(kind: pa.DataType) -> bool:
    members = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_null(kind) or any(map(_has_null_type, members))


# What a method of `Records` does to each of its sources, once their rows are first needed.


class Operation(Protocol):
    @property
    def recipe(self) -> Any:
        """All that decides what it does. Caches are found by it, so its form never changes."""

    def __call__(self, feed: Feed) -> Feed: ...


@dataclass(frozen=True)
class AddStep:
    step: Step
    hidden: frozenset[str]  # after it

    @property
    def recipe(self) -> Any:
        return self.step.name, self.step.contents

    def __call__(self, feed: Feed) -> Feed:
        return replace(feed, steps=(*feed.steps, self.step), hidden=self.hidden)


@dataclass(frozen=True)
class Take:
    rows: int

    @property
    def recipe(self) -> str:
        return f"take({self.rows})"

    def __call__(self, feed: Feed) -> Feed:
        scan = feed.scan
        if isinstance(feed.reader, IndexedReader) and feed.keeps_rows:
            subset = First(min(self.rows, scan.length), scan.subset)
            return _narrowed(feed, replace(scan, subset=subset), self.recipe)
        feed, schema = settle(feed)
        reader = TakenReader(feed, schema, self.rows)
        taken = replace(feed, steps=(), row_sizes=None, narrowed_by=tuple(feed.step_names))
        return _narrowed(taken, Scan(scan.format, reader, scan.options, schema), self.recipe)


@dataclass(frozen=True)
class KeepPart:
    """Of the rows as they are read, whatever steps there are."""

    part: Part

    @property
    def recipe(self) -> str:
        return f"split({self.part})"

    def __call__(self, feed: Feed) -> Feed:
        scan, reader = feed.scan, feed.reader
        choice = ByIdentity(self.part, common_folder(scan.source.files))
        if isinstance(reader, IndexedReader):
            scan = replace(scan, subset=chosen(scan, choice, keeps_few=self.part.share < 0.5))
        elif not isinstance(reader, TakenReader):
            scan = scan.with_choice(replace(choice, earlier=scan.choice))
        elif isinstance(reader.feed.reader, TakenReader):
            raise ValueError("split can't follow two takes. Pass by=, or put a cache before it.")
        else:
            inner = reader.feed.reading(reader.feed.scan.telling_places())
            later = replace(choice, earlier=reader.later)
            scan = replace(scan, reader=TakenReader(inner, reader.schema(), reader.wanted, later))
        return _narrowed(feed, scan, self.recipe)


def _narrowed(feed: Feed, scan: Scan, name: str) -> Feed:
    return replace(feed.reading(scan), narrowed_by=(*feed.narrowed_by, name))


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
