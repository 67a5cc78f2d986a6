"""One source's rows from a position on, gathered into windows.

A window is the next chunks up to the size in the rules, and never reaches past the end of a pass.
Its mark says all that comes after it, so no row is carried over from one window to the next.
"""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from ..batch.builders import Content
from ..order.batching import Arrangement, Cuts
from ..order.cursors import Cursor, OpenWindow, Position
from ..order.rules import correlation
from ..order.shares import share
from ..order.state import WindowMark, WindowPlaces, is_same_window, window_digest
from ..runtime.blocks import Lease, schema_from_key
from .collate import WindowSpec, plain
from .prefetch import ChunkStream, ListedChunks, PipeReadAhead, ReadAhead, SourcePass
from .read import Chunk
from .timing import TASK_BYTES

_window_numbers = count()


@dataclass(slots=True)
class Window:
    """Chunks whose rows are shuffled together. They stay in their rings for as long as it lives."""

    spec: WindowSpec
    leases: list[Lease]
    schema: bytes
    weight: int
    mark: WindowMark
    arrangement: Arrangement | None  # in buckets
    places: WindowPlaces | None
    content: Content | None  # set if it is one chunk, and slices of its block are batches

    def batch_ends(self, start: int) -> range:
        """The indices in the arrangement's `ends` of the batches from row `start` on."""
        assert self.arrangement is not None
        ends = self.arrangement.ends
        return range(bisect_right(ends, start), bisect_left(ends, self.mark.window.stop) + 1)


class WindowRows(NamedTuple):
    """Rows `start..stop` of a window."""

    window: Window
    start: int
    stop: int

    def spec(self) -> WindowSpec:
        """What a task needs to take these rows."""
        window, start, stop = self
        if window.arrangement is None:
            return window.spec
        return window.spec._replace(arranged=(start, window.arrangement.rows[start:stop]))


class Before(NamedTuple):
    """What a source had given when a stream begins. It tells where a window's batches will fall."""

    rows: int = 0  # since the end of a batch
    amount: int | None = None  # in the batcher's unit, unless a resume couldn't know it


class WindowStream:
    """The windows of a source that can be read again."""

    def __init__(
        self, source_pass: SourcePass, position: Position, epoch: int, before: Before
    ) -> None:
        self._pass, self._job, self._epoch = source_pass, source_pass.pool.job, epoch
        self._number, self._shares = source_pass.number, source_pass.shares
        self._source, self._rules = self._job.sources[self._number], self._job.rules
        self._reopen, self._cursors = deque(position.windows), deque(position.cursors)
        self._next_pass = position.next_pass
        self._chunks: ChunkStream | None = None
        self._begin_window(Cursor(0, (), ()))
        self._windows: deque[Window] = deque()
        self._taken = 0  # rows of the first window
        self._queued, self._amount = before  # each grows by all that was ever available
        self._empty_passes = 0
        self._mixing = source_pass.pool.counters.mixing
        self._schema: bytes | None = None
        self._window_bytes = self._rules.sources[self._number].window_bytes
        self._buffer = 2 * self._window_bytes or max(source_pass.pool.size, 1) * TASK_BYTES
        self._room_for_need: float = math.inf
        self._room_ahead = self._buffer
        self.is_padding = position.padding  # once it is set, repeats follow the last row
        # Only this object changes these.
        self.available = 0  # rows
        self.backlog = 0  # bytes, in the windows and the one that is filling
        self.failure: Exception | None = None  # that comes after the available rows

    @property
    def ended(self) -> bool:
        """Whether all the rows that will ever come are available."""
        return not (self._chunks or self._reopen or self._cursors or self._repeats)

    @property
    def _repeats(self) -> bool:
        return self._shares.repeats or self.is_padding

    def share_buffer(self, others: int | None) -> None:
        """While another pass holds `others` bytes, read only what is needed, in the room left.

        None makes the whole buffer this stream's again.
        """
        self._room_ahead = self._buffer if others is None else 0
        self._room_for_need = self._buffer - others if others else math.inf

    def fill(self, need: int) -> None:
        """Take in chunks until `need` rows are available, and then up to a window ahead."""
        try:
            while not self.failure and self._room(need) > 0:
                if self._chunks is None:
                    if not self._open(starved=self.available < need):
                        return
                elif chunk := self._chunks.pop():
                    self._admit(chunk)
                elif not self._chunks.ended:
                    break
                elif self._reopen:  # the pass has ended inside a window that a state describes
                    raise self._changed()
                else:
                    if self._filling:
                        self._close_window()
                    self._stop_reading()
        except Exception as error:  # the rows before it are still delivered
            self.failure = error
            self._stop_reading()
        if self._chunks:
            # Unshuffled, the buffer holds a task for each worker, and each can have two under way.
            room = self._buffer - self.backlog
            self._chunks.room = int(min(self._room(need), room)) if self._window_bytes else 2 * room

    def employ(self, worker: int) -> bool:
        """Give a worker a task, if there is one for it."""
        return self._chunks is not None and self._chunks.employ(worker)

    def employ_own(self) -> None:
        if self._chunks is not None:
            self._chunks.employ_own()

    @property
    def has_slices(self) -> bool:
        """Whether the next batches are only slices of their chunk."""
        return bool(self._windows) and self._windows[0].content is not None

    def rows_in(self, size: int) -> int:
        """About how many of the next rows take that many bytes."""
        return size * self.available // max(self.backlog, 1)

    def arranged_batches(self) -> int:
        """How many batches the available rows make, where each window says where they end."""
        return sum(len(window.batch_ends(start)) for window, start in self._rests())

    def next_arranged(self, batches: int) -> Cuts:
        """Where the first few of the arranged batches begin and end."""
        bounds = [0]
        for window, start in self._rests():
            assert window.arrangement is not None
            offset, ends = bounds[-1] - start, window.arrangement.ends
            stop = window.mark.window.stop  # a resize may have cut the last batch short
            wanted = window.batch_ends(start)[: batches + 1 - len(bounds)]
            bounds += [offset + min(ends[index], stop) for index in wanted]
        return Cuts(bounds[:-1], bounds[-1])

    def take(self, rows: int) -> list[WindowRows]:
        parts = []
        self.available -= rows
        while rows:
            window = self._windows[0]
            start, stop = window.mark.window.start + self._taken, window.mark.window.stop
            taken = min(rows, stop - start)
            parts.append(WindowRows(window, start, start + taken))
            rows, self._taken = rows - taken, self._taken + taken
            if start + taken == stop:
                self._windows.popleft()
                self._taken = 0
                self.backlog -= window.weight
        return parts

    def discard_rest(self) -> tuple[int, bool]:
        """Throw the available rows away. Returns their number, and whether no more will come."""
        if self.is_padding:  # repeats aren't counted, and their room can serve the next epoch
            self.close()
            return 0, True
        rows = 0
        self.fill(1)
        while self.available:
            rows += self.available
            self.take(self.available)
            self.fill(1)
        return rows, self.ended or self.failure is not None

    def close(self) -> None:
        """Let go of all rows, and read no more."""
        self._stop_reading()
        self.take(self.available)
        self.backlog = self._room_for_need = self._room_ahead = 0

    def _rests(self) -> Iterator[tuple[Window, int]]:
        """Each window, with its first row that is still available."""
        for number, window in enumerate(self._windows):
            yield window, window.mark.window.start + (0 if number else self._taken)

    def _stop_reading(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
        self._chunks = None
        self._begin_window(self._start)

    def _room(self, need: int) -> float:
        return (self._room_for_need if self.available < need else self._room_ahead) - self.backlog

    def _open(self, *, starved: bool) -> bool:
        """Begin on what comes next: a window to rebuild, the rest of a pass, or another pass."""
        if self._reopen:
            cursor = self._reopen[0].cursor
        elif self._cursors:
            cursor = self._cursors.popleft()
        elif self._repeats and (starved or self._may_read_another_pass()):
            return self._repeat()
        else:
            return False
        self._read_from(cursor)
        return True

    def _read_from(self, cursor: Cursor) -> None:
        self._start = cursor
        if not self._job.needs_read_task(self._number):
            self._chunks = ListedChunks(self._pass, cursor)
        elif self._source.traits.is_replayable:
            self._chunks = ReadAhead(self._pass, cursor)
        else:
            self._chunks = PipeReadAhead(self._pass, cursor)

    def _may_read_another_pass(self) -> bool:
        """Reading ahead stops after one more pass, or tiny data would fill the whole buffer."""
        if self.is_padding:
            return False
        return not self._windows or self._windows[0].mark.after.next_pass == self._next_pass

    def _repeat(self) -> bool:
        """Read this rank's share again or, if its shares keep having no rows, all of the data."""
        parts = self._shares.parts(self._number)
        patience = 0  # for passes with no rows
        if parts > 1:
            patience = 1 if self.is_padding else 2 * parts
        if self._empty_passes > patience:
            name = self._source.name
            raise ValueError(f"The source that starts with {name} has no rows to repeat.")
        epoch = self._epoch
        if not self.is_padding:
            epoch = self._next_pass
            self._next_pass += 1
        self._empty_passes += 1  # until it gives a row
        if self._empty_passes > patience:
            whole = share(self._shares.order(self._number, epoch), epoch, 0, 1)
            self._read_from(whole._replace(eager=self._shares.is_eager(self._number)))
        else:
            self._read_from(self._shares.cursor(self._number, epoch))
        return True

    def _begin_window(self, cursor: Cursor) -> None:
        self._start = cursor
        self._filling: list[Chunk] = []
        self._filling_splits: set[int] = set()
        self._filling_weight = 0

    def _admit(self, chunk: Chunk) -> None:
        if not chunk.rows:
            return
        if chunk.schema != self._schema:
            self._check_schema(chunk)
        self._filling.append(chunk)
        self._filling_splits.add(chunk.origin.split)
        self._filling_weight += chunk.weight
        self.backlog += chunk.weight
        self._empty_passes = 0
        if self._reopen:
            is_full = len(self._filling) == self._reopen[0].chunks
        else:
            is_heavy = self._filling_weight >= self._rules.window_bytes(
                self._number, self.is_padding
            )
            is_full = is_heavy or len(self._filling_splits) >= self._rules.window_splits
        if is_full:
            self._close_window()

    def _check_schema(self, chunk: Chunk) -> None:
        assert chunk.schema is not None
        if self._schema is not None:
            first, later = schema_from_key(self._schema), schema_from_key(chunk.schema)
            if not first.schema.equals(later.schema):
                path = self._job.tables[self._number].path(chunk.origin.split)
                raise TypeError(
                    f"A chunk of {path} has the columns\n{later.schema}\nbut the first had\n"
                    f"{first.schema}\nPass schema= to settle them."
                )
        self._schema = chunk.schema

    def _close_window(self) -> None:
        assert self._chunks is not None
        chunks, rest, goes_on = self._filling, self._chunks.cursor, True
        digest = window_digest([(*chunk.origin[1:], chunk.rows) for chunk in chunks])
        window = OpenWindow(self._start, len(chunks), 0, sum(one.rows for one in chunks), digest)
        window = self._job.batcher.planned(window, self._queued)
        if self._rules.buckets_in_step and self._shares.rank.world_size > 1:
            window = self._job.batcher.in_step(window, self._amount or 0)
        if self._reopen:
            saved = self._reopen.popleft()
            if not is_same_window(saved, window, rest):
                raise self._changed()
            window = saved._replace(digest=window.digest)
            goes_on = not self._reopen and bool(self._cursors) and _is_same(self._cursors[0], rest)
            if goes_on:  # the usual resume: the splits that are open stay open
                self._cursors.popleft()
        elif self._window_bytes and not (self._chunks.ended or self.is_padding):
            self._judge_shuffle()
        cursors = tuple(self._cursors)
        if goes_on and not self._chunks.ended:
            cursors = (rest, *cursors)
        after = Position(tuple(self._reopen), cursors, self._next_pass, self.is_padding)
        self._queue(self._window(WindowMark(window, after)))
        self._begin_window(rest)
        if not goes_on:
            self._stop_reading()

    def _window(self, mark: WindowMark) -> Window:
        """Make a window of the chunks that have been admitted."""
        chunks, settings, batcher = self._filling, self._rules.settings, self._job.batcher
        seed = arrangement = places = None
        if self._window_bytes:
            seed = self._rules.window_seed(self._number, self._start.key, self.is_padding)
            if batcher.arranges:
                sizes = np.concatenate([one.sizes for one in chunks if one.sizes is not None])
                arrangement = batcher.arrange(sizes, seed, mark.window)
        spec = WindowSpec(
            next(_window_numbers),
            chunks[0].origin,
            seed,
            [plain(chunk.block) for chunk in chunks if chunk.block is not None],
            [chunk.rows for chunk in chunks],
            mark.window.cursor.epoch,
            chunks[0].first_row,
        )
        if not (settings.shuffle or settings.endless):
            firsts = [(one.origin.split, one.origin.chunk, one.first_row) for one in chunks]
            places = WindowPlaces(firsts, spec.lengths, arrangement.rows if arrangement else None)
        leases, schema = [chunk.lease for chunk in chunks if chunk.lease], chunks[-1].schema
        assert schema is not None
        weight, content = self._filling_weight, chunks[0].content
        return Window(spec, leases, schema, weight, mark, arrangement, places, content)

    def _changed(self) -> RuntimeError:
        others = " …" if self._source.traits.files > 1 else ""
        return RuntimeError(
            "The data isn't what it was when the state was saved: a window of "
            f"{self._source.name}{others} has other rows, so going on would lose or repeat some. "
            "Has a file, a function or a read option changed?"
        )

    def _queue(self, window: Window) -> None:
        self._windows.append(window)
        self.available += window.mark.window.rows
        self._queued += window.mark.window.rows
        if self._amount is not None and window.arrangement:
            batches = len(window.batch_ends(window.mark.window.start))
            self._amount += self._job.batcher.amount(window.mark.window.rows, batches)

    def _judge_shuffle(self) -> None:
        """Note for `stats()` how well windows like the one that has just filled will mix."""
        if self._number in self._mixing or not self._rules.settings.shuffle:
            return
        source, ranks = self._source, self._shares.parts(self._number)
        replay = 1.0  # a pipe's length is unknown, but its rows keep to their window
        if source.traits.is_replayable:
            rules = self._rules.sources[self._number]
            replay = correlation(source.splits, rules, source.scan.expansion, ranks)
        self._mixing[self._number] = replay, len(self._filling_splits)


def _is_same(saved: Cursor, found: Cursor) -> bool:
    """Compare two cursors, but not their bookmarks, which a saved state may lack."""
    return (saved.key, saved.slots) == (found.key, found.slots)


class PipeWindowStream(WindowStream):
    """Reading uses a pipe up, so this reads no row that may be unwanted, and pads from memory."""

    def __init__(
        self, source_pass: SourcePass, position: Position, epoch: int, before: Before
    ) -> None:
        super().__init__(source_pass, position, epoch, before)
        self._recent: deque[Window] = deque()

    def discard_rest(self) -> tuple[int, bool]:
        rows, _ = super().discard_rest()
        return rows, True

    def _may_read_another_pass(self) -> bool:
        return False

    def _repeat(self) -> bool:
        if not self.is_padding:
            return super()._repeat()
        if not self._recent:
            raise ValueError("This rank's pipe gave no rows to pad with. Use uneven='allow'.")
        for window in self._recent:
            super()._queue(window)
            self.backlog += window.weight
        return True

    def _queue(self, window: Window) -> None:
        super()._queue(window)
        if self._shares.rank.world_size > 1:
            recent, most = self._recent, self._rules.pipe_padding_bytes
            recent.append(window)
            while sum(kept.weight for kept in recent) - recent[0].weight > most:
                recent.popleft()
