"""What a loader's tasks work on: the sources and the settings. Each worker gets one copy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import pyarrow as pa

from ringfeed_readers.reader import Split
from ringfeed_readers.scan import Scan

from .order.ranks import Scope
from .order.splits import SplitTable, chunk_bytes_for, view_bytes_for
from .steps.functions import UserFunction, derive
from .tensors.specs import TensorPlan


class Step(Protocol):
    """Something done to each chunk before the shuffle. It may change the number of rows."""

    @property
    def name(self) -> str:
        """What a saved state remembers it by."""

    @property
    def rowwise(self) -> bool:
        """Whether its rows are the same wherever chunks are cut."""

    @property
    def random(self) -> bool:
        """Whether it asks for `rng`."""

    @property
    def min_chunk_bytes(self) -> int: ...

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch: ...


@dataclass(frozen=True)
class Feed:
    """One set of files, and the steps that their rows go through."""

    scan: Scan
    splits: Sequence[Split]
    steps: tuple[Step, ...] = ()
    hidden: frozenset[str] = frozenset()  # the ^control columns
    max_errors: int = 0
    scope: Scope = "world"
    window_bytes: int | None = None  # its part of the shuffle buffer, when shuffled

    @cached_property
    def table(self) -> SplitTable:
        # What a map or pack makes of a chunk must not depend on a loader's settings.
        size = chunk_bytes_for(self.splits, self.window_bytes if self.rowwise else None)
        if self.window_bytes is None and not self.steps and all(s.mapped for s in self.splits):
            size = max(size, view_bytes_for(self.splits))
        return SplitTable(self.splits, max([size, *(s.min_chunk_bytes for s in self.steps)]))

    @cached_property
    def has_pipe(self) -> bool:
        return any(file.is_pipe for file in self.scan.source.files)

    @cached_property
    def descriptors(self) -> list[int]:
        """The open pipes of this process that it reads, such as standard input."""
        files = self.scan.source.files
        return [file.descriptor for file in files if file.descriptor is not None]

    @cached_property
    def is_remote(self) -> bool:
        return any(file.is_remote for file in self.scan.source.files)

    @cached_property
    def is_mapped(self) -> bool:
        return not self.steps and any(split.mapped for split in self.splits)

    @property
    def rowwise(self) -> bool:
        return all(step.rowwise for step in self.steps)

    def apply_steps(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        for number, step in enumerate(self.steps):
            if len(batch):
                batch = step(batch, derive(seed, number))
        return batch


@dataclass(frozen=True)
class Job:
    feeds: tuple[Feed, ...]
    weights: tuple[int, ...] = (1,)
    batch_size: int = 1
    shuffle: bool = False
    seed: int = 0
    transform: UserFunction | None = None
    tensors: TensorPlan | None = None
    tensors_unless_dict: bool = False  # `tensors` is only what `device` implies
    one_block_per_batch: bool = False
    hidden: frozenset[str] = field(default=frozenset())

    @property
    def calls_user(self) -> bool:
        return self.transform is not None or any(feed.steps for feed in self.feeds)

    def chunk_seed(self, feed: int, epoch: int, split: int, chunk: int) -> int:
        return derive(self.seed, "chunk", feed, epoch, split, chunk)

    def visible(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """A batch without its control columns."""
        if not self.hidden:
            return batch
        names = batch.schema.names
        return batch.select([i for i, name in enumerate(names) if name not in self.hidden])

    def as_stored(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """A chunk as the ring holds it. Stacking before the shuffle moves few wide columns."""
        if self.transform is not None:
            return batch
        return self.visible(batch) if self.tensors is None else self.tensors.prepare(batch)
