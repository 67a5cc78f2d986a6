"""Carrying an exception from a worker to its turn in the stream."""

import pickle
import traceback
from dataclasses import dataclass
from typing import Any

import cloudpickle

from ..errors import WorkerError


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in a worker."""


@dataclass
class Failure:
    """An exception, to be raised when its turn in the stream comes."""

    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        text = "".join(traceback.format_exception(self.error))
        try:
            pickled = cloudpickle.dumps(self.error)
            pickle.loads(pickled)
        except Exception:
            pickled = _without_init(self.error)
        return _arrive, (pickled, text)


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
