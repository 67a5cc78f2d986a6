"""Keeping a training loader in step with Lightning's fit loop.

Lightning's own hooks come too late or not at all: it takes the first batch before it names the
epoch, saves the state while it holds a batch that it has read ahead, and loads no state from a
checkpoint made between epochs. So the loader reads the fit loop's progress itself.
"""

import math
from collections import deque
from copy import copy
from typing import Any, NamedTuple

from ..order.state import BatchOrigins, Tracker
from ..runtime.ranks import RankInfo

_HELD_BATCHES = 2  # Lightning may hold one batch in its step, and one that it has read ahead


class Trace:
    """A pass's position after each of its latest batches. The fit loop has trained up to one."""

    def __init__(self, begun: Tracker, fit: Any, *, endless: bool) -> None:
        self._begun, self.fit_id, self.ended = copy(begun), id(fit), False
        self.recent: deque[tuple[BatchOrigins, int] | None] = deque([None], _HELD_BATCHES + 1)
        fetcher = fit._data_fetcher  # read here, as it is gone when a checkpoint follows `fit`
        self._reads_ahead = fetcher.length is None and hasattr(fetcher, "prefetch_batches")
        # Resumed between epochs with max_steps, Lightning keeps the last epoch's count of
        # batches, and so ends this epoch after a single step.
        self._is_cut = not endless and fetcher.fetched >= (fetcher.length or math.inf)

    def unfinished(self) -> Tracker | None:
        """Where the next pass must go on, if Lightning left this pass by accident."""
        if self.ended:
            return None
        if self._reads_ahead and len(self.recent) <= 2:  # its only batch was thrown away
            return self._before(1).unbegun()
        return self._before(0).unbegun() if self._is_cut else None

    def trained(self, fit: Any) -> Tracker:
        """The position after the last batch whose step has finished."""
        batches = fit.epoch_loop.batch_progress
        held = 1 if self._reads_ahead and not self.ended else 0
        if batches.current.ready > batches.current.processed:  # the fit loop is in a step
            held += 1
        tracker = self._before(held)
        if not held and (self.ended or (batches.is_last_batch and not self._is_cut)):
            tracker.end_pass()  # a resumed fit loop goes on with the next epoch
        return tracker

    def _before(self, batches: int) -> Tracker:
        """The position as it was before the latest `batches` batches were delivered."""
        tracker = copy(self._begun)
        tracker.delivered = self.recent[max(0, len(self.recent) - 1 - batches)]
        return tracker


class Start(NamedTuple):
    """Where the fit loop needs a pass to begin. With no field set, the loader stays where it is."""

    epoch: int | None = None
    state: Any = None  # a saved state; if `epoch` is set too, only the state's rules are taken
    position: Tracker | None = None


class Follower:
    """What a loader knows of the fit loop that trains on it. The loader acts on its answers."""

    def __init__(self, *, endless: bool) -> None:
        self._endless = endless
        self._trace: Trace | None = None  # follows the last pass that was trained on
        self._just_loaded = False
        self.is_named = False  # the user has called `set_epoch`, and so needs no saved position
        self.is_resized = False  # the run was saved on other ranks, so an epoch has an odd length

    def loaded(self) -> None:
        """Note that a state was loaded, which then decides where the next pass begins."""
        self._trace, self._just_loaded = None, True

    def saved_state(self, fit: Any, loader: Any) -> Any:
        """The state that a fit is about to resume from, if any. Raises if it needs one, in vain."""
        if fit is None or fit._combined_loader is None:
            return None
        for one in fit._combined_loader.flattened:  # a plain DataLoader has no state of its own
            is_around = getattr(one, "dataset", None) is loader
            if is_around and not hasattr(one, "load_state_dict"):
                one.state_dict, one.load_state_dict = loader.state_dict, loader.load_state_dict
        if self._just_loaded or (self._trace is not None and self._trace.fit_id == id(fit)):
            return None
        state, batches = (
            unloaded_state(loader, fit),
            _unrestored(fit).get("epoch_loop.batch_progress"),
        )
        if fit.is_resuming:
            batches = fit.epoch_loop.batch_progress.state_dict()
        is_underway = batches and batches["current"]["processed"] and not batches["is_last_batch"]
        if not (state or self.is_named) and (is_underway or (batches and self._endless)):
            raise RuntimeError(
                "This checkpoint has no position in the data, so resuming would repeat rows. An "
                "exact resume needs files rather than a pipe, in_order=True, no workers in a "
                "DataLoader around the loader, and ranks that saved at the same step. To begin "
                "the epoch or the endless stream again, call loader.set_epoch(0) before fit."
            )
        return state or None

    def start(self, fit: Any, loader: object) -> Start:
        """Where the next pass must begin. `fit` is None unless a fit loop is calling."""
        state = self.saved_state(fit, loader)
        just_loaded, self._just_loaded, self.is_named = self._just_loaded, False, False
        if fit is None or just_loaded:
            return Start()
        if self._trace is not None and self._trace.fit_id == id(fit):
            return Start(position=self._trace.unfinished())
        # A fit begins at the checkpoint's state if there is one, or else at Lightning's epoch.
        if state is None:
            return Start(epoch=fit.epoch_progress.current.processed)
        states = state if isinstance(state, list) else [state]
        if self._endless or any(one["sources"] for one in states):
            return Start(state=state)
        return Start(epoch=states[0]["epoch"], state=state)

    def trace(self, fit: Any, begun: Tracker) -> Trace | None:
        """Start to trace a pass that has just begun, if a fit loop trains on it."""
        if fit is None:
            return None
        self._trace, self._just_loaded = Trace(begun, fit, endless=self._endless), False
        return self._trace

    def trained(self, fit: Any) -> Tracker | None:
        """How far the fit loop has trained, which may be short of what it has been given."""
        return None if fit is None or self._trace is None else self._trace.trained(fit)


def is_resized(state: Any, rank: RankInfo) -> bool:
    """Whether several ranks resume an epoch that wasn't theirs from its start."""
    first = state[0] if isinstance(state, list) else state
    return rank.world_size > 1 and (first["resized"] or first["world_size"] != rank.world_size)


def unloaded_state(loader: object, fit: Any) -> Any:
    """This loader's state in the checkpoint being resumed, which Lightning has yet to load."""
    if fit.is_resuming:
        states = fit._combined_loader_states_to_load
    else:
        states = _unrestored(fit).get("state_dict", {}).get("combined_loader", [])
    stateful = [one for one in fit._combined_loader.flattened if hasattr(one, "load_state_dict")]
    if len(states) != len(stateful):
        return None
    owners = (getattr(one.load_state_dict, "__self__", None) for one in stateful)
    return next((state for one, state in zip(owners, states, strict=True) if one is loader), None)


def _unrestored(fit: Any) -> Any:
    """The fit loop's checkpoint. `estimated_stepping_batches` starts a loader before it is read."""
    return fit.trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop", {})
