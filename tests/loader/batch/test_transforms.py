import numpy as np
import pyarrow as pa
import pytest
import torch

from ringfeed.batch.results import arrays_of
from ringfeed.runtime.dtypes import BFloat16


@pytest.mark.parametrize(
    ("value", "expected", "dtype"),
    [
        (np.array([1, 2], ">i4"), [1, 2], "int32"),
        (np.array([3], "datetime64[s]"), [3], "int64"),
        (np.array([1, 2], object), [1, 2], "int64"),
        (torch.ones(2, requires_grad=True), [1, 1], "float32"),
        ([torch.tensor([1]), torch.tensor([2])], [[1], [2]], "int64"),
        (pa.array([True, False]), [True, False], "bool"),
        (pa.chunked_array([[1], [2]]), [1, 2], "int64"),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), [[1, 2]], "int8"),
        ([[1, 2.5]], [[1, 2.5]], "float64"),
        ([1, 1e300], [1, 1e300], "float64"),
        ((2**64 - 1, 1), [2**64 - 1, 1], "uint64"),
        (7, 7, "int64"),
        (np.float16(2), 2, "float16"),
    ],
)
def test_numbers_become_native_arrays(value, expected, dtype):
    array = arrays_of({"k": value})["k"]
    assert (array.tolist(), array.dtype) == (expected, np.dtype(dtype))


def test_strided_arrays_are_not_copied():
    array = np.arange(6).reshape(2, 3).T
    out = arrays_of({"a": array, "t": torch.from_numpy(array)})
    assert out["a"] is array
    assert np.shares_memory(out["t"], array)


def test_bfloat16_keeps_its_bits():
    tensor = torch.tensor([1.0, -2.0], dtype=torch.bfloat16)
    for array in arrays_of({"whole": tensor, "rows": list(tensor)}).values():
        assert isinstance(array, BFloat16)
        assert array.tolist() == [0x3F80, 0xC000]


def test_strings_and_bytes_are_lists():
    out = arrays_of({"a": ["x"], "b": (b"y\0",), "c": np.array(["z"]), "d": pa.array(["w"])})
    assert out == {"a": ["x"], "b": [b"y\0"], "c": ["z"], "d": ["w"]}


def test_a_ragged_arrow_array_brings_its_offsets():
    out = arrays_of({"k": pa.array([[1, 2], [3]])})
    assert {key: a.tolist() for key, a in out.items()} == {"k": [1, 2, 3], "k:1": [0, 2, 3]}
    with pytest.raises(ValueError, match="also makes 'k:1'"):
        arrays_of({"k": pa.array([[1]]), "k:1": [0]})


@pytest.mark.parametrize(
    "value",
    [
        [1, None],
        [[1], [1, 2]],
        [2**64],
        [2**53 + 1, 0.5],
        [2**63 + 1, -1],
        np.zeros(1, "i4,i4"),
        np.array(["NaT"], "datetime64[s]"),
        np.ma.array([1], mask=[True]),
        pa.array([1, None]),
        pa.array([[1, None]]),
        torch.zeros(1, device="meta"),
        torch.zeros(1).to_sparse(),
    ],
)
def test_what_a_tensor_cannot_hold_is_an_error_naming_the_key(value):
    with pytest.raises((TypeError, ValueError), match="'bad'"):
        arrays_of({"good": [1], "bad": value})


@pytest.mark.parametrize("value", [None, "text", b"", {"a": 1}, [1, "a"], [["a"]], [{}], object()])
def test_what_is_not_meant_as_a_tensor_stays_as_it_is(value):
    assert arrays_of({"k": value})["k"] is value
