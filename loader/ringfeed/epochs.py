"""The two meanings of an epoch: a pass over the data, or the next steps of an endless stream."""

import math

from .feeder import Batches, Engine
from .order.progress import EndlessTracker, Tracker
from .runtime.ranks import RankInfo


class Epochs:
    """Each pass reads the rank's share once. Only the latest pass moves the loader's position."""

    def __init__(self) -> None:
        self.latest = 0  # that pass's number

    def __reduce__(self) -> tuple[object, ...]:
        return Epochs, ()

    def new_tracker(self) -> Tracker:
        return Tracker()

    def begin(self, engine: Engine, tracker: Tracker, rank: RankInfo) -> tuple[Batches, float]:
        """A new pass's batches, and how many of them it may give."""
        self.latest += 1
        batches, progress = engine.begin(rank, *tracker.begin_pass(rank))
        tracker.begun(progress)
        return batches, math.inf

    def end(self, batches: Batches) -> None:
        """A pass has ended, or was left."""
        batches.close()

    def renamed(self, tracker: Tracker) -> None:
        """After `set_epoch`. If that moved the position, the running pass has lost it."""
        if tracker.delivered is None:
            self.latest += 1

    def moved(self) -> None:
        """The position was replaced, so the running pass has lost it."""
        self.latest += 1

    def overtaken(self) -> None:
        """A pass goes on that isn't the latest. It may."""

    def is_running(self, batches: Batches) -> bool:
        """Whether an error in these batches is the loader's, and so should stop its workers."""
        return True

    def drop_stream(self) -> None:
        """Let go of what goes on from pass to pass."""

    def has_one_length(self, engine: Engine, rank: RankInfo) -> bool:
        """Whether `len()` works, and holds for every epoch, resumed ones too."""
        is_counted = engine.plan.total is not None and engine.job.batcher.counts_rows
        return is_counted and not engine.job.counts_vary and rank.world_size == 1


class EndlessEpochs(Epochs):
    """One stream goes on from pass to pass, and only the latest pass may take from it."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self._steps = steps
        self._stream: Batches | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return EndlessEpochs, (self._steps,)

    def new_tracker(self) -> Tracker:
        return EndlessTracker()

    def begin(self, engine: Engine, tracker: Tracker, rank: RankInfo) -> tuple[Batches, float]:
        self.latest += 1
        progress, inherited = tracker.begin_pass(rank)
        if self._stream is None:
            self._stream, progress = engine.begin(rank, progress, inherited)
        tracker.begun(progress)
        return self._stream, progress.epoch_start + self._steps - progress.batches

    def end(self, batches: Batches) -> None:
        """The next pass goes on with them."""

    def renamed(self, tracker: Tracker) -> None:
        """The position doesn't depend on the epoch's name."""

    def moved(self) -> None:
        super().moved()
        self.drop_stream()

    def overtaken(self) -> None:
        raise RuntimeError("A newer pass has taken over this endless stream.")

    def is_running(self, batches: Batches) -> bool:
        return batches is self._stream

    def drop_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    def has_one_length(self, engine: Engine, rank: RankInfo) -> bool:
        return True
