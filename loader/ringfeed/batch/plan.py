"""`TensorPlan`: all the specs that `tensors=` names, run together."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ..runtime.blocks import rows_at
from ..runtime.dtypes import Output
from .columns import SchemaColumns, TensorId, control_error
from .ids import IdSpec, bind_every_column
from .specs import BoundSpec, BuildContext, Provenance, Spec, checked_id

Tensors: TypeAlias = bool | Iterable[str | TensorId] | Mapping[str, str | TensorId | Spec]

_SCHEMAS_KEPT = 16
_NOWHERE = Provenance()


class TensorPlan:
    """Prepares, builds and finishes every tensor of a batch. `hidden` names the control columns.

    >>> from ringfeed import Stack
    >>> chunk = pa.record_batch({"a": [1, 2], "b": [3, None]})
    >>> plan = TensorPlan({"x": Stack(["a", "b"], fill=-1)})
    >>> plan.build(plan.prepare(chunk).slice(1), chunk.schema, plan.context())
    {'x': array([[ 2, -1]])}
    """

    def __init__(
        self,
        tensors: Tensors,
        hidden: frozenset[str] = frozenset(),
        *,
        goes_to_device: bool = False,
    ) -> None:
        self._specs = {} if tensors is True else _named_specs(tensors)  # empty for every column
        self._hidden, self._goes_to_device = hidden, goes_to_device
        self.are_named = tensors is not True
        self._bindings: list[tuple[pa.Schema, _Binding]] = []
        specs = self._specs.items()
        self._ids = [wanted for _, spec in specs for wanted in spec.delivered_ids()]
        self._finishing = {k: spec for k, spec in specs if type(spec).finish is not Spec.finish}
        self.decodes = any(spec.decodes for _, spec in specs)
        self.functions = [spec.function for _, spec in specs if spec.function is not None]
        for _, spec in specs:
            spec.check_among(self._specs.values())
        for wanted in self._ids:
            # Any other text with a ^ may be a column's exact name, which only a schema can tell.
            if isinstance(wanted, str) and wanted.startswith("^") and wanted[1:] in hidden:
                raise control_error(wanted[1:])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_bindings": []}

    def check(self, schema: pa.Schema) -> None:
        """Raise whatever the schema alone shows to be wrong."""
        self._binding(schema)

    def needed_of(self, schema: pa.Schema) -> set[str] | None:
        """The columns that the specs name. One that decodes also names a bad row by others."""
        if self.decodes or not self.are_named:
            return None
        return self._binding(schema).needed

    def is_rowwise(self, schema: pa.Schema) -> bool:
        """Whether slicing the outputs gives what building a slice of the rows would."""
        return self._binding(schema).is_rowwise and not self.decodes

    def are_views(self, schema: pa.Schema) -> bool:
        """Whether the outputs are the prepared rows as they lie."""
        return all(bound.is_view for _, bound, _ in self._binding(schema).outputs)

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance = _NOWHERE) -> pa.RecordBatch:
        """Return the chunk's rows as the specs store them. Every bad value is found here."""
        preparers = self._binding(chunk.schema).preparers
        arrays = [bound.prepare(chunk, provenance) for bound in preparers.values()]
        return pa.RecordBatch.from_arrays(arrays, list(preparers))

    def context(self, seed: int = 0, **more: Any) -> BuildContext:
        """Begin a batch. Only a plan that `decodes` needs its seed, or any more."""
        return BuildContext(seed, self._goes_to_device, {}, {}, **more)

    def build(
        self, prepared: pa.RecordBatch, schema: pa.Schema, context: BuildContext
    ) -> dict[str, Output]:
        """Return the outputs for any prepared rows, whose chunks had this `schema`."""
        arrays, outputs = prepared.columns, self._binding(schema).outputs
        return {key: bound.build(arrays[index], context) for key, bound, index in outputs}

    def without_skipped(
        self,
        written: Mapping[str, Any],
        prepared: pa.RecordBatch,
        schema: pa.Schema,
        context: BuildContext,
    ) -> dict[str, Output]:
        """Return copies of the outputs, once `written`, without the rows that a spec has skipped.

        Nothing is decoded again, so the other rows keep the randomness of their first places.
        """
        kept = np.delete(np.arange(len(prepared)), list(context.skipped))
        arrays, outputs = rows_at(prepared, kept).columns, dict[str, Output]()
        for key, bound, index in self._binding(schema).outputs:
            is_decoded = self._specs[key].decodes
            outputs[key] = written[key][kept] if is_decoded else bound.build(arrays[index], context)
        return outputs

    def finish(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Finish a batch's tensors in their dict, and return it."""
        for key, spec in self._finishing.items():
            tensors[key] = spec.finish(tensors[key])
        return tensors

    def _binding(self, schema: pa.Schema) -> "_Binding":
        # Comparing schemas is far cheaper than hashing them.
        for known, binding in self._bindings:
            if known is schema or known.equals(schema):
                return binding
        columns = SchemaColumns(schema, self._hidden, self._ids)
        if self._specs:
            bound = {key: spec.bind(key, columns) for key, spec in self._specs.items()}
        elif not (bound := bind_every_column(columns)):
            raise ValueError("tensors=True, but there is no column to deliver. Read one.")
        binding = _Binding(bound, columns.found)
        self._bindings = [(schema, binding), *self._bindings[: _SCHEMAS_KEPT - 1]]
        return binding


class _Binding:
    """The specs as bound to one schema, and which column of the prepared rows each one reads."""

    def __init__(self, specs: dict[str, BoundSpec], needed: set[str]) -> None:
        self.needed = needed
        sharers: dict[Hashable, str] = {}
        preparer_of = {
            key: key if bound.shares is None else sharers.setdefault(bound.shares, key)
            for key, bound in specs.items()
        }
        # The widest come first, so that a gathered block needs no copy to be in a GPU's order.
        keys = sorted(dict.fromkeys(preparer_of.values()), key=lambda key: -specs[key].itemsize)
        indices = {key: index for index, key in enumerate(keys)}
        self.preparers = {key: specs[key] for key in keys}
        self.outputs = [(key, bound, indices[preparer_of[key]]) for key, bound in specs.items()]
        self.is_rowwise = all(bound.is_rowwise for bound in specs.values())


def _named_specs(tensors: Tensors) -> dict[str, Spec]:
    if isinstance(tensors, (bool, str, bytes)) or not isinstance(tensors, Iterable):
        raise TypeError(
            "tensors must be True, a list of tensor ids, or a dict of name to tensor id, Stack, "
            f"Pad, Hash, Image, Audio or Video, not {tensors!r}."
        )
    specs: dict[str, Spec] = {}
    if isinstance(tensors, Mapping):
        for key, spec in tensors.items():
            if not isinstance(key, str):
                raise TypeError(f"tensors: the key {key!r} must be a string.")
            specs[key] = spec if isinstance(spec, Spec) else IdSpec(checked_id(spec))
    else:
        for wanted in tensors:
            if isinstance(wanted, Spec):
                raise TypeError(f"tensors: {wanted} needs a name. Pass a dict of name to tensor.")
            if str(wanted) in specs:
                raise ValueError(f"tensors: {str(wanted)!r} is listed twice. List it once.")
            specs[str(wanted)] = IdSpec(checked_id(wanted))
    if not specs:
        raise ValueError("tensors is empty. Name a column, or pass True for all of them.")
    return specs
