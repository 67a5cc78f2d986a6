"""The loader's own error, notes on users' errors, and checks of what users pass."""

import operator
from typing import Any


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


def add_note(error: BaseException, note: str) -> None:
    """Add a line below the message in a traceback. The exception is otherwise as it was."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)
