"""A window, and gathering chunks into one."""

from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from ...memory.leases import Lease
from ...order.state.digests import chunks_digest
from ...order.state.progress import Mark
from ...tasks.collate import WindowSpec, unnamed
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

    def window(self, seed: int | None, mark: Mark) -> Window:
        stored = [chunk.stored for chunk in self.chunks]
        blocks = [unnamed(chunk.block) for chunk in stored if chunk.block is not None]
        spec = WindowSpec(
            next(_window_numbers),
            stored[0].origin,
            seed,
            blocks,
            [chunk.rows for chunk in stored],
        )
        leases, schema = [chunk.lease for chunk in self.chunks if chunk.lease], stored[-1].schema
        assert schema is not None
        return Window(spec, leases, schema, self.weight, mark)
