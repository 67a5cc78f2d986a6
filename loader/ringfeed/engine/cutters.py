"""Cutters, which cut a pass's rows into groups of batches, as far as the other ranks allow."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from ringfeed_readers.memory import ceil_div

from ..batch.builders import BatchBlock
from ..order.batching import Batcher, Cuts
from ..order.interleave import apportion
from ..order.state import BatchOrigins, MarkedRows, Progress
from ..workers.pool import Reports
from ..workers.tasks import Failure
from .equal_steps import RECOUNTED, Agreement, Spread, too_few
from .windows import WindowRows, WindowStream

_HELD_BATCHES = 16


@dataclass(slots=True, eq=False)
class Group:
    """Consecutive batches, from their cutting until the loop takes them."""

    parts: list[WindowRows]  # their rows, which this keeps in the rings until the group is made
    origins: BatchOrigins
    is_short: bool = False  # it is the short batch that ends an epoch
    blocks: list[BatchBlock] = field(default_factory=list)  # in order, once it is made
    failure: Failure | None = None  # which stands for all the batches after the blocks

    @property
    def is_made(self) -> bool:
        return not self.parts


class Cutter:
    """Cuts the endless batches of a mix, in which every source has its part of every batch."""

    def __init__(
        self,
        sources: Sequence[WindowStream],
        weights: Sequence[int],
        batcher: Batcher,
        at: Progress,
    ) -> None:
        self._sources, self._weights, self._batcher = sources, weights, batcher
        self._planned = at

    @property
    def waits_for_ranks(self) -> bool:
        return False

    def needs(self) -> Sequence[int]:
        """The rows that the next batch takes from each source."""
        return self._shares(self._planned.rows)

    def cut(self, most: int) -> Group | None:
        """Cut up to `most` more batches, if their rows are there."""
        parts: list[WindowRows] = []
        rows, size = 0, self._batcher.step
        for _ in range(most):
            shares = self._shares(self._planned.rows + rows)
            needs = list(zip(self._sources, shares, strict=True))
            if any(source.available < need for source, need in needs):
                break
            parts += [part for source, need in needs for part in source.take(need)]
            rows += size
        return self._group(parts, Cuts(range(0, rows, size), rows)) if rows else None

    def agree(self, agreement: Agreement) -> None:
        """Called when a prepared pass begins, with the way in which its ranks get equal steps."""

    def may_deliver(self) -> bool:
        """Whether the other ranks allow the batches that have been cut."""
        return True

    def waited(self) -> None:
        """Called when the training loop has nothing to do but wait for other ranks."""

    def is_over(self) -> bool:
        """Whether a pass with no batch left to deliver has ended. Raises what cut it short."""
        for source, need in zip(self._sources, self.needs(), strict=True):
            if source.failure and source.available < need:
                raise source.failure
        return False

    def _shares(self, before: int) -> list[int]:
        """Each source's rows in the batch that comes after `before` rows."""
        first = apportion(before, self._weights)
        last = apportion(before + self._batcher.step, self._weights)
        return [stop - start for start, stop in zip(first, last, strict=True)]

    def _group(self, parts: list[WindowRows], cuts: Cuts, repeats: int = 0) -> Group:
        marked = [
            MarkedRows(window.spec.origin.source, window.mark, window.places, start, stop)
            for window, start, stop in parts
        ]
        origins = BatchOrigins(self._planned, marked, cuts, repeats)
        self._planned = origins.progress(cuts.rows)
        return Group(parts, origins)


class BucketMixCutter(Cutter):
    """Cuts a mix in buckets. Each batch comes whole from the source that is most behind."""

    def needs(self) -> Sequence[int]:
        needs = [0] * len(self._sources)
        needs[self._most_behind(self._planned.drawn)] = self._batcher.step
        return needs

    def cut(self, most: int) -> Group | None:
        parts: list[WindowRows] = []
        starts, rows, drawn = list[int](), 0, list(self._planned.drawn)
        while len(starts) < most:
            number = self._most_behind(drawn)
            source = self._sources[number]
            if source.available < self._batcher.step:
                break
            taken = self._batcher.cut(source, self._batcher.step).rows
            parts += source.take(taken)
            starts.append(rows)
            rows += taken
            drawn[number] += taken
        return self._group(parts, Cuts(starts, rows)) if rows else None

    def _most_behind(self, drawn: Sequence[int]) -> int:
        """A source is judged at the middle of its next batch, or rare ones would all come first."""
        sources = zip(drawn, self._weights, strict=True)
        dues = [(rows + self._batcher.batch_size / 2) / weight for rows, weight in sources]
        return dues.index(min(dues))


class ShareCutter(Cutter):
    """Cuts the batches of one source, up to the limit that the ranks agree on."""

    def __init__(
        self,
        source: WindowStream,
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
        # What the rank delivers before any padding, once all of it is known.
        self._own_rows = at.rows if source.is_padding else None
        self._own_amount = self._amount  # until then, what it delivers at least
        self._unagreed = 0  # the amount that was cut before there was an agreement
        self._waiting_since: float | None = None
        self._waits = self._all_cut = self._all_counted = False
        self._dropped = 0

    @property
    def waits_for_ranks(self) -> bool:
        return self._waits or self._unagreed > 0

    def needs(self) -> Sequence[int]:
        return (self._batcher.step,)

    def cut(self, most: int) -> Group | None:
        if self._all_cut:
            self._discard_rest()
            return None
        limit, is_final = self._limit()
        step, ready = self._batcher.step, self._batcher.ready(self._source)
        left = limit - self._amount
        amount = min(min(left, ready) // step, most) * step
        is_short = not amount and is_final and 0 < left <= ready
        if is_short:
            amount = left
        self._all_cut = is_final and amount == left
        if not amount:
            return None
        self._waiting_since = None
        cuts, repeats = self._batcher.cut(self._source, amount), 0
        if self._own_rows is not None and self._planned.rows + cuts.rows > self._own_rows:
            repeats = min(cuts.rows, self._planned.rows + cuts.rows - self._own_rows)
            self._reports.count(padded=repeats)
        group = self._group(self._source.take(cuts.rows), cuts, repeats)
        group.is_short = is_short
        return group

    def agree(self, agreement: Agreement) -> None:
        self._agreement, self._unagreed = agreement, self._amount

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

    @property
    def _amount(self) -> int:
        """How much has been cut into batches so far in this epoch."""
        return self._batcher.amount(self._planned.rows, self._planned.batches)

    def _limit(self) -> tuple[int, bool]:
        """The amount that may be cut in all, and whether that is the last word."""
        source, planned, size = self._source, self._amount, self._batcher.step
        if self._own_rows is None:
            self._own_amount = planned + self._batcher.ready(source)
            if source.ended and not source.failure:
                self._own_rows = self._planned.rows + source.available
        own, is_known = self._own_amount, self._own_rows is not None
        limit, is_final = self._agreement.limit(own, is_known, planned + size)
        if limit >= self._unagreed:
            self._unagreed = 0
        limit = max(limit, planned)  # after a resume, others may not have spoken yet
        self._waits = not is_final and limit < planned + size and (is_known or limit < own)
        if is_final and self._agreement.is_saved and self._planned.limit is None:
            self._planned = replace(self._planned, limit=limit)
        if is_final and self._drop_last:
            limit -= (limit - planned) % size
        if is_known and limit > own:
            source.is_padding = True
        return limit, is_final

    def _discard_rest(self) -> None:
        if not self._all_counted:
            rows, self._all_counted = self._source.discard_rest()
            self._dropped += rows


class PipeCutter(ShareCutter):
    """Cuts rows that can't be counted first into the steps that all ranks take, with no repeat.

    Every rank reads `_HELD_BATCHES` ahead, so all know of that many more steps, and of no more. A
    rank whose pipe has ended gives one row in each step until the last step comes into view.
    """

    def needs(self) -> Sequence[int]:
        return ((_HELD_BATCHES - 1) * self._batcher.step + 1,)

    def cut(self, most: int) -> Group | None:
        source, at, size, (need,) = self._source, self._planned, self._batcher.step, self.needs()
        held, has_ended = source.available, source.ended and not source.failure
        if self._all_cut or (held < need and not has_ended):
            return None
        wanted = at.batches * size + need
        limit, is_final = self._agreement.limit(at.rows + held, has_ended, wanted)
        self._waits = limit < wanted and not is_final
        steps = min(ceil_div(limit, size) - at.batches, _HELD_BATCHES)
        self._all_cut = is_final and not steps
        if self._waits or self._all_cut:
            return None
        if held < steps:
            raise too_few(held, steps)
        self._waiting_since = None
        if held >= need:
            spare = min(held, limit - at.rows) - need  # the others must know of as many steps
            cuts = self._batcher.cut(source, min(spare // size + 1, most) * size)
        elif held > (steps - 1) * size:
            cuts = Cuts([0], min(held, size))
        else:
            cuts = Cuts([0], ceil_div(held, steps) if steps < _HELD_BATCHES else 1)
        return self._group(source.take(cuts.rows), cuts)


class SpreadCutter(Cutter):
    """Cuts one source's counted rows into the steps that all ranks take."""

    def __init__(self, source: WindowStream, batcher: Batcher, at: Progress, left: Spread) -> None:
        super().__init__([source], [1], batcher, at)
        self._source, self._left = source, left

    def cut(self, most: int) -> Group | None:
        source, left, step = self._source, self._left, self._batcher.step
        if source.available > left.rows:
            raise RuntimeError(RECOUNTED)
        past = self._batcher.past_cut(self._planned.rows)
        amount = min(step - past if past else most * step, self._batcher.ready(source))
        if source.available < left.rows:  # a short batch must be the last
            amount -= (past + amount) % step
        if amount <= 0:
            return None
        whole = self._batcher.cut(source, amount).bounds()
        *starts, rows = accumulate(
            (size for a, b in whole for size in left.split(b - a)), initial=0
        )
        return self._group(source.take(rows), Cuts(starts, rows))

    def is_over(self) -> bool:
        source, left = self._source, self._left
        if source.failure:
            return super().is_over()
        if source.ended and source.available < left.rows:
            raise RuntimeError(RECOUNTED)
        return source.ended and not source.available
