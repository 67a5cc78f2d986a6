"""Counting the rows of each chunk, and from that the rows of any share."""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

from tqdm import tqdm

from .pace import Pace
from .pool import Pool
from .read_tasks import CountTask
from .schedule import Position, kept, lanes_in, row_range
from .shares import Shares
from .workbench import Failure

Counts: TypeAlias = Sequence[Sequence[int]]  # by split, then by chunk


def count_chunks(pool: Pool, epoch: int, *, progress: bool = False) -> Counts:
    """Count a job's only source: from metadata where that tells, else by reading it."""
    total = len(pool.job.feeds[0].table)
    counts: list[Sequence[int]] = [()] * total
    pace, asked, failures = Pace(), 0, list[Failure]()
    bar = tqdm(
        total=total, desc="Counting", unit="split", delay=1, leave=False, disable=not progress
    )
    left = [total]

    def done(splits: range, result: list[list[int]] | Failure, seconds: float) -> None:
        if isinstance(result, Failure):
            failures.append(result)
            return
        counts[splits.start : splits.stop] = result
        pace.record(len(splits), seconds, 0)
        left[0] -= len(splits)
        bar.update(len(splits))

    with bar:
        while left[0] and not failures:
            for worker in pool.free_workers():
                if splits := range(asked, min(asked + pace.units, total)):
                    pool.submit(worker, CountTask(0, epoch, splits), partial(done, splits))
                    asked = splits.stop
            pool.poll(0.05)
    if failures:
        raise failures[0].error
    return counts


def rows_left(position: Position, shares: Shares, counts: Counts) -> int:
    """The rows that a rank has yet to deliver, padding aside."""
    if position.padding:
        return 0
    rows = sum(window.stop - window.start for window in position.windows)
    for cursor in position.cursors:
        order = shares.order(0, cursor.epoch)
        for lane in (*cursor.lanes, *lanes_in(cursor.spans)):
            split = order[lane.position]
            size, single = order.table.shape(split)
            for chunk in range(lane.chunk, len(counts[split])):
                size = 0 if single else size
                if stretch := kept(chunk, lane.low, lane.high, size, order.table.chunk_bytes):
                    start, stop = row_range(counts[split][chunk], stretch)
                    rows += stop - start
    return rows
