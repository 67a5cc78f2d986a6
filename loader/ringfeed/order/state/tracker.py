"""Where a loader stands, and where its next pass begins. No effects."""

from dataclasses import replace

from ...scheduler.scheduler import Trail
from ..cursors import Position
from ..ranks import Place
from .encoding import Progress, Saved


class Tracker:
    def __init__(self, endless: bool) -> None:
        self._endless = endless
        self._base = Progress()
        self._loaded: list[Saved] | None = None  # until a pass settles the rank
        self._begun = False  # a pass of this epoch has begun, so the next is of a new one
        self.delivered: tuple[Trail, int] | None = None

    @property
    def progress(self) -> Progress:
        if self.delivered is None:
            return self._base
        trail, rows = self.delivered
        progress = trail.progress(rows)
        return replace(progress, epoch=self._base.epoch, epoch_start=self._base.epoch_start)

    @property
    def is_mid_epoch(self) -> bool:
        return self._loaded is not None

    def load(self, states: list[Saved]) -> None:
        """One rank's state, or every rank's."""
        epoch = min(saved.progress.epoch for saved in states)
        current = (saved.progress for saved in states if saved.progress.epoch == epoch)
        self._base = max(current, key=lambda progress: progress.rows)
        if any(s.progress.positions is not None or s.progress.epoch > epoch for s in states):
            self._loaded = states

    def resolve(self, place: Place) -> tuple[Progress, list[Saved] | None]:
        """This rank's progress, and the states to inherit from if the ranks were others."""
        states, base = self._loaded, self._base
        if states is None:
            return self.progress, None
        if states[0].world_size == place.world_size:
            for saved in states:
                own = saved.progress
                if saved.rank == place.rank and self._endless:
                    return replace(own, epoch=base.epoch, epoch_start=base.epoch_start), None
                if saved.rank == place.rank and own.epoch == base.epoch:
                    return own, None
                if saved.rank == place.rank:  # it had finished the epoch that the others are in
                    return replace(base, positions=(Position((), (), 0),)), None
        if len(states) < states[0].world_size:
            raise ValueError(
                f"The state is from rank {states[0].rank} of {states[0].world_size}, but this is "
                f"rank {place.rank} of {place.world_size}. Load this rank's own state, or the list "
                "of all ranks' states."
            )
        return base, states

    def set_epoch(self, epoch: int) -> None:
        if self._begun or epoch != self._base.epoch:
            self._move_to(epoch)

    def begin_pass(self, place: Place) -> tuple[Progress, list[Saved] | None]:
        if self._begun:
            self._move_to(self._base.epoch + 1)
        return self.resolve(place)

    def begun(self, progress: Progress) -> None:
        self._base, self._loaded, self._begun, self.delivered = progress, None, True, None

    def unbegun(self) -> "Tracker":
        """A tracker whose next pass goes on from here, rather than with a new epoch."""
        tracker = Tracker(self._endless)
        tracker._base = self.progress
        return tracker

    def end_pass(self) -> None:
        if self._begun:
            self._move_to(self._base.epoch + 1)

    def _move_to(self, epoch: int) -> None:
        if self._endless:  # position alone decides the data
            progress = self.progress
            self._base = replace(progress, epoch=epoch, epoch_start=progress.batches)
        else:
            self._base, self._loaded = Progress(epoch), None
        self._begun, self.delivered = False, None
