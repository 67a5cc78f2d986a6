"""The one owner of a pool: it takes in the workers' results, and hands out their tasks.

That is a *turn*. The training loop's thread takes turns while it waits or is in a hurry, and a
background thread while the step runs. A lock lets one take a turn at a time. What a turn has to
tell goes into the reports of the work that it concerns, and is acted on by the loop's thread alone.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

from ringfeed_readers.forks import in_each_fork

from ..workers.pool import Pool, Reports
from .equal_steps import Agreement
from .passes import Pass, PassPlan
from .timing import WAIT_SECONDS, LoaderHistory, LoopWatch

_SHORTEST_NAP = 0.001
_LONGEST_NAP = 0.016
_SERVING_SECONDS = 0.005  # for a worker, after which the loop may have made room for another task
_TURN_SECONDS = 0.002  # between the turns of a loop that is in a hurry
_ENDED = "This pass has ended: its loader was closed, or its pipe reopened."
_FORKED = "A fork can't go on with its parent's pass. Call iter(loader) there for one of its own."

_schedulers: WeakSet["Scheduler"] = WeakSet()

_T = TypeVar("_T")
_Result = TypeVar("_Result", covariant=True)


class Work(Protocol[_Result]):
    """Something that keeps workers busy, such as a pass or a count."""

    reports: Reports

    def dispatch(self, burst: int) -> None:
        """Give tasks to the free workers. The loop takes `burst` batches at once."""

    def pop(self) -> _Result | None:
        """Return the next result, if it is ready. This is the one method that needs no lock."""

    def is_over(self) -> bool:
        """Whether no result will come. Raises what has ended it early."""

    def before_waiting(self) -> float:
        """Called before the loop sleeps until a worker answers. Returns the longest wait."""
        return WAIT_SECONDS

    def close(self) -> None:
        """Let go of what is held. Tasks that are under way finish, and are ignored."""
        return


class Scheduler:
    def __init__(self, pool: Pool, *, guesses: bool = True) -> None:
        """Without `guesses`, the next epoch is not begun before the loop asks for it."""
        self.pool, self._guesses = pool, guesses
        self._is_inherited = False  # a fork's copy owns nothing
        _schedulers.add(self)
        self._lock = threading.RLock()
        self._in_turn = self._closed = False
        self._running: list[Work[Any]] = []
        self._released: deque[Work[Any]] = deque()
        self._latest: Pass | None = None  # the newest running pass, until its successor is made
        self._guess: Pass | None = None
        self._guess_follows: Pass | None = None
        self._loop = LoopWatch()
        self._next_turn = 0.0
        self._background = _Background(self._loop, self.serve, pool.wait) if pool.size else None

    def start(self, plan: PassPlan, agreement: Agreement, history: LoaderHistory) -> Pass:
        """Begin a pass. If it is the one that was guessed, its first batches are there."""
        return self._turn(self._start, plan, agreement, history)

    def results(self, work: Work[_Result]) -> Iterator[_Result]:
        """Run some other work to its end."""
        self._turn(self._running.append, work)
        try:
            while (result := self.next(work)) is not None:
                yield result
        finally:
            self.release(work)

    def next(self, work: Work[_Result], wait: bool = True) -> _Result | None:
        """Return the next result: None if the work is over or, without `wait`, if none is ready."""
        if self._is_inherited:
            raise RuntimeError(_FORKED)
        result = work.pop()
        if result is None:
            self._loop.arrived()
            result = self._turn(self._wait_for if wait else self._look_for, work)
            self._loop.waited()
        self._next_turn = 0.0  # there is room for another
        self._wake()
        self._surface(work)
        return result

    def took_batch(self, work: Work[Any]) -> None:
        """Call this for every batch that the loop is given."""
        if self._closed or work.reports.is_closed:
            raise RuntimeError(_FORKED if self._is_inherited else _ENDED)
        now = self._loop.took_batch()
        if now is not None and now > self._next_turn and self.pool.size:
            has_room, self._next_turn = not self._next_turn, now + _TURN_SECONDS
            self._turn(self._hurry, work, has_room)
            self._loop.waited()
            self._surface(work)

    def serve(self) -> bool | None:
        """Take a turn during a step. Returns whether tasks are under way, or None if it can't."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            return self._turn(self._serve_all)
        finally:
            self._lock.release()

    def release(self, work: Work[Any]) -> None:
        """End some work. The garbage collector may be the caller, at any moment."""
        if self._is_inherited:
            return
        self._released.append(work)
        if self._lock.acquire(blocking=False):
            try:
                if not self._in_turn:
                    self._turn(self._tidy)
            finally:
                self._lock.release()
        self._wake()

    def close(self) -> None:
        """Stop the workers. Called in the middle of a turn, it leaves that to the turn's end."""
        if self._is_inherited:
            return
        self._closed = True
        if self._background:
            self._background.stop()
        with self._lock:
            if self._in_turn:
                return
            self._turn(self._tidy)
        if self._background:
            self._background.join()

    @property
    def _is_sound(self) -> bool:
        return not (self._closed or self.pool.reports.failed)

    def _turn(self, act: Callable[..., _T], *arguments: Any) -> _T:
        """Call `act` in a turn.

        This is no context manager, as Ctrl-C inside its `__enter__` would leave the turn open.
        """
        with self._lock:
            try:
                self._in_turn = True
                return act(*arguments)
            finally:
                try:
                    self._tidy()
                finally:
                    self._in_turn = False

    def _start(self, plan: PassPlan, agreement: Agreement, history: LoaderHistory) -> Pass:
        if not self.pool.job.is_replayable:  # a pipe has one reader at a time
            self._released += self._running
        self._tidy()
        started, self._guess, self._guess_follows = self._guess, None, None
        if started is not None and started.plan.is_same(plan):
            started.begin(agreement)
        else:
            if started is not None:
                started.close()
            started = Pass(self.pool, history, plan, agreement)
        self._running.append(started)
        self._latest = started if self._guesses else None
        self._wake()
        return started

    def _serve_all(self) -> bool:
        self._take_in(0, in_background=True)
        for work in self._running:
            self._dispatch(work)
        self._prepare_next_epoch()
        return self._is_sound and self.pool.has_tasks and not self.pool.needs_loop

    def _hurry(self, work: Work[Any], has_room: bool) -> None:
        if self._take_in(0) or has_room:
            self._dispatch(work)

    def _tidy(self) -> None:
        """Do what `release` and `close` have asked for."""
        if self._closed:
            self._released += self._running
            self._latest = self._guess = self._guess_follows = None
            self.pool.close()
        while self._released:
            work = self._released.popleft()
            if work in self._running:
                self._running.remove(work)
                work.reports.is_closed = True
                work.close()
            if work is self._latest:
                self._latest = None
            if work is self._guess_follows:
                self._guess_follows = None

    def _wake(self) -> None:
        if self._background:
            self._background.wake()

    def _surface(self, work: Work[Any]) -> None:
        self.pool.reports.surface()
        work.reports.surface()

    def _look_for(self, work: Work[_Result]) -> _Result | None:
        self._take_in(0)
        self._dispatch(work)
        return work.pop()

    def _wait_for(self, work: Work[_Result]) -> _Result | None:
        while True:
            self._dispatch(work)
            self._surface(work)
            if not self._is_sound or work not in self._running:
                raise RuntimeError(_ENDED)
            if (result := work.pop()) is not None or work.is_over():
                return result
            self._take_in(work.before_waiting())

    def _take_in(self, seconds: float, *, in_background: bool = False) -> bool:
        if not self._is_sound:
            return False
        try:
            return self.pool.poll(seconds, in_background=in_background)
        except Exception as error:
            self.pool.reports.fail(error)
            return False

    def _dispatch(self, work: Work[Any]) -> None:
        if self._is_sound and not (work.reports.failed or work.reports.is_closed):
            try:
                work.dispatch(self._loop.burst)
            except Exception as error:
                work.reports.fail(error)

    def _prepare_next_epoch(self) -> None:
        """During a step, start the next epoch on the workers that the running passes leave free."""
        if self._latest is not None and self._is_sound:
            self._guess = self._latest.successor()
            if self._guess is not None:
                self._guess_follows, self._latest = self._latest, None
        if self._guess is not None:
            self._guess.follow(self._guess_follows)
            self._dispatch(self._guess)


class _Background:
    """The thread that keeps the workers busy while the training step runs.

    It acts only while the loop is away. A loop that takes batch after batch serves the workers
    itself, as a second thread would only fight it for the GIL. With no task under way, the thread
    sleeps until it is woken, so an idle loader takes no CPU.
    """

    def __init__(
        self, loop: LoopWatch, serve: Callable[[], bool | None], wait: Callable[[float], None]
    ) -> None:
        """`serve` says whether tasks are under way, or None if the loop's thread is serving."""
        self._loop, self._serve, self._wait = loop, serve, wait
        self._calls: SimpleQueue[None] = SimpleQueue()  # unlike an Event, safe in a finalizer
        self._stops: SimpleQueue[None] = SimpleQueue()  # which cuts a nap short
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="ringfeed-scheduler", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        if self._calls.empty():
            self._calls.put(None)

    def stop(self) -> None:
        self._is_stopped = True
        self._stops.put(None)
        self.wake()

    def join(self) -> None:
        if self._thread is not threading.current_thread():  # a collection may run on any thread
            self._thread.join()

    def _run(self) -> None:
        nap = _SHORTEST_NAP
        while not self._is_stopped:
            while not self._calls.empty():
                self._calls.get()
            has_tasks = self._serve() if self._loop.is_stepping else None
            if has_tasks is None:
                with suppress(Empty):
                    self._stops.get(timeout=nap)
                nap = min(2 * nap, _LONGEST_NAP)
                continue
            nap = _SHORTEST_NAP
            if has_tasks:
                self._wait(_SERVING_SECONDS)
            elif not self._is_stopped:
                self._calls.get()


def _disown_all() -> None:
    for scheduler in _schedulers:
        scheduler._is_inherited = scheduler._closed = True


in_each_fork(_disown_all)
