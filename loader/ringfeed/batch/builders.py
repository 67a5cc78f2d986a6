"""`BatchBuilder`: how rows become the batch that the training loop receives.

A builder has three methods. `prepare` runs on each chunk before the shuffle, `build` runs on each
batch in a worker, and `finish` runs in the training process. The engine knows no more of batches.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from ringfeed_readers.errors import ReadError
from ringfeed_readers.memory import Bytes

from ..order.batching import Cuts
from ..runtime import blocks
from ..runtime.allocator import BatchMemory
from ..runtime.blocks import Field, WireSchema
from ..runtime.functions import UserFunction
from ..runtime.ring import Allocator, Block
from .encoded import Provenance
from .plan import TensorPlan
from .results import Packed, arrays_of, batch_of, pack, unpack
from .samples import Collator


class PreparedRows(Protocol):
    """The rows of a batch, after `prepare`. They are copied only when a builder asks for them."""

    @property
    def schema(self) -> pa.Schema:
        """The schema that the rows had before `prepare`."""

    @property
    def prepared_schema(self) -> WireSchema: ...

    @property
    def seed(self) -> int:
        """The seed of whatever is random in this batch."""

    @property
    def provenance(self) -> Provenance:
        """What an error may say of where the rows came from."""

    def view(self) -> pa.RecordBatch:
        """The rows, in memory that is no part of the batch's block."""

    def write(self, allocator: Allocator) -> Block:
        """Copy the rows into a new block, which the training process can read as Arrow."""

    def place(self, allocator: Allocator) -> tuple[Block, Bytes, pa.RecordBatch]:
        """Copy the rows' buffers into a new block, and return a view of them there."""

    def calling_user(self) -> AbstractContextManager[None]:
        """The time that is spent inside this context counts as the user's."""


class Built(NamedTuple):
    """What `build` made."""

    block: Block
    content: bytes | dict[str, Field]  # the key of an Arrow schema, or where each array lies
    skeleton: bytes | None = None  # of a batch that is more than a dict of tensors
    skipped: Sequence[tuple[int, ReadError]] = ()  # each row that the batch lacks, and why


class BatchBlock(NamedTuple):
    """A block that holds one batch or several, on its way to the training loop."""

    block: Any  # a `Block` in a worker, and its `Lease` in the training process
    content: bytes | dict[str, Field]
    skeleton: bytes | None
    skipped: Sequence[tuple[int, ReadError]]
    cuts: Cuts  # its batches, by their rows among those of their group
    first_row: int | None  # the group's row at the block's start. None for one batch as it is


class BatchBuilder(ABC):
    calls_user = False  # whether `build` runs a user's code
    delivers_rows = False  # whether a batch is only a slice of prepared rows

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.RecordBatch:
        """Do what can be done to a chunk before the shuffle. Its rows keep their order.

        The result's schema must depend only on the chunk's.
        """
        return chunk

    def builds_together(self, schema: pa.Schema) -> bool:
        """Whether building several batches as one, and slicing that, gives the same batches."""
        return False

    @abstractmethod
    def build(self, rows: PreparedRows, memory: BatchMemory) -> Built: ...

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

    def build(self, rows: PreparedRows, memory: BatchMemory) -> Built:
        return Built(rows.write(memory.allocator), rows.prepared_schema.key)


class TensorsBuilder(BatchBuilder):
    """A batch is the dict that `tensors=` asks for."""

    def __init__(self, tensors: TensorPlan) -> None:
        self.tensors = tensors

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.RecordBatch:
        """Stacking before the shuffle leaves it a few wide columns to move."""
        return self.tensors.prepare(chunk, provenance)

    def builds_together(self, schema: pa.Schema) -> bool:
        return not self.tensors.images and self.tensors.is_rowwise(schema)

    def build(self, rows: PreparedRows, memory: BatchMemory) -> Built:
        if self.tensors.images:
            packed = _packed(self.tensors, rows.view(), rows.schema, rows.seed, memory)
            return _stored(packed, memory)
        block, data, prepared = rows.place(memory.allocator)
        arrays = self.tensors.outline(prepared, rows.schema)
        fields = blocks.fields_within(arrays, data)
        if fields and (not memory.widest_first or blocks.is_widest_first(arrays)):
            return Built(block, fields)
        copy, fields = blocks.write_arrays(arrays, memory.allocator)
        memory.allocator.free(block)
        return Built(copy, fields)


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
        self._transform, self._hidden, self.tensors = transform, hidden, tensors
        self._needs_columns = tensors is not None and not tensors_are_implied

    def build(self, rows: PreparedRows, memory: BatchMemory) -> Built:
        batch = rows.view()
        with rows.calling_user(), memory.offered():
            result = self._transform(batch, rows.seed)
        result = self._laid_out(result, rows, memory)
        if isinstance(result, Packed):
            return _stored(result, memory)
        wire = blocks.wire_schema(result.schema)
        block, _ = blocks.write(blocks.plan_copy([result], wire), memory.allocator)
        return Built(block, wire.key)

    def _laid_out(
        self, result: Any, rows: PreparedRows, memory: BatchMemory
    ) -> pa.RecordBatch | Packed:
        if isinstance(result, pa.Table):
            result = blocks.joined(result.to_batches(), result.schema)
        if isinstance(result, Mapping):
            columns = {name: value for name, value in result.items() if name not in self._hidden}
            result = batch_of(columns) if self._needs_columns else arrays_of(columns)
        if not isinstance(result, pa.RecordBatch):
            if self._needs_columns:
                raise TypeError(
                    f"The transform returned a {type(result).__name__}, which is delivered as it "
                    "is. Leave out tensors=, or return a RecordBatch or a dict of columns."
                )
            return pack(result)
        if self.tensors is None:
            return _without(result, self._hidden)
        prepared = self.tensors.prepare(result, rows.provenance)
        return _packed(self.tensors, prepared, result.schema, rows.seed, memory)


class CollateBuilder(BatchBuilder):
    """A batch is what `collate_fn=` makes of a Dataset's samples, or of rows as dicts."""

    calls_user = True

    def __init__(self, collator: Collator, hidden: frozenset[str]) -> None:
        self._collator, self._hidden = collator, hidden

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.RecordBatch:
        return _without(chunk, self._hidden)

    def build(self, rows: PreparedRows, memory: BatchMemory) -> Built:
        batch = rows.view()
        with rows.calling_user():
            result = self._collator(batch, rows.seed, memory.empty)
            result = pack(result, keeps_numpy=self._collator.keeps_numpy)
        return _stored(result, memory)


def _without(batch: pa.RecordBatch, hidden: frozenset[str]) -> pa.RecordBatch:
    if not hidden:
        return batch
    return batch.select([i for i, name in enumerate(batch.schema.names) if name not in hidden])


def _packed(
    tensors: TensorPlan, prepared: pa.RecordBatch, schema: pa.Schema, seed: int, memory: BatchMemory
) -> Packed:
    if not tensors.images:
        return Packed(tensors.outline(prepared, schema))
    from .pixels import finish_with_images

    return finish_with_images(tensors, prepared, schema, seed, memory.empty)


def _stored(packed: Packed, memory: BatchMemory) -> Built:
    block, fields = memory.store(packed.arrays)
    return Built(block, fields, packed.skeleton, packed.skipped)
