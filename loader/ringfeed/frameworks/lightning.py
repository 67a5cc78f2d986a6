"""Keeping a training loader in step with Lightning's fit loop.

Lightning's own hooks come too late or not at all: it takes the first batch before it names the
epoch, saves the state while it holds a batch that it has read ahead, and loads no state from a
checkpoint made between epochs. So the loader reads the fit loop's progress itself.
"""

import math
import warnings
from collections import deque
from copy import copy
from typing import TYPE_CHECKING, Any

from ..order.state.tracker import Tracker
from ..scheduler.scheduler import Trail
from .checkpoints import gather
from .detect import LIGHTNING, caller, stack

if TYPE_CHECKING:
    from ..loader.loader import Loader

_HELD_BATCHES = 2  # one in the step, and one read ahead


def fit_loop() -> Any:
    """The fit loop, if it is calling a loader of training data."""
    if caller() in LIGHTNING:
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
        self.recent: deque[tuple[Trail, int] | None] = deque([None], _HELD_BATCHES + 1)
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
        held = int(self._reads_ahead and not self.ended)
        held += batches.current.ready > batches.current.processed
        tracker = self._before(held)
        if not held and (self.ended or (batches.is_last_batch and not self._is_cut)):
            tracker.end_pass()  # a resumed fit loop goes on with the next epoch
        return tracker

    def _before(self, batches: int) -> Tracker:
        tracker = copy(self._begun)
        tracker.delivered = self.recent[max(0, len(self.recent) - 1 - batches)]
        return tracker


def place_first_pass(loader: "Loader", fit: Any, *, endless: bool) -> None:
    """Take up a checkpoint's state that Lightning hasn't loaded, or else Lightning's epoch."""
    state = _unloaded_state(loader, fit)
    states = state if isinstance(state, list) else [state]
    if state is None or not (state or endless):
        loader.set_epoch(fit.epoch_progress.current.processed)
    elif endless or any(one["sources"] for one in states):
        loader.load_state_dict(state)
    else:  # between epochs, the data and the settings are free to change
        loader.set_epoch(states[0]["epoch"])


def _unloaded_state(loader: "Loader", fit: Any) -> Any:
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
    if state != {} or caller() not in LIGHTNING:
        return False
    warnings.warn(
        "This checkpoint has no position in the data, so the epoch, or an endless stream, begins "
        "again and repeats rows. An exact resume needs files rather than a pipe, in_order=True, "
        "and a checkpoint that all ranks saved at the same step.",
        stacklevel=2,
    )
    return True
