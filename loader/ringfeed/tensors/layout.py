"""Every output of one schema: which columns are prepared, and how they are finished."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from .columns import Column, Columns
from .hashing.hasher import Hasher
from .ids import MASK, OFFSETS, VALUES
from .images import ImageColumns
from .outputs import Dense, Spans, Values, prepare_mask
from .padding.padded import Padded
from .stack import Stacker
from .types import BOOL, Outline, Output, Unwritten

_OFFSET_BYTES = 8

Ids = dict[str, tuple[Column, int]]  # by key: a column, and the index of its output


def every_column(columns: Columns) -> Ids:
    """Each column's values and, since flat values alone lose their rows, its lists' offsets."""
    ids: Ids = {}
    for column in columns.leaves():
        indices = [VALUES, OFFSETS, *range(3, column.depth + 2)] if column.depth else [VALUES]
        for index in indices:
            key = f"{column.name}:{index}" if index else column.name
            if key in ids:
                raise ValueError(f"tensors: two outputs are named {key!r}. Rename a column.")
            ids[key] = column, index
    return ids


class Layout:
    """A prepared batch has a column for each list or value, each stack and each mask.

    The widest come first, so that a gathered block needs no copy to be in a GPU's order.
    """

    def __init__(
        self,
        schema: pa.Schema,
        keys: Sequence[str],
        ids: Ids,
        stacks: Mapping[str, Stacker | Hasher],
        pads: Mapping[str, Padded],
        images: ImageColumns | None = None,
    ) -> None:
        self.images = images
        self._masks = {key: column for key, (column, index) in ids.items() if index == MASK}
        masked = {column.path for column in self._masks.values()}
        wanted: dict[Column, dict[str, int]] = {}
        for key, (column, index) in ids.items():
            if index != MASK:
                wanted.setdefault(column, {})[key] = index
        self._items: list[Values | Padded] = [
            *(Values(column, each, column.path in masked) for column, each in wanted.items()),
            *pads.values(),
        ]
        self._sources = sorted({index for each in stacks.values() for index in each.sources})
        # Selecting a column costs about a third as much as exporting it.
        self._selects = len(self._sources) * 4 < len(schema) * 3
        exported = self._sources if self._selects else range(len(schema))
        places = {index: place for place, index in enumerate(exported)}
        self._stacks = [(each, [places[i] for i in each.sources]) for each in stacks.values()]
        self._nested = [(place, item) for place, item in enumerate(self._items) if item.levels]
        self._dense = []
        for place, indices in enumerate(wanted.values()):
            item = self._items[place]
            if not item.levels:
                self._dense += [(place, key, item.dense) for key in indices]
        rest = {key: Dense(each.number, (each.width,)) for key, each in stacks.items()}
        rest |= dict.fromkeys(self._masks, Dense(BOOL))
        self._dense += [(place, key, rest[key]) for place, key in enumerate(rest, len(self._items))]
        names = [*(column.name for column in wanted), *pads, *stacks, *self._masks]
        widths = {place: dense.number.dtype.itemsize for place, _, dense in self._dense}
        self._order = sorted(range(len(names)), key=lambda place: -widths.get(place, _OFFSET_BYTES))
        self._names = [names[place] for place in self._order]
        column_of = {place: column for column, place in enumerate(self._order)}
        self._nested = [(column_of[place], item) for place, item in self._nested]
        self._dense = [(column_of[place], key, dense) for place, key, dense in self._dense]
        self._in_order: dict[str, Any] = {key: [] for key in keys}
        self.is_rowwise = all(item.is_rowwise for item in self._items)

    def prepare(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        arrays = [item.prepare(batch) for item in self._items]
        # One export serves every stack, and no Python runs for each of their columns.
        exported = None
        if self._sources:
            exported = (batch.select(self._sources) if self._selects else batch).__arrow_c_array__()
        arrays += [each.stack(batch, exported, places) for each, places in self._stacks]
        arrays += [prepare_mask(batch, column) for column in self._masks.values()]
        return pa.RecordBatch.from_arrays([arrays[place] for place in self._order], self._names)

    def finish(self, prepared: pa.RecordBatch) -> dict[str, Output]:
        outputs = self.outline(prepared).items()
        return {key: out.written() if isinstance(out, Unwritten) else out for key, out in outputs}

    def outline(self, prepared: pa.RecordBatch) -> Outline:
        out = self._in_order.copy()
        spans: Spans = []
        for place, item in self._nested:
            item.finish(prepared.column(place), out, spans)
        for place, key, dense in self._dense:
            out[key] = dense.finish(prepared.column(place), key, spans)
        # Two keys may name one column, and two columns may share a buffer.
        covered = 0
        spans.sort()
        for start, end, key in spans:
            if start < covered:
                out[key] = out[key].copy()
            else:
                covered = end
        return out
