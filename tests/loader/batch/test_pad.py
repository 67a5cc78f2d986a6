"""`Pad`'s sides, lengths, types and masks, and rows of more than one dimension."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from ringfeed import Loader, Pad, read


def padded(rows, fill, length, side):
    out = np.full((len(rows), length, *rows[0].shape[1:]), fill, np.float64)
    for place, row in zip(out, rows, strict=True):
        place[slice(len(row)) if side == "right" else slice(length - len(row), None)] = row
    return out


@pytest.mark.parametrize("seed", range(60))
def test_it_pads_as_a_loop_over_the_rows_does(tmp_path, seed):
    r, rng = random.Random(seed), np.random.default_rng(seed)
    shape, stored = r.choice([(), (3,), (2, 3)]), r.choice(["uint8", "int32", "float32"])
    rows = [rng.integers(99, size=(r.randrange(12), *shape)).astype(stored) for _ in range(50)]
    kind = pa.from_numpy_dtype(np.dtype(stored))
    for size in reversed(shape):
        kind = pa.list_(kind, size)
    column = pa.array([row.tolist() if len(row) else r.choice([[], None]) for row in rows])
    pq.write_table(pa.table({"x": column.cast(pa.list_(kind))}), tmp_path / "a.parquet")
    side, multiple = r.choice(["left", "right"]), r.choice([1, 4])
    limit = r.choice([{}, {"length": 8, "truncate": True}, {"max_length": 6, "truncate": True}])
    dtype = r.choice([None, "int64", "float16", "bfloat16"])
    fill, options = -100 if dtype else 100, {"side": side, "multiple_of": multiple, **limit}
    tensors = {
        "x": Pad("x", fill=fill, dtype=dtype, **options),
        "m": Pad("x", mask=True, **options),
    }
    batches = list(Loader(read(tmp_path), 7, tensors=tensors, num_workers=0))
    assert len(batches) == 8
    for number, batch in enumerate(batches):
        kept = [
            row[: limit.get("length", limit.get("max_length"))] for row in rows[7 * number :][:7]
        ]
        length = limit.get("length", -(-max(map(len, kept)) // multiple) * multiple)
        assert batch["x"].dtype == getattr(torch, dtype or stored)
        assert batch["m"].dtype == torch.int64
        assert np.array_equal(batch["x"].double(), padded(kept, fill, length, side))
        assert np.array_equal(batch["m"], padded([np.ones(len(k)) for k in kept], 0, length, side))


def features(batch):
    return {"x": [np.full((n, 80), n, np.float32) for n in batch["frames"].to_pylist()]}


@pytest.mark.parametrize("where", ["map", "transform"])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_features_are_padded_as_a_function_returns_them(tmp_path, where, wrap):
    def function(batch):
        return {"x": [wrap(row) for row in features(batch)["x"]]}

    pq.write_table(pa.table({"frames": [3, 0, 5, 5, 5, 5]}), tmp_path / "a.parquet")
    records = read(tmp_path).map_batches(function) if where == "map" else read(tmp_path)
    tensors = {"x": Pad("x", fill=-1), "mask": Pad("x", mask=True, dtype=bool)}
    transform = function if where == "transform" else None
    first, second = Loader(records, 3, transform=transform, tensors=tensors, num_workers=0)
    due = padded([np.full((n, 80), n) for n in (3, 0, 5)], -1, 5, "right")
    assert first["x"].dtype == torch.float32 and np.array_equal(first["x"], due)
    assert first["mask"].sum(1).tolist() == [3, 0, 5]
    assert second["x"].shape == (3, 5, 80) and second["mask"].all()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[1, 2, 3]], {"fill": 0, "max_length": 2}, "max_length=2"),
        ([[1, 300]], {"fill": 0, "dtype": "uint8"}, "holds 300"),
        ([[[1, 2]], [[3]]], {"fill": 0}, "first dimension"),
        ([[1]], {"fill": 0, "length": 2, "max_length": 2}, "only one"),
        ([[1]], {"fill": 0, "length": 6, "multiple_of": 4}, "no multiple"),
        ([[1]], {"fill": 0, "side": "both"}, "'left' or 'right'"),
        ([[1]], {}, "needs fill="),
    ],
)
def test_what_cannot_be_padded_says_why(tmp_path, rows, options, message):
    pq.write_table(pa.table({"x": rows}), tmp_path / "a.parquet")
    with pytest.raises((TypeError, ValueError), match=message):
        list(Loader(read(tmp_path), 2, tensors={"x": Pad("x", **options)}, num_workers=0))
