"""What a loader has done, and what limits it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import count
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
        """Every number, for a logger. A loader's keys never vary, and start with `prefix`."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        stages = {f"{stage}_seconds": time for stage, time in values.pop("stage_seconds").items()}
        del values["source_rows"], values["source_passes"]
        sources: dict[str, int] = {}
        if len(self.source_rows) > 1:
            sources |= {f"source_{n}_rows": rows for n, rows in enumerate(self.source_rows)}
            sources |= {f"source_{n}_passes": begun for n, begun in enumerate(self.source_passes)}
        return {prefix + name: value for name, value in (values | stages | sources).items()}

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw where the loop's and the workers' time went. It needs matplotlib."""
        return draw_stats(self, ax)

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def stats_of(counters: Counters, setup: Setup, weights: Sequence[float] = (1,)) -> Stats:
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
        source_rows=_by_source(now.drawn, weights) if len(weights) > 1 else (now.rows,),
        source_passes=_by_source(now.passes, weights),
        _period=period,
        _verdict=judge(period, setup),
    )


def _by_source(counts: Counter[int], weights: Sequence[float]) -> tuple[int, ...]:
    """A source of weight 0 has no number, but keeps its place."""
    numbers = count()
    return tuple(counts[next(numbers)] if weight else 0 for weight in weights)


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
