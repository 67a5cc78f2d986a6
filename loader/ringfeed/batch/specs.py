"""What every tensor spec is: a column's id, `Stack`, `Hash`, `Pad` and the media.

A spec makes one tensor of a batch, in three steps:

1. `prepare` turns a chunk into one Arrow array, whose rows are then shuffled and cut into batches.
2. `build` turns a batch's rows of that array into a NumPy array, in a worker.
3. `finish` is given the tensor in the training process, once it is on its device.

The first two depend on the rows' schema, so they belong to the `BoundSpec` that `Spec.bind` makes
for each schema. `finish` belongs to the `Spec`, because the training process never sees the schema
of a transform's result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from ringfeed_readers.errors import ReadError

from ..runtime.dtypes import Output
from .columns import CONTROL, SchemaColumns, TensorId, control_error


class Provenance(NamedTuple):
    """Where a chunk was read, and whether its source skips damage."""

    file: str = ""  # or a folder, ending in "/", below which a row's `path` is its file
    skips: bool = False


class BuildContext(NamedTuple):
    """What the specs of one batch are given beside its rows."""

    seed: int
    goes_to_device: bool  # other than the CPU, so work may be worth leaving to `finish`
    skipped: dict[int, ReadError]  # a spec that `decodes` adds each row to leave out, and why
    shared: dict[Hashable, Any]  # what one spec of this batch leaves for the others
    shares_draws: bool = True  # as the rule of that name says
    calling_user: Callable[[], AbstractContextManager[None]] = nullcontext  # its time is the user's


class BoundSpec(ABC):
    """A spec whose columns have been found in one schema."""

    # Whether the output has one entry for each row, whose shape doesn't depend on the other rows.
    is_rowwise = True
    # Whether the output is the prepared values as they lie, so that `build` costs nothing.
    is_view = False
    # Of the prepared values. The widest are stored first, which is the order that a GPU needs.
    itemsize = 8
    # Specs that set this to equal values share one prepared array, which the first prepares.
    shares: Hashable = None

    @abstractmethod
    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.Array:
        """Return an array with a row for each of the chunk's, and raise for any bad value.

        The array's type may depend only on the schema.
        """

    @abstractmethod
    def build(self, prepared: pa.Array, context: BuildContext) -> Output:
        """Return the output for any selection of prepared rows.

        A view of `prepared` can be delivered with no copy, and so can an `Unwritten` array.
        """


class Spec(ABC):
    """One tensor that `tensors=` asks for. It is pickled to the workers."""

    # Whether `build` draws from the seed or may skip rows, and so must see one batch at a time.
    # Such a spec must be rowwise.
    decodes: ClassVar[bool] = False

    @property
    def function(self) -> Any:
        """The user's function that `build` calls, if any."""
        return None

    @property
    def aspect_edges(self) -> tuple[float, ...]:
        """The values of the column "aspect" that a batch's rows must not lie on both sides of."""
        return ()

    def check_among(self, specs: Iterable["Spec"]) -> None:  # noqa: B027
        """Raise if this spec can't be delivered beside the others of a batch."""

    def delivered_ids(self) -> Iterable[str | TensorId]:
        """The ids that it delivers as they are. Asking for a mask, say, excuses others' nulls."""
        return ()

    @abstractmethod
    def bind(self, key: str, columns: SchemaColumns) -> BoundSpec:
        """Find the spec's columns, and raise for whatever the schema alone shows to be wrong."""

    def finish(self, tensor: Any) -> Any:
        """Return what the training loop gets, given the tensor that `build`'s array has become."""
        return tensor

    def __repr__(self: Any) -> str:
        """A spec is a dataclass. This leaves out the options that have their defaults."""
        given = (f for f in fields(self) if getattr(self, f.name) != f.default)
        names = (f.name for f in sorted(given, key=lambda f: bool(f.kw_only)))
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in names)})"


def require_choice(name: str, value: object, *choices: str | None) -> None:
    if value not in choices:
        *others, last = (f'"{choice}"' if choice else "None" for choice in choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")


def checked_id(wanted: object) -> str | TensorId:
    if not isinstance(wanted, (str, TensorId)):
        raise TypeError(f"{wanted!r} is not a tensor id. Pass a column's name, or a TensorId.")
    if isinstance(wanted, TensorId) and wanted.index == CONTROL:
        raise control_error(wanted.name)
    return wanted


def checked_ids(owner: str, columns: Iterable[str | TensorId]) -> tuple[str | TensorId, ...]:
    """Check the argument of a spec that takes several columns."""
    if isinstance(columns, (str, set, frozenset)) or not isinstance(columns, Iterable):
        raise TypeError(f"{owner} takes a list of columns, not {columns!r}.")
    if not (ids := tuple(map(checked_id, columns))):
        raise ValueError(f"{owner} needs at least one column.")
    return ids
