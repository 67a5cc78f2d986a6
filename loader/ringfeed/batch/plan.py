"""The plan that makes the arrays that `tensors=` asks for."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from ..runtime.dtypes import BOOL, Outline, Output, Unwritten
from .columns import Column, Columns, control_error
from .encoded import ImageColumns, Provenance
from .hash import Hasher
from .ids import MASK, OFFSETS, VALUES, TensorId
from .image import Image
from .outputs import Dense, Spans, Values, prepare_mask
from .pad import Padded
from .specs import Hash, Pad, Stack, Tensors, named_specs
from .stack import Stacker

# Every output of one schema: which columns are prepared, and how they are finished.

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


_SCHEMAS_KEPT = 16
_NOWHERE = Provenance()


class TensorPlan:
    """Makes arrays in two steps, between which rows can be shuffled and cut into batches.

    >>> batch = pa.record_batch({"a": [1, 2], "b": [3, None]})
    >>> plan = TensorPlan({"x": Stack(["a", "b"], fill=-1)})
    >>> plan.finish(plan.prepare(batch).slice(1), batch.schema)
    {'x': array([[ 2, -1]])}
    """

    def __init__(
        self,
        tensors: Tensors,
        hidden: frozenset[str] = frozenset(),
        *,
        normalises_on_device: bool = False,
    ) -> None:
        self._specs = None if tensors is True else named_specs(tensors)
        self._hidden, self.normalises_on_device = hidden, normalises_on_device
        self._layouts: list[tuple[pa.Schema, Layout]] = []
        specs = (self._specs or {}).items()
        self.images = {key: spec for key, spec in specs if isinstance(spec, Image)}
        for spec in (self._specs or {}).values():
            # Any other text with a ^ may be a column's exact name, which only a schema can tell.
            if isinstance(spec, str) and spec.startswith("^") and spec[1:] in hidden:
                raise control_error(spec[1:])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_layouts": []}

    def check(self, schema: pa.Schema) -> None:
        """Raise whatever the schema alone shows to be wrong."""
        self._layout(schema)

    def prepare(self, batch: pa.RecordBatch, provenance: Provenance = _NOWHERE) -> pa.RecordBatch:
        """The same rows, decoded, stacked and free of nulls. Every bad value is found here.

        The result's schema depends only on the batch's.
        """
        layout = self._layout(batch.schema)
        prepared = layout.prepare(batch)
        return layout.images.added_to(prepared, batch, provenance) if layout.images else prepared

    def finish(self, prepared: pa.RecordBatch, schema: pa.Schema) -> dict[str, Output]:
        """The outputs for any selection of prepared rows, whose input had this `schema`.

        Arrays are C-contiguous, view `prepared` where they can, and never overlap each other.
        Those of `images` are left empty.
        """
        return self._layout(schema).finish(prepared)

    def outline(self, prepared: pa.RecordBatch, schema: pa.Schema) -> Outline:
        """As `finish`, but padded arrays are left for their block's writer to make."""
        return self._layout(schema).outline(prepared)

    def image_columns(self, schema: pa.Schema) -> ImageColumns:
        images = self._layout(schema).images
        assert images is not None
        return images

    def is_rowwise(self, schema: pa.Schema) -> bool:
        """Whether slicing the outputs is the same as finishing a slice of the rows."""
        return self._layout(schema).is_rowwise

    def _layout(self, schema: pa.Schema) -> Layout:
        # Comparing schemas is far cheaper than hashing them.
        for known, layout in self._layouts:
            if known is schema or known.equals(schema):
                return layout
        layout = self._resolve(schema)
        self._layouts = [(schema, layout), *self._layouts[: _SCHEMAS_KEPT - 1]]
        return layout

    def _resolve(self, schema: pa.Schema) -> Layout:
        columns = Columns(schema, self._hidden)
        if self._specs is None:
            ids = every_column(columns)
            if not ids:
                raise ValueError("tensors=True, but there is no column to deliver. Read one.")
            return Layout(schema, list(ids), ids, {}, {})
        specs = self._specs.items()
        named = {key: spec for key, spec in specs if isinstance(spec, (str, TensorId))}
        asked = map(columns.find, named.values())
        ragged = {column.name for column, index in asked if index not in (VALUES, MASK)}
        columns = Columns(schema, self._hidden, ragged)
        ids = {key: columns.find(spec) for key, spec in named.items()}
        masked = {column.path for column, index in ids.values() if index == MASK}
        stacks, pads = dict[str, Stacker | Hasher](), {}
        for key, spec in specs:
            if isinstance(spec, Stack):
                found = [_values(columns, key, wanted) for wanted in spec.columns]
                stacks[key] = Stacker(key, found, spec.fill, spec.dtype, masked)
            elif isinstance(spec, Hash):
                found = [_values(columns, key, wanted) for wanted in spec.columns]
                stacks[key] = Hasher(key, found, spec.buckets)
            elif isinstance(spec, Pad):
                column = _values(columns, key, spec.column)
                pads[key] = Padded(key, column, spec)
        images = ImageColumns(schema, columns, self.images.values()) if self.images else None
        return Layout(schema, list(self._specs), ids, stacks, pads, images)


def _values(columns: Columns, key: str, wanted: str | TensorId) -> Column:
    column, index = columns.find(wanted, as_list=True)
    if index != VALUES:
        raise ValueError(
            f"tensors: {key!r} takes a column's values, not {str(wanted)!r}. Pass {column.name!r}."
        )
    return column
