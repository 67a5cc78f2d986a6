"""Writing arrays into a block, and transforms whose results NumPy builds in the ring."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed
from ringfeed.runtime.allocator import BlockWriter
from ringfeed.runtime.dtypes import Unwritten
from ringfeed.runtime.ring import Arena, Ring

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


@pytest.fixture
def ring():
    arena = Arena.create(1)
    yield Ring(arena, 0)
    arena.close()


@pytest.mark.parametrize(
    ("narrow", "wide", "widest_first", "is_kept"),
    [(64, 0, True, True), (0, 64, False, True), (0, 64, True, False), (56, 0, False, False)],
)
def test_a_source_block_is_kept_unless_its_arrays_overlap_or_are_out_of_order(
    ring, narrow, wide, widest_first, is_kept
):
    source, data = ring.take(128)
    arrays = {"narrow": data[narrow:][:64], "wide": data[wide:][:64].view(np.int64)}
    block, fields = BlockWriter(ring, widest_first=widest_first).write(arrays, source)
    assert (block == source) is is_kept
    assert (fields["narrow"].place, fields["wide"].place) == (
        (narrow, wide) if is_kept else (64, 0)
    )
    assert (ring.take(128)[0] == source) is not is_kept


def test_a_block_whose_writing_fails_is_freed(ring):
    with pytest.raises(ZeroDivisionError):
        BlockWriter(ring).write({"x": Unwritten("uint8", (9,), lambda out: 1 / 0)})
    assert ring.take(9)[0].start == 0
