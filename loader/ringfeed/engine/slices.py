"""The unshuffled batches that need no task: slices of a chunk, and small ones across chunks."""

from collections.abc import Iterator
from contextlib import suppress

from .._gather import CArray, Gather, Rows, unpack
from ..batch.builders import BatchBlock
from ..order.batching import Cuts
from ..runtime.blocks import Ledger, schema_from_key, write
from ..runtime.ring import Heap
from .cutters import Group

# Copying this much of a group takes this process about as long as a task would, and no worker.
_COPIED_BYTES, _COPIED_BATCHES = 3 << 20, 6


def blocks_at_hand(group: Group, ledger: Ledger) -> list[BatchBlock]:
    """The group's blocks that can be had at once, in order."""
    slices, key = list(_slices(group)), group.parts[0].window.content
    if not isinstance(key, bytes) or any(part.window.content != key for part in group.parts):
        return slices
    missing = [bounds for gap in gaps(group.origins.cuts, slices) for bounds in gap.bounds()]
    rows = sum(stop - start for start, stop in missing)
    if 0 < len(missing) <= _COPIED_BATCHES and bytes_in(group, rows) <= _COPIED_BYTES:
        with suppress(OverflowError):  # a worker reports that, when the batch's turn comes
            slices += [_copied(group, start, stop, key, ledger) for start, stop in missing]
    return sorted(slices, key=lambda block: block.cuts.rows)


def gaps(cuts: Cuts, blocks: list[BatchBlock]) -> list[Cuts]:
    """The runs of batches that are in none of the blocks, which must be in order."""
    found, at = [], 0
    for block in blocks:
        if at < block.cuts.starts[0]:
            found.append(cuts.within(at, block.cuts.starts[0]))
        at = block.cuts.rows
    if at < cuts.rows:
        found.append(cuts.within(at, cuts.rows))
    return found


def bytes_in(group: Group, rows: int) -> int:
    """About the size of that many of the group's rows."""
    sizes = (one.weight * (stop - start) // one.spec.lengths[0] for one, start, stop in group.parts)
    return sum(sizes) * rows // group.origins.cuts.rows


def _slices(group: Group) -> Iterator[BatchBlock]:
    at = 0
    for window, start, stop in group.parts:
        cuts = group.origins.cuts.within(at, at + stop - start)
        if cuts.starts and window.content is not None:
            yield BatchBlock(window.leases[0], window.content, None, (), cuts, at - start)
        at += stop - start


def _copied(group: Group, start: int, stop: int, key: bytes, ledger: Ledger) -> BatchBlock:
    """Gather the batch of the group's rows `start..stop` into private memory."""
    sources, rows, at = list[CArray](), Rows(), 0
    for window, first, last in group.parts:
        low, high = max(first, first + start - at), min(last, first + stop - at)
        if low < high:
            (lease,) = window.leases
            rows.add(len(sources), low, high - low)
            sources.append(unpack(lease, lease.address, lease.size))
        at += last - first
    block, _ = write(Gather(schema_from_key(key).layout, sources, rows), Heap())
    return BatchBlock(ledger.lease(block), key, None, (), Cuts([start], stop), None)
