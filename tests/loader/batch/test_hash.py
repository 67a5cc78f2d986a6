import numpy as np
import pyarrow as pa
import pytest

from helpers.tensors import arrays_for
from ringfeed import Hash, Loader, Stack, read

murmurhash3_32 = pytest.importorskip("sklearn.utils").murmurhash3_32
TEXTS = [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())]
INTEGERS = ["i1", "u1", "i2", "i4", "u4", "i8", "u8"]


def expected(value, buckets):
    return murmurhash3_32("" if value is None else str(value), positive=True) % buckets


def hashed(batch, buckets):
    return arrays_for({"x": Hash(batch.schema.names, buckets)}, batch)["x"]


@pytest.mark.parametrize("seed", range(8))
def test_values_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    rows, buckets = int(rng.integers(2, 400)), [1, 1000, 2**32 - 1, 2**40][seed % 4]
    columns = [pa.nulls(rows)]
    for kind in TEXTS:
        texts = ["".join(rng.choice(list("0aé你😀 "), rng.integers(20))) for _ in range(rows)]
        columns.append(pa.array(texts, mask=rng.random(rows) < 0.2).cast(kind))
    for dtype in map(np.dtype, INTEGERS):
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, rows, dtype, endpoint=True)
        values[-1] = limits.min or limits.max
        columns.append(pa.array(values, mask=rng.random(rows) < 0.2))
    batch = pa.record_batch(columns, list(map(str, range(len(columns)))))[1:]
    wanted = [[expected(value, buckets) for value in row.values()] for row in batch.to_pylist()]
    assert hashed(batch, buckets).tolist() == wanted


def test_lists_of_one_count_as_their_value():
    batch = pa.record_batch({"a": [[b"x"], [], None, [b"y"]]})
    assert hashed(batch, 99)[:, 0].tolist() == [expected(text, 99) for text in ("x", "", "", "y")]
    with pytest.raises(ValueError, match="a list of 2"):
        hashed(pa.record_batch({"a": [[1, 2]]}), 9)
    with pytest.raises(TypeError, match="Read it as text"):
        hashed(pa.record_batch({"a": [1.5]}), 9)


def test_raw_clicks_reach_tensors(tmp_path):
    (tmp_path / "a.tsv").write_text("n\tc\n1\t00ab3456\n2\t\n")
    tensors = {"dense": Stack(["n"], fill=0, dtype="float32"), "ids": Hash(["c"], 50)}
    (batch,) = Loader(read(tmp_path), 2, tensors=tensors, num_workers=0)
    assert batch["ids"].tolist() == [[expected("00ab3456", 50)], [expected("", 50)]]
