"""The loader's own error, notes on users' errors, and checks of what users pass."""

import math
import numbers
import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ringfeed_readers.errors import printable

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tabs and line breaks


class WorkerError(RuntimeError):
    """Workers kept dying, or one stalled for longer than `timeout`.

    >>> issubclass(WorkerError, RuntimeError)
    True
    """


def require_int(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


def require_positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be above 0 and finite, not {value}.")
    return float(value)


def add_note(error: BaseException, note: str) -> None:
    """Add a line below the message in a traceback. The exception is otherwise as it was."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def escape_controls(error: BaseException | None) -> None:
    """Make an error and its causes safe to print.

    Our messages and pyarrow's show the names of columns and fields, which come from a file.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if len(error.args) == 1 and isinstance(text := error.args[0], str):
            error.args = (_CONTROLS.sub(lambda control: printable(control[0]), text),)
        error = error.__cause__ or error.__context__


@contextmanager
def printable_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        escape_controls(error)
        raise
