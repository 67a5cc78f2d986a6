"""Carrying an exception from a worker to its turn in the stream."""

import pickle
import sys
import traceback
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from ringfeed_readers.errors import printable
from ringfeed_readers.indexed import IndexedReader
from ringfeed_readers.places import places_of
from ringfeed_readers.reader import FramedReader

from .._gather import permute
from ..errors import WorkerError
from ..job import Job
from .context import NO_OFFSET, Origin


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in a worker."""


@dataclass
class Failure:
    """An exception, to be raised when its turn in the stream comes."""

    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        text = "".join(traceback.format_exception(self.error))
        if sys.version_info < (3, 11):  # whose tracebacks show no notes
            text += "\n".join(getattr(self.error, "__notes__", ()))
        try:
            pickled = cloudpickle.dumps(self.error)
            pickle.loads(pickled)
        except Exception:
            pickled = _without_init(self.error)
        return _arrive, (pickled, text)


def add_note(error: BaseException, note: str) -> None:
    """A line below the message in its traceback. The exception is otherwise as it was."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def rows_from(job: Job, origin: Origin, epoch: int) -> str:
    """A chunk, in words."""
    scan, split = job.feeds[origin.feed].scan, job.tables[origin.feed][origin.split]
    path = printable(split.file.path)
    if isinstance(scan.reader, IndexedReader):
        first = np.array([split.start], np.int64)
        if (seed := job.rules.rows_seed(origin.feed, epoch)) is not None:
            permute(seed, scan.length, first)
        (own,), _, (row,) = places_of(scan.reader, scan.rows_at(first))
        rows = f"the {split.stop - split.start:,} {'' if seed is None else 'shuffled '}rows"
        return f"{rows} from row {row} of {printable(own or path)} on"
    if origin.offset != NO_OFFSET:
        return f"the rows of {path} from offset {origin.offset} on"
    if split.divisible or isinstance(scan.reader, FramedReader):
        return f"the rows of {path} from about offset {split.start} on"
    return f"the rows of {path} in chunk {origin.chunk} from row group or offset {split.start}"


def _without_init(error: BaseException) -> bytes | None:
    """An exception whose `__init__` doesn't take its `args` can't be pickled the usual way."""

    class Bare:
        def __reduce__(self) -> tuple[Any, ...]:
            return _bare, (type(error), error.args), vars(error)

    try:
        pickled: bytes = cloudpickle.dumps(Bare())
    except Exception:
        return None
    return pickled


def _bare(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


def _arrive(pickled: bytes | None, text: str) -> Failure:
    try:
        error = pickle.loads(pickled or b"")
    except Exception:
        error = WorkerError(f"A worker raised {text.strip().splitlines()[-1]}")
    error.__cause__ = WorkerTraceback(f"\n{text}")
    return Failure(error)
