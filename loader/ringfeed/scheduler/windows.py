"""One source as a stream of rows: window after window, each in its own seeded order."""

import json
import warnings
from collections import deque
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from ..memory.arrow_blocks import form_named
from ..memory.ring import Lease
from ..order.cursors import Cursor, OpenWindow, Position, share
from ..order.shares import Shares
from ..steps.functions import derive
from ..tasks.collate import WindowSpec
from ..tasks.read import Made
from ..workers.pool import Pool
from .chunks.stream import Chunk, ChunkStream, FeedMemory
from .pace import TASK_BYTES

_MAX_SPLITS = 2048  # in one window, so that the first batch of many tiny files comes soon
_FEW_PLACES = 8
_LARGE_DATA = 64 << 20
_window_numbers = count()


class Mark(NamedTuple):
    """A window's place in the stream. It holds no memory, so it can outlive the window."""

    window: OpenWindow
    after: Position

    def at(self, row: int) -> Position:
        """The position once the window's rows before `row` are delivered."""
        if row == self.window.stop:
            return self.after
        return self.after._replace(windows=(self.window._replace(start=row), *self.after.windows))


@dataclass(slots=True)
class Window:
    spec: WindowSpec
    leases: list[Lease]
    schema: bytes
    weight: int
    mark: Mark


class Part(NamedTuple):
    feed: int
    window: Window
    start: int
    stop: int


class RowStream:
    """A window is the next chunks up to the buffer's size or, unshuffled, the next chunk.

    No window reaches past the end of a pass, and a batch may take rows from two windows.
    """

    def __init__(
        self,
        pool: Pool,
        shares: Shares,
        feed: int,
        position: Position,
        memory: FeedMemory,
        *,
        epoch: int,
        in_order: bool,
    ) -> None:
        self._pool, self._shares, self._number, self._memory = pool, shares, feed, memory
        self._feed, self._epoch, self._in_order = pool.job.feeds[feed], epoch, in_order
        self._reopen, self._cursors = deque(position.windows), deque(position.cursors)
        self._next_pass, self.padding = position.next_pass, position.padding
        self.chunks: ChunkStream | None = None
        self.available = 0  # rows
        self.failure: Exception | None = None
        self._windows: deque[Window] = deque()
        self._row = 0  # the next of the first window
        self._backlog = 0  # bytes, in those windows and the one being filled
        self._filling: list[Chunk] = []
        self._weight, self._splits = 0, set[int]()
        self._start = Cursor(0, (), ())
        self._empty_passes = 0
        self._recent: deque[Window] = deque()  # of a pipe, which can't be read again for padding
        self._schema: bytes | None = None

    @property
    def ended(self) -> bool:
        """Whether all the rows that will ever come are available."""
        return not (self.chunks or self._reopen or self._cursors or self._repeats)

    @property
    def _repeats(self) -> bool:
        return self._shares.endless or self.padding

    def fill(self, need: int) -> None:
        """Take in chunks until `need` rows are available, and then up to a window ahead."""
        window = self._feed.window_bytes
        limit = 2 * window if window else max(self._pool.size, 1) * TASK_BYTES
        try:
            while not self.failure and (self.available < need or self._backlog < limit):
                if self.chunks is None and not self._open(self.available < need):
                    return
                if self.chunks is None:
                    continue
                if chunk := self.chunks.pop():
                    self._admit(chunk)
                elif self.chunks.ended:
                    self._end_pass()
                else:
                    break
        except Exception as error:  # the rows before it are still delivered
            self.failure = error
            self.close()
        if window and self.chunks:
            self.chunks.room = limit - self._backlog

    def rows_in(self, size: int) -> int:
        """About how many of the next rows take that many bytes."""
        return size * self.available // max(self._backlog, 1)

    def take(self, rows: int) -> list[Part]:
        parts = []
        self.available -= rows
        while rows:
            window = self._windows[0]
            _, _, start, stop = window.mark.window
            start += self._row
            taken = min(rows, stop - start)
            parts.append(Part(self._number, window, start, start + taken))
            rows, self._row = rows - taken, self._row + taken
            if start + taken == stop:
                self._windows.popleft()
                self._row = 0
                self._backlog -= window.weight
        return parts

    def close(self) -> None:
        if self.chunks is not None:
            self.chunks.close()
        self.chunks = None
        self._filling = []

    def _open(self, starved: bool) -> bool:
        """Begin on what comes next: a window to rebuild, the rest of a pass, or another pass."""
        if self._reopen:
            cursor = self._reopen[0].cursor
        elif self._cursors:
            cursor = self._cursors.popleft()
        elif self.padding and self._feed.has_pipe:
            return starved and self._repeat_recent()
        elif self._repeats and (starved or self._reads_last_pass()):
            cursor = self._another_pass()
        else:
            return False
        if self._memory.passes and self._feed.descriptors:
            raise RuntimeError("Standard input and inherited pipes can be read only once.")
        self._memory.passes += 1
        self._start = cursor
        order = self._shares.order(self._number, cursor.epoch)
        eager = self._feed.rowwise and not self._pool.job.shuffle
        eager = eager and self._shares.parts(self._number) == 1
        self.chunks = ChunkStream(
            self._pool,
            self._number,
            order,
            cursor,
            self._memory,
            in_order=self._in_order,
            eager=eager,
        )
        return True

    def _reads_last_pass(self) -> bool:
        """Reading ahead stops after one more pass, or tiny data would fill the whole buffer."""
        if self.padding or self._feed.has_pipe:
            return False
        return not self._windows or self._windows[0].mark.after.next_pass == self._next_pass

    def _another_pass(self) -> Cursor:
        """This rank's share or, if its shares keep having no rows, all of the data."""
        parts = self._shares.parts(self._number)
        patience = 0 if parts == 1 else 1 if self.padding else 2 * parts
        if self._empty_passes > patience:
            files = self._feed.scan.source.files
            raise ValueError(f"The source that starts with {files[0].path} has no rows to repeat.")
        epoch = self._epoch if self.padding else self._next_pass
        self._next_pass += not self.padding
        self._empty_passes += 1  # until it gives a row
        if self._empty_passes > patience:
            return share(self._shares.order(self._number, epoch), epoch, 0, 1)
        return self._shares.cursor(self._number, epoch)

    def _repeat_recent(self) -> bool:
        if not self._recent:
            raise ValueError("This rank's pipe gave no rows to pad with. Use uneven='allow'.")
        for window in list(self._recent):
            self._queue(window)
            self._backlog += window.weight
        return True

    def _admit(self, chunk: Chunk) -> None:
        made = chunk.content
        assert isinstance(made, Made)
        if not made.rows:
            return
        if made.schema != self._schema:
            self._check_schema(made)
        self._filling.append(chunk)
        self._splits.add(made.origin[1])
        self._weight += made.weight
        self._backlog += made.weight
        self._empty_passes = 0
        if self._reopen:
            full = len(self._filling) == self._reopen[0].chunks
        else:  # padding needs few rows, and soon
            budget = (self._feed.window_bytes or 0) // (8 if self.padding else 1)
            full = self._weight >= budget or len(self._splits) >= _MAX_SPLITS
        if full:
            self._close_window()

    def _check_schema(self, made: Made) -> None:
        assert made.schema is not None
        if self._schema is not None:
            first, later = form_named(self._schema).schema, form_named(made.schema).schema
            if not first.equals(later):
                raise TypeError(
                    f"A chunk of {self._feed.table[made.origin[1]].file.path} has the columns\n"
                    f"{later}\nbut the first had\n{first}\nPass schema= to settle them."
                )
        self._schema = made.schema

    def _end_pass(self) -> None:
        if self._reopen:
            raise RuntimeError(_CHANGED)
        if self._filling:
            self._close_window()
        self.close()

    def _close_window(self) -> None:
        assert self.chunks is not None and self._schema is not None
        made = [chunk.content for chunk in self._filling if isinstance(chunk.content, Made)]
        lengths, job, rest = [chunk.rows for chunk in made], self._pool.job, self.chunks.cursor
        window = OpenWindow(self._start, len(made), 0, sum(lengths))
        seed = None
        if job.shuffle:
            seed = derive(job.seed, "window", self._number, json.dumps(self._start), self.padding)
        blocks = [chunk.block for chunk in made if chunk.block is not None]
        spec = WindowSpec(next(_window_numbers), made[0].origin, seed, blocks, lengths)
        leases = [chunk.lease for chunk in self._filling if chunk.lease]
        going_on = True
        if self._reopen:
            if self._reopen[0].stop > window.stop:
                raise RuntimeError(_CHANGED)
            window = self._reopen.popleft()
            going_on = not self._reopen and bool(self._cursors) and self._cursors[0] == rest
            if going_on:  # the usual resume: the splits that are open stay open
                self._cursors.popleft()
        elif job.shuffle and not self.chunks.ended and not self.padding:
            self._warn_if_few_places()
        cursors = ((rest,) if going_on and not self.chunks.ended else ()) + tuple(self._cursors)
        after = Position(tuple(self._reopen), cursors, self._next_pass, self.padding)
        self._queue(Window(spec, leases, self._schema, self._weight, Mark(window, after)))
        self._filling, self._weight, self._splits, self._start = [], 0, set(), rest
        if not going_on:
            self.close()

    def _queue(self, window: Window) -> None:
        self._windows.append(window)
        self.available += window.mark.window.stop - window.mark.window.start
        if self._feed.has_pipe and self._shares.place.world_size > 1 and not self.padding:
            self._recent.append(window)
            while sum(w.weight for w in self._recent) - self._recent[0].weight > 2 * TASK_BYTES:
                self._recent.popleft()

    def _warn_if_few_places(self) -> None:
        first = not self._memory.warned_of_places and len(self._splits) < _FEW_PLACES
        if first and sum(split.size for split in self._feed.splits) > _LARGE_DATA:
            self._memory.warned_of_places = True
            warnings.warn(
                f"A shuffle window draws from only {len(self._splits)} place(s) in the data, as "
                "files of this kind are read from their start. If the data is sorted, raise "
                "shuffle_buffer_bytes, or write it as more files or row groups.",
                stacklevel=2,
            )


_CHANGED = "The data has fewer rows than when the state was saved. Has a file or function changed?"
