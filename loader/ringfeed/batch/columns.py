"""Finding a column in a schema by its tensor id, and moving its values between Arrow and NumPy."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ringfeed_readers.memory import LIST_CLASSES, int64_array

from ..runtime.dtypes import BFLOAT16, BOOL, BYTE, Array, BFloat16, Number, number_of

CONTROL, VALUES, OFFSETS, MASK = -1, 0, 1, 2  # the indices of a `TensorId`

_INDEXED = re.compile(r"(.+):([0-9]+)", re.DOTALL)
_HUGGING_FACE_ARRAY = re.compile(r"datasets\..*Array\dDExtensionType")
_SMALL_LISTS = (pa.ListType, pa.MapType)  # a map is a list of structs
_LISTS = (*LIST_CLASSES, pa.MapType, pa.FixedSizeListType)
_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


@dataclass(frozen=True)
class TensorId:
    """One output of a column, in TensorFlow's notation.

    Index 0 is the values, 1 a ragged column's offsets, 2 the validity mask, and 3 and up the
    offsets of deeper lists. -1, written `^name`, is a column that is read but not delivered.

    >>> TensorId.parse("tags:1")
    TensorId(name='tags', index=1)
    >>> str(TensorId("tags")), str(TensorId("weight", -1))
    ('tags:0', '^weight')
    """

    name: str
    index: int = VALUES

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or type(self.index) is not int:
            raise TypeError(f"TensorId takes a str and an int, not {self.name!r}, {self.index!r}.")
        if self.index < CONTROL:
            raise ValueError(f"A TensorId's index is -1 or more, not {self.index}.")
        if _split(str(self)) != (self.name, self.index):
            raise ValueError(
                f"{self!r} can't be written: {str(self)!r} means another id. Rename the column."
            )

    @classmethod
    def parse(cls, text: str) -> "TensorId":
        """Read `name:digits`, else `^name`, else a plain name.

        >>> TensorId.parse("a:b:3"), TensorId.parse("a:b")
        (TensorId(name='a:b', index=3), TensorId(name='a:b', index=0))
        """
        return cls(*_split(text))

    def __str__(self) -> str:
        if self.index == CONTROL:
            return f"^{self.name}"
        # ":0" would parse as a name.
        return f"{self.name}:{self.index}" if self.name else ""


def _split(text: str) -> tuple[str, int]:
    if match := _INDEXED.fullmatch(text):
        return match[1], int(match[2])
    if text.startswith("^"):
        return text[1:], CONTROL
    return text, VALUES


def control_error(name: str) -> ValueError:
    return ValueError(
        f"tensors: '^{name}' is a control column, which is read but not delivered. "
        f"To get a tensor, write {name!r} without the ^, in columns= too."
    )


@dataclass(frozen=True)
class SchemaColumn:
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

    def number(self) -> Number:
        """Return the type that a tensor holds its values in, or raise if there is none."""
        number = BYTE if self.is_text else number_of(self.leaf)
        if number is None:
            remedy = "Cast it in map_batches, or leave it out."
            if pa.types.is_struct(self.leaf) and self.leaf.num_fields:
                remedy = f"Name a member, such as '{self.name}.{self.leaf.field(0).name}'."
            raise TypeError(
                f"tensors: column {self.name!r} holds {self.leaf}, which a tensor can't. {remedy}"
            )
        return number


class SchemaColumns:
    """The columns of a schema, and the members of its structs, by name.

    `asked` lists the tensor ids that are delivered. A column whose offsets are among them stays
    ragged, whatever sizes its field declares.
    """

    def __init__(
        self, schema: pa.Schema, hidden: frozenset[str], asked: Iterable[str | TensorId] = ()
    ) -> None:
        self.schema, self._hidden = schema, hidden
        self.found: set[str] = set()  # the columns that have been looked up, or a member of which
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
        self._asked: dict[tuple[int, ...], set[int]] = {}
        for wanted in asked:
            found, path = self._locate(wanted)
            self._asked.setdefault(path, set()).add(found.index)

    def leaves(self) -> list[SchemaColumn]:
        """List every column, with structs replaced by their members."""
        return [self._describe(name, path, False) for name, path in self._leaves]

    def find(self, wanted: str | TensorId, as_list: bool = False) -> tuple[SchemaColumn, int]:
        """Return an id's column and index. `as_list` reads a fixed-size list as a ragged one."""
        found, path = self._locate(wanted)
        return self._describe(found.name, path, as_list), found.index

    def find_values(self, wanted: str | TensorId, key: str) -> SchemaColumn:
        """Return a column whose values the tensor `key` is made of. Its lists count as ragged."""
        column, index = self.find(wanted, as_list=True)
        if index != VALUES:
            raise ValueError(
                f"tensors: {key!r} takes a column's values, not {str(wanted)!r}. "
                f"Pass {column.name!r}."
            )
        return column

    def asked_of(self, column: SchemaColumn) -> set[int]:
        """Return the indices of the column's tensor ids that are delivered."""
        return self._asked.get(column.path, set())

    def _locate(self, wanted: str | TensorId) -> tuple[TensorId, tuple[int, ...]]:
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
        return wanted, path

    def _describe(self, name: str, path: tuple[int, ...], as_list: bool) -> SchemaColumn:
        field = self.schema.field(path[0])
        self.found.add(field.name)
        is_ragged = as_list or self._asked.get(path, set()) - {VALUES, MASK}
        read_as = None if is_ragged else _with_declared_sizes(field)
        whole = field.type
        kind = whole if read_as is None else read_as
        members = list(path[1:])
        levels = depth = 0
        shape: list[int] = []
        axes: list[int] = []
        while True:
            outer, kind = kind, plain_type(kind)
            if pa.types.is_struct(kind) and members:
                kind = kind.field(members.pop(0)).type
                continue
            if not isinstance(kind, _LISTS):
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
        return SchemaColumn(name, path, whole, depth, tuple(shape), tuple(axes), kind, read_as)


def _with_declared_sizes(field: pa.Field) -> pa.DataType | None:
    """Return the true type of a Hugging Face `Array2D` or its kin, which is stored as ragged."""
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
        kind = plain_type(kind).value_type
    for size in reversed(shape):
        kind = pa.large_list(kind) if size is None else pa.list_(kind, size)
    return kind


def _members(
    name: str, path: tuple[int, ...], kind: pa.DataType
) -> Iterator[tuple[str, tuple[int, ...], bool]]:
    """Yield the name and path of a column and of each member in it, and whether it is a leaf."""
    while isinstance(kind := plain_type(kind), _LISTS):
        kind = kind.field(0).type
    is_struct = pa.types.is_struct(kind)
    yield name, path, not is_struct
    if not is_struct:
        return
    for index, field in enumerate(kind):
        yield from _members(f"{name}.{field.name}", (*path, index), field.type)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Return the type beneath any extension, dictionary or run-end encoding."""
    if isinstance(kind, pa.Bool8Type):
        return pa.bool_()
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if isinstance(kind, (pa.DictionaryType, pa.RunEndEncodedType)):
        return plain_type(kind.value_type)
    return kind


def _text_type(kind: pa.DataType) -> pa.DataType:
    """Replace a string or bytes type that has no offsets with one that has."""
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind) or pa.types.is_fixed_size_binary(kind):
        return pa.large_binary()
    return kind


def plain(array: pa.Array) -> pa.Array:
    """Return the values with no extension type, dictionary, run-end encoding or string view."""
    kind = array.type
    if isinstance(kind, pa.Bool8Type):
        return array.storage.cast(pa.bool_())
    if isinstance(kind, pa.BaseExtensionType):
        return plain(array.storage)
    if isinstance(kind, pa.DictionaryType):
        return plain(array.dictionary).take(array.indices)
    if isinstance(kind, pa.RunEndEncodedType):
        ends = array.run_ends
        rows = np.arange(array.offset, array.offset + len(array))
        runs = np.searchsorted(view(ends, f"i{ends.type.byte_width}"), rows, side="right")
        return plain(array.values).take(int64_array(runs))
    text = _text_type(kind)
    return array if text is kind else array.cast(text)


@dataclass(frozen=True)
class ColumnParts:
    """A column of a chunk, taken apart into its offsets, its innermost values and its nulls."""

    column: SchemaColumn
    rows: int
    null_rows: Array | None
    offsets: list[Array]  # int64 from 0, outermost first; a null list is empty
    leaf: pa.Array
    null_leaves: Array | None  # null themselves, or inside a null of fixed shape
    has_null_lists: bool  # below the rows
    has_null_items: bool  # inside rows that aren't null

    def numbers(self, number: Number) -> Array:
        """Return the leaves as a flat array. What lies under a null is arbitrary."""
        return bits_of(self.leaf, 1) if number is BOOL else view(self.leaf, number.dtype)

    def texts(self) -> pa.Array:
        """Return the leaves, with an empty string for each null."""
        return self.leaf if self.null_leaves is None else self.leaf.fill_null("")

    def as_items(self, leaves: Array) -> Array:
        """View an array that has an entry for each leaf as `[items, *column.item_shape]`."""
        count = int(self.offsets[-1][-1]) if self.offsets else self.rows
        axes = (axis + 1 for axis in self.column.axes)
        return leaves.reshape(count, *self.column.shape).transpose(0, *axes)


def take_apart(batch: pa.RecordBatch, column: SchemaColumn) -> ColumnParts:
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
    return ColumnParts(
        column, len(batch), rows, offsets, array, nulls, has_null_lists, has_null_items
    )


def null_rows(batch: pa.RecordBatch, column: SchemaColumn) -> Array | None:
    return _nulls(_member(batch.column(column.path[0]), list(column.path[1:])))


def _member(array: pa.Array, members: list[int]) -> pa.Array:
    """Go down through structs as far as the next list, and remove from `members` those taken."""
    array = plain(array)
    while members and pa.types.is_struct(array.type):
        array = plain(array.flatten()[members.pop(0)])  # flatten hands down the parent's nulls
    return array


def _nulls(array: pa.Array) -> Array | None:
    if not array.null_count:
        return None
    return np.ones(len(array), bool) if pa.types.is_null(array.type) else ~bits_of(array, 0)


def _open_lists(array: pa.Array, nulls: Array | None) -> tuple[Array, pa.Array]:
    """Return offsets from 0, and the items of the lists that aren't null."""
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
    return offsets, plain(array.values).take(int64_array(picks))


class Dense:
    """Items of one type and shape, which Arrow stores as numbers or as fixed-size lists of them."""

    def __init__(self, number: Number, shape: tuple[int, ...] = ()) -> None:
        self._number, self._shape, self._dtype = number, shape, number.dtype
        self._item_bytes = number.dtype.itemsize * math.prod(shape)
        self._type = pa.list_(number.stored, math.prod(shape))

    def to_arrow(self, items: Array) -> pa.Array:
        """Wrap an `[items, *shape]` array, which is copied only if it isn't contiguous."""
        flat = wrap(np.ascontiguousarray(items), self._number.stored)
        if not self._shape:
            return flat
        return pa.Array.from_buffers(self._type, len(items), [None], 0, children=[flat])

    def to_numpy(self, array: pa.Array) -> Array:
        """View any slice or selection of what `to_arrow` gave as `[items, *shape]`."""
        count = len(array)
        if size := count * self._item_bytes:
            data, start = array.buffers()[-1], array.offset * self._item_bytes
            # Items that end where the buffer does leave no room for an offset in the child.
            if self._shape and start + size != data.size:
                start += array.values.offset * self._dtype.itemsize
            out: Array = np.ndarray((count, *self._shape), self._dtype, data, start)
        else:
            out = np.empty((count, *self._shape), self._dtype)
        return out.view(BFloat16) if self._number is BFLOAT16 else out


def view(array: pa.Array, dtype: Any, extra: int = 0) -> Array:
    """View an array's fixed-width values or, with `extra=1`, its offsets."""
    dtype = np.dtype(dtype)
    if not len(array):
        return np.zeros(extra, dtype)  # an empty array need not have buffers
    start = array.offset * dtype.itemsize
    return np.ndarray(len(array) + extra, dtype, array.buffers()[1], start)


def wrap(values: Array, kind: pa.DataType) -> pa.Array:
    """Wrap contiguous values as a flat Arrow array, without a copy."""
    return pa.Array.from_buffers(kind, values.size, [None, pa.py_buffer(values.reshape(-1))], 0)


def wrap_lists(levels: list[Array], items: pa.Array) -> pa.Array:
    """Nest items in large lists, given each level's int64 offsets, outermost first."""
    for offsets in reversed(levels):
        kind, buffers = pa.large_list(items.type), [None, pa.py_buffer(offsets)]
        items = pa.Array.from_buffers(kind, len(offsets) - 1, buffers, 0, children=[items])
    return items


def items_of(array: pa.Array) -> pa.Array:
    """View what lists hold, end to end. A string counts as a list of bytes."""
    offsets = offsets_of(array)
    start, count = int(offsets[0]), int(offsets[-1] - offsets[0])
    if isinstance(array, pa.LargeListArray):
        return array.values.slice(start, count)
    data = array.buffers()[2].slice(start) if count else pa.py_buffer(b"")
    return pa.Array.from_buffers(pa.uint8(), count, [None, data], 0)


def offsets_from_zero(array: pa.Array) -> Array:
    """Copy the offsets of lists or strings, as int64 indices into their `items_of`."""
    stored = offsets_of(array)
    offsets: Array = np.subtract(stored, stored[0], dtype=np.int64)
    return offsets


def offsets_of(array: pa.Array) -> Array:
    """View the offsets of lists or strings, as stored."""
    kind = array.type
    is_small = isinstance(kind, _SMALL_LISTS) or kind in (pa.string(), pa.binary())
    return view(array, np.int32 if is_small else np.int64, extra=1)


def bits_of(array: pa.Array, buffer: int) -> Array:
    """Unpack one of an array's bitmaps into bools."""
    if not len(array):
        return np.zeros(0, bool)
    first, skip = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, offset=first)
    return np.unpackbits(packed, count=skip + len(array), bitorder="little")[skip:].view(bool)
