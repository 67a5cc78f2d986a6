"""A window, and gathering chunks into one."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from ...memory.leases import Lease
from ...order.batches.buckets import Arrangement, capped, in_fixed_batches, within_budget
from ...order.cursors import OpenWindow
from ...order.rules import OrderSettings
from ...order.state.digests import chunks_digest
from ...order.state.progress import Mark, Places
from ...tasks.collate import Chosen, WindowSpec, unnamed
from ..chunks.stream import LeasedChunk

_window_numbers = count()


@dataclass(slots=True)
class Window:
    """Its chunks stay in their rings for as long as it lives."""

    spec: WindowSpec
    leases: list[Lease]
    schema: bytes
    weight: int
    mark: Mark
    arrangement: Arrangement | None  # in buckets
    places: Places | None

    def spec_of(self, start: int, stop: int) -> WindowSpec:
        """For a task that takes some of its rows."""
        if self.arrangement is None:
            return self.spec
        return self.spec._replace(chosen=Chosen(start, self.arrangement.rows[start:stop]))

    def arranged_ends(self, start: int, most: int) -> list[int]:
        """Of the next batches from row `start` on. After a resize, it may stop within one."""
        assert self.arrangement is not None
        ends, stop = self.arrangement.ends, self.mark.window.stop
        first = bisect_right(ends, start)
        last = first + min(most, self.arranged_batches(start))
        return [min(end, stop) for end in ends[first:last]]

    def arranged_batches(self, start: int) -> int:
        """How many it has left from row `start` on."""
        assert self.arrangement is not None
        ends = self.arrangement.ends
        return bisect_left(ends, self.mark.window.stop) - bisect_right(ends, start) + 1


class Part(NamedTuple):
    """Rows `start..stop` of a window."""

    window: Window
    start: int
    stop: int


@dataclass
class Filling:
    """The chunks of a window that isn't full yet."""

    chunks: list[LeasedChunk] = field(default_factory=list)
    splits: set[int] = field(default_factory=set)
    rows: int = 0
    weight: int = 0

    def add(self, chunk: LeasedChunk) -> None:
        self.chunks.append(chunk)
        self.splits.add(chunk.stored.origin.split)
        self.rows += chunk.stored.rows
        self.weight += chunk.stored.weight

    def digest(self) -> str:
        stored = ((chunk.stored.origin, chunk.stored.rows) for chunk in self.chunks)
        return chunks_digest([(at.split, at.chunk, at.offset, rows) for at, rows in stored])

    def window(self, seed: int | None, mark: Mark, settings: OrderSettings) -> Window:
        stored = [chunk.stored for chunk in self.chunks]
        blocks = [unnamed(chunk.block) for chunk in stored if chunk.block is not None]
        spec = WindowSpec(
            next(_window_numbers),
            stored[0].origin,
            seed,
            blocks,
            [chunk.rows for chunk in stored],
            mark.window.cursor.epoch,
        )
        leases, schema = [chunk.lease for chunk in self.chunks if chunk.lease], stored[-1].schema
        assert schema is not None
        arrangement = places = None
        if settings.bucket_by is not None:
            assert seed is not None
            arrangement = self._arranged(seed, mark.window, settings)
        if not (settings.shuffle or settings.endless):
            chunks = [(one.origin.split, one.origin.chunk, one.first_row) for one in stored]
            places = Places(chunks, spec.lengths, arrangement.rows if arrangement else None)
        return Window(spec, leases, schema, self.weight, mark, arrangement, places)

    def _arranged(self, seed: int, window: OpenWindow, settings: OrderSettings) -> Arrangement:
        """A window that is rebuilt keeps its order, though the batch size may have changed."""
        known = (chunk.stored.sizes for chunk in self.chunks)
        sizes = np.concatenate([sizes for sizes in known if sizes is not None])
        if settings.max_tokens is None:
            return in_fixed_batches(sizes, seed, window.batch_size, window.lead)
        arrangement = within_budget(sizes, seed, window.batch_size, settings.max_tokens)
        return capped(arrangement, settings.batch_size)
