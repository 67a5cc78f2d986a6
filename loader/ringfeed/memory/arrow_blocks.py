"""Putting Arrow batches and arrays into blocks, and viewing them there."""

import pickle
from collections import deque
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import cloudpickle
import numpy as np
import pyarrow as pa

from ringfeed_readers.memory import Bytes

from .._gather import CArray, Gather, Layout, Rows, unpack
from ..tensors.specs import BFloat16
from .ring import ALIGNMENT, Block, Heap, Ring

# An array's dtype, shape and place in its block; or strings, which travel in the message.
Field: TypeAlias = tuple[str, tuple[int, ...], int] | list[Any]
BFLOAT16 = "bfloat16"


class Form(NamedTuple):
    """A schema, the bytes that stand for it in messages, and its layout for the gather."""

    key: bytes
    schema: pa.Schema
    layout: Layout


_recent: deque[Form] = deque(maxlen=8)


def form_of(schema: pa.Schema) -> Form:
    """Comparing schemas is far cheaper than hashing or pickling them."""
    for form in tuple(_recent):
        if form.schema.equals(schema, check_metadata=True):
            return form
    form = Form(cloudpickle.dumps(schema), schema, Layout(schema.__arrow_c_schema__()))
    _recent.appendleft(form)
    return form


@lru_cache(maxsize=32)
def form_named(key: bytes) -> Form:
    schema = pickle.loads(key)
    return Form(key, schema, Layout(schema.__arrow_c_schema__()))


def export(batch: pa.RecordBatch) -> CArray:
    """A batch as a source for the gather."""
    array = CArray()
    batch._export_to_c(array.address)
    return array


def source_in(data: Bytes) -> CArray:
    """The batch in a block, as a source for the gather."""
    return unpack(data, data.ctypes.data, len(data))


def as_batch(array: CArray, schema: pa.Schema) -> pa.RecordBatch:
    """Hand an array over to pyarrow, with no copy."""
    return pa.RecordBatch._import_from_c(array.address, schema)


def all_rows(sources: Sequence[CArray]) -> Rows:
    rows = Rows()
    for index, source in enumerate(sources):
        rows.add(index, 0, source.rows)
    return rows


def write(gather: Gather, ring: Ring | Heap) -> tuple[Block, Bytes]:
    """Carry a gather out into a new block."""
    block, data = ring.take(gather.size)
    gather.write(data)
    return block, data


def plan_copy(batches: Sequence[pa.RecordBatch], form: Form) -> Gather:
    """A gather of all the rows of some batches."""
    sources = [export(batch) for batch in batches]
    return Gather(form.layout, sources, all_rows(sources))


def joined(batches: Sequence[pa.RecordBatch], schema: pa.Schema) -> pa.RecordBatch:
    """A compact copy of some batches as one, in private memory. Any Arrow type will do."""
    return as_batch(source_in(write(plan_copy(batches, form_of(schema)), Heap())[1]), schema)


def fields_within(arrays: Mapping[str, Any], data: Bytes) -> dict[str, Field] | None:
    """Where the arrays lie in a block, if they all do."""
    base, fields = data.ctypes.data, dict[str, Field]()
    for name, array in arrays.items():
        if isinstance(array, list):
            fields[name] = array
            continue
        place = array.ctypes.data - base
        if not (array.flags.c_contiguous and 0 <= place <= len(data) - array.nbytes):
            return None
        fields[name] = _dtype_name(array), array.shape, place
    return fields


def write_arrays(arrays: Mapping[str, Any], ring: Ring | Heap) -> tuple[Block, dict[str, Field]]:
    """Copy arrays into one new block."""
    fields, size = plan_arrays(arrays)
    block, data = ring.take(size)
    fill_arrays(data, fields, arrays)
    return block, fields


def plan_arrays(
    arrays: Mapping[str, Any], first: str | None = None
) -> tuple[dict[str, Field], int]:
    """Where each array goes in a block that starts with `first`, and the block's size."""
    fields: dict[str, Field] = {}
    size = 0 if first is None else aligned(arrays[first].nbytes)
    for name, array in arrays.items():
        if isinstance(array, list):
            fields[name] = array
        else:
            fields[name] = _dtype_name(array), array.shape, 0 if name == first else size
            size += 0 if name == first else aligned(array.nbytes)
    return fields, size


def fill_arrays(data: Bytes, fields: Mapping[str, Field], arrays: Mapping[str, Any]) -> None:
    for name, array in arrays.items():
        if not isinstance(field := fields[name], list):
            np.copyto(array_in(data, field), array)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def array_in(data: Bytes, field: tuple[str, tuple[int, ...], int]) -> np.ndarray[Any, Any]:
    """A view of one array of a block. NumPy has no bfloat16, so that comes as its bits."""
    dtype, shape, place = field
    return np.ndarray(shape, "u2" if dtype == BFLOAT16 else dtype, data, place)


def _dtype_name(array: np.ndarray[Any, Any]) -> str:
    return BFLOAT16 if isinstance(array, BFloat16) else array.dtype.str
