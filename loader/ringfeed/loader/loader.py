"""`Loader`: how records are fed, and which epoch comes next."""

import operator
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.utils.data import IterableDataset, get_worker_info

from ..errors import whole
from ..frameworks import detect as callers
from ..frameworks import lightning
from ..frameworks.checkpoints import gather
from ..job import Job
from ..order.ranks import Place, find_place, process_group
from ..order.shares import Shares
from ..order.state.encoding import Progress, Saved, check_complete, decode, encode
from ..order.state.tracker import Tracker
from ..records.records import Records
from ..stats.stats import Stats, stats_of
from ..steps.functions import UserFunction
from ..tensors.specs import TensorPlan
from .dataloader import Noticeboard
from .engine import Engine, Pass, Settings

_OUTSIDE = "Use DataLoader(loader, batch_size=None, num_workers=0), and ringfeed's own workers."


class Loader(IterableDataset[Any]):
    """Batches of some records: `pyarrow.RecordBatch`es, or dicts of tensors.

    >>> from ringfeed import read
    >>> _ = (tmp_path / "words.txt").write_text("to\\nbe\\nor\\n")
    >>> [batch["text"].to_pylist() for batch in Loader(read(tmp_path), batch_size=2)]
    [['to', 'be'], ['or']]

    Args:
        records: From `read`.
        batch_size: Rows per batch. Only an epoch's last batch can be short.
        shuffle: Unshuffled means file order.
        seed: It decides the order and all randomness in users' functions, with the epoch.
        shuffle_buffer_bytes: The size of a window, within which rows are shuffled uniformly.
        drop_last: Leave out a short last batch.
        num_workers: None fits the cores that this rank may use, and 0 works in-process.
        transform: Runs in a worker on each batch, and returns a RecordBatch or a dict of arrays.
            If it has a parameter `rng`, it gets a NumPy generator.
        tensors: True for every column, a list of tensor ids, or a dict of name to tensor id,
            `Stack` or `Pad`.
        device: Deliver the tensors there.
        rank, world_size: Default from `torch.distributed`, else its environment variables.
        uneven: Give ranks equal steps by repeating rows ("pad") or leaving some out ("drop"),
            or "allow" them to differ.
        steps_per_epoch: Make an endless stream, cut into epochs of this many batches.
        in_order: False delivers whatever is ready, so runs differ and can't be resumed.
        timeout: Seconds after which a stalled worker is an error.
        max_restarts: How often one task may be redone after its worker died.
    """

    def __init__(
        self,
        records: Records,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        shuffle_buffer_bytes: int = 256 << 20,
        drop_last: bool = False,
        num_workers: int | None = None,
        transform: Callable[..., Any] | None = None,
        tensors: Any = None,
        device: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: Literal["pad", "drop", "allow"] = "pad",
        steps_per_epoch: int | None = None,
        in_order: bool = True,
        timeout: float | None = None,
        max_restarts: int = 3,
    ) -> None:
        if not isinstance(records, Records):
            raise TypeError(f"Expected what ringfeed.read() gives, not {type(records).__name__}.")
        if uneven not in ("pad", "drop", "allow"):
            raise ValueError(f"uneven must be 'pad', 'drop' or 'allow', not {uneven!r}.")
        if (rank is None) != (world_size is None):
            raise ValueError("Give both rank and world_size, or neither.")
        if rank is not None and world_size is not None:
            rank, world_size = whole("rank", rank, 0), whole("world_size", world_size, 1)
            find_place(rank, world_size)
        if records._weights is not None and steps_per_epoch is None:
            raise ValueError("A mix is endless, so it needs steps_per_epoch=.")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be above 0, or None, not {timeout!r}.")
        device = None if device is None else torch.device(device)
        settings = Settings(
            whole("shuffle_buffer_bytes", shuffle_buffer_bytes, 1),
            bool(drop_last),
            None if num_workers is None else whole("num_workers", num_workers, 0),
            device,
            rank,
            world_size,
            uneven,
            None if steps_per_epoch is None else whole("steps_per_epoch", steps_per_epoch, 1),
            bool(in_order),
            timeout,
            whole("max_restarts", max_restarts, 0),
        )
        hidden, weights = records._feeds[0].hidden, records._weights or (1,)
        implied = tensors is None and device is not None
        plan = None
        if implied or not (tensors is None or tensors is False):
            plan = TensorPlan(True if implied else tensors, hidden)
            if transform is None and records._full_schema is not None:
                plan.check(records._full_schema)
        feeds = records._ready
        if shuffle:
            windows = (max(1, settings.shuffle_buffer_bytes * w // sum(weights)) for w in weights)
            feeds = tuple(replace(f, window_bytes=w) for f, w in zip(feeds, windows, strict=True))
        job = Job(
            feeds,
            weights,
            whole("batch_size", batch_size, 1),
            bool(shuffle),
            operator.index(seed),
            None if transform is None else UserFunction(transform),
            plan,
            tensors_unless_dict=implied,
            one_block_per_batch=device is not None and device.type == "cuda",
            hidden=hidden,
        )
        self._board = Noticeboard()
        self._position = Tracker(settings.steps_per_epoch is not None)
        self._trace: lightning.Trace | None = None  # of the last pass that Lightning trained on
        self._just_loaded = False
        self._adopt(Engine(records, job, settings))

    def _adopt(self, engine: Engine) -> None:
        self._engine = engine
        self._stream: Pass | None = None  # an endless one goes on from pass to pass
        self._passes = 0
        weakref.finalize(self, engine.close)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stream": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._adopt(self._engine)

    def __iter__(self) -> Iterator[Any]:
        """One epoch. Nothing happens until the first `next()`."""
        if self._engine.is_inherited:  # a fork must not touch its parent's workers
            self._adopt(Engine(self._engine.records, self._engine.job, self._engine.settings))
        engine, counters = self._engine, self._engine.counters
        clock, resumed = time.perf_counter, time.perf_counter()
        run, first = None, True
        try:
            fit = self._follow_lightning()
            run, steps = self._begin()
            tracker = self._position
            trace = None if fit is None else lightning.Trace(tracker, fit, endless=engine.endless)
            self._trace = trace or self._trace
            this_pass = self._passes
            while steps and (delivery := run.next()):
                batch, rows, trail, done = delivery
                del delivery
                if this_pass == self._passes:
                    tracker.delivered = trail, done
                if trace is not None:
                    trace.recent.append((trail, done))
                now = clock()
                counters.batches += 1
                counters.rows += rows
                counters.waited += now - resumed
                counters.seconds += now - resumed
                if first:
                    counters.add_first_wait(now - resumed)
                    first = False
                steps -= 1
                yield batch
                del batch
                resumed = clock()
                counters.seconds += resumed - now
                if engine.endless and this_pass != self._passes:
                    raise RuntimeError("A newer pass has taken over this endless stream.")
            if this_pass == self._passes:
                tracker.end_pass()
            if trace is not None:
                trace.ended = True
        except GeneratorExit:
            raise
        except BaseException:  # Ctrl-C too: it may have come between any two statements
            if run is None or not engine.endless or run is self._stream:
                self.close()
            raise
        finally:
            if run is not None and not engine.endless:
                run.close()

    def _follow_lightning(self) -> Any:
        """If a fit loop is calling, move to where it would have this pass begin."""
        fit = None if get_worker_info() else lightning.fit_loop()
        if fit is not None and not self._just_loaded:
            if self._trace is None or self._trace.fit_id != id(fit):
                lightning.place_first_pass(self, fit, endless=self._engine.endless)
            elif unfinished := self._trace.unfinished():
                self._position = unfinished
                self._drop_stream()
        self._just_loaded = False
        return fit

    def _begin(self) -> tuple[Pass, int]:
        """The run for a new pass, and the batches that it may give (-1 for all that it has)."""
        engine, tracker, settings = self._engine, self._position, self._engine.settings
        place = self._place()
        callers.refuse_second_sharding(place)
        self._passes += 1
        if (info := get_worker_info()) is not None:
            self._check_copy(place, first=info.id == 0)
            place = place._replace(copy=info.id, copies=info.num_workers)
            return engine.begin(place, Progress(self._board.epoch), None, is_copy=True)[0], -1
        progress, inherited = tracker.begin_pass(place)
        if self._stream is not None:
            run = self._stream
        else:
            run, progress = engine.begin(place, progress, inherited, is_copy=False)
        tracker.begun(progress)
        if settings.steps_per_epoch is None:
            return run, -1
        self._stream = run
        return run, max(0, progress.epoch_start + settings.steps_per_epoch - progress.batches)

    def _place(self) -> Place:
        return find_place(self._engine.settings.rank, self._engine.settings.world_size)

    def _check_copy(self, place: Place, first: bool) -> None:
        job, settings = self._engine.job, self._engine.settings
        impossible = {
            "device=": settings.device is not None,
            "A pipe": any(feed.has_pipe for feed in job.feeds),
            "steps_per_epoch=": self._engine.endless,
            "A loaded state": self._position.is_mid_epoch,
            "Giving ranks equal steps": place.world_size > 1 and settings.uneven != "allow",
        }
        for what, asked in impossible.items():
            if asked:
                raise RuntimeError(f"{what} can't work in DataLoader's workers. {_OUTSIDE}")
        if first and not self._board.used_by_copies:
            warnings.warn(
                f"ringfeed's workers are faster than DataLoader's. {_OUTSIDE}", stacklevel=3
            )
        if first and self._board.begin_copy_pass() and job.shuffle:
            warnings.warn(
                "This pass repeats the last one's order. Under DataLoader's workers, call "
                "loader.set_epoch(epoch) before each pass.",
                stacklevel=3,
            )

    def __len__(self) -> int:
        """The batches in this rank's current epoch."""
        engine = self._engine
        if engine.settings.steps_per_epoch is not None:
            return engine.settings.steps_per_epoch
        if engine.records._total is None:
            raise TypeError(
                "This loader doesn't know its length. Call records.count() first, or pass "
                "steps_per_epoch=."
            )
        if callers.keeps_first_length() and not self._has_one_length():
            raise TypeError("This loader's length differs by epoch. Pass steps_per_epoch=.")
        return engine.steps(self._place(), self._position.progress.epoch)

    def _has_one_length(self) -> bool:
        """Whether `len()` works, and holds for every epoch, resumed ones too."""
        engine = self._engine
        random = any(step.random for step in engine.job.feeds[0].steps)
        counted = engine.records._total is not None
        return engine.endless or (counted and not random and self._place().world_size == 1)

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass's epoch. A loaded state's own epoch keeps that state's position."""
        if callers.caller() == "accelerate":  # on every rank, where only rank 0 might iterate
            callers.refuse_second_sharding(self._place())
        self._board.epoch = epoch = whole("epoch", epoch, 0)
        self._position.set_epoch(epoch)
        self._passes += self._position.delivered is None and not self._engine.endless

    def state_dict(self) -> dict[str, Any]:
        """This rank's position after the last delivered batch, as plain data for JSON."""
        engine, place = self._engine, self._place()
        fit, tracker = lightning.fit_loop(), self._position
        if fit is not None and self._why_no_resume():  # the weights must be saved all the same
            return {}
        self._check_resumable()
        if fit is not None and self._trace is not None:
            tracker = self._trace.trained(fit)
        progress, inherited = tracker.resolve(place)
        if inherited is not None:
            progress = engine.inherit(
                Shares(engine.job, place, engine.endless), progress, inherited
            )
        state = encode(Saved(place.rank, place.world_size, progress), engine.facts)
        if fit is not None:
            state = lightning.checkpointed(state)
        elif callers.is_saving_for_accelerate():
            state = gather(state)
        return state

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from this rank's state or, on any number of ranks, from the list of all states."""
        if lightning.is_unknown(state):
            return
        self._check_resumable()
        facts = self._engine.facts
        tracker = Tracker(self._engine.endless)
        if isinstance(state, list | tuple):
            tracker.load(check_complete([decode(one, facts) for one in state]))
        else:
            tracker.load([decode(state, facts)])  # type: ignore[arg-type]
        if self._engine.settings.rank is not None or process_group():
            tracker.resolve(self._place())  # the rank is settled, so a wrong state fails now
        self._position, self._board.epoch = tracker, tracker.progress.epoch
        self._trace, self._just_loaded = None, True
        self._passes += 1
        self._drop_stream()

    def _check_resumable(self) -> None:
        if reason := self._why_no_resume():
            raise RuntimeError(reason)

    def _why_no_resume(self) -> str | None:
        if any(feed.has_pipe for feed in self._engine.job.feeds):
            return "A pipe can't be read again, so its loader can't resume."
        if not self._engine.settings.in_order:
            return "With in_order=False, batches have no fixed order to resume."
        if get_worker_info() is not None or self._board.used_by_copies:
            return f"state_dict can't work with DataLoader's workers. {_OUTSIDE}"
        return None

    def stats(self) -> Stats:
        """What this loader has done so far. Print it to see what limits it."""
        return stats_of(self._engine)

    def _drop_stream(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = None

    def close(self) -> None:
        """Stop the workers. Delivered batches stay valid, and another pass starts new workers."""
        self._engine.close()
        self._drop_stream()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
