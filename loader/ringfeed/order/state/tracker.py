"""Where a loader stands, and where its next pass begins. No effects."""

from dataclasses import replace

from ..cursors import FINISHED
from ..ranks import RankInfo
from .progress import BatchOrigins, Progress, Saved


class Tracker:
    """For a loader whose every pass is an epoch, from the start of its share."""

    def __init__(self) -> None:
        self._base = Progress()
        self._loaded: list[Saved] | None = None  # until a pass settles the rank
        self._begun = False  # a pass of this epoch has begun, so the next is of a new one
        self.delivered: tuple[BatchOrigins, int] | None = None  # with the rows of them that are

    @property
    def progress(self) -> Progress:
        base = self._base
        if self.delivered is None:
            return base
        origins, rows = self.delivered
        progress = origins.progress(rows)
        limit = base.limit if progress.limit is None else progress.limit
        return replace(progress, epoch=base.epoch, epoch_start=base.epoch_start, limit=limit)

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

    def resolve(self, rank: RankInfo) -> tuple[Progress, list[Saved] | None]:
        """This rank's progress, and the states to inherit from if the ranks were others."""
        states = self._loaded
        if states is None:
            return self.progress, None
        for saved in states:
            if (saved.rank, saved.world_size) == (rank.rank, rank.world_size):
                return self._own(saved.progress), None
        if len(states) < states[0].world_size:
            raise ValueError(
                f"The state is from rank {states[0].rank} of {states[0].world_size}, but this is "
                f"rank {rank.rank} of {rank.world_size}. Load this rank's own state, or the list "
                "of all ranks' states."
            )
        return self._base, states

    def set_epoch(self, epoch: int) -> None:
        if self._begun or epoch != self._base.epoch:
            self._move_to(epoch)

    def begin_pass(self, rank: RankInfo) -> tuple[Progress, list[Saved] | None]:
        self.end_pass()
        return self.resolve(rank)

    def begun(self, progress: Progress) -> None:
        self._base, self._loaded, self._begun, self.delivered = progress, None, True, None

    def unbegun(self) -> "Tracker":
        """A tracker whose next pass goes on from here, rather than with a new epoch."""
        tracker = type(self)()
        tracker._base = self.progress
        return tracker

    def end_pass(self) -> None:
        if self._begun:
            self._move_to(self._base.epoch + 1)

    def _move_to(self, epoch: int) -> None:
        self._enter(epoch)
        self._begun, self.delivered = False, None

    def _enter(self, epoch: int) -> None:
        self._base, self._loaded = Progress(epoch), None

    def _own(self, saved: Progress) -> Progress:
        if saved.epoch == self._base.epoch:
            return saved
        return replace(self._base, positions=(FINISHED,))  # the others are still in that epoch


class EndlessTracker(Tracker):
    """For an endless stream, in which the position alone decides the data."""

    def _enter(self, epoch: int) -> None:
        progress = self.progress
        self._base = replace(progress, epoch=epoch, epoch_start=progress.batches)

    def _own(self, saved: Progress) -> Progress:
        return replace(saved, epoch=self._base.epoch, epoch_start=self._base.epoch_start)
