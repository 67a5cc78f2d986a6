"""Which rows a range has. It depends on the file's bytes, and never on where they are."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from ....memory import ceil_div
from ....reader import Split
from ...common import changed
from ..layout import Layout


class Selection(NamedTuple):
    """The rows of a range of a divisible split."""

    layout: Layout
    batches: range  # the record batches that may hold some
    owned: range  # those that start in the range, which reports their headers' damage
    rows_in: Callable[[int], range]  # one of `batches`, whose header has been read


def select_rows(layout: Layout, split: Split, multiple: int) -> Selection:
    """For a split that counts rows."""
    starts = layout.starts
    if split.stop > starts[-1]:
        raise changed(split.file)
    start, stop = (min(_round_up(end, multiple), starts[-1]) for end in (split.start, split.stop))

    def rows_in(index: int) -> range:
        return range(max(start - starts[index], 0), min(stop, starts[index + 1]) - starts[index])

    batches = range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
    return Selection(layout, batches, batches, rows_in)


def select_bytes(layout: Layout, split: Split, multiple: int) -> Selection:
    """For a split that counts the file's bytes, which are spread over its record batches."""
    extents, size = layout.extents, split.file.size or 1
    if not extents or split.start >= split.stop:
        return Selection(layout, range(0), range(0), lambda _: range(0))
    base, length = extents[0].offset, extents[-1].end - extents[0].offset
    start, stop = base + length * split.start // size, base + length * split.stop // size
    first, last = _begun(layout, start), _begun(layout, stop)
    if multiple > 1:
        return _select_slots(layout, start, stop, multiple)

    def rows_in(index: int) -> range:
        if first <= index < last - 1:
            return range(layout.rows(index))
        return range(_rows_before(layout, index, start), _rows_before(layout, index, stop))

    starts_inside = first > 0 and extents[first - 1].end > start
    batches = range(first - 1 if starts_inside else first, last)
    return Selection(layout, batches, range(first, last), rows_in)


def _select_slots(layout: Layout, start: int, stop: int, multiple: int) -> Selection:
    """Round a range of bytes to rows, without the headers of all the record batches before it.

    Each record batch is given the same number of slots, and a range's ends are rounded in those.
    A slot is a row where the batches are equally long, but for a shorter last one. In a longer
    batch it is more than a row, and a shorter one leaves its last slots empty.
    """
    edges = [max(_begun(layout, byte) - 1, 0) for byte in (start, stop)]
    layout.read_headers(sorted({0, layout.largest, *edges}))
    slots = max(layout.rows(0), layout.rows(layout.largest), 1)

    def slot_at(index: int, byte: int) -> int:
        inside = _rows_before(layout, index, byte) * slots // max(layout.rows(index), slots)
        if byte >= layout.extents[index].end:
            inside = slots
        return min(_round_up(index * slots + inside, multiple), len(layout.extents) * slots)

    def row_at(index: int, slot: int) -> int:
        rows = layout.rows(index)
        return min(max(slot - index * slots, 0) * max(rows, slots) // slots, rows)

    low, high = slot_at(edges[0], start), slot_at(edges[1], stop)
    batches = range(low // slots, ceil_div(high, slots))
    owned = range(ceil_div(low, slots), batches.stop)
    return Selection(layout, batches, owned, lambda i: range(row_at(i, low), row_at(i, high)))


def _begun(layout: Layout, byte: int) -> int:
    """The number of record batches that start before a byte."""
    return bisect_left(layout.extents, byte, key=attrgetter("offset"))


def _rows_before(layout: Layout, index: int, byte: int) -> int:
    """A record batch that must be decoded lies all at its first byte, so it is decoded once."""
    extent, rows = layout.extents[index], layout.rows(index)
    if byte <= extent.offset:
        return 0
    if byte >= extent.end or index not in layout.viewable:
        return rows
    return ceil_div(rows * (byte - extent.offset), extent.header + extent.body)


def _round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
