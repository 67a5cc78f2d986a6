"""A DataLoader's iterators, which give what torch's give.

They draw from the sampler at the same moments as torch's, and deal its items to the same workers.
So every generator, in this process and in the workers, sees the same calls in the same order.
"""

import re
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter, _sharding_worker_init_fn

from ..batch.builders import BatchBlock, Built
from ..batch.delivery import Sender, Unloader, open_device
from ..batch.results import pack, unpack
from ..errors import WorkerError
from ..job import Job
from ..order.batching import Cuts
from ..order.rules import OrderSettings, Rules, derive
from ..runtime.allocator import array_in
from ..runtime.blocks import Ledger
from ..workers.pool import Assignment, Counters
from ..workers.processes import ProcessPool, Supervision
from ..workers.starting import uninterrupted
from ..workers.tasks import DATASET, Failure
from .fetching import SKELETON, BeginTask, Exhausted, Fetched, Fetcher, FetchTask
from .resuming import Position, Recorder, SamplerPosition, WorkerPosition

_WAIT_SECONDS = 0.05
_ONE_BATCH = Cuts([0], 1)
_REDONE = "the {} workers that tried that batch before it died too"
_NOT_REDONE = "an IterableDataset's worker can't be replaced, as its place in the data is lost"
# Programs and people know a worker's death by torch's words for it.
_KILLED = re.compile(r"^Worker \d+ (\(pid \d+\)) was killed by")
_KILLED_IN_TORCH = r"DataLoader worker \1 is killed by signal:"


class BaseIterator(_BaseDataLoaderIter):
    """What the two iterators share: starting an epoch, recording its position, and counting."""

    def __init__(self, loader: Any, counters: Counters, device: Any) -> None:
        self._counters, self._device = counters, device
        self._recorder: Recorder | None = None
        self._left, self._is_first = time.perf_counter(), True
        super().__init__(loader)

    def _starting(self, recorder: Recorder | None) -> AbstractContextManager[None]:
        if recorder is not None and recorder.saved:
            recorder.restore_samplers()
        return recorder.starting() if recorder else nullcontext()

    def _take_up(self, recorder: Recorder | None) -> Position | None:
        """Once the sampler has an iterator, go to the saved position if there is one."""
        self._recorder = recorder
        if recorder is None:
            return None
        if recorder.saved is None:
            recorder.begun(self._sampler_iter, int(self._base_seed))
            return None
        recorder.pass_over(self._sampler_iter)
        self._num_yielded = recorder.recent[0].batches
        return recorder.recent[0]

    def __next__(self) -> Any:
        if self._IterableDataset_len_called is not None or torch._C._autograd._profiler_enabled():
            return super().__next__()
        # torch's own only adds a label for the profiler, which costs as much as all our counting.
        batch = self._next_data()
        self._num_yielded += 1
        return batch

    def _next_index(self) -> Any:
        if self._recorder is None:
            return next(self._sampler_iter)
        return self._recorder.draw(self._sampler_iter)

    def _next_batch(self) -> tuple[Any, Any]:
        """The next batch, and the sampler's item for it."""
        raise NotImplementedError

    def _next_data(self) -> Any:
        counters, arrived = self._counters, time.perf_counter()
        try:
            batch, item = self._next_batch()
        except StopIteration:
            if self._recorder is not None:
                self._recorder.has_ended = True
            raise
        now = time.perf_counter()
        if self._is_first:  # starting the workers is part of the wait
            arrived = self._left
        counters.batches += 1
        counters.rows += len(item) if self._auto_collation and hasattr(item, "__len__") else 1
        counters.waited += now - arrived
        counters.seconds += now - self._left
        if self._is_first:
            counters.passes[0] += 1
            counters.add_first_wait(now - arrived)
        self._left, self._is_first = now, False
        return batch


class InProcessIterator(BaseIterator):
    """For `num_workers=0`."""

    def __init__(
        self, loader: Any, counters: Counters, recorder: Recorder | None, device: Any
    ) -> None:
        if loader.timeout:
            raise AssertionError("A DataLoader with num_workers=0 requires timeout == 0")
        saved = recorder.recent[0].workers[0] if recorder and recorder.saved else None
        with self._starting(recorder):
            super().__init__(loader, counters, device)
            if isinstance(self._dataset, IterDataPipe | MapDataPipe):
                graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)
            self._fetcher = Fetcher(loader, self._dataset, None, keeps_numpy=True)
            self._fetcher.begin_epoch(None, saved)
        self._take_up(recorder)
        if recorder and saved:
            with recorder.as_it_began(1), suppress(Exhausted):
                self._fetcher.replay(saved, [None] * (loader.batch_size or 1))
        elif recorder:  # the Dataset's state may hold what earlier epochs have made of it
            worker = WorkerPosition(0, *self._fetcher.progress())
            recorder.recent[0] = recorder.recent[0]._replace(workers=(worker,))

    def _next_batch(self) -> tuple[Any, Any]:
        with self._recorder.first_draw() if self._recorder else nullcontext():
            item, began = self._next_index(), time.perf_counter()
            try:
                batch = self._fetcher.fetch(item)
            except Exhausted:
                raise StopIteration from None
            finally:
                self._counters.stage_seconds[DATASET] += time.perf_counter() - began
                self._record()
        if self._device is not None:
            arrays, skeleton = pack(batch)
            return unpack(skeleton, {k: _moved(v, self._device) for k, v in arrays.items()}), item
        return pin_memory(batch, self._pin_memory_device) if self._pin_memory else batch, item

    def _record(self) -> None:
        if (recorder := self._recorder) is not None:
            batches = recorder.recent[-1].batches + 1
            worker = WorkerPosition(batches, *self._fetcher.progress())
            recorder.recent.append(Position(batches, recorder.sampler, (), (worker,), 0))


def _moved(array: Any, device: torch.device) -> Any:
    if isinstance(array, list):
        return array
    tensor = torch.from_numpy(np.array(array))  # a copy, as the Dataset may keep what it gave
    return (tensor.view(torch.bfloat16) if type(array) is not np.ndarray else tensor).to(device)


@dataclass(slots=True, eq=False)
class _Request:
    """One item of the sampler, from when it is sent until its batch is delivered."""

    number: int
    item: Any
    worker: int
    before: SamplerPosition | None
    answer: Fetched | None = None
    block: BatchBlock | None = None
    receive: Callable[[], Any] | None = None  # set once the batch's delivery has begun


class WorkersIterator(BaseIterator):
    """For `num_workers` above 0."""

    def __init__(
        self, loader: Any, counters: Counters, recorder: Recorder | None, device: Any
    ) -> None:
        # torch's own start makes an iterator of the sampler that `_reset` then replaces.
        persistent = loader.persistent_workers
        with recorder.starting_workers(persistent=persistent) if recorder else nullcontext():
            super().__init__(loader, counters, device)
        self._prefetch_factor, self._in_order = (
            loader.prefetch_factor,
            getattr(loader, "in_order", True),
        )
        if self._prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        self._pool: ProcessPool | None = None
        self._ended_workers: list[Any] = []
        self._requests: deque[_Request] = deque()
        self.begin(loader, recorder)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Called by torch for each later epoch of persistent workers."""
        self.begin(loader, None)

    def begin(self, loader: Any, recorder: Recorder | None) -> None:
        self._left, self._is_first = time.perf_counter(), True
        self._requests.clear()
        self._was_interrupted = False
        if recorder is not None and recorder.saved:
            self._shutdown_workers()
            self._base_seed = recorder.seed
            if not isinstance(self._dataset, torch.utils.data.IterableDataset):
                # Replaying an IterableDataset needs the old draws. A map-style one gets new ones.
                self._base_seed = derive(recorder.seed, recorder.sampler.drawn, self._rank) >> 2
        if is_first := self._pool is None:
            self._start_workers(loader)
            self._counters.blocked += time.perf_counter() - self._left  # it isn't delivery
        with self._starting(recorder):
            _BaseDataLoaderIter._reset(self, loader, is_first)  # SpeechBrain replaces this method
        position, count = self._take_up(recorder), self._num_workers
        item = [None] * (loader.batch_size or 1)
        for worker in range(count):
            task = BeginTask(self._shared_seed, position and position.workers[worker], item)
            self._submit(worker, task, lambda *_: None)
        self._turns = islice(cycle(range(count)), position.next_worker if position else 0, None)
        self._is_active, self._loads = [True] * count, [0] * count
        self._number = position.sampler.drawn if position else 0
        self._delivered_ahead = set(position.ahead if position else ())
        for _ in range(self._prefetch_factor * count):
            self._ask()

    def _start_workers(self, loader: Any) -> None:
        init, device = loader.worker_init_fn, self._device
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            init = partial(_sharding_worker_init_fn, init, self._world_size, self._rank)
        fetcher = Fetcher(loader, self._dataset, init, keeps_numpy=device is None)
        is_cuda = device is not None and device.type == "cuda"
        rules = Rules(OrderSettings(), ())
        job = Job(sources=(), rules=rules, builder=fetcher, pins_batches=is_cuda)
        supervision = Supervision(
            context=loader.multiprocessing_context or torch.multiprocessing,
            seed=int(self._base_seed),
            max_restarts=0 if fetcher.is_iterable else Supervision.max_restarts,
            giving_up=_NOT_REDONE if fetcher.is_iterable else _REDONE,
        )
        self._counters.workers, gpu = self._num_workers, open_device(device) if is_cuda else None
        with uninterrupted():
            self._pool = pool = ProcessPool(job, self._counters, self._num_workers, supervision)
            self._sender = Sender(gpu, pool.ledger, fetcher) if gpu else None
            self._unload = Unloader(pool.ledger, fetcher, device)
            self._pinning = _pinning_thread() if self._pin_memory and device is None else None
            self._close = weakref.finalize(self, _close, pool, self._sender, self._pinning)

    @property
    def _workers(self) -> list[Any]:
        """The processes, under the name by which programs know them from torch."""
        processes: list[Any] = self._pool.processes if self._pool else []
        return [worker.process for worker in processes] or self._ended_workers

    def _shutdown_workers(self) -> None:
        if self._pool is not None:
            self._ended_workers, self._pool = self._workers, None
            self._requests.clear()
            self._close()

    def _submit(self, worker: int, task: Any, done: Callable[[Any, float], None]) -> None:
        assert self._pool is not None
        self._pool.submit(worker, Assignment(task, done, self._pool.reports))

    def _ask(self) -> None:
        """Draw an item from the sampler, and send it to the worker whose turn it is."""
        recorder = self._recorder
        while True:
            number, before = self._number, recorder.sampler if recorder else None
            try:
                item = self._next_index()
            except StopIteration:
                return
            self._number += 1
            if number not in self._delivered_ahead:
                break
        if (worker := self._next_worker()) is None:
            return
        assert self._pool is not None
        request = _Request(number, item, worker, before)
        self._requests.append(request)
        self._loads[worker] += 1
        done = partial(_answered, request, self._pool.ledger, self._counters)
        self._submit(worker, FetchTask(number, _compact(item), recorder is not None), done)

    def _next_worker(self) -> int | None:
        most = self._prefetch_factor * self._num_workers // max(sum(self._is_active), 1)
        for worker in islice(self._turns, self._num_workers):
            if self._is_active[worker] and (self._in_order or self._loads[worker] < most):
                return worker
        return None

    def _next_batch(self) -> tuple[Any, Any]:
        while self._requests:
            request = self._wait()
            assert request.answer is not None
            self._requests.remove(request)
            self._loads[request.worker] -= 1
            if request.answer.batch is None:
                if self._is_active[request.worker]:
                    self._is_active[request.worker] = False
                    self._ask()
                continue
            self._ask()
            self._record(request)
            if request.block is None:
                try:
                    raise _failure_of(request)
                finally:
                    del request  # a cycle through the traceback would keep the workers alive
            receive = request.receive or self._begin_delivery(request.block)
            self._deliver_ahead()
            return receive(), request.item
        if self._was_interrupted:
            raise RuntimeError("This iterator's workers have been stopped. Call iter() again.")
        if not self._persistent_workers:
            self._shutdown_workers()
        raise StopIteration

    def _wait(self) -> _Request:
        """Wait for the request whose turn it is or, without `in_order`, for any."""
        deadline = time.monotonic() + (self._timeout or float("inf"))
        while True:
            for request in islice(self._requests, 1 if self._in_order else None):
                if request.answer is not None:
                    return request
            if (left := deadline - time.monotonic()) <= 0:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
            self._poll(min(left, _WAIT_SECONDS))

    def _poll(self, seconds: float) -> None:
        assert self._pool is not None
        try:
            self._pool.poll(seconds)
            self._pool.reports.surface()
        except BaseException as error:  # Ctrl-C too: it may have come between any two statements
            if isinstance(error, WorkerError):
                error.args = (_KILLED.sub(_KILLED_IN_TORCH, str(error)),)
            self._was_interrupted = True
            self._shutdown_workers()
            raise

    def _begin_delivery(self, block: BatchBlock) -> Callable[[], Any]:
        """Start a batch on its way, and return the function that waits for it."""
        if self._sender is not None:
            return partial(self._sender.receive, next(self._sender(block)))
        if self._pinning is not None:
            unloaded, device = self._unload(block), self._pin_memory_device
            return self._pinning.submit(lambda: pin_memory(next(unloaded), device)).result
        return partial(next, self._unload(block))

    def _deliver_ahead(self) -> None:
        """The next batch is pinned, or copied to the GPU, while the loop uses this one."""
        if self._requests and (self._sender or self._pinning):
            self._poll(0)
            following = self._requests[0]
            if following.block is not None and following.receive is None:
                following.receive = self._begin_delivery(following.block)

    def _record(self, request: _Request) -> None:
        if (recorder := self._recorder) is None:
            return
        assert request.answer is not None
        last, oldest = recorder.recent[-1], next(iter(self._requests), None)
        workers, own = list(last.workers), last.workers[request.worker]
        progress = request.answer.progress or own[1:]
        workers[request.worker] = WorkerPosition(own.batches + 1, *progress)
        sampler = oldest.before if oldest and oldest.before else recorder.sampler
        ahead = tuple(number for number in (*last.ahead, request.number) if number >= sampler.drawn)
        next_worker = (request.worker + 1) % self._num_workers
        recorder.recent.append(
            Position(last.batches + 1, sampler, ahead, tuple(workers), next_worker)
        )


def _compact(item: Any) -> Any:
    """An index that is a view of a tensor would be pickled with that whole tensor."""
    if type(item) is list and item and type(item[0]) is torch.Tensor:
        return [_compact(index) for index in item]
    return item.clone() if type(item) is torch.Tensor else item


def _answered(
    request: _Request, ledger: Ledger, counters: Counters, answer: Fetched, seconds: float
) -> None:
    if isinstance(answer.batch, Built):
        block, fields, skeleton, _ = answer.batch
        lease = ledger.lease(block)
        if skeleton == b"":
            assert isinstance(fields, dict)
            place = fields.pop(SKELETON)
            assert not isinstance(place, list)
            skeleton = array_in(np.asarray(lease), place).tobytes()
        request.block = BatchBlock(lease, fields, skeleton, (), _ONE_BATCH, None)
        counters.bytes += lease.size
        counters.made_rows += len(request.item) if type(request.item) is list else 1
    request.answer = answer


def _failure_of(request: _Request) -> BaseException:
    assert request.answer is not None and isinstance(request.answer.batch, Failure)
    return request.answer.batch.error


def _pinning_thread() -> ThreadPoolExecutor:
    """A thread that pins memory for the device that the calling thread uses."""
    if not hasattr(torch, "accelerator"):
        return ThreadPoolExecutor(
            1, "ringfeed-pin", torch.cuda.set_device, (torch.cuda.current_device(),)
        )
    index = torch.accelerator.current_device_index()
    return ThreadPoolExecutor(1, "ringfeed-pin", torch.accelerator.set_device_index, (index,))


def _close(pool: ProcessPool, sender: Sender | None, pinning: ThreadPoolExecutor | None) -> None:
    if pool.is_inherited:
        return
    try:
        if pinning is not None:
            pinning.shutdown(wait=False, cancel_futures=True)
        if sender is not None:
            sender.close()  # its copies read the rings
    finally:
        pool.close()
