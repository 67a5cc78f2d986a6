"""Unshuffled Parquet, whose chunks span row groups and are decoded straight into the ring."""

from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed
from helpers.fake_pool import faked
from ringfeed import source
from ringfeed.batch.builders import TensorsBuilder
from ringfeed.engine import passes
from ringfeed.engine.collate import CollateTask
from ringfeed.engine.read import ReadTask
from ringfeed.runtime import blocks

ROWS = 60_000


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    words = pa.array([f"{n}" * (n % 40) for n in range(5000)])
    offsets = np.append(0, rng.integers(4, size=ROWS).cumsum())
    turns = pa.StructArray.from_arrays([words.take(rng.integers(5000, size=offsets[-1]))], ["text"])
    return pa.table(
        {
            "id": np.arange(ROWS),
            "flag": pa.array(rng.random(ROWS) < 0.5, mask=rng.random(ROWS) < 0.1),
            "turns": pa.ListArray.from_arrays(offsets, turns),
            "none": pa.nulls(ROWS),
            "kind": words.take(rng.integers(9, size=ROWS)).dictionary_encode(),
            "wide": pa.FixedSizeListArray.from_arrays(rng.random(ROWS * 64), 64),
        }
    )


@pytest.fixture(scope="module")
def path(table, tmp_path_factory):
    path = tmp_path_factory.mktemp("joined") / "a.parquet"
    pq.write_table(table, path, row_group_size=700)
    return path


@pytest.fixture(autouse=True)
def small_data_is_joined(monkeypatch):
    monkeypatch.setattr(source, "_LEAST_JOINED_BYTES", 0)


def rows(batches, table):
    return pa.Table.from_batches(list(batches)).cast(table.schema)


@pytest.mark.parametrize("workers", [0, 2])
def test_kept_batches_hold_every_row_in_order_and_resume(table, path, workers):
    with ringfeed.Loader(ringfeed.read(path), 256, num_workers=workers) as loader:
        first = list(islice(loader, 101))
        state = loader.state_dict()
        loader.load_state_dict(state)
        rest = list(loader)
        again = list(loader)
    assert rows(first + rest, table) == rows(again, table) == table


def test_only_the_batches_across_two_chunks_are_copied(table, path, monkeypatch):
    copied, write = [], blocks.write
    monkeypatch.setattr(blocks, "write", lambda *a: copied.append(a[0].size) or write(*a))
    assert rows(ringfeed.Loader(ringfeed.read(path), 256, num_workers=0), table) == table
    assert 0 < sum(copied) < table.nbytes / 8


TENSORS = {"id": "id", "wide": "wide", "known": "flag:2", "x": ringfeed.Stack(["id", "id"])}


def test_tensors_within_a_chunk_are_slices_of_it(path, monkeypatch):
    built, build = [], TensorsBuilder.build
    monkeypatch.setattr(TensorsBuilder, "build", lambda *a: built.append(1) or build(*a))
    loader = ringfeed.Loader(ringfeed.read(path), 100, tensors=TENSORS, num_workers=0)
    assert sum(1 for _ in loader) == ROWS // 100 and not built  # as its row groups have 700 rows


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("more", [{}, {"twin": "id"}, {"cut": ringfeed.Pad("wide", fill=0)}])
def test_a_tensor_that_the_loop_edits_changes_no_other(table, path, workers, more):
    records, wide = ringfeed.read(path), table["wide"].combine_chunks().flatten().to_numpy()
    with ringfeed.Loader(records, 256, tensors=TENSORS | more, num_workers=workers) as loader:
        for _ in range(2):
            edited = [{key: one.add_(one) for key, one in batch.items()} for batch in loader]
            whole = {key: np.concatenate([batch[key] for batch in edited]) for key in edited[0]}
            assert (whole["id"] == 2 * np.arange(ROWS)).all()
            assert (whole["x"] == whole["id"][:, None]).all()
            assert (whole["wide"].ravel() == 2 * wide).all()
            assert whole["known"].tolist() == table["flag"].is_valid().to_pylist()


def test_the_task_for_a_splits_last_chunk_finds_its_end(path, monkeypatch):
    with faked(monkeypatch, 0) as rig:
        loader = ringfeed.Loader(ringfeed.read(path), 256, num_workers=2)
        assert sum(map(len, loader)) == ROWS
    tasks = [task for task in rig.pool.finished if isinstance(task, ReadTask)]
    asked = [request.split for task in tasks for request in task.requests]
    assert len(asked) == len(set(asked)) > 10


@pytest.mark.parametrize("batch_size, has_tasks", [(256, False), (9000, True)])
def test_only_a_large_batch_across_chunks_takes_a_task(
    table, path, monkeypatch, batch_size, has_tasks
):
    monkeypatch.setattr(passes, "TASK_BYTES", 1 << 20)
    with faked(monkeypatch, 0) as rig:
        assert rows(ringfeed.Loader(ringfeed.read(path), batch_size, num_workers=2), table) == table
    assert any(isinstance(task, CollateTask) for task in rig.pool.finished) == has_tasks


def test_a_row_group_of_short_columns_is_one_chunk(tmp_path, monkeypatch):
    table, copied = pa.table({f"x{n}": np.arange(900) + n for n in range(100)}), []
    pq.write_table(table, tmp_path / "a.parquet")
    write = blocks.write
    monkeypatch.setattr(blocks, "write", lambda *a: copied.append(a[0].size) or write(*a))
    assert rows(ringfeed.Loader(ringfeed.read(tmp_path), 128, num_workers=0), table) == table
    assert sum(copied) < table.nbytes / 8


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd"])
def test_a_worker_gives_the_rows_of_pages_that_it_maps(tmp_path, codec):
    rng = np.random.default_rng(0)
    table = pa.table({"id": range(90), "blob": [rng.bytes(50_000 + n) for n in range(90)]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=30, compression=codec)
    with ringfeed.Loader(ringfeed.read(tmp_path), 7, num_workers=1) as loader:
        assert rows(loader, table) == table


def test_ranks_share_the_rows(path):
    options = {"world_size": 3, "uneven": "allow", "num_workers": 0}
    shares = [ringfeed.Loader(ringfeed.read(path), 256, rank=n, **options) for n in range(3)]
    ids = [np.concatenate([batch["id"] for batch in share]) for share in shares]
    assert sorted(np.concatenate(ids)) == list(range(ROWS))
    assert max(map(len, ids)) < 1.05 * ROWS / 3


def test_damage_names_its_own_row_group_and_a_skip_loses_no_other(table, path, tmp_path):
    data, at = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(41).column(0)
    data[at.dictionary_page_offset : at.dictionary_page_offset + 16] = b"\xff" * 16
    damaged = tmp_path / "a.parquet"
    damaged.write_bytes(data)
    with pytest.raises(ringfeed.ReadError, match="row group 41 "):
        list(ringfeed.Loader(ringfeed.read(damaged), 256, num_workers=0))
    with pytest.warns(UserWarning, match="row group 41 "):
        left = list(ringfeed.Loader(ringfeed.read(damaged, on_error="skip"), 256, num_workers=0))
    assert rows(left, table) == pa.concat_tables([table[: 41 * 700], table[42 * 700 :]])
