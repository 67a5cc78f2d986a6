"""What `tensors=` asks for."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal, TypeAlias

from ..errors import require_int
from ..runtime.dtypes import dtype_name, plain_number
from .columns import control_error
from .ids import CONTROL, TensorId
from .image import Image


@dataclass(frozen=True, init=False)
class Stack:
    """Columns side by side, as one `[B, len(columns)]` tensor.

    `fill` stands in for a null or an empty list; a list of one value counts as that value.
    Columns of mixed types need a `dtype`: NumPy's, Arrow's or torch's, or its name. A float
    `dtype` may round. Any other change to a value is an error.

    >>> import pyarrow as pa
    >>> Stack(["age", "income"], fill=0, dtype=pa.float32())
    Stack(columns=('age', 'income'), fill=0, dtype='float32')
    """

    columns: tuple[str | TensorId, ...]
    fill: float | None
    dtype: str | None

    def __init__(
        self, columns: Iterable[str | TensorId], *, fill: float | None = None, dtype: Any = None
    ) -> None:
        if isinstance(columns, (str, set, frozenset)) or not isinstance(columns, Iterable):
            raise TypeError(f"Stack takes a list of columns, not {columns!r}.")
        object.__setattr__(self, "columns", tuple(map(checked_id, columns)))
        object.__setattr__(self, "fill", None if fill is None else plain_number(fill))
        object.__setattr__(self, "dtype", None if dtype is None else dtype_name(dtype))
        if not self.columns:
            raise ValueError("Stack needs at least one column.")


@dataclass(frozen=True)
class Pad:
    """A ragged column as `[B, longest, ...]` or `[B, length, ...]`, with `fill` on one `side`.

    A row longer than `length` or `max_length` is an error unless `truncate` is set, which keeps its
    start. `longest` is rounded up to a multiple of `multiple_of`. A null row is an empty one.
    With `mask`, the tensor has 1 for each item and 0 for padding, and needs no `fill`.

    >>> Pad("token_ids", fill=0, length=512, truncate=True)
    Pad(column='token_ids', fill=0, length=512, truncate=True)
    >>> Pad("token_ids", mask=True, side="left", dtype=bool)
    Pad(column='token_ids', side='left', dtype='bool', mask=True)
    """

    column: str | TensorId
    _: KW_ONLY
    fill: float | None = None
    length: int | None = None
    truncate: bool = False
    side: Literal["left", "right"] = "right"
    multiple_of: int = 1
    max_length: int | None = None
    dtype: Any = None
    mask: bool = False

    def __post_init__(self) -> None:
        checked_id(self.column)
        if self.fill is not None:
            object.__setattr__(self, "fill", plain_number(self.fill))
        elif not self.mask:
            raise TypeError("Pad needs fill=, the number to pad the rows with.")
        if self.dtype is not None:
            object.__setattr__(self, "dtype", dtype_name(self.dtype))
        if self.side not in ("left", "right"):
            raise ValueError(f"Pad's side must be 'left' or 'right', not {self.side!r}.")
        self._set_size("multiple_of")
        for name in ("length", "max_length"):
            if getattr(self, name) is not None:
                self._set_size(name)
        self._check_lengths()

    def _set_size(self, name: str) -> None:
        if (size := operator.index(getattr(self, name))) < 1:
            raise ValueError(f"Pad's {name} must be at least 1, not {size}.")
        object.__setattr__(self, name, size)

    def _check_lengths(self) -> None:
        if self.length and self.max_length:
            raise ValueError(
                "Pad's length fixes the size, and max_length caps the longest row. Pass only one."
            )
        if self.length and self.length % self.multiple_of:
            raise ValueError(
                f"Pad's length={self.length} is no multiple of {self.multiple_of}. "
                "Pass one that is, or leave out multiple_of."
            )
        if self.truncate and not (self.length or self.max_length):
            raise ValueError(
                "Pad(truncate=True) needs a length to cut the rows to. Pass length= or max_length=."
            )

    def __repr__(self) -> str:
        given = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return f"Pad({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"


@dataclass(frozen=True, init=False)
class Hash:
    """Columns of text or integers, as one int64 `[B, len(columns)]` tensor of buckets.

    A value is the MurmurHash3 of the text's UTF-8, as scikit-learn's
    `murmurhash3_32(text, positive=True)`, modulo `buckets`. An integer is hashed as its decimal
    text, and a null as "".

    >>> Hash(["site", "device"], 100_000)
    Hash(columns=('site', 'device'), buckets=100000)
    """

    columns: tuple[str | TensorId, ...]
    buckets: int

    def __init__(self, columns: Iterable[str | TensorId], buckets: int) -> None:
        if isinstance(columns, (str, set, frozenset)) or not isinstance(columns, Iterable):
            raise TypeError(f"Hash takes a list of columns, not {columns!r}.")
        object.__setattr__(self, "columns", tuple(map(checked_id, columns)))
        object.__setattr__(self, "buckets", require_int("buckets", buckets, 1))
        if not self.columns:
            raise ValueError("Hash needs at least one column.")


_MADE = (Stack, Pad, Hash, Image)
Spec: TypeAlias = str | TensorId | Stack | Pad | Hash | Image
Tensors: TypeAlias = bool | Iterable[str | TensorId] | Mapping[str, Spec]


def checked_id(wanted: object) -> str | TensorId:
    if not isinstance(wanted, (str, TensorId)):
        raise TypeError(f"{wanted!r} is not a tensor id. Pass a column's name, or a TensorId.")
    if isinstance(wanted, TensorId) and wanted.index == CONTROL:
        raise control_error(wanted.name)
    return wanted


def named_specs(tensors: Tensors) -> dict[str, Spec]:
    if isinstance(tensors, (bool, str, bytes)) or not isinstance(tensors, Iterable):
        raise TypeError(
            "tensors must be True, a list of tensor ids, or a dict of name to tensor id, Stack, "
            f"Pad, Hash or Image, not {tensors!r}."
        )
    specs: dict[str, Spec] = {}
    if isinstance(tensors, Mapping):
        for key, spec in tensors.items():
            if not isinstance(key, str):
                raise TypeError(f"tensors: the key {key!r} must be a string.")
            specs[key] = spec if isinstance(spec, _MADE) else checked_id(spec)
    else:
        for wanted in tensors:
            if isinstance(wanted, _MADE):
                raise TypeError(f"tensors: {wanted} needs a name. Pass a dict of name to tensor.")
            if str(wanted) in specs:
                raise ValueError(f"tensors: {str(wanted)!r} is listed twice. List it once.")
            specs[str(wanted)] = checked_id(wanted)
    if not specs:
        raise ValueError("tensors is empty. Name a column, or pass True for all of them.")
    return specs
