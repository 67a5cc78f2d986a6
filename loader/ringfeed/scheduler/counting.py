"""Counting the rows of each chunk, and from that the rows of any share."""

from collections.abc import Sequence
from typing import TypeAlias

from ..display.progress import progress_bar
from ..order.cursors import Position, kept, lanes_in, row_range
from ..order.shares import Shares
from ..tasks.count import survey
from ..workers.pool import Pool

Counts: TypeAlias = Sequence[Sequence[int]]  # by split, then by chunk


def count_chunks(pool: Pool, epoch: int, *, progress: bool = False) -> Counts:
    """Count a job's only source: from metadata where that tells, else by reading it."""
    counts: list[list[int]] = [[] for _ in range(len(pool.job.feeds[0].table))]
    with progress_bar("Counting", enabled=progress) as report:
        for surveyed in survey(pool, epoch, report):
            own = counts[surveyed.part.split]
            for chunk, rows in surveyed.rows.items():
                own += [0] * (chunk + 1 - len(own))
                own[chunk] = rows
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
