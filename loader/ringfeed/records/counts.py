"""How many rows a source has: what metadata tells at once, and what it takes reading to know."""

from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

from ringfeed_readers.indexed import IndexedReader
from ringfeed_readers.reader import SAMPLE_FILES, Splitting

from ..job import Feed, Job
from ..order.shares import Counts
from .sources.taken import TakenReader

_COUNT_IN_PROCESS_BYTES = 64 << 20
_LISTED_SPLITS = 4096


class _CountedFor(NamedTuple):
    splitting: Splitting
    chunk_bytes: int
    eager: bool
    permuted: bool
    seed: int = 0
    epoch: int = 0


class RowCounts:
    """The counts of a source's rows, which are dear, and so are shared by all of its loaders."""

    def __init__(self) -> None:
        self.total: int | None = None  # once it is known
        self._known: dict[_CountedFor, Counts] = {}

    def of(
        self, job: Job, epoch: int, count: Callable[[int], Counts], *, eager: bool = False
    ) -> Counts:
        """The rows in a job's chunks. `count` is called with an epoch, if they aren't known."""
        (rules,) = job.rules.sources
        key = _CountedFor(rules.splitting, rules.chunk_bytes, eager, rules.permutes_rows)
        if job.counts_vary:
            key = key._replace(seed=job.rules.settings.seed, epoch=epoch)
        if key not in self._known:
            counts = count(key.epoch)
            if job.counts_vary:
                self._known.clear()
            self._known[key] = counts
        return self._known[key]


def listed_rows(feed: Feed) -> int | None:
    """The rows, where the metadata that settled the schema tells them."""
    reader = feed.reader
    if not feed.keeps_rows or feed.has_pipe:
        return None
    if isinstance(reader, IndexedReader):
        return feed.scan.length
    if isinstance(reader, TakenReader):
        return reader.rows if reader.later is None else None
    if len(reader.source.files) > SAMPLE_FILES or len(feed.splits) > _LISTED_SPLITS:
        return None
    if feed.is_remote and any(split.divisible for split in feed.splits):
        return None  # each of a file's own batches could take a request
    total = 0
    with suppress(Exception):  # damage shows when the rows are read
        for split in feed.splits:
            if (counts := feed.scan.count(split)) is None:
                return None
            total += sum(counts)
        return total
    return None


def count_all(job: Job) -> Counts:
    from ..scheduler.counting import count_chunks
    from ..scheduler.scheduler import Scheduler
    from ..workers.opening import open_pool

    feed = job.feed
    is_listed = feed.keeps_rows and len(job.table) > 0 and feed.scan.count(job.table[0]) is not None
    is_quick = is_listed or (not feed.steps and feed.size <= _COUNT_IN_PROCESS_BYTES)
    with closing(Scheduler(open_pool(job, 0 if is_quick else None))) as scheduler:
        return count_chunks(scheduler, 0, progress=True)
