"""Cutting the sources' rows into groups of batches.

Batches depend only on the rows and on the limit that the ranks agree on. Timing decides no more
than how many of them make a group.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from ...order.batchers import Batcher, Cuts
from ...order.cursors import apportion
from ...order.state.progress import BatchOrigins, MarkedRows, Progress
from ...workers.reports import Reports
from ..equal_steps.agreements import Agreement
from ..windows.window import Part


class RowSource(Protocol):
    """What the cutting needs of a source. `WindowStream` documents each member."""

    available: int
    failure: Exception | None

    @property
    def ended(self) -> bool: ...

    @property
    def is_padding(self) -> bool: ...

    def pad(self) -> None: ...

    def take(self, rows: int) -> list[Part]: ...

    def discard_rest(self) -> tuple[int, bool]: ...


class Group(NamedTuple):
    """Consecutive batches, whose rows are those of `parts` one after another."""

    parts: list[Part]
    origins: BatchOrigins
    is_short: bool = False  # it is the short batch that ends an epoch


class Cutter:
    """The batches of several sources, each with its part of every batch. They never end."""

    def __init__(
        self, sources: Sequence[RowSource], weights: Sequence[int], batcher: Batcher, at: Progress
    ) -> None:
        self._sources, self._weights, self._batcher = sources, weights, batcher
        self._planned = at

    @property
    def waits_for_ranks(self) -> bool:
        return False

    def needs(self) -> Sequence[int]:
        """The rows that the next batch takes from each source."""
        return self._shares(self._planned.rows, self._batcher.rows_wanted())

    def cut(self, most: int) -> Group | None:
        """Up to `most` more batches, if their rows are there."""
        parts: list[Part] = []
        rows, size = 0, self._batcher.rows_wanted()
        for _ in range(most):
            needs = list(
                zip(self._sources, self._shares(self._planned.rows + rows, size), strict=True)
            )
            if any(source.available < need for source, need in needs):
                break
            parts += [part for source, need in needs for part in source.take(need)]
            rows += size
        return self._group(parts, self._batcher.cut(rows, most)) if rows else None

    def agree(self, agreement: Agreement) -> None:
        """The pass has begun, and this is how its ranks get equal steps."""

    def may_deliver(self) -> bool:
        """Whether the other ranks allow the batches that have been cut."""
        return True

    def waited(self) -> None:
        """The training loop has nothing to do but wait for other ranks."""

    def is_over(self) -> bool:
        """With no batch left to deliver: whether the pass has ended. Raises what ended it early."""
        for source, need in zip(self._sources, self.needs(), strict=True):
            if source.failure and source.available < need:
                raise source.failure
        return False

    def _shares(self, before: int, rows: int) -> list[int]:
        first, last = apportion(before, self._weights), apportion(before + rows, self._weights)
        return [stop - start for start, stop in zip(first, last, strict=True)]

    def _group(self, parts: list[Part], cuts: Cuts) -> Group:
        marked = [MarkedRows(w.spec.origin.feed, w.mark, start, stop) for w, start, stop in parts]
        origins = BatchOrigins(self._planned, marked, cuts)
        self._planned = origins.progress(cuts.rows)
        return Group(parts, origins)


class ShareCutter(Cutter):
    """The batches of one source, up to the limit that the ranks agree on."""

    def __init__(
        self,
        source: RowSource,
        batcher: Batcher,
        at: Progress,
        agreement: Agreement,
        reports: Reports,
        *,
        drop_last: bool,
    ) -> None:
        super().__init__([source], [1], batcher, at)
        self._source, self._agreement, self._reports = source, agreement, reports
        self._drop_last = drop_last
        self._own_rows = at.rows if source.is_padding else None  # once all are known
        self._unagreed = 0  # the rows that were cut before there was an agreement
        self._waiting_since: float | None = None
        self._waits = self._all_cut = self._all_counted = False
        self._dropped = 0

    @property
    def waits_for_ranks(self) -> bool:
        return self._waits or self._unagreed > 0

    def needs(self) -> Sequence[int]:
        return (self._batcher.rows_wanted(),)

    def cut(self, most: int) -> Group | None:
        if self._all_cut:
            self._discard_rest()
            return None
        planned = self._planned.rows
        limit, is_final = self._limit()
        cuts = self._batcher.cut(min(limit - planned, self._source.available), most)
        is_short = not cuts.rows and is_final and 0 < limit - planned <= self._source.available
        if is_short:
            cuts = self._batcher.cut_last(limit - planned)
        self._all_cut = is_final and planned + cuts.rows == limit
        if not cuts.rows:
            return None
        self._waiting_since = None
        if self._own_rows is not None and planned + cuts.rows > self._own_rows:
            self._reports.count(padded=planned + cuts.rows - max(self._own_rows, planned))
        return self._group(self._source.take(cuts.rows), cuts)._replace(is_short=is_short)

    def agree(self, agreement: Agreement) -> None:
        self._agreement, self._unagreed = agreement, self._planned.rows

    def may_deliver(self) -> bool:
        if self._unagreed:
            self._limit()
        return not self._unagreed

    def waited(self) -> None:
        self._waiting_since = self._waiting_since or time.monotonic()
        self._agreement.waited(time.monotonic() - self._waiting_since)

    def is_over(self) -> bool:
        if not self._all_cut:
            return super().is_over()
        self._discard_rest()
        if self._all_counted:
            self._reports.count(dropped=self._dropped)
            self._agreement.leave()
        return self._all_counted

    def _limit(self) -> tuple[int, bool]:
        """The rows that may be cut in all, and whether that is the last word."""
        source, planned, size = self._source, self._planned.rows, self._batcher.rows_wanted()
        if self._own_rows is None and source.ended and not source.failure:
            self._own_rows = planned + source.available
        is_known = self._own_rows is not None
        own = planned + source.available if self._own_rows is None else self._own_rows
        limit, is_final = self._agreement.limit(own, is_known, planned + size)
        if limit >= self._unagreed:
            self._unagreed = 0
        limit = max(limit, planned)  # after a resume, others may not have spoken yet
        self._waits = not is_final and limit < planned + size and (is_known or limit < own)
        if is_final and self._agreement.is_saved and self._planned.limit is None:
            self._planned = replace(self._planned, limit=limit)
        if is_final and self._drop_last:
            limit -= (limit - planned) % size
        if is_known and limit > own and not source.is_padding:
            source.pad()
        return limit, is_final

    def _discard_rest(self) -> None:
        if not self._all_counted:
            rows, self._all_counted = self._source.discard_rest()
            self._dropped += rows
