"""Which split gives the next chunk.

The turns depend only on how many chunks each split has, so a cursor restarts them anywhere.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from .cursors import Cursor, Lane, Span, lanes_in


class Turns:
    """Up to `width` open splits give a chunk each in turn. When one ends, the next is opened."""

    def __init__(self, cursor: Cursor, width: int) -> None:
        self.width = width
        self._epoch, self._spans = cursor.epoch, cursor.spans
        self._lanes = deque(cursor.lanes)
        self._listed: deque[Lane] = deque()  # the first of those in `_spans`
        self._unlisted = lanes_in(cursor.spans)

    @property
    def cursor(self) -> Cursor:
        return Cursor(self._epoch, tuple(self._lanes), self._spans)

    @property
    def ended(self) -> bool:
        return not self._lanes and not self._spans

    @property
    def open(self) -> int:
        """The number of splits that have begun, and not ended."""
        return len(self._lanes)

    def current(self) -> Lane:
        """The split whose turn it is."""
        if not self._is_opening():
            return self._lanes[0]
        if not self._listed:
            self._listed.append(next(self._unlisted))
        return self._listed[0]

    def advance(self, rest: Lane | None) -> None:
        """End the current turn. `rest` is what is left of its split, if anything may be."""
        if self._is_opening():
            start, stop = self._listed.popleft().span.stop, self._spans[0].stop
            others = self._spans[1:]
            self._spans = (Span(start, stop), *others) if start < stop else others
        else:
            self._lanes.popleft()
        if rest is not None:
            self._lanes.append(rest)

    def in_turn(self) -> Iterator[Lane]:
        """The splits that give the next chunks, the soonest first."""
        yield from islice(self._unopened(), self._vacant())
        yield from self._lanes

    def later(self) -> Iterator[Lane]:
        """The splits that are opened as those end."""
        return islice(self._unopened(), self._vacant(), None)

    def _vacant(self) -> int:
        return max(0, self.width - len(self._lanes))

    def _is_opening(self) -> bool:
        return len(self._lanes) < self.width and bool(self._spans)

    def _unopened(self) -> Iterator[Lane]:
        yield from self._listed
        for lane in self._unlisted:
            self._listed.append(lane)
            yield lane
