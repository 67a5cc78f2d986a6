"""Which Arrow types hold an Example's features, and how the kernel lays each one out."""

from dataclasses import dataclass

import pyarrow as pa
from pyarrow import types

from ..._tfrecord import LARGE_LIST, LIST
from ...schemas.casts import spell

NO_KIND, BYTES, FLOAT, INT64 = range(4)  # numbered as in a Feature
VALUE_TYPES = (pa.null(), pa.large_binary(), pa.float32(), pa.int64())
KIND_NAMES = ("no", "bytes", "float", "int64")


def inferred_type(kind: int, *, steps: bool = False) -> pa.DataType:
    """The column for a feature of this kind or, with `steps`, for a feature list.

    >>> print(inferred_type(FLOAT), inferred_type(NO_KIND))
    large_list<item: float> null
    """
    feature = pa.large_list(VALUE_TYPES[kind]) if kind else pa.null()
    return pa.large_list(feature) if steps else feature


@dataclass(frozen=True)
class Layout:
    """A column as the kernel writes it. Where `type` isn't the one asked for, a cast follows."""

    type: pa.DataType
    kind: int
    text: bool = False
    large: bool = False
    levels: tuple[int, ...] = ()  # outermost first: a fixed size, LIST or LARGE_LIST


def layout_of(field: pa.Field, sequences: bool) -> Layout:
    """The layout nearest to a column's type."""
    layout = _layout(field.type)
    # Only a feature's own length may vary, and that of a feature list around it.
    varying = 2 if sequences else 1
    if layout is None or 0 in layout.levels or min(layout.levels[varying:], default=1) < 0:
        raise ValueError(
            f"Column {field.name!r} can't be {spell(field.type)}. A feature is a number, bytes or "
            "a string, or a list or fixed shape of them. A list of those needs "
            'payload="sequence_example".'
        )
    return layout


def _layout(type: pa.DataType) -> Layout | None:
    if isinstance(type, pa.BaseExtensionType):
        stored = _layout(type.storage_type)
        if stored is None or stored.type != type.storage_type:
            return stored
        return Layout(type, stored.kind, stored.text, stored.large, stored.levels)
    if types.is_dictionary(type):
        return _layout(type.value_type)
    if not types.is_nested(type) and not types.is_fixed_size_list(type):
        return _value_layout(type)
    if not hasattr(type, "value_field") or types.is_map(type):
        return None
    inner = _layout(type.value_type)
    if inner is None:
        return None
    item = type.value_field.with_type(inner.type)
    if types.is_fixed_size_list(type):
        type, level = pa.list_(item, type.list_size), type.list_size
    elif types.is_list(type):
        type, level = pa.list_(item), LIST
    else:
        type, level = pa.large_list(item), LARGE_LIST
    return Layout(type, inner.kind, inner.text, inner.large, (level, *inner.levels))


def _value_layout(type: pa.DataType) -> Layout:
    if types.is_null(type):
        return Layout(type, NO_KIND)
    if types.is_floating(type) or types.is_decimal(type):
        return Layout(pa.float32(), FLOAT)
    if types.is_integer(type) or types.is_boolean(type) or types.is_temporal(type):
        return Layout(pa.int64(), INT64)
    if types.is_string(type) or types.is_binary(type):
        return Layout(type, BYTES, text=types.is_string(type))
    if types.is_large_string(type) or types.is_string_view(type):
        return Layout(pa.large_string(), BYTES, text=True, large=True)
    return Layout(pa.large_binary(), BYTES, large=True)
