"""What a task runs with, in a worker or in-process: the job, rings, open splits and a clock."""

import pickle
import struct
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import cloudpickle

from ..job import Job
from ..memory.arrow_blocks import Form, form_named, form_of, joined
from ..memory.numpy_allocator import Outputs
from ..memory.ring import Heap, Ring

STAGES = ("read", "map", "collate", "transform")
READ, MAP, COLLATE, TRANSFORM = range(4)

# Where rows came from: source, split, chunk, and byte offset (-1 where the format has none).
Origin: TypeAlias = tuple[int, int, int, int]


class WorkerError(RuntimeError):
    """Workers kept dying, or one stalled for longer than `timeout`.

    >>> issubclass(WorkerError, RuntimeError)
    True
    """


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in a worker."""


@dataclass
class Failure:
    """An exception, to be raised when its turn in the stream comes."""

    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        text = "".join(traceback.format_exception(self.error))
        try:
            pickled = cloudpickle.dumps(self.error)
            pickle.loads(pickled)
        except Exception:
            pickled = _without_init(self.error)
        return _arrive, (pickled, text)


def _without_init(error: BaseException) -> bytes | None:
    """An exception whose `__init__` doesn't take its `args` can't be pickled the usual way."""

    class Bare:
        def __reduce__(self) -> tuple[Any, ...]:
            return _bare, (type(error), error.args), vars(error)

    try:
        pickled: bytes = cloudpickle.dumps(Bare())
    except Exception:
        return None
    return pickled


def _bare(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


def _arrive(pickled: bytes | None, text: str) -> Failure:
    try:
        error = pickle.loads(pickled or b"")
    except Exception:
        error = WorkerError(f"A worker raised {text.strip().splitlines()[-1]}")
    error.__cause__ = WorkerTraceback(f"\n{text}")
    return Failure(error)


class Activity(NamedTuple):
    """What a worker is doing. It is in shared memory, so it can be read after a death."""

    task: int
    stage: int
    since: float  # tells one batch of a task from the next
    feed: int
    split: int
    chunk: int
    offset: int


ACTIVITY = struct.Struct("qqdqqqq")


class Workbench:
    def __init__(
        self, job: Job, chunks: Ring | Heap, batches: Ring | Heap, activity: Any = None
    ) -> None:
        self.job = job
        self.chunks, self.batches = chunks, batches  # apart, as they live for different times
        self.outputs = Outputs(batches) if isinstance(batches, Ring) else None
        self.lanes: dict[int, Any] = {}  # open splits, by the scheduler's number for each
        self._activity = bytearray(ACTIVITY.size) if activity is None else activity.data
        self._cache: dict[Any, Any] = {}
        self._task = self._stage = 0
        self._since = 0.0
        self._seconds = [0.0] * len(STAGES)

    def run(self, number: int, task: "Task") -> tuple[Any, list[float]]:
        """A task's result, and its seconds by stage."""
        self._task, self._since = number, time.monotonic()
        self._seconds = [0.0] * len(STAGES)
        result = task.run(self)
        self._seconds[self._stage] += time.monotonic() - self._since
        return result, self._seconds

    def enter(self, stage: int, origin: Origin) -> None:
        now = time.monotonic()
        self._seconds[self._stage] += now - self._since
        self._stage, self._since = stage, now
        self._activity[:] = ACTIVITY.pack(self._task, stage, now, *origin)  # pack_into zeroes first

    def close_lane(self, number: int) -> None:
        if lane := self.lanes.pop(number, None):
            lane.close()

    def cached(self, key: Any, make: Callable[[], Any]) -> Any:
        """Remembers the last few things that are dear to make."""
        value = self._cache.pop(key) if key in self._cache else make()
        self._cache[key] = value
        if len(self._cache) > 4 + 2 * len(self.job.feeds):
            del self._cache[next(iter(self._cache))]
        return value

    def stored_form(self, key: bytes) -> Form:
        """The form in the ring of chunks whose schema is `key`."""
        form: Form = self.cached(key, lambda: stored_form(self.job, form_named(key)))
        return form


def stored_form(job: Job, form: Form) -> Form:
    return form_of(job.as_stored(joined([], form.schema)).schema)


class Task(Protocol):
    def run(self, bench: Workbench) -> Any: ...
