"""`BatchBuilder`: how rows become the batch that the training loop receives.

A builder has three methods. `prepare` runs on each chunk before the shuffle, `build` runs on each
batch in a worker, and `finish` runs in the training process. The engine knows no more of batches.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import pyarrow as pa

from ringfeed_readers.errors import ReadError
from ringfeed_readers.memory import Bytes

from ..order.batching import Cuts
from ..order.rules import derive
from ..runtime import blocks
from ..runtime.allocator import BlockWriter, Fields, arrays_in, fields_within
from ..runtime.blocks import WireSchema
from ..runtime.functions import UserFunction, call_seeded
from ..runtime.ring import Allocator, Block
from .plan import TensorPlan
from .results import Packed, arrays_of, batch_of, pack, unpack
from .samples import (
    DefaultCollate,
    become_dataset_worker,
    fetch_samples,
    has_plain_tensors,
    held_generators,
    index_tensors,
    is_stored,
    seed_generators,
)
from .shelves import Shelf, Shelves, sample_bytes
from .specs import Provenance

Content: TypeAlias = bytes | Fields  # the key of an Arrow schema, or where each array lies

_LIGHT_BYTES = 256 << 20  # of samples, which one core stacks in about a tenth of a second
_LEAST_SAMPLE_BYTES = 2 << 10  # a smaller sample takes no less time


class PreparedRows(Protocol):
    """The rows of a batch, after `prepare`. They are copied only when a builder asks for them."""

    @property
    def schema(self) -> pa.Schema:
        """The schema that the rows had before `prepare`."""

    @property
    def prepared_schema(self) -> WireSchema:
        """The schema that the rows have after `prepare`."""

    @property
    def seed(self) -> int:
        """The seed of whatever is random in this batch."""

    @property
    def shares_draws(self) -> bool:
        """Whether different columns of a row get the same random crop."""

    @property
    def provenance(self) -> Provenance:
        """What an error may say of where the rows came from."""

    def view(self) -> pa.RecordBatch:
        """The rows, in memory that is no part of the batch's block."""

    def numbers(self) -> list[int]:
        """Return the values of rows that are one column of int64, more quickly than `view`."""

    def write(self, allocator: Allocator) -> Block:
        """Copy the rows into a new block, which the training process can read as Arrow."""

    def place(self, allocator: Allocator) -> tuple[Block, pa.RecordBatch]:
        """Copy the rows' buffers into a new block, and return a view of them there."""

    def calling_user(self) -> AbstractContextManager[None]:
        """The time that is spent inside this context counts as the user's."""


class Built(NamedTuple):
    """A batch in its block, and what the training process needs to read it there."""

    block: Block
    content: Content
    skeleton: bytes | None = None  # of a batch that is more than a dict of tensors
    skipped: Sequence[tuple[int, ReadError]] = ()  # each row that the batch lacks, and why

    def holding(self, cuts: Cuts, first_row: int | None) -> "BatchBlock":
        return BatchBlock(*self, cuts, first_row)


Build: TypeAlias = Callable[[PreparedRows, BlockWriter], Built | Shelf]


class BatchBlock(NamedTuple):
    """A block that holds one batch or several, on its way to the training loop."""

    block: Any  # a `Block` in a worker, and its `Lease` in the training process
    content: Content
    skeleton: bytes | None
    skipped: Sequence[tuple[int, ReadError]]
    cuts: Cuts  # its batches, by their rows among those of their group
    first_row: int | None  # the group's row at the block's start. None for one batch as it is


class WorkerId(NamedTuple):
    number: int
    workers: int
    seed: int  # the same for all the workers of a pool
    restarts: int  # how many workers have died in this one's place


class BatchBuilder(ABC):
    calls_user = False  # whether `build` runs a user's code
    user_stage = "transform"  # what stats call the time in that code
    function: Any = None  # the user's, which workers are sent again when it has changed
    delivers_rows = False  # whether a batch is a record batch of rows as they were read
    drops_others = False  # whether only the values that were named are delivered

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.RecordBatch:
        """Do what can be done to a chunk before the shuffle. Its rows keep their order.

        The result's schema must depend only on the chunk's.
        """
        return chunk

    def needed_of(self, schema: pa.Schema) -> Collection[str] | None:
        """The only columns that `prepare` looks at, or None if it may look at any."""
        return None

    def builds_together(self, schema: pa.Schema) -> bool:
        """Whether building several batches as one, and slicing that, gives the same batches."""
        return False

    def content_of(self, data: Bytes, prepared: WireSchema, schema: pa.Schema) -> Content | None:
        """How to read a block of prepared rows, if its slices are batches with no `build`."""
        return None

    @abstractmethod
    def build(self, rows: PreparedRows, writer: BlockWriter) -> Built:
        """Put the batch of some prepared rows into one block."""

    def build_in_turn(self, rows: int, writer: BlockWriter) -> Build:
        """A `build` for consecutive batches of that many rows in all, which may share blocks."""
        return self.build

    def is_light(self) -> bool:
        """Whether making all of an epoch's batches takes less time than starting workers does."""
        return False

    def start_worker(self, worker: WorkerId) -> None:  # noqa: B027
        """Called in each worker process before its first task."""

    def finish(self, tensors: dict[str, Any], skeleton: bytes | None) -> Any:
        """Make the user's batch of a block's arrays, once they are tensors on their device."""
        return unpack(skeleton, tensors)


class ArrowBuilder(BatchBuilder):
    """A batch is a record batch of the rows, without their control columns."""

    delivers_rows = True

    def __init__(self, hidden: frozenset[str]) -> None:
        self._hidden = hidden

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.RecordBatch:
        return _without(chunk, self._hidden)

    def builds_together(self, schema: pa.Schema) -> bool:
        return True

    def content_of(self, data: Bytes, prepared: WireSchema, schema: pa.Schema) -> Content:
        return prepared.key

    def build(self, rows: PreparedRows, writer: BlockWriter) -> Built:
        return Built(rows.write(writer.allocator), rows.prepared_schema.key)


class TensorsBuilder(BatchBuilder):
    """A batch is the dict that `tensors=` asks for."""

    def __init__(self, tensors: TensorPlan) -> None:
        self._tensors, self.drops_others = tensors, tensors.are_named
        self.calls_user, self.function = bool(tensors.functions), tensors.functions

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.RecordBatch:
        return self._tensors.prepare(chunk, provenance)

    def needed_of(self, schema: pa.Schema) -> Collection[str] | None:
        return self._tensors.needed_of(schema)

    def builds_together(self, schema: pa.Schema) -> bool:
        return self._tensors.is_rowwise(schema)

    def content_of(self, data: Bytes, prepared: WireSchema, schema: pa.Schema) -> Content | None:
        if not self._tensors.are_views(schema):
            return None
        rows = blocks.as_batch(blocks.source_in(data), prepared.schema)
        return fields_within(self._tensors.build(rows, schema, self._tensors.context()), data)

    def build(self, rows: PreparedRows, writer: BlockWriter) -> Built:
        tensors = self._tensors
        if tensors.decodes:
            return _decoded(tensors, rows.view(), rows.schema, rows, writer)
        # Most outputs are views of the prepared rows, whose block can then be the batch's own.
        block, prepared = rows.place(writer.allocator)
        return Built(*writer.write(tensors.build(prepared, rows.schema, tensors.context()), block))

    def finish(self, tensors: dict[str, Any], skeleton: bytes | None) -> Any:
        return self._tensors.finish(tensors)


class TransformBuilder(BatchBuilder):
    """A batch is what `transform=` returns, or the tensors of that."""

    calls_user = True

    def __init__(
        self,
        transform: UserFunction,
        hidden: frozenset[str],
        tensors: TensorPlan | None,
        *,
        tensors_are_implied: bool,
    ) -> None:
        """Tensors that only `device=` implies are made of Arrow results alone."""
        self._transform, self._hidden, self._tensors = transform, hidden, tensors
        self.function = transform.function, tensors and tensors.functions
        self._needs_columns = tensors is not None and not tensors_are_implied

    def build(self, rows: PreparedRows, writer: BlockWriter) -> Built:
        batch, tensors = rows.view(), self._tensors
        with rows.calling_user(), writer.offered():
            result = self._transform(batch, rows.seed)
        # Each step replaces `result`: the writer must copy an array that anything else refers to.
        result = self._converted(result)
        if isinstance(result, pa.RecordBatch):
            if tensors is None:
                return _as_arrow(_without(result, self._hidden), writer.allocator)
            schema, result = result.schema, tensors.prepare(result, rows.provenance)
            if tensors.decodes:
                return _decoded(tensors, result, schema, rows, writer)
            result = Packed(tensors.build(result, schema, tensors.context()))
        return Built(*writer.write(result.arrays), result.skeleton)

    def finish(self, tensors: dict[str, Any], skeleton: bytes | None) -> Any:
        batch = unpack(skeleton, tensors)
        return self._tensors.finish(batch) if self._tensors and self._needs_columns else batch

    def _converted(self, result: Any) -> pa.RecordBatch | Packed:
        if isinstance(result, pa.Table):
            result = blocks.joined(result.to_batches(), result.schema)
        if isinstance(result, Mapping):
            columns = {name: value for name, value in result.items() if name not in self._hidden}
            result = batch_of(columns) if self._needs_columns else arrays_of(columns)
        if isinstance(result, pa.RecordBatch):
            return result
        if self._needs_columns:
            raise TypeError(
                f"The transform returned a {type(result).__name__}, which is delivered as it is. "
                "Leave out tensors=, or return a RecordBatch or a dict of columns."
            )
        return pack(result)


class CollateBuilder(BatchBuilder):
    """A batch is what `collate_fn=` makes of the rows as dicts. None means torch's default."""

    calls_user = True

    def __init__(
        self,
        collate_fn: Callable[[Any], Any] | None,
        hidden: frozenset[str],
        *,
        keeps_numpy: bool,
        in_place: bool = True,
    ) -> None:
        self.function = collate_fn
        self._collate = DefaultCollate(in_place=in_place) if collate_fn is None else collate_fn
        self._hidden, self._keeps_numpy = hidden, keeps_numpy

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.RecordBatch:
        return _without(chunk, self._hidden)

    def build(self, rows: PreparedRows, writer: BlockWriter) -> Built:
        batch = rows.view()
        return self._written(rows, writer, rows.seed, lambda: self._collate(batch.to_pylist()))

    def _written(
        self, rows: PreparedRows, writer: BlockWriter, seed: int, collate: Callable[[], Any]
    ) -> Built:
        with rows.calling_user():
            arrays, skeleton = pack(call_seeded(seed, collate), keeps_numpy=self._keeps_numpy)
        return Built(*writer.write(arrays), skeleton)


class DatasetBuilder(CollateBuilder):
    """The rows are a Dataset's indices, and a batch is what `collate_fn=` makes of its samples."""

    user_stage = "dataset"

    def __init__(
        self,
        collate_fn: Callable[[Any], Any] | None,
        dataset: Any,
        *,
        keeps_numpy: bool,
        in_place: bool = True,
    ) -> None:
        super().__init__(collate_fn, frozenset(), keeps_numpy=keeps_numpy, in_place=in_place)
        self._dataset = dataset
        self._generators: list[Any] | None = None

    @property
    def _collates_plainly(self) -> bool:
        return isinstance(self._collate, DefaultCollate) and self._collate.is_plain

    def is_light(self) -> bool:
        dataset = self._dataset
        if not (self._collates_plainly and is_stored(dataset) and len(dataset)):
            return False
        size = sample_bytes(dataset[0])
        return size is not None and len(dataset) * max(size, _LEAST_SAMPLE_BYTES) <= _LIGHT_BYTES

    def start_worker(self, worker: WorkerId) -> None:
        seed = derive(worker.seed, worker.number, worker.restarts) >> 1
        become_dataset_worker(self._dataset, worker.number, worker.workers, seed)
        self._generators = held_generators(self._dataset)

    def build(self, rows: PreparedRows, writer: BlockWriter) -> Built:
        indices, seed = rows.numbers(), rows.seed
        fetch = partial(self._collate_indices, indices)
        return self._written(rows, writer, seed, partial(self._seeded, fetch, seed))

    def builds_together(self, schema: pa.Schema) -> bool:
        return self._collates_plainly and has_plain_tensors(self._dataset)

    def build_in_turn(self, rows: int, writer: BlockWriter) -> Build:
        if not self._collates_plainly:
            return self.build
        shelve = self._shelve_stored if is_stored(self._dataset) else self._shelve
        return partial(shelve, Shelves(writer, rows))

    def _shelve(self, shelves: Shelves, rows: PreparedRows, writer: BlockWriter) -> Built | Shelf:
        def fetch() -> Shelf | Packed:
            samples = fetch_samples(self._dataset, indices)
            shelf = shelves.add(samples)
            return shelf or pack(self._collate(samples), keeps_numpy=self._keeps_numpy)

        indices, seed = rows.numbers(), rows.seed
        with rows.calling_user():
            made = call_seeded(seed, partial(self._seeded, fetch, seed))
        return made if isinstance(made, Shelf) else Built(*writer.write(made.arrays), made.skeleton)

    def _shelve_stored(
        self, shelves: Shelves, rows: PreparedRows, writer: BlockWriter
    ) -> Built | Shelf:
        """Nothing is seeded, unless the samples turn out to be more than plain values."""
        return shelves.add(fetch_samples(self._dataset, rows.numbers())) or self.build(rows, writer)

    def _seeded(self, fetch: Callable[[], Any], seed: int) -> Any:
        generators = self._generators  # in the training process, the Dataset may change at any time
        seed_generators(held_generators(self._dataset) if generators is None else generators, seed)
        try:
            return fetch()
        except StopIteration as error:  # a loop would take it for the epoch's end
            name = type(self._dataset).__name__
            raise RuntimeError(f"{name} raised StopIteration, which would lose samples.") from error

    def _collate_indices(self, indices: Any) -> Any:
        collate, batch = self._collate, None
        if isinstance(collate, DefaultCollate) and not collate.added:
            batch = index_tensors(self._dataset, indices, in_place=collate.in_place)
        return batch or collate(fetch_samples(self._dataset, indices))


def _without(batch: pa.RecordBatch, hidden: frozenset[str]) -> pa.RecordBatch:
    if not hidden:
        return batch
    return batch.select([i for i, name in enumerate(batch.schema.names) if name not in hidden])


def _as_arrow(batch: pa.RecordBatch, allocator: Allocator) -> Built:
    wire = blocks.wire_schema(batch.schema)
    block, _ = blocks.write(blocks.plan_copy([batch], wire), allocator)
    return Built(block, wire.key)


def _decoded(
    tensors: TensorPlan,
    prepared: pa.RecordBatch,
    schema: pa.Schema,
    rows: PreparedRows,
    writer: BlockWriter,
) -> Built:
    """Build tensors whose specs may skip rows, which they find only as the block is written."""
    context = tensors.context(
        rows.seed, shares_draws=rows.shares_draws, calling_user=rows.calling_user
    )
    block, fields = writer.write(tensors.build(prepared, schema, context))
    if context.skipped:
        written = arrays_in(writer.allocator.view(block), fields)
        block, fields = writer.write(
            tensors.without_skipped(written, prepared, schema, context), block
        )
    return Built(block, fields, None, list(context.skipped.items()))
