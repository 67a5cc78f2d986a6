"""The loader's own error, and checks of what users pass."""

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
