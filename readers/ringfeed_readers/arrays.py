"""The families of Arrow types, and making arrays without pyarrow's conversions."""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Indices: TypeAlias = npt.NDArray[np.int64]
Mask: TypeAlias = npt.NDArray[np.bool_]

TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
# The classes of lists whose rows may differ in length. A map is a `pa.ListType` of structs.
LIST_CLASSES = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)


def int64_array(values: Indices) -> pa.Array:
    """Wrap the numbers' buffer, because `pa.array` would make each worker import pandas."""
    data = pa.py_buffer(np.ascontiguousarray(values, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(values), [None, data])
