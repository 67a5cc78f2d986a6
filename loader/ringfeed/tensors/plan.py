"""The plan that makes the arrays that `tensors=` asks for."""

from typing import Any

import pyarrow as pa

from ..images.spec import Image
from .columns import Column, Columns, control_error
from .hashing.hasher import Hasher
from .ids import MASK, VALUES, TensorId
from .images import ImageColumns, Provenance
from .layout import Layout, every_column
from .padding.padded import Padded
from .specs import Hash, Pad, Stack, Tensors, named_specs
from .stack import Stacker
from .types import Outline, Output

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
