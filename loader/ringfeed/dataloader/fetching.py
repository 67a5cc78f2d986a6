"""What a DataLoader's worker does. It is seeded as torch's are, and draws in the same order."""

import random
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterDataPipe, default_collate, graph_settings
from torch.utils.data._utils.worker import _generate_state

from ..batch.builders import Built, DatasetBuilder, WorkerId
from ..batch.results import pack
from ..batch.samples import become_dataset_worker, note_index
from ..order.rules import derive
from ..runtime.allocator import BlockWriter
from ..workers.tasks import COLLATE, DATASET, ChunkOrigin, Failure, TaskContext
from .resuming import WorkerPosition, load_states, states_of

SKELETON = "skeleton"  # the name of the array that holds a skeleton too large for a message
_MESSAGE_BYTES = 32 << 10  # a worker that filled its socket would wait for the step to end


class Exhausted(Exception):
    """A copy of an IterableDataset has no more batches in this epoch."""


class Fetcher(DatasetBuilder):
    """Makes a DataLoader's batch of one item of its sampler, in a worker or in this process."""

    def __init__(self, loader: Any, dataset: Any, init: Any, *, keeps_numpy: bool) -> None:
        self.is_batched = loader.batch_sampler is not None
        self.is_iterable = isinstance(dataset, torch.utils.data.IterableDataset)
        is_default = loader.collate_fn is default_collate and self.is_batched
        collate_fn = None if is_default else loader.collate_fn
        in_place = loader.num_workers > 0
        super().__init__(collate_fn, dataset, keeps_numpy=keeps_numpy, in_place=in_place)
        self._init, self._drop_last = init, loader.drop_last
        self._samples: Any = None  # the iterator of an IterableDataset
        self.has_begun = self._has_ended = False
        self.failure: Failure | None = None  # of the worker's start, which fails its next batch

    def start_worker(self, worker: WorkerId) -> None:
        base = worker.seed
        if worker.restarts:  # a dead worker's draws are not made a second time
            base = derive(base, worker.restarts) >> 2
        become_dataset_worker(self._dataset, worker.number, worker.workers, base + worker.number)
        random.seed(base + worker.number)
        torch.manual_seed(base + worker.number)
        np.random.seed(_generate_state(base, worker.number))
        self._number = worker.number

    def begin_epoch(self, shared_seed: int | None, position: WorkerPosition | None) -> None:
        """Begin a new epoch, or go on from a position in one."""
        if shared_seed is not None and isinstance(self._dataset, IterDataPipe):
            graph_settings.apply_random_seed(
                self._dataset, torch.Generator().manual_seed(shared_seed)
            )
        is_first, self.has_begun = not self.has_begun, True
        if is_first and self._init is not None:
            self._init(self._number)
        dataset_state, iterator_state = position.states if position else (None, None)
        load_states([self._dataset], [dataset_state])
        self._has_ended = position is not None and position.has_ended
        if self.is_iterable:
            self._samples = iter(self._dataset)
            load_states([self._samples], [iterator_state])

    def replay(self, position: WorkerPosition, index: Any) -> None:
        """An IterableDataset that saved no state must make its first batches again."""
        if self.is_iterable and position.states == (None, None) and not position.has_ended:
            for _ in range(position.batches):
                self.fetch(index)

    def fetch(self, index: Any) -> Any:
        if self.is_iterable:
            return self._collate(self._next_samples(index))
        if self.is_batched:
            return self._collate_indices(index)
        try:
            sample = self._dataset[index]
        except Exception as error:
            note_index(error, self._dataset, index)
            raise
        return self._collate(sample)

    def progress(self) -> tuple[tuple[Any, ...], bool]:
        """The states of the Dataset and of its iterator, and whether that has ended."""
        # A Dataset that is its own iterator may have nothing to load a state into before `iter`.
        dataset = None if self._samples is self._dataset else self._dataset
        return states_of([dataset, self._samples]), self._has_ended

    def build_batch(self, batch: Any, writer: BlockWriter) -> Built:
        arrays, skeleton = pack(batch, keeps_numpy=self._keeps_numpy)
        if skeleton is not None and len(skeleton) > _MESSAGE_BYTES:
            arrays[SKELETON], skeleton = np.frombuffer(skeleton, np.uint8), b""
        return Built(*writer.write(arrays), skeleton)

    def _next_samples(self, index: Any) -> Any:
        if self._has_ended:
            raise Exhausted
        count = len(index) if self.is_batched else 1
        # `islice` would call `iter` again, which restarts a Dataset that is its own iterator.
        samples = list(map(next, repeat(self._samples, count)))
        self._has_ended = len(samples) < count
        if not samples or (self._has_ended and self._drop_last):
            raise Exhausted
        return samples if self.is_batched else samples[0]


class Fetched(NamedTuple):
    """A worker's answer. Both fields are None if its IterableDataset is exhausted."""

    batch: Built | Failure | None
    progress: tuple[tuple[Any, ...], bool] | None = None


@dataclass
class BeginTask:
    """Begins an epoch in one worker. A failure is kept for that worker's next batch."""

    shared_seed: int | None = None
    position: WorkerPosition | None = None
    index: Any = None  # what the sampler of an IterableDataset gives for every batch

    def run(self, context: TaskContext) -> None:
        fetcher = context.job.builder
        assert isinstance(fetcher, Fetcher)
        context.enter(DATASET, ChunkOrigin(0, 0))
        try:
            fetcher.begin_epoch(self.shared_seed, self.position)
            if self.position is not None:
                fetcher.replay(self.position, self.index)
        except Exhausted:
            pass
        except Exception as error:
            fetcher.failure = Failure(error)


class FetchTask(NamedTuple):
    number: int  # of the batch in its epoch
    item: Any  # from the sampler
    tells_progress: bool

    def run(self, context: TaskContext) -> Fetched:
        fetcher, origin = context.job.builder, ChunkOrigin(0, 0, self.number)
        assert isinstance(fetcher, Fetcher)
        if not fetcher.has_begun:  # this worker has replaced one that died
            BeginTask().run(context)
        if (failure := fetcher.failure) is not None:
            fetcher.failure = None
            return Fetched(failure)
        try:
            context.enter(DATASET, origin)
            batch = fetcher.fetch(self.item)
            context.enter(COLLATE, origin)
            built = fetcher.build_batch(batch, context.writer)
        except Exhausted:
            return Fetched(None)
        except Exception as error:
            is_end = isinstance(error, StopIteration) and fetcher.is_iterable
            return Fetched(None if is_end else Failure(error))
        return Fetched(built, fetcher.progress() if self.tells_progress else None)
