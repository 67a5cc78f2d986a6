import math
import random

import numpy as np
import pyarrow as pa
import pytest
import torch

from helpers.tensors import arrays_for
from ringfeed import Stack
from ringfeed.runtime.dtypes import BFloat16

NAMES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
]


def stacked(arrays, masks=(), **options):
    batch = pa.record_batch({f"c{i}": array for i, array in enumerate(arrays)})
    tensors = {"s": Stack(batch.schema.names, **options), **{m: m for m in masks}}
    return arrays_for(tensors, batch)["s"]


def random_column(rng, name, rows):
    """A sliced column in one of the forms that Stack takes."""
    skip, missing = rng.randrange(10), rng.choice([0, 0.002, 0.3])
    size = rows + skip

    def nulls():
        return np.array([rng.random() < missing for _ in range(size)], bool)

    values = np.array([rng.randrange(2 if name == "bool" else 100) for _ in range(size + 3)], name)
    array = pa.array(values, mask=np.append(nulls(), [False] * 3) & rng.choice([True, False]))
    array = array.slice(3)
    form = rng.choice(["plain", "plain", "list", "large", "fixed", "view", "dictionary"])
    empty = nulls()
    mask = pa.array(rng.choice([nulls(), empty, empty & nulls()]))
    ends = np.append(0, np.cumsum(~empty)).astype(np.int32)
    if form == "list":
        array = pa.ListArray.from_arrays(ends, array, mask=mask)
    elif form == "large":
        array = pa.LargeListArray.from_arrays(ends, array, mask=mask)
    elif form == "fixed":
        array = pa.FixedSizeListArray.from_arrays(array, 1, mask=mask)
    elif form == "view" and rng.random() < 0.3:
        array = pa.ListViewArray.from_arrays(ends[:-1], np.diff(ends), array, mask=mask)
    elif form == "dictionary" and rng.random() < 0.3:
        array = pa.DictionaryArray.from_arrays(np.arange(size)[::-1], array)
    return array.slice(skip)


def scalar(cell, fill):
    if isinstance(cell, list):
        cell = cell[0] if cell else None
    return fill if cell is None else cell


@pytest.mark.parametrize("seed", range(72))
def test_stack_matches_python(seed):
    rng, name = random.Random(seed), NAMES[seed % len(NAMES)]
    rows, mixed = rng.choice([0, 1, 63, 512, 515, 1100]), seed >= 48 and name != "bool"
    names = [rng.choice(NAMES) if mixed else name for _ in range(rng.randint(1, 11))]
    arrays = [random_column(rng, each, rows) for each in names]
    fill = True if name == "bool" else 101
    out = stacked(arrays, fill=fill, dtype=name if mixed else None)
    assert (out.dtype, out.shape) == (name, (rows, len(arrays)))
    cells = zip(*(array.to_pylist() for array in arrays), strict=True)
    assert out.tolist() == [[scalar(cell, fill) for cell in row] for row in cells]


def edges(name):
    if name == "bool":
        return [False, True]
    if name.startswith("float"):
        powers = [sign * 2.0**n for n in (7, 8, 15, 31, 32, 63, 64, 200) for sign in (1, -1)]
        values = [0.0, 1.0, -1.0, 0.5, math.inf, math.nan, *powers]
        return [v for v in values if not float(np.finfo(name).max) < abs(v) < math.inf]
    limits = np.iinfo(name)
    return [limits.min, 0, 1, 2, limits.max]


@pytest.mark.parametrize("source", NAMES)
@pytest.mark.parametrize("target", NAMES)
def test_a_dtype_holds_each_value_or_refuses_it(source, target):
    for value in edges(source):
        if target.startswith("float"):
            with np.errstate(over="ignore"):
                expected = np.array([[value]], source).astype(target)
            fits = math.isinf(value) or not np.isinf(expected).any()
        else:
            low, high = edges(target)[0], edges(target)[-1]
            fits = low <= value <= high and value == int(value)
            expected = [[int(value)]] if fits else None
        as_value = [pa.array(np.array([value], source))], None
        for arrays, fill in (as_value, ([pa.nulls(1)], value)):
            if fits:
                np.testing.assert_array_equal(stacked(arrays, fill=fill, dtype=target), expected)
            else:
                with pytest.raises(ValueError, match=f"{target} can't"):
                    stacked(arrays, fill=fill, dtype=target)


def test_sixteen_bit_floats_round_as_numpy_and_torch_do():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = np.sort(halves[np.isfinite(halves)])
    assert (stacked([halves], dtype="float64")[:, 0] == halves).all()
    ties = (halves[1:].astype(np.float64) + halves[:-1]) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9)])
    assert stacked([values], dtype=np.float16).tobytes() == values.astype(np.float16).tobytes()

    bits = np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32)
    values = np.append(bits, bits >> 15 << 15).view(np.float32)
    values = values[np.abs(values) < 3e38]
    out = stacked([values], dtype=torch.bfloat16)
    assert isinstance(out, BFloat16)
    assert out.tobytes() == torch.tensor(values).bfloat16().view(torch.int16).numpy().tobytes()


def test_what_lies_under_a_null_is_ignored():
    wide = pa.array(np.array([1, 2**40]), mask=np.array([False, True]))
    long = pa.ListArray.from_arrays([0, 1, 4], [5, 6, 7, 8], mask=pa.array([False, True]))
    assert stacked([wide, long], fill=-1, dtype="int8").tolist() == [[1, 5], [-1, -1]]


def test_a_mask_excuses_its_own_columns_null_rows_only():
    assert stacked([[1, None], [[2], None]], ["c0:2", "c1:2"]).tolist() == [[1, 2], [0, 0]]
    with pytest.raises(ValueError, match=r"'c1' has a null.*fill=.*'c1:2'"):
        stacked([[1, None], [2, None]], ["c0:2"])
    with pytest.raises(ValueError, match=r"'c0' has a list that is empty.*fill="):
        stacked([[[1], []]], ["c0:2"])


def test_a_long_list_is_found_even_where_an_empty_one_evens_the_count():
    with pytest.raises(ValueError, match="'c0' has a list of 2 values"):
        stacked([[[1]] * 600 + [[], [1, 2]] + [[1]] * 600], fill=0)
