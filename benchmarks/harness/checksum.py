"""A digest of an epoch's rows that doesn't depend on where its batches end."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

_NULL = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Checksum:
    rows: int
    digest: int


def checksum(batches: Iterable[Any], *, ordered: bool) -> Checksum:
    """Covers names, types, shapes, values, nulls, what shares a row and, if asked, row order."""
    rows = digest = 0
    for batch in batches:
        columns = batch if isinstance(batch, dict) else _columns(batch)
        count = len(next(iter(columns.values())))
        if ordered:
            hashes = np.arange(rows, rows + count, dtype=np.uint64)
        else:
            hashes = np.zeros(count, dtype=np.uint64)
        for name in sorted(columns):
            kind, words = _words(columns[name])
            hashes = _mix(hashes + np.uint64(zlib.crc32(f"{name} {kind}".encode())))
            for word in words.T:
                hashes = _mix(hashes ^ word)
        rows += count
        digest = (digest + int(hashes.sum())) % 2**64
    return Checksum(rows, digest)


def _columns(batch: Any) -> dict[str, Any]:
    """Text, bytes and lists as lists, and numbers as arrays that mask their nulls."""
    if not hasattr(batch, "column_names"):  # a Dataset's one tensor
        return {"sample": np.asarray(batch)}
    return {name: _values(batch[name]) for name in batch.column_names}


def _values(column: Any) -> Any:
    kind = str(column.type)
    if "list" in kind:
        return [row.values.to_numpy().tobytes() for row in column]
    if "string" in kind or "binary" in kind:
        return column.to_pylist()
    return np.ma.array(column.fill_null(0).to_numpy(), mask=np.array(column.is_null()))


def _words(column: Any) -> tuple[str, np.ndarray]:
    """The column's type, and a few uint64 for each row that stand for its value."""
    if isinstance(column, list) and isinstance(column[0], str | bytes | None):
        return "text", _crcs(map(_bytes_of, column))
    values = np.ascontiguousarray(column)
    kind, flat = f"{values.dtype} {values.shape[1:]}", values.reshape(len(values), -1)
    if flat.shape[1] > 64:
        return kind, _crcs(flat)
    words = flat.view(f"u{flat.itemsize}").astype(np.uint64)
    if np.ma.is_masked(column):
        words[column.mask] = _NULL
    return kind, words


def _bytes_of(value: str | bytes | None) -> bytes:
    if value is None:
        return b"\xff null"
    return value.encode() if isinstance(value, str) else value


def _crcs(rows: Iterable[Any]) -> np.ndarray:
    return np.fromiter(map(zlib.crc32, rows), np.uint64)[:, None]


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer. It isn't linear, so changes to two rows don't cancel in a sum."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
