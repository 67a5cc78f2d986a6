"""What a task runs with, and the messages that pass between a worker and the training process."""

import pickle
import socket
import struct
import sys
import time
import traceback
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakSet

import pyarrow as pa

from ringfeed_readers.forks import in_each_fork
from ringfeed_readers.memory import BoundedCache

from ..batch.builders import WorkerId
from ..errors import WorkerError
from ..job import Job
from ..runtime import pickling
from ..runtime.allocator import BlockWriter
from ..runtime.blocks import WireSchema, joined, schema_from_key, wire_schema
from ..runtime.pickling import Shared
from ..runtime.ring import Allocator, Heap, RingBlock

STAGES = ("read", "map", "collate", "transform", "dataset")
READ, MAP, COLLATE, TRANSFORM, DATASET = range(len(STAGES))
NO_OFFSET = -1
_LENGTH = struct.Struct("Q")
_READ_BYTES = 1 << 16

_T = TypeVar("_T")
_channels: WeakSet["Channel"] = WeakSet()


class ChunkOrigin(NamedTuple):
    """Names a chunk."""

    source: int
    split: int
    chunk: int = 0
    offset: int = NO_OFFSET  # in bytes, where the format has one

    def describe(self, job: Job, epoch: int) -> str:
        """Words for the chunk's rows, for an error's note."""
        split = job.tables[self.source][self.split]
        sampling = job.rules.sampling(self.source, epoch)
        offset = None if self.offset == NO_OFFSET else self.offset
        return job.sources[self.source].describe(split, self.chunk, offset, sampling)


class Activity(NamedTuple):
    """What a worker is doing. It is in shared memory, so it can be read after a death."""

    task: int
    stage: int
    since: float  # tells one batch of a task from the next
    source: int
    split: int
    chunk: int
    offset: int


ACTIVITY = struct.Struct("qqdqqqq")


class Spent(NamedTuple):
    """A task's seconds in each of the `STAGES`, and its seconds of "map" by step."""

    stages: list[float]
    steps: dict[str, float]


class Task(Protocol):
    """A task names all that it needs, so any worker can run it, and run it again."""

    def run(self, context: "TaskContext") -> Any: ...


class TaskContext:
    """The job, the allocators, the open splits and the clock of whichever process runs tasks."""

    def __init__(
        self,
        job: Job,
        chunks: Allocator | None = None,
        batches: Allocator | None = None,
        activity: Any = None,
    ) -> None:
        self.job = job
        # Chunks and batches have rings apart, as they live for different times.
        self.chunks, self.batches = chunks or Heap(), batches or Heap()
        self.writer = BlockWriter(self.batches, widest_first=job.pins_batches)
        self.open_splits: dict[int, Any] = {}  # by the scheduler's number for each
        self._kept: dict[Hashable, Any] = {}  # what tasks build once
        self._activity = bytearray(ACTIVITY.size) if activity is None else activity.data
        self._cache = BoundedCache[Any](4 + 2 * len(job.sources))
        self._task = self._stage = 0
        self._since = 0.0
        self._seconds = [0.0] * len(STAGES)
        self.step_seconds: dict[str, float] = {}

    def run(self, number: int, task: Task) -> tuple[Any, Spent]:
        """Run a task, and return its result and where its time went."""
        self._task, self._since = number, time.monotonic()
        self._seconds, self.step_seconds = [0.0] * len(STAGES), {}
        result = task.run(self)
        self._seconds[self._stage] += time.monotonic() - self._since
        return result, Spent(self._seconds, self.step_seconds)

    def enter(self, stage: int, origin: ChunkOrigin) -> None:
        """Say what the task does from now on, for the stats and for the report of a death."""
        now = time.monotonic()
        self._seconds[self._stage] += now - self._since
        self._stage, self._since = stage, now
        self._activity[:] = ACTIVITY.pack(self._task, stage, now, *origin)  # pack_into zeroes first

    def close_split(self, number: int) -> None:
        self.open_splits.pop(number, None)

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Remember something for as long as the context lives."""
        if key not in self._kept:
            self._kept[key] = make()
        value: _T = self._kept[key]
        return value

    def cached(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Remember the last few things that are dear to make."""
        value: _T | None = self._cache.get(key)
        if value is None:
            self._cache.put(key, value := make())
        return value

    def prepare(self, batch: pa.RecordBatch, origin: ChunkOrigin) -> pa.RecordBatch:
        """Have the job's builder prepare some rows of a chunk."""
        path = self.job.tables[origin.source].path(origin.split)
        return self.job.builder.prepare(batch, self.job.sources[origin.source].provenance(path))

    def prepared_schema(self, key: bytes) -> WireSchema:
        """The schema that rows have after `prepare`, from the key of the one before."""

        def make() -> WireSchema:
            job, empty = self.job, joined([], schema_from_key(key).schema)
            return wire_schema(job.builder.prepare(empty, job.sources[0].provenance("")).schema)

        return self.cached(key, make)


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in a worker."""


@dataclass
class Failure:
    """An exception, to be raised when its turn in the stream comes."""

    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        text = "".join(traceback.format_exception(self.error))
        if sys.version_info < (3, 11):  # whose tracebacks show no notes
            text += "\n".join(getattr(self.error, "__notes__", ()))
        return _arrive, (_pickled(self.error), text)


def _pickled(error: BaseException) -> bytes:
    """Pickle an exception. The result is empty if there is no way to."""

    class Bare:  # for one whose `__init__` doesn't take its `args`
        def __reduce__(self) -> tuple[Any, ...]:
            return _bare, (type(error), error.args), vars(error)

    with suppress(Exception):
        pickled = pickling.dumps_result(error)
        pickle.loads(pickled)
        return pickled
    with suppress(Exception):
        return pickling.dumps_result(Bare())
    return b""


def _bare(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


def _arrive(pickled: bytes, text: str) -> Failure:
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = WorkerError(f"A worker raised {text.strip().splitlines()[-1]}")
    error.__cause__ = WorkerTraceback(f"\n{text}")
    return Failure(error)


class Greeting(NamedTuple):
    """The first message to a worker."""

    job: Shared | None  # None if the process was started with it
    worker: WorkerId
    files: list[int]  # the descriptors of the arena
    chunks: int  # the place where its ring for chunks starts
    batches: int  # the place where its ring for batches starts
    chunk_segment_bytes: int
    activity: RingBlock
    pins_batches: bool  # a GPU would go on reading the old pages, so that ring gives none back


class Instructions(NamedTuple):
    """Every later message: what the worker can let go of, then a task. Only a task is answered."""

    freed: list[RingBlock]
    finished_splits: list[int]
    owed_bytes: int  # of spare pages, which it must give back to the system
    number: int
    task: Task | None


class Exit(NamedTuple):
    """A worker's last message, if Python code ends it."""

    how: str


class Channel:
    """Pickled messages over a socket.

    On a socket that doesn't block, nothing here does, so two full sockets can't deadlock.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unsent = bytearray()
        self._received = bytearray()
        self.is_broken = False  # nothing can be sent any more
        _channels.add(self)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._unsent += _LENGTH.pack(len(data))
        self._unsent += data
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except ConnectionError:  # the peer is dead, which `receive` reports
            self._unsent.clear()
            self.is_broken = True

    def receive(self) -> list[Any] | None:
        """Read once, and return the messages that are now whole. None means no more can come."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except (BlockingIOError, ConnectionError):
            return None
        if not data:
            return None
        buffer, messages = self._received, []
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages.append(pickle.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages


def _close_inherited() -> None:
    for channel in _channels:
        channel.socket.close()


in_each_fork(_close_inherited)
