"""Tracing a row that a step refuses back through the earlier steps, to its file and line."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import TypeAlias

import pyarrow as pa

from ringfeed_readers.errors import ReadError
from ringfeed_readers.places import FILE, OFFSET
from ringfeed_readers.scan import Scan

_TRACED = 10  # of a chunk's bad rows, as tracing runs steps again, and later ones are only counted
_QUICK_RECOUNT = 8 << 20  # the most that is read again to number a line that is skipped

Reread: TypeAlias = Callable[[Scan], Iterable[pa.RecordBatch]]  # reads a chunk with another scan
_Call: TypeAlias = Callable[[pa.RecordBatch, int], pa.RecordBatch]


class Trail:
    """The steps that one chunk has been through, and the rows that they have refused."""

    def __init__(self) -> None:
        self._ways_back: list[Callable[[int], int]] = []  # from each step's output to its input
        self._bad: list[tuple[int, int, str, str]] = []  # the step, its row, a cause and a remedy

    def refuse(self, row: int, cause: str, remedy: str) -> None:
        """Note a row of its input that the running step leaves out."""
        self._bad.append((len(self._ways_back), row, cause, remedy))

    def apply(self, step: _Call, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        earlier = len(self._bad)
        output = step(batch, seed)
        if refused := {row for _, row, _, _ in self._bad[earlier:]}:
            self._ways_back.append(sorted(set(range(len(batch))) - refused).__getitem__)
        else:
            self._ways_back.append(partial(_maker_of, step, batch, seed, output))
        return output

    def errors(self, scan: Scan, path: str, reread: Reread, *, skips: bool) -> Iterator[ReadError]:
        """An error for each bad row. It names only the split's path if the row can't be traced."""
        places = cache(lambda: pa.Table.from_batches(reread(scan.with_places())))
        for count, (step, row, cause, remedy) in enumerate(self._bad):
            file, offset, line = None, None, None
            if count < _TRACED:
                with suppress(Exception):  # the bad row matters more than its place
                    for way_back in reversed(self._ways_back[:step]):
                        row = way_back(row)
                    file, offset = (places()[name][row].as_py() for name in (FILE, OFFSET))
                    if not skips or offset <= _QUICK_RECOUNT:
                        line = scan.line_at(file, offset)
            remedy += "." if skips else ', or pass read on_error="skip".'
            yield ReadError(file or path, cause, offset, line, remedy)


def _maker_of(
    step: _Call, given: pa.RecordBatch, seed: int, output: pa.RecordBatch, row: int
) -> int:
    """Find the row that a step made one of its output's rows of. Raises if none alone makes it."""
    maker = row
    if len(given) != len(output):
        maker = bisect_right(range(len(given)), row, key=lambda n: len(step(given[: n + 1], seed)))
    if not step(given[maker : maker + 1], seed).equals(output[row : row + 1]):
        raise LookupError(row)
    return maker
