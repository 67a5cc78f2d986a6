"""What `tensors=` asks for."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from ..images.spec import Image
from .columns import control_error
from .ids import CONTROL, TensorId
from .types import dtype_name, plain_number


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
    """A ragged column as `[B, longest]`, or `[B, length]`, with `fill` after each row's values.

    A row longer than `length` is an error unless `truncate` is set. A null row is an empty one.

    >>> Pad("token_ids", fill=0, length=512, truncate=True)
    Pad(column='token_ids', fill=0, length=512, truncate=True)
    """

    column: str | TensorId
    _: KW_ONLY
    fill: float
    length: int | None = None
    truncate: bool = False

    def __post_init__(self) -> None:
        checked_id(self.column)
        object.__setattr__(self, "fill", plain_number(self.fill))
        if self.length is not None:
            object.__setattr__(self, "length", operator.index(self.length))
            if self.length < 1:
                raise ValueError(f"Pad's length must be at least 1, not {self.length}.")
        elif self.truncate:
            raise ValueError("Pad(truncate=True) needs a length to cut the rows to. Pass length=.")


Spec: TypeAlias = str | TensorId | Stack | Pad | Image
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
            f"Pad or Image, not {tensors!r}."
        )
    specs: dict[str, Spec] = {}
    if isinstance(tensors, Mapping):
        for key, spec in tensors.items():
            if not isinstance(key, str):
                raise TypeError(f"tensors: the key {key!r} must be a string.")
            specs[key] = spec if isinstance(spec, (Stack, Pad, Image)) else checked_id(spec)
    else:
        for wanted in tensors:
            if isinstance(wanted, (Stack, Pad, Image)):
                raise TypeError(f"tensors: {wanted} needs a name. Pass a dict of name to tensor.")
            if str(wanted) in specs:
                raise ValueError(f"tensors: {str(wanted)!r} is listed twice. List it once.")
            specs[str(wanted)] = checked_id(wanted)
    if not specs:
        raise ValueError("tensors is empty. Name a column, or pass True for all of them.")
    return specs
