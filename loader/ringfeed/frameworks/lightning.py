"""Keeping a training loader in step with Lightning's fit loop.

Lightning's own hooks come too late or not at all: it takes the first batch before it names the
epoch, saves the state while it holds a batch that it has read ahead, and loads no state from a
checkpoint made between epochs. So the loader reads the fit loop's progress itself.
"""

import inspect
import math
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from copy import copy
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..order.progress import BatchOrigins, Tracker
from .checkpoints import gather

# Reading the call stack.

_GO_BETWEENS = ("ringfeed", "torch", "torchdata")


def stack() -> Iterator[tuple[str, FrameType]]:
    """The frames of this thread with their modules' names, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def caller(loader_type: type) -> str:
    """The package that is calling a loader: directly, or through a DataLoader or an override."""
    methods = _code_of(loader_type)
    for module, frame in stack():
        package = module.partition(".")[0]
        if package not in _GO_BETWEENS and id(frame.f_code) not in methods:
            return package
    return ""


@lru_cache(maxsize=64)
def _code_of(kind: type) -> dict[int, CodeType]:
    """By identity, the code of a class's methods, of their decorators, and of what they define."""
    found: dict[int, CodeType] = {}
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    while members:
        member = members.pop()
        if inspect.isfunction(member):
            members += [member.__code__, getattr(member, "__wrapped__", None)]
        elif isinstance(member, CodeType):
            found[id(member)] = member
            members += member.co_consts
    return found


_HELD_BATCHES = 2  # one in the step, and one read ahead


def fit_loop() -> Any:
    """The fit loop, if it is calling a loader of training data."""
    for module, frame in stack():
        if module.endswith(".loops.evaluation_loop"):
            break
        if module.endswith(".loops.fit_loop"):
            return frame.f_locals["self"]
    return None


class Trace:
    """A pass's latest positions, of which the fit loop has trained up to one."""

    def __init__(self, begun: Tracker, fit: Any, *, endless: bool) -> None:
        self._begun, self.fit_id, self.ended = copy(begun), id(fit), False
        self.recent: deque[tuple[BatchOrigins, int] | None] = deque([None], _HELD_BATCHES + 1)
        fetcher = fit._data_fetcher  # gone by the time of a checkpoint after `fit`
        self._reads_ahead = fetcher.length is None and hasattr(fetcher, "prefetch_batches")
        # Resumed between epochs with max_steps, Lightning keeps the last epoch's count of
        # batches, and so ends this one after a single step.
        self._is_cut = not endless and fetcher.fetched >= (fetcher.length or math.inf)

    def unfinished(self) -> Tracker | None:
        """Where the next pass must go on, if Lightning left this one by accident."""
        if self.ended:
            return None
        if self._reads_ahead and len(self.recent) <= 2:  # its only batch was thrown away
            return self._before(1).unbegun()
        return self._before(0).unbegun() if self._is_cut else None

    def trained(self, fit: Any) -> Tracker:
        batches = fit.epoch_loop.batch_progress
        held = 1 if self._reads_ahead and not self.ended else 0
        if batches.current.ready > batches.current.processed:  # it is in a step
            held += 1
        tracker = self._before(held)
        if not held and (self.ended or (batches.is_last_batch and not self._is_cut)):
            tracker.end_pass()  # a resumed fit loop goes on with the next epoch
        return tracker

    def _before(self, batches: int) -> Tracker:
        tracker = copy(self._begun)
        tracker.delivered = self.recent[max(0, len(self.recent) - 1 - batches)]
        return tracker


class Start(NamedTuple):
    """Where a pass must begin: at an epoch's start, a saved state or a position. Or as it would."""

    epoch: int | None = None
    state: Any = None  # beside an epoch, only for its rules
    position: Tracker | None = None


class Follower:
    """What a loader knows of the fit loop that trains on it. It only gives decisions."""

    def __init__(self, *, endless: bool) -> None:
        self._endless = endless
        self._trace: Trace | None = None  # of the last pass that was trained on
        self._just_loaded = False

    def loaded(self) -> None:
        self._trace, self._just_loaded = None, True

    def start(self, fit: Any, loader: object) -> Start:
        just_loaded, self._just_loaded = self._just_loaded, False
        if fit is None or just_loaded:
            return Start()
        if self._trace is not None and self._trace.fit_id == id(fit):
            return Start(position=self._trace.unfinished())
        return self._first_start(fit, _unloaded_state(loader, fit))

    def trace(self, fit: Any, begun: Tracker) -> Trace | None:
        """For a pass that has begun, if the fit loop trains on it."""
        if fit is None:
            return None
        self._trace, self._just_loaded = Trace(begun, fit, endless=self._endless), False
        return self._trace

    def trained(self, fit: Any) -> Tracker | None:
        """How far the fit loop has trained, which may be short of what it has been given."""
        return None if fit is None or self._trace is None else self._trace.trained(fit)

    def _first_start(self, fit: Any, state: Any) -> Start:
        """A checkpoint's state that Lightning hasn't loaded, or else Lightning's epoch."""
        states = state if isinstance(state, list) else [state]
        if state is None or not (state or self._endless):
            return Start(epoch=fit.epoch_progress.current.processed)
        if self._endless or any(one["sources"] for one in states):
            return Start(state=state)
        return Start(epoch=states[0]["epoch"], state=state)


def _unloaded_state(loader: object, fit: Any) -> Any:
    if fit.is_resuming:
        states = fit._combined_loader_states_to_load
    else:  # `estimated_stepping_batches` starts the loader before the loops are restored
        loops = fit.trainer._checkpoint_connector._loaded_checkpoint.get("loops", {})
        states = loops.get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])
    stateful = [one for one in fit._combined_loader.flattened if hasattr(one, "load_state_dict")]
    if len(states) != len(stateful):
        return None
    return next((state for one, state in zip(stateful, states, strict=True) if one is loader), None)


def checkpointed(state: dict[str, Any]) -> Any:
    """What rank 0's checkpoint must hold. An empty dict says that the position is unknown."""
    if not any(frame.f_code.co_name == "on_exception" for _, frame in stack()):
        return gather(state)
    try:  # the other ranks may be anywhere, and the weights must be saved all the same
        states = gather(state, patient=False)
    except (TimeoutError, RuntimeError):
        return {}
    apart = isinstance(states, list) and len({(s["epoch"], s["batches"]) for s in states}) > 1
    return {} if apart else states


def is_unknown(state: Any) -> bool:
    if state != {}:
        return False
    warnings.warn(
        "This checkpoint has no position in the data, so the epoch, or an endless stream, begins "
        "again and repeats rows. An exact resume needs files rather than a pipe, in_order=True, "
        "and a checkpoint that all ranks saved at the same step.",
        stacklevel=2,
    )
    return True
