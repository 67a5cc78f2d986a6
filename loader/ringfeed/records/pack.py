"""The step behind `pack`, which packs lists of tokens into rows of one length."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ringfeed_readers.memory import Bytes, allocate

from .. import _pack
from ..batch.columns import SchemaColumns, bits_of, take_apart, view, wrap
from ..order.rules import StepFacts
from ..runtime.dtypes import BOOL, NUMBERS, Array, Number, number_of, plain_number
from ..source import step_context

IGNORED = -100  # a label that PyTorch's losses leave out
_ADDED = ("position_ids", "attention_mask")
_TOKEN_BYTES = 8
_INT64 = NUMBERS["int64"]


class _PackedColumn(NamedTuple):
    name: str
    eos: float | None  # either all of a step's columns have one, or none has
    pad: float


class _Lists(NamedTuple):
    """The buffers of one of a chunk's list columns."""

    number: Number
    values: Bytes
    offsets: Array
    nulls: Array


@dataclass(frozen=True)
class Pack:
    columns: tuple[_PackedColumn, ...]
    length: int
    split: bool
    truncate: bool
    attention_mask: bool
    labels: str | None  # the one of the columns that a causal language model is trained on

    rowwise = random = False
    values = contents = ()

    @property
    def name(self) -> str:
        """The name shows an option only if it is set, as older states know no options."""
        words = [f"{name}, {self.length}, {eos}, {pad}" for name, eos, pad in self.columns]
        if not self.split:
            words.append(f"split=False, truncate={self.truncate}")
        if not self.attention_mask:
            words.append("attention_mask=False")
        if self.labels is not None:
            words.append(f"labels={self.labels}")
        return f"pack({'; '.join(words)})"

    @property
    def facts(self) -> StepFacts:
        size = _TOKEN_BYTES * self.length
        return StepFacts(packed_row_bytes=size, shuffles=not self.split, uses=(), drops_others=True)

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        lists = [_lists_of(batch, name, name == self.labels) for name, _, _ in self.columns]
        documents, sizes = self._documents(lists)
        places, used = self._end_to_end(sizes) if self.split else self._whole(sizes, seed)
        writer, slots = _pack.Writer(places, sizes, used, self.length), len(used) * self.length
        packed = {}
        for column, (number, values, offsets, _) in zip(self.columns, lists, strict=True):
            eos = _encoded("eos", column.eos or 0, number, column.name)
            pad = _encoded("pad", column.pad, number, column.name)
            out = allocate(slots * number.dtype.itemsize)
            writer.values(offsets[documents], offsets[documents + 1], values, eos, pad, out)
            if column.name == self.labels:  # nothing of its own document predicts a first token
                out.view(np.int64)[places] = IGNORED
            packed[column.name] = self._rows(out, number)
        added = {"position_ids": writer.positions}
        if self.attention_mask:
            added["attention_mask"] = writer.mask
        for name, write in added.items():
            write(out := allocate(slots * _INT64.dtype.itemsize))
            packed[name] = self._rows(out, _INT64)
        return pa.RecordBatch.from_arrays(list(packed.values()), list(packed))

    def _documents(self, lists: list[_Lists]) -> tuple[Array, Array]:
        """Find the rows that give any tokens, and how many each gives. A null row gives none."""
        first = lists[0]
        sizes = np.diff(first.offsets)
        for column, other in zip(self.columns[1:], lists[1:], strict=True):
            differs = (np.diff(other.offsets) != sizes) | (other.nulls != first.nulls)
            if differs.any():
                row = int(differs.argmax())
                raise ValueError(
                    f'pack needs aligned columns, but a row has {_size_in_words(first, row)} in "'
                    f'{self.columns[0].name}" and {_size_in_words(other, row)} in "{column.name}". '
                    "Give each the same length in map_batches, or leave the row out with filter."
                )
        if self.columns[0].eos is not None:
            sizes += ~first.nulls
        if self.truncate:
            for column, own in zip(self.columns, lists, strict=True):
                if column.name == self.labels:
                    self._drop_unlabelled(own, sizes)
            sizes = np.minimum(sizes, self.length)
        documents = np.flatnonzero(sizes)
        return documents, sizes[documents]

    def _drop_unlabelled(self, labels: _Lists, sizes: Array) -> None:
        """Refuse each document that truncating leaves with no label, and zero its size."""
        for row in np.flatnonzero(sizes > self.length).tolist():
            kept = labels.values.view(np.int64)[labels.offsets[row] :][1 : self.length]
            if (kept == IGNORED).all():
                cause = f"a document of {sizes[row]} tokens has no label in its first {self.length}"
                step_context.get().trail.refuse(row, cause, "Raise pack's length")
                sizes[row] = 0

    def _end_to_end(self, sizes: Array) -> tuple[Array, Array]:
        """Return where each document starts, and the tokens in each row, if rows may cut them."""
        left = np.arange(sizes.sum(), 0, -self.length)
        return np.cumsum(sizes) - sizes, np.minimum(left, self.length)

    def _whole(self, sizes: Array, seed: int) -> tuple[Array, Array]:
        """Return where each document starts, and the tokens in each row, if they stay whole."""
        if (longest := sizes.max(initial=0)) > self.length:
            name, eos, _ = self.columns[0]
            ending = "" if eos is None else " with its eos"
            raise ValueError(
                f'pack(split=False): a document in "{name}" has {longest} tokens{ending}, but a '
                f"row has {self.length}. Raise the length, filter it out, or pass truncate=True."
            )
        places = np.empty_like(sizes)
        return places, np.array(_pack.place(sizes, self.length, seed, places), np.int64)

    def _rows(self, data: Bytes, number: Number) -> pa.Array:
        flat = wrap(data.view(number.dtype), number.stored)
        if number is BOOL:
            flat = flat.cast(pa.bool_())
        return pa.FixedSizeListArray.from_arrays(flat, self.length)


def has_packed_rows(schema: pa.Schema | None, steps: Iterable[object]) -> bool:
    """A cache hides the steps before it, so the columns must tell, unless they are a pipe's."""
    if schema is None:
        return any(isinstance(step, Pack) for step in steps)
    return any(f.name == "position_ids" and pa.types.is_fixed_size_list(f.type) for f in schema)


def _lists_of(batch: pa.RecordBatch, name: str, is_labels: bool) -> _Lists:
    if name not in batch.schema.names:
        raise ValueError(f'pack finds no column "{name}" among {batch.schema.names}.')
    column, _ = SchemaColumns(batch.schema, frozenset()).find(name, as_list=True)
    number = None if pa.types.is_temporal(column.leaf) else number_of(column.leaf)
    if number is None or column.depth != 1 or column.shape:
        raise TypeError(
            f'pack needs lists of integers, floats or bools, but "{name}" is {column.type}.'
        )
    parts = take_apart(batch, column)
    if parts.null_leaves is not None:
        raise ValueError(f'A token in "{name}" is null. Remove it with map_batches.')
    values = bits_of(parts.leaf, 1) if number is BOOL else view(parts.leaf, number.dtype)
    if is_labels:
        if not pa.types.is_integer(column.leaf):
            raise TypeError(
                f'pack takes "{name}" for the ids of tokens, but it is {column.type}. To pack it '
                "as any other column, pass labels=None."
            )
        number, values = _INT64, values.astype(np.int64, copy=False)
    nulls = np.zeros(len(batch), bool) if parts.null_rows is None else parts.null_rows
    return _Lists(number, values.view(np.uint8), parts.offsets[0], nulls)


def _size_in_words(lists: _Lists, row: int) -> str:
    return "a null" if lists.nulls[row] else f"{lists.offsets[row + 1] - lists.offsets[row]} values"


def _encoded(option: str, value: float, number: Number, column: str) -> bytes:
    if (bits := number.bits_of(value)) is None:
        raise ValueError(
            f'{option}={value} does not fit the {number.name} tokens of "{column}". '
            "Pass another, or a dict with a value for each column."
        )
    return bits


def packed_columns(
    column: str | Iterable[str], eos: Any, pad: Any, labels: str | None
) -> tuple[tuple[_PackedColumn, ...], str | None]:
    """Give each column of `Records.pack` its own values, and tell which holds labels, if any."""
    names = _checked_names(column)
    pads = _by_column("pad", pad, names)
    if labels not in (*names, "labels", None):
        raise ValueError(f"pack's labels names {labels!r}, but its columns are {names}.")
    if labels not in names:
        labels = None
    elif not (isinstance(pad, Mapping) and labels in pad):
        pads[labels] = IGNORED
    ends = {} if eos is None else _by_column("eos", eos, names)
    if eos is not None and (missing := [name for name in names if name not in ends]):
        raise ValueError(f"pack keeps its columns aligned, so eos needs a value for {missing} too.")
    return tuple(_PackedColumn(name, ends.get(name), pads.get(name, 0)) for name in names), labels


def _checked_names(column: str | Iterable[str]) -> list[str]:
    is_several = isinstance(column, Iterable) and not isinstance(column, (str, set, frozenset))
    names: list[Any] = list(column) if is_several else [column]
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"pack takes a column's name, or a list of them, not {column!r}.")
    for name in names:
        if name in _ADDED:
            raise ValueError(f"pack makes the columns {_ADDED}, so it can't pack {name!r}.")
        if names.count(name) > 1:
            raise ValueError(f"pack is given the column {name!r} twice. List it once.")
    return names


def _by_column(option: str, given: Any, names: list[str]) -> dict[str, float]:
    values = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    if unknown := [name for name in values if name not in names]:
        raise ValueError(f"pack's {option} names {unknown}, but its columns are {names}.")
    return {name: _number(option, value) for name, value in values.items()}


def _number(option: str, value: Any) -> float:
    try:
        return operator.index(value)
    except TypeError:
        return plain_number(value, f"pack's {option}")
