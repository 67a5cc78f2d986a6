"""One source's rows, from a position on.

A window is the next chunks up to the size in the rules, and never reaches past the end of a pass.
Its mark says all that comes after it, so no row is carried over from one window to the next.
"""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from ..order.batching import Arrangement, Cuts, capped, in_fixed_batches, within_budget
from ..order.cursors import Cursor, OpenWindow, Position, share
from ..order.progress import Mark, Places
from ..order.rules import OrderSettings, poor_shuffle
from ..order.shares import Shares
from ..order.state import chunks_digest, is_same_window
from ..runtime.blocks import Lease, schema_from_key
from .collate import Chosen, WindowSpec, unnamed
from .prefetch import ChunkStream, LeasedChunk, PipeReadAhead, ReadAhead, Reading
from .read import StoredChunk
from .timing import TASK_BYTES

# A window, and gathering chunks into one.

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


_CHANGED = (
    "The data isn't what it was when the state was saved: a window of {path} has other rows, so "
    "going on would lose or repeat some. Has a file, a function or a read option changed?"
)


class WindowStream:
    """For a source that can be read again."""

    _read_ahead = ReadAhead

    def __init__(self, reading: Reading, shares: Shares, position: Position, epoch: int) -> None:
        job = reading.pool.job
        self._reading, self._shares, self._epoch = reading, shares, epoch
        self._number, self._feed, self._rules = reading.feed, job.feeds[reading.feed], job.rules
        self._reopen, self._cursors = deque(position.windows), deque(position.cursors)
        self._next_pass, self._padding = position.next_pass, position.padding
        self._chunks: ChunkStream | None = None
        self._filling = Filling()
        self._start = Cursor(0, (), ())  # of the window that is filling
        self._windows: deque[Window] = deque()
        self._row = 0  # the next of the first window
        self._queued = 0  # all the rows that were ever available
        self._empty_passes = 0
        self._is_judged = not job.rules.settings.shuffle
        self._schema: bytes | None = None
        self._window_bytes = self._rules.sources[self._number].window_bytes
        self._buffer = 2 * self._window_bytes or max(reading.pool.size, 1) * TASK_BYTES
        self._room_for_need: float = math.inf
        self._room_ahead = self._buffer
        # Only this object changes these.
        self.available = 0  # rows
        self.backlog = 0  # bytes, in the windows and the one that is filling
        self.failure: Exception | None = None  # that comes after the available rows

    @property
    def ended(self) -> bool:
        """Whether all the rows that will ever come are available."""
        return not (self._chunks or self._reopen or self._cursors or self._repeats)

    @property
    def is_padding(self) -> bool:
        return self._padding

    @property
    def _repeats(self) -> bool:
        return self._shares.repeats or self._padding

    def pad(self) -> None:
        """Go on past the end, with repeats."""
        self._padding = True

    def share_buffer(self, others: int | None) -> None:
        """While `others` bytes are another pass's, read only what is needed, and only in the rest.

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
                elif self._chunks.ended:
                    self._end_pass()
                else:
                    break
        except Exception as error:  # the rows before it are still delivered
            self.failure = error
            self._stop_reading()
        if self._chunks:
            self._chunks.reads.expect(self._room_soon(need))

    def employ(self, worker: int) -> bool:
        """Give a worker a task, if there is one for it."""
        return self._chunks is not None and self._chunks.reads.employ(worker)

    def employ_own(self) -> None:
        if self._chunks is not None:
            self._chunks.reads.employ_own()

    def rows_in(self, size: int) -> int:
        """About how many of the next rows take that many bytes."""
        return size * self.available // max(self.backlog, 1)

    def arranged_batches(self) -> int:
        """How many the available rows make, where each window says where its batches end."""
        return sum(window.arranged_batches(start) for window, start in self._rests())

    def next_arranged(self, batches: int) -> Cuts:
        """The first of those."""
        bounds = [0]
        for window, start in self._rests():
            offset = bounds[-1] - start
            bounds += [
                offset + end for end in window.arranged_ends(start, batches + 1 - len(bounds))
            ]
        return Cuts(bounds[:-1], bounds[-1])

    def take(self, rows: int) -> list[Part]:
        parts = []
        self.available -= rows
        while rows:
            window = self._windows[0]
            start, stop = window.mark.window.start + self._row, window.mark.window.stop
            taken = min(rows, stop - start)
            parts.append(Part(window, start, start + taken))
            rows, self._row = rows - taken, self._row + taken
            if start + taken == stop:
                self._windows.popleft()
                self._row = 0
                self.backlog -= window.weight
        return parts

    def discard_rest(self) -> tuple[int, bool]:
        """Leave rows out, only to count them. Gives their number, and whether that was all."""
        if self._padding:  # repeats aren't counted, and their room can serve the next epoch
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
            yield window, window.mark.window.start + (0 if number else self._row)

    def _stop_reading(self) -> None:
        if self._chunks is not None:
            self._chunks.reads.close()
        self._chunks, self._filling = None, Filling()

    def _room(self, need: int) -> float:
        return (self._room_for_need if self.available < need else self._room_ahead) - self.backlog

    def _room_soon(self, need: int) -> int:
        """Unshuffled, the buffer holds a task for each worker, and each can have two under way."""
        room = self._buffer - self.backlog
        return int(min(self._room(need), room)) if self._window_bytes else 2 * room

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
        self._chunks = ChunkStream(self._reading, self._shares, cursor, self._read_ahead)

    def _may_read_another_pass(self) -> bool:
        """Reading ahead stops after one more pass, or tiny data would fill the whole buffer."""
        if self._padding:
            return False
        return not self._windows or self._windows[0].mark.after.next_pass == self._next_pass

    def _repeat(self) -> bool:
        """Read this rank's share again or, if its shares keep having no rows, all of the data."""
        parts = self._shares.parts(self._number)
        patience = 0  # for passes with no rows
        if parts > 1:
            patience = 1 if self._padding else 2 * parts
        if self._empty_passes > patience:
            first = self._feed.scan.source.files[0].path
            raise ValueError(f"The source that starts with {first} has no rows to repeat.")
        epoch = self._epoch
        if not self._padding:
            epoch = self._next_pass
            self._next_pass += 1
        self._empty_passes += 1  # until it gives a row
        if self._empty_passes > patience:
            whole = share(self._shares.order(self._number, epoch), epoch, 0, 1)
            self._read_from(whole._replace(eager=self._shares.is_eager(self._number)))
        else:
            self._read_from(self._shares.cursor(self._number, epoch))
        return True

    def _admit(self, chunk: LeasedChunk) -> None:
        stored, filling = chunk.stored, self._filling
        if not stored.rows:
            return
        if stored.schema != self._schema:
            self._check_schema(stored)
        filling.add(chunk)
        self.backlog += stored.weight
        self._empty_passes = 0
        if self._reopen:
            is_full = len(filling.chunks) == self._reopen[0].chunks
        else:
            is_heavy = filling.weight >= self._rules.window_bytes(self._number, self._padding)
            is_full = is_heavy or len(filling.splits) >= self._rules.window_splits
        if is_full:
            self._close_window()

    def _check_schema(self, chunk: StoredChunk) -> None:
        assert chunk.schema is not None
        if self._schema is not None:
            first, later = schema_from_key(self._schema), schema_from_key(chunk.schema)
            if not first.schema.equals(later.schema):
                path = self._reading.pool.job.tables[self._number][chunk.origin.split].file.path
                raise TypeError(
                    f"A chunk of {path} has the columns\n{later.schema}\nbut the first had\n"
                    f"{first.schema}\nPass schema= to settle them."
                )
        self._schema = chunk.schema

    def _end_pass(self) -> None:
        if self._reopen:
            raise self._changed()
        if self._filling.chunks:
            self._close_window()
        self._stop_reading()

    def _close_window(self) -> None:
        assert self._chunks is not None
        filling, rest = self._filling, self._chunks.cursor
        window = OpenWindow(self._start, len(filling.chunks), 0, filling.rows, filling.digest())
        settings, goes_on = self._rules.settings, True
        if settings.bucket_by is not None:
            size = settings.batch_size
            lead = -self._queued % size if settings.max_tokens is None else 0
            window = window._replace(batch_size=size, lead=lead)
        if self._reopen:
            saved = self._reopen.popleft()
            is_same = is_same_window(saved.digest, window.digest, window.stop, rest)
            if saved.stop > window.stop or not is_same:
                raise self._changed()
            window = saved._replace(digest=window.digest)
            goes_on = not self._reopen and bool(self._cursors) and _is_same(self._cursors[0], rest)
            if goes_on:  # the usual resume: the splits that are open stay open
                self._cursors.popleft()
        elif self._window_bytes and not (self._is_judged or self._chunks.ended or self._padding):
            self._judge_shuffle()
        cursors = tuple(self._cursors)
        if goes_on and not self._chunks.ended:
            cursors = (rest, *cursors)
        after = Position(tuple(self._reopen), cursors, self._next_pass, self._padding)
        seed = None
        if self._window_bytes:
            seed = self._rules.window_seed(self._number, self._start.place, self._padding)
        self._queue(filling.window(seed, Mark(window, after), settings))
        self._filling, self._start = Filling(), rest
        if not goes_on:
            self._stop_reading()

    def _changed(self) -> RuntimeError:
        files = self._feed.scan.source.files
        return RuntimeError(_CHANGED.format(path=files[0].path + (" …" if len(files) > 1 else "")))

    def _queue(self, window: Window) -> None:
        self._windows.append(window)
        self.available += window.mark.window.rows
        self._queued += window.mark.window.rows

    def _judge_shuffle(self) -> None:
        self._is_judged = True
        filling, rules = self._filling, self._rules.sources[self._number]
        ranks = self._shares.parts(self._number)
        if warning := poor_shuffle(
            self._feed.splits, rules, ranks, len(filling.chunks), filling.weight
        ):
            self._reading.reports.warn(warning, once="a poor shuffle")


def _is_same(saved: Cursor, found: Cursor) -> bool:
    """But for bookmarks, which a state of format 1 lacks. After a resize, the slots differ."""
    return (saved.place, saved.slots) == (found.place, found.slots)


# The rows of pipes, and the choice between that and the stream for files.


class PipeWindowStream(WindowStream):
    """Reading uses a pipe up, so it reads no row that may not be wanted, and pads from memory."""

    _read_ahead = PipeReadAhead

    def __init__(self, reading: Reading, shares: Shares, position: Position, epoch: int) -> None:
        super().__init__(reading, shares, position, epoch)
        self._recent: deque[Window] = deque()

    def discard_rest(self) -> tuple[int, bool]:
        rows, _ = super().discard_rest()
        return rows, True

    def _may_read_another_pass(self) -> bool:
        return False

    def _repeat(self) -> bool:
        if not self._padding:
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


def open_stream(reading: Reading, shares: Shares, position: Position, epoch: int) -> WindowStream:
    kind = PipeWindowStream if reading.pool.job.feeds[reading.feed].has_pipe else WindowStream
    return kind(reading, shares, position, epoch)
