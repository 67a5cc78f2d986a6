"""Transforms whose results NumPy builds in the ring."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed

WIDTH = 40_000


@pytest.fixture
def records(tmp_path):
    pq.write_table(pa.table({"id": np.arange(120)}), tmp_path / "a.parquet")
    return ringfeed.read(tmp_path / "a.parquet")


def test_results_are_right_however_the_transform_treats_its_arrays(records):
    kept, reused = [], []

    def transform(batch):
        ids = batch["id"].to_numpy()
        way, wide = ids[0] // 2 % 10, ids[:, None] + np.arange(WIDTH)
        if way == 1:  # one buffer, filled again later
            reused.append(reused[0] if reused else np.empty_like(wide))
            reused[0][:] = wide
            wide = reused[0]
        elif way == 2 and not kept:
            kept.append((wide, wide.copy()))
        elif way == 3:
            wide = np.zeros_like(wide) + (wide * 2) // 2
        elif way == 4:
            wide = np.ascontiguousarray(wide.T).T
        elif way == 5:
            wide = wide[:, : WIDTH * 3 // 4].copy()
        elif way == 6:
            wide = wide.copy()
            wide.resize((3, WIDTH), refcheck=False)
            wide = wide[:2]
        elif way == 7:
            spare = np.empty_like(wide)
            del spare
            wide = wide + 0
            if (child := os.fork()) == 0:
                [np.full_like(wide, -1) for _ in range(3)]
                os._exit(0)
            os.waitpid(child, 0)
        assert all((array == copy).all() for array, copy in kept)
        return {"id": ids, "wide": wide, "same": wide if way == 8 else wide[:, :2]}

    with ringfeed.Loader(records, 2, num_workers=1, transform=transform) as loader:
        batches = list(loader)
    assert len(batches) == 60
    for number, batch in enumerate(batches):
        expected = np.arange(2 * number, 2 * number + 2)[:, None] + np.arange(WIDTH)
        assert list(batch) == ["id", "wide", "same"]
        for name in ("wide", "same"):
            assert (batch[name].numpy() == expected[:, : batch[name].shape[1]]).all()
        assert batch["wide"].shape[1] == (WIDTH * 3 // 4 if number % 10 == 5 else WIDTH)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_large_result_is_delivered_where_it_was_built(records, dtype):
    def transform(batch):
        wide = np.ones((len(batch), WIDTH), dtype)
        return {"wide": wide, "address": np.array([wide.ctypes.data])}

    with ringfeed.Loader(records, 10, num_workers=1, transform=transform) as loader:
        batches = list(loader)
    # Processes map a segment at different addresses, but a page's offsets are the same.
    offsets = [(int(b["address"]) % 4096, b["wide"].data_ptr() % 4096) for b in batches[1:]]
    assert all(built == delivered for built, delivered in offsets) and len(set(offsets)) > 1
