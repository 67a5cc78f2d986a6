"""The process on whose behalf this one reads. A pipe's rows can have only one owner."""

import os
from collections.abc import Callable

_owner: int | None = None


def read_for(pid: int) -> None:
    """From now on, this process reads on behalf of another."""
    global _owner
    _owner = pid


def owner() -> int:
    return os.getpid() if _owner is None else _owner


def in_each_fork(call: Callable[[], None]) -> None:
    """Have a fork let go of what is its parent's, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=call)
