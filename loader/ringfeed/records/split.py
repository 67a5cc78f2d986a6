"""Which part of a `Records.split` each row is in.

A row's place or value is hashed, and each part is a range of the hashes. Users' held-out data
rests on these hashes, so they never change.
"""

import hashlib
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TypeAlias
from urllib.parse import unquote

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ringfeed_readers.find.folders import Folder, common_folder
from ringfeed_readers.find.listing import absolute
from ringfeed_readers.io.file import File
from ringfeed_readers.memory import Mask
from ringfeed_readers.places import Places

from ..batch.columns import SchemaColumns, take_apart
from ..batch.hash import WHOLE, hashes
from ..order.rules import StepFacts
from ..runtime.blocks import rows_at

_BITS = 53
_Words: TypeAlias = npt.NDArray[np.uint64]


@dataclass(frozen=True)
class HashRange:
    """One part: the rows whose hashes lie in `low..high`."""

    low: int
    high: int
    seed: int
    depth: int  # how many such splits came earlier with this seed. Each needs other hashes

    def __str__(self) -> str:
        shares = f"{self.low / 2**_BITS!r} to {self.high / 2**_BITS!r}"
        return f"{shares}, seed={self.seed}" + (f", depth {self.depth}" if self.depth else "")

    @property
    def share(self) -> float:
        return (self.high - self.low) / (1 << _BITS)

    def holds(self, identities: _Words) -> Mask:
        salt = np.uint64(_word(f"{self.seed} {self.depth}".encode()))
        hashed = _mixed(_mixed(identities) ^ salt) >> np.uint64(64 - _BITS)
        return (hashed >= np.uint64(self.low)) & (hashed < np.uint64(self.high))


def parts_of(fractions: Iterable[float], seed: int, depth: int) -> list[HashRange]:
    """Cut the range of hashes into parts of these sizes.

    >>> [str(part) for part in parts_of([0.75, 0.25], 3, 0)]
    ['0.0 to 0.75, seed=3', '0.75 to 1.0, seed=3']
    """
    if isinstance(fractions, str) or not isinstance(fractions, Iterable):
        raise TypeError(f"split takes a list of fractions, such as [0.9, 0.1], not {fractions!r}.")
    shares = [float(fraction) for fraction in fractions]
    if not (all(share >= 0 for share in shares) and math.isclose(sum(shares), 1, abs_tol=1e-6)):
        raise ValueError(f"Fractions must add up to 1, and none be negative, unlike {shares}.")
    ends = list(accumulate(shares))
    bounds = [0, *(round(end / ends[-1] * 2**_BITS) for end in ends)]
    return [HashRange(low, high, seed, depth) for low, high in pairwise(bounds)]


class GatheringChoice:
    """The part of a `Choice` that takes the chosen rows out of a batch."""

    def kept(self, batch: pa.RecordBatch, mask: Mask) -> pa.RecordBatch:
        return rows_at(batch, np.flatnonzero(mask))


@dataclass(frozen=True)
class ByIdentity(GatheringChoice):
    """A choice of the rows whose file and offset are in a part."""

    part: HashRange
    folder: str  # which holds all the files. It is left out of the hash, so data may move

    def keeps(self, places: Places) -> Mask:
        names = np.array([_word(self._name(path)) for path in places.paths], np.uint64)
        return self.part.holds(names[places.owners] + _mixed(places.offsets.astype(np.uint64)))

    def _name(self, path: str | None) -> bytes:
        name = (path or "").removeprefix(self.folder)
        return os.fsencode(unquote(name) if self.folder.startswith(("http:", "https:")) else name)


def lead_of(files: Sequence[File], root: str | None) -> str:
    """The folders that all the files are in, below `root` or else below what the user named.

    >>> lead_of([File("/data/2024/a.csv", 1, root="/data")], None)
    '2024/'
    """
    common = common_folder(files)
    if root is None:
        named = {file.path if isinstance(file, Folder) else file.root for file in files}
        starts = [common, *(one and one.rstrip("/") + "/" for one in named if one is not None)]
        return common[os.path.commonprefix(starts).rfind("/") + 1 :]  # noqa: RUF071  (URIs too)
    if not files[0].is_remote:
        root = absolute(os.path.expanduser(root))
    if not common.startswith(root := root and root.rstrip("/") + "/"):
        raise ValueError(f"root must be a folder that holds all the files, such as {common!r}.")
    return common.removeprefix(root)


@dataclass(frozen=True)
class ByValue:
    """A step that keeps the rows whose value in a column is in a part."""

    part: HashRange
    column: str

    rowwise, random = True, False
    facts = StepFacts(uses=())
    values = contents = ()

    @property
    def name(self) -> str:
        return f"split({self.part}, by={self.column})"

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        values = [self._values(batch)]
        high, low = (hashes(values, WHOLE, half)[:, 0].astype(np.uint64) for half in (0, 1))
        return rows_at(batch, np.flatnonzero(self.part.holds(high << np.uint64(32) | low)))

    def _values(self, batch: pa.RecordBatch) -> pa.Array:
        """The column as text or integers, so that 7, 7.0 and "7" are in one part."""
        try:
            column, _ = SchemaColumns(batch.schema, frozenset()).find(self.column)
        except ValueError:
            names = batch.schema.names
            raise ValueError(f'split finds no column "{self.column}" among {names}.') from None
        if column.depth or column.shape or column.leaf.num_fields:
            raise TypeError(f'split needs one value a row, but "{self.column}" is {column.type}.')
        values = take_apart(batch, column).leaf
        if column.is_text or pa.types.is_integer(column.leaf):
            return values
        return _as_text(values)


def _as_text(values: pa.Array) -> pa.Array:
    if not pa.types.is_floating(values.type):
        return values.cast(pa.string())
    import pyarrow.compute as pc

    # Arrow writes a large whole float with an exponent, and tells -0 from 0.
    values = values.cast(pa.float64())
    is_whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
    wholes = pc.if_else(is_whole, values, 0).cast(pa.int64()).cast(pa.string())
    return pc.if_else(is_whole, wholes, values.cast(pa.string()))


def _word(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def _mixed(words: _Words) -> _Words:
    """Scramble each word by one step of SplitMix64."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
