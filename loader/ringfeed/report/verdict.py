"""What limits a loader, and what to do about it. Pure arithmetic on what was measured."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..runtime.ranks import spare_cores

_MIN_BATCHES = 10
_MIN_SECONDS = 0.5
_WORTH_MENDING = 0.05  # the loop is fed if it waits for tasks for less of its time than this
_DEAR_DELIVERY = 0.2  # a higher bar for the rest of next(), where losing the core counts as well
_FULL = 0.7  # workers or cores that are this busy have no real room left
_STARVED = 1 / 3  # workers are starved if they wait for a core for this much of their busy time
_HEADROOM = 1.2  # advise this many times the workers that would just keep up
_MOST_WAITING_WORKERS = 32  # waiting workers need no cores, but each takes memory

_CHEAPER = {
    "read": "read fewer columns, or store the data so that it decodes faster (Arrow is fastest)",
    "map": "make the steps cheaper, or run them once and store the result",
    "collate": "ask for fewer or narrower columns, or for larger batches",
    "transform": "make the transform cheaper, or move some of it to the GPU",
}


@dataclass(frozen=True)
class Setup:
    """What advice depends on, besides the measurements."""

    cores: int  # how many this rank may use
    piped: bool = False
    remote: bool = False
    sequential: bool = False  # some splits can be read only by one worker, from their start
    shuffle: bool = False
    in_order: bool = True
    endless: bool = False


@dataclass(frozen=True)
class Period:
    """What was measured since the very first batch. The fields are as in `Counters`."""

    batches: int
    workers: int
    seconds: float
    waited: float
    stage_seconds: Mapping[str, float]
    first_waits: float = 0
    blocked: float = 0
    for_ranks: float = 0
    on_core: float = 0
    queued: float = 0

    @property
    def work(self) -> float:
        return sum(self.stage_seconds.values())

    @property
    def top_stage(self) -> str:
        return max(self.stage_seconds, key=self.stage_seconds.__getitem__)

    @property
    def waited_share(self) -> float:
        return self.waited / self.seconds if self.seconds else 0.0

    @property
    def busy_share(self) -> float:
        # A task counts in the period in which it ends, and a pipe has a worker of its own.
        return min(1.0, self.work / self.seconds / max(self.workers, 1)) if self.seconds else 0.0

    @property
    def for_work(self) -> float:
        """The part of `waited` that went on tasks. The rest is the training process's own."""
        return min(self.waited, self.blocked if self.workers else self.work + self.for_ranks)


class Verdict(NamedTuple):
    limit: str | None  # a stage, "training", "delivery" or "ranks"; None if it is too soon
    finding: str
    advice: str


def judge(period: Period, setup: Setup) -> Verdict:
    if period.batches + 1 < _MIN_BATCHES or period.seconds < _MIN_SECONDS:
        needed = f"It takes {_MIN_BATCHES} batches, and {_MIN_SECONDS:g} s after the first."
        return Verdict(None, "too short a run to tell", needed)
    own = period.waited - period.for_work
    fed = period.for_work < _WORTH_MENDING * period.seconds
    full = period.workers > 0 and period.busy_share >= _FULL
    if own >= _DEAR_DELIVERY * period.seconds and (fed or (own > period.for_work and not full)):
        return Verdict("delivery", "the training process is the limit", _on_delivery(period))
    if fed:
        return Verdict("training", "the training step is the limit", "The loader keeps up.")
    if period.for_ranks > period.for_work / 2:
        advice = "This rank waits to agree on equal steps. See the other ranks' stats."
        return Verdict("ranks", "another rank is the limit", advice)
    stage, advice = _on_work(period, setup)
    if period.first_waits > period.for_work / 2 and period.workers and not setup.piped:
        advice += _on_first_waits(period, setup)
    return Verdict(stage, f"{stage} is the limit", advice)


def _on_delivery(period: Period) -> str:
    each = (period.waited - period.for_work) / period.batches
    return (
        f"It takes {each * 1e6:,.0f} µs to hand over a batch, which more workers won't change. "
        "Try a larger batch_size, or fewer tensors and strings in a batch."
    )


def _on_work(period: Period, setup: Setup) -> tuple[str, str]:
    """Name the stage that the loop waits for, and advise on it."""
    stage, seconds, workers = period.top_stage, period.seconds, period.workers
    if not workers:
        advised = _workers_that_fit(period, setup)
        return stage, f"It runs in the training process. Try num_workers={advised}."
    asleep = period.work - period.on_core - period.queued  # time in tasks that needed no core
    one_reads = period.stage_seconds["read"] >= _FULL * seconds
    if setup.piped and one_reads and period.work - seconds < _FULL * workers * seconds:
        if asleep > seconds / 2:
            return "read", "The pipe's writer is slow, which more workers won't change."
        if workers > 1:
            return "read", "One worker reads all of a pipe. Decompress it earlier, or use files."
    if period.on_core >= _FULL * setup.cores * seconds and workers >= spare_cores(setup.cores):
        return stage, _on_full_cores(stage, setup)
    if period.busy_share >= _FULL:
        return stage, _on_busy_workers(period, setup, asleep)
    idle = f"Workers are idle {1 - period.busy_share:.0%} of the time"
    if period.first_waits > period.for_work / 2:
        return stage, f"{idle}."
    if period.queued > _STARVED * period.work:
        return stage, _on_contention(period)
    if setup.sequential and one_reads and workers > 1:
        advice = f"{idle}, as each file or row group is read by one. Write more and smaller ones"
        return "read", advice + ("." if setup.shuffle else ", and shuffle to read several at once.")
    if setup.in_order and workers > 1:
        advice = "Try in_order=False, if runs needn't repeat or resume."
        return stage, f"{idle}, as slow tasks hold up those behind them. {advice}"
    return stage, f"{idle}, so the work comes in bursts. To shorten them, {_CHEAPER[stage]}."


def _on_busy_workers(period: Period, setup: Setup, asleep: float) -> str:
    stage, workers = period.top_stage, period.workers
    if asleep > period.work / 2:
        cause = "inside your function"
        if stage in ("read", "collate"):  # collate reads mapped files
            cause = "for the store" if setup.remote else "for storage"
        more = min(_workers_needed(period), 4 * workers, _MOST_WAITING_WORKERS)
        if more <= workers:
            return f"Workers mostly wait {cause}, and there are many already. Shorten that wait."
        return f"Workers mostly wait {cause}, which needs no core. Try num_workers={more}."
    if workers >= spare_cores(setup.cores):
        return _on_full_cores(stage, setup)
    if period.queued > _STARVED * period.work:
        return _on_contention(period)
    return f"Try num_workers={_workers_that_fit(period, setup)}."


def _on_full_cores(stage: str, setup: Setup) -> str:
    cores = "one core is" if setup.cores == 1 else f"{setup.cores} cores are"
    return f"This rank's {cores} in use, so more workers won't help: {_CHEAPER[stage]}."


def _on_contention(period: Period) -> str:
    return (
        f"Workers spent {period.queued:.1f} s waiting for a core, behind other programs or "
        "PyTorch's threads. More workers won't help until cores are free."
    )


def _on_first_waits(period: Period, setup: Setup) -> str:
    remedies = []
    if not setup.endless:
        remedies.append("steps_per_epoch, which reads on across epochs")
    if setup.shuffle:
        remedies.append("a smaller shuffle_buffer_bytes")
    advice = f": try {', or '.join(remedies)}" if remedies else ""
    return f" Most of the wait is for each epoch's first batch{advice}."


def _workers_needed(period: Period) -> int:
    """How many workers would finish all tasks in the time that the loop needs for itself."""
    loop = max(period.seconds - period.for_work, period.seconds / 1000)
    return max(math.ceil(_HEADROOM * period.work / loop), period.workers + 1)


def _workers_that_fit(period: Period, setup: Setup) -> int:
    return min(_workers_needed(period), spare_cores(setup.cores))
