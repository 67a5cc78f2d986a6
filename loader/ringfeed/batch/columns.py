"""Finds a column in a schema, and takes its arrays apart into offsets, values and nulls."""

import json
import math
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..runtime.dtypes import Array
from .ids import CONTROL, TensorId

_SMALL_LISTS = (pa.ListType, pa.MapType)  # a map is a list of structs
_LISTS = (*_SMALL_LISTS, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)
_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_HUGGING_FACE_ARRAY = re.compile(r"datasets\..*Array\dDExtensionType")


@dataclass(frozen=True)
class Column:
    """A column or a struct's member: lists `depth` deep, of items of one `shape`."""

    name: str
    path: tuple[int, ...]  # the column's index, then each member's
    type: pa.DataType  # of the whole column
    depth: int
    shape: tuple[int, ...]  # as stored
    axes: tuple[int, ...]  # the permutation that gives the shape as delivered
    leaf: pa.DataType
    read_as: pa.DataType | None = None  # of the whole column, if its lists have declared sizes

    @property
    def is_text(self) -> bool:
        return self.leaf in _TEXTS

    @property
    def item_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)


class Columns:
    """The columns of a schema, and the members of its structs, by name.

    Those named `ragged` keep their offsets, whatever sizes their fields declare.
    """

    def __init__(
        self, schema: pa.Schema, hidden: frozenset[str], ragged: Container[str] = ()
    ) -> None:
        self._schema, self._hidden, self._ragged = schema, hidden, ragged
        self._paths: dict[str, list[tuple[int, ...]]] = {}
        self._leaves: list[tuple[str, tuple[int, ...]]] = []
        parents = tuple(f"{name}." for name in hidden)
        for index, field in enumerate(schema):
            for name, path, is_leaf in _members(field.name, (index,), field.type):
                is_inside = len(path) > 1 and name.startswith(parents)
                if name not in hidden and not is_inside:
                    self._paths.setdefault(name, []).append(path)
                    if is_leaf:
                        self._leaves.append((name, path))

    def leaves(self) -> list[Column]:
        """Every column, with structs replaced by their members."""
        return [self._describe(name, path, False) for name, path in self._leaves]

    def find(self, wanted: str | TensorId, as_list: bool = False) -> tuple[Column, int]:
        """A column and an output's index. `as_list` reads a fixed-size list as a ragged one."""
        if isinstance(wanted, str):
            wanted = TensorId(wanted) if wanted in self._paths else TensorId.parse(wanted)
        if wanted.index == CONTROL or wanted.name in self._hidden:
            raise control_error(wanted.name)
        if wanted.name not in self._paths:
            known = ", ".join(map(repr, self._paths))
            raise ValueError(f"tensors: there is no column {wanted.name!r}. There are: {known}.")
        path, *others = sorted(self._paths[wanted.name], key=len)
        if others and len(others[0]) == len(path):
            raise ValueError(f"tensors: several columns are named {wanted.name!r}. Rename one.")
        return self._describe(wanted.name, path, as_list), wanted.index

    def _describe(self, name: str, path: tuple[int, ...], as_list: bool) -> Column:
        field = self._schema.field(path[0])
        read_as = None if as_list or name in self._ragged else _with_declared_sizes(field)
        whole = field.type
        kind = whole if read_as is None else read_as
        members = list(path[1:])
        levels = depth = 0
        shape: list[int] = []
        axes: list[int] = []
        while True:
            outer, kind = kind, _plain_type(kind)
            if pa.types.is_struct(kind) and members:
                kind = kind.field(members.pop(0)).type
                continue
            if not _is_list(kind):
                break
            levels += 1
            is_tensor = isinstance(outer, pa.FixedShapeTensorType) and len(outer.shape) != 1
            if is_tensor:
                axes += [len(shape) + axis for axis in outer.permutation or range(len(outer.shape))]
                shape += outer.shape
            elif pa.types.is_fixed_size_list(kind) and not (as_list and levels == 1):
                axes.append(len(shape))
                shape.append(kind.list_size)
            else:
                # A fixed size above a ragged level is one more ragged level.
                depth, shape, axes = levels, [], []
            kind = kind.field(0).type
        kind = _text_type(kind)
        if kind in _TEXTS:
            depth, shape, axes = levels, [], []
        return Column(name, path, whole, depth, tuple(shape), tuple(axes), kind, read_as)


def _with_declared_sizes(field: pa.Field) -> pa.DataType | None:
    """The type of Hugging Face's `Array2D` and its kin, which it stores as ragged lists."""
    kind, metadata = field.type, field.metadata or {}
    if isinstance(kind, pa.ExtensionType):  # `datasets` has been imported
        name, text = kind.extension_name, kind.__arrow_ext_serialize__()
    else:
        name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
        text = metadata.get(b"ARROW:extension:metadata", b"")
    if not _HUGGING_FACE_ARRAY.fullmatch(name):
        return None
    shape, _ = json.loads(text)
    for _ in shape:
        kind = _plain_type(kind).value_type
    for size in reversed(shape):
        kind = pa.large_list(kind) if size is None else pa.list_(kind, size)
    return kind


def control_error(name: str) -> ValueError:
    return ValueError(
        f"tensors: '^{name}' is a control column, which is read but not delivered. "
        f"To get a tensor, write {name!r} without the ^, in columns= too."
    )


def _members(
    name: str, path: tuple[int, ...], kind: pa.DataType
) -> Iterator[tuple[str, tuple[int, ...], bool]]:
    while _is_list(kind := _plain_type(kind)):
        kind = kind.field(0).type
    is_struct = pa.types.is_struct(kind)
    yield name, path, not is_struct
    if not is_struct:
        return
    for index, field in enumerate(kind):
        yield from _members(f"{name}.{field.name}", (*path, index), field.type)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, (*_LISTS, pa.FixedSizeListType))


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.Bool8Type):
        return pa.bool_()
    if isinstance(kind, pa.BaseExtensionType):
        return _plain_type(kind.storage_type)
    if isinstance(kind, (pa.DictionaryType, pa.RunEndEncodedType)):
        return _plain_type(kind.value_type)
    return kind


def _text_type(kind: pa.DataType) -> pa.DataType:
    """The type with offsets that stands for a string or bytes type without them."""
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind) or pa.types.is_fixed_size_binary(kind):
        return pa.large_binary()
    return kind


def _plain(array: pa.Array) -> pa.Array:
    """The same values with no extension type, dictionary, run-end encoding or string view."""
    kind = array.type
    if isinstance(kind, pa.Bool8Type):
        return array.storage.cast(pa.bool_())
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(array.storage)
    if isinstance(kind, pa.DictionaryType):
        return _plain(array.dictionary).take(array.indices)
    if isinstance(kind, pa.RunEndEncodedType):
        ends = array.run_ends
        rows = np.arange(array.offset, array.offset + len(array))
        runs = np.searchsorted(view(ends, f"i{ends.type.byte_width}"), rows, side="right")
        return _plain(array.values).take(wrap(runs.astype(np.int64), pa.int64()))
    text = _text_type(kind)
    return array if text is kind else array.cast(text)


def view(array: pa.Array, dtype: Any, extra: int = 0) -> Array:
    """An array's fixed-width values or, with `extra=1`, its offsets."""
    dtype = np.dtype(dtype)
    if not len(array):
        return np.zeros(extra, dtype)  # an empty array need not have buffers
    start = array.offset * dtype.itemsize
    return np.ndarray(len(array) + extra, dtype, array.buffers()[1], start)


def wrap(values: Array, kind: pa.DataType) -> pa.Array:
    """Contiguous values as a flat Arrow array, without a copy."""
    return pa.Array.from_buffers(kind, values.size, [None, pa.py_buffer(values.reshape(-1))], 0)


def wrap_lists(offsets: Array, items: pa.Array) -> pa.Array:
    kind, buffers = pa.large_list(items.type), [None, pa.py_buffer(offsets)]
    return pa.Array.from_buffers(kind, len(offsets) - 1, buffers, 0, children=[items])


def offsets_of(array: pa.Array) -> Array:
    """The offsets of lists or strings, as stored."""
    kind = array.type
    is_small = isinstance(kind, _SMALL_LISTS) or kind in (pa.string(), pa.binary())
    return view(array, np.int32 if is_small else np.int64, extra=1)


def bits_of(array: pa.Array, buffer: int) -> Array:
    """One of an array's bitmaps, as bools."""
    if not len(array):
        return np.zeros(0, bool)
    first, skip = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, offset=first)
    return np.unpackbits(packed, count=skip + len(array), bitorder="little")[skip:].view(bool)


def _nulls(array: pa.Array) -> Array | None:
    if not array.null_count:
        return None
    return np.ones(len(array), bool) if pa.types.is_null(array.type) else ~bits_of(array, 0)


@dataclass(frozen=True)
class Parts:
    rows: int
    null_rows: Array | None
    offsets: list[Array]  # int64 from 0, outermost first; a null list is empty
    leaf: pa.Array
    null_leaves: Array | None  # null themselves, or inside a null of fixed shape
    has_null_lists: bool  # below the rows
    has_null_items: bool  # inside rows that aren't null


def _member(array: pa.Array, members: list[int]) -> pa.Array:
    array = _plain(array)
    while members and pa.types.is_struct(array.type):
        array = _plain(array.flatten()[members.pop(0)])  # flatten hands down the parent's nulls
    return array


def null_rows(batch: pa.RecordBatch, column: Column) -> Array | None:
    return _nulls(_member(batch.column(column.path[0]), list(column.path[1:])))


def take_apart(batch: pa.RecordBatch, column: Column) -> Parts:
    members = list(column.path[1:])
    array = _member(batch.column(column.path[0]), members)
    if column.read_as is not None:
        array = array.cast(column.read_as)
    rows = nulls = _nulls(array)
    offsets, has_null_lists = [], False
    for level in range(column.depth):
        if level > 0 and nulls is not None:
            has_null_lists = True
        starts, items = _open_lists(array, nulls)
        offsets.append(starts)
        array = _member(items, members)
        nulls = _nulls(array)
    while pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        array = _member(array.values.slice(array.offset * size, len(array) * size), members)
        above, nulls = nulls, _nulls(array)
        if above is not None:
            nulls = above.repeat(size) if nulls is None else above.repeat(size) | nulls
    explained = 0  # null leaves that only stand for null rows
    if rows is not None and not column.depth:
        explained = int(rows.sum()) * math.prod(column.shape)
    has_null_items = nulls is not None and int(nulls.sum()) > explained
    return Parts(batch.num_rows, rows, offsets, array, nulls, has_null_lists, has_null_items)


def _open_lists(array: pa.Array, nulls: Array | None) -> tuple[Array, pa.Array]:
    """Offsets from 0, and the items of the lists that aren't null."""
    kind = array.type
    if isinstance(kind, (*_SMALL_LISTS, pa.LargeListType)):
        stored = offsets_of(array)
        starts = stored[:-1]
        sizes = None if nulls is None else np.diff(stored)
        if sizes is None or not sizes[nulls].any():
            items = array.values.slice(stored[0], stored[-1] - stored[0])
            return np.subtract(stored, stored[0], dtype=np.int64), items
    elif isinstance(kind, pa.FixedSizeListType):
        sizes = np.full(len(array), kind.list_size)
        starts = (array.offset + np.arange(len(array))) * kind.list_size
    else:
        dtype = np.int32 if isinstance(kind, pa.ListViewType) else np.int64
        starts = view(array, dtype)
        sizes = view(array.sizes, dtype) if len(array) else starts
    if nulls is not None:
        sizes = np.where(nulls, 0, sizes)
    offsets = np.zeros(len(array) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=offsets[1:])
    picks = np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(sizes)
    return offsets, _plain(array.values).take(wrap(picks, pa.int64()))
