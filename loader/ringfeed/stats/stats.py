"""What a loader has done, and what limits it."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from ..tasks.context import STAGES
from ..workers.counters import Counters
from .display import as_html, as_text
from .figures import Figures
from .plot import draw_stats
from .verdict import Period, Setup, judge

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class Stats(Figures):
    """What this rank's loader has done so far, from `Loader.stats()`. Print it for a verdict.

    Totals cover everything. Rates, shares and the verdict leave out `startup_seconds`.

    >>> from ringfeed import Loader, read
    >>> _ = (tmp_path / "words.txt").write_text("to\\nbe\\nor\\n")
    >>> loader = Loader(read(tmp_path), batch_size=2, num_workers=0)
    >>> batches = list(loader)
    >>> loader.stats().as_dict("loader/")["loader/rows"]
    3
    >>> loader.stats().verdict
    'Too short a run to tell. It takes 10 batches, and 0.5 s after the first.'
    """

    def as_dict(self, prefix: str = "") -> dict[str, float]:
        """Every number, for a logger. The keys are always the same, and start with `prefix`."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        stages = {f"{stage}_seconds": time for stage, time in values.pop("stage_seconds").items()}
        return {prefix + name: value for name, value in (values | stages).items()}

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw where the loop's and the workers' time went. It needs matplotlib."""
        return draw_stats(self, ax)

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def stats_of(counters: Counters, setup: Setup) -> Stats:
    now = counters.snapshot()
    start = now.startup or now
    period = _between(start, now)
    rate = (now.rows - start.rows) / period.seconds if period.seconds else 0.0
    delivered = now.bytes * now.rows // max(now.made_rows, 1)
    return Stats(
        batches=now.batches,
        rows=now.rows,
        bytes=delivered,
        rows_per_second=rate,
        bytes_per_second=rate * delivered / max(now.rows, 1),
        seconds=now.seconds,
        waited_seconds=now.waited,
        startup_seconds=start.waited,
        waited_share=period.waited_share,
        num_workers=now.workers,
        busy_share=period.busy_share,
        stage_seconds=dict(zip(STAGES, now.stage_seconds, strict=True)),
        ring_bytes=now.ring_bytes,
        peak_ring_bytes=now.peak_ring_bytes,
        restarts=now.restarts,
        skipped=now.skipped,
        padded=now.padded,
        dropped=now.dropped,
        _period=period,
        _verdict=judge(period, setup),
    )


def _between(start: Counters, now: Counters) -> Period:
    stages = zip(STAGES, start.stage_seconds, now.stage_seconds, strict=True)
    return Period(
        batches=now.batches - start.batches,
        workers=now.workers,
        seconds=now.seconds - start.seconds,
        waited=now.waited - start.waited,
        stage_seconds={stage: after - before for stage, before, after in stages},
        first_waits=now.first_waits - start.first_waits,
        blocked=now.blocked - start.blocked,
        for_ranks=now.for_ranks - start.for_ranks,
        on_core=now.on_core - start.on_core,
        queued=now.queued - start.queued,
    )
