"""The process on whose behalf this one reads. A pipe's rows can have only one owner."""

import os

_owner: int | None = None


def read_for(pid: int) -> None:
    """From now on, this process reads on behalf of another."""
    global _owner
    _owner = pid


def owner() -> int:
    return os.getpid() if _owner is None else _owner
