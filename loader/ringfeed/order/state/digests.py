"""Short digests, by which a resume knows the data and the windows that it rebuilds."""

import hashlib
import json
from typing import Any

from ..cursors import Cursor


def digest(value: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=6).hexdigest()


def chunks_digest(chunks: list[tuple[int, int, int, int]]) -> str:
    """Of each chunk's split, number, offset and rows."""
    return hashlib.blake2b(repr(chunks).encode(), digest_size=6).hexdigest()


def format1_digest(rows: int, after: Cursor | None) -> str:
    """Of all that format 1 holds of a window: its rows and, unless it is the last, what follows."""
    return f"{rows}/{digest(after.place)}" if after else f"{rows}/"


def is_same_window(saved: str, chunks: str, rows: int, after: Cursor) -> bool:
    """Whether a rebuilt window is the one that a saved digest describes, if there is one."""
    return saved in ("", chunks, format1_digest(rows, None), format1_digest(rows, after))
