"""Splits of unlisted files, and chunks of a multiple of rows."""

import os
import pickle
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed
from helpers.columnar_files import mixed_table, rows_of
from ringfeed_readers.errors import ReadError
from ringfeed_readers.io.file import File
from ringfeed_readers.reader import Splitting
from ringfeed_readers.scan import open_scan

CUT = Splitting(cuts_unlisted=True)


def write_ids(folder, files):
    """Each of `files` is its row groups' rows. The ids count through them all."""
    first = 0
    for number, groups in enumerate(files):
        schema = pa.schema({"id": pa.int64()})
        with pq.ParquetWriter(folder / f"{number:04}.parquet", schema) as writer:
            for rows in groups:
                writer.write_table(pa.table({"id": np.arange(first, first + rows)}))
                first += rows
    return first


def ids_in(batches):
    return [id for batch in batches for id in batch["id"].to_pylist()]


def checked_chunks(scan, chunk_bytes):
    """Each split's chunks, which are as counted, and the same from any start."""
    found = []
    for split in scan.reader.splits():
        split = replace(split, chunk_bytes=chunk_bytes)
        chunks = [scan.decode(chunk, split) for chunk in scan.chunks(split)]
        assert [len(chunk) for chunk in chunks] == scan.reader.count(split)
        for first in {min(1, len(chunks)), len(chunks) // 2, len(chunks)}:
            assert [scan.decode(c, split) for c in scan.chunks(split, first)] == chunks[first:]
        found.append(chunks)
    return found


@pytest.mark.parametrize("multiple", [1, 64])
def test_unlisted_files_of_any_layout_give_each_row_once_and_in_order(tmp_path, multiple):
    rng = np.random.default_rng(multiple)
    files = [rng.choice([0, 1, 30, 64, 700], rng.integers(6)).tolist() for _ in range(200)]
    rows = write_ids(tmp_path, files)
    scan = open_scan(tmp_path).with_splitting(replace(CUT, row_multiple=multiple))
    splits = checked_chunks(scan, 2000)
    assert len(splits) > len(files)
    assert ids_in(chunk for chunks in splits for chunk in chunks) == list(range(rows))


def test_even_files_get_a_split_for_each_row_group_from_the_sample_alone(tmp_path, monkeypatch):
    write_ids(tmp_path, [[100] * 5])
    for number in range(1, 400):
        os.link(tmp_path / "0000.parquet", tmp_path / f"{number:04}.parquet")
    reader = pickle.loads(pickle.dumps(open_scan(tmp_path).with_splitting(CUT).reader))
    opened, open_random = [], File.open_random
    monkeypatch.setattr(File, "open_random", lambda file: opened.append(file) or open_random(file))
    splits = reader.splits()
    assert len(opened) == 128
    assert [reader.count(split) for split in splits] == [[100]] * 2000


def test_ranks_share_the_shuffled_row_groups_of_129_files(tmp_path):
    rows = write_ids(tmp_path, [[50] * 4] * 129)
    records, shares = ringfeed.read(tmp_path), []
    for rank in range(2):
        options = {"shuffle": True, "shuffle_buffer_bytes": 1, "rank": rank, "world_size": 2}
        with ringfeed.Loader(records, 50, num_workers=0, **options) as loader:
            shares.append(ids_in(loader))
    assert sorted(shares[0] + shares[1]) == list(range(rows))
    assert len({id // 200 for id in shares[0]} & {id // 200 for id in shares[1]}) > 90
    assert {id % 200 // 50 for id in shares[0][:2000]} == {0, 1, 2, 3}


def test_an_unlisted_files_damaged_footer_is_raised_by_any_split_and_skipped_once(tmp_path):
    write_ids(tmp_path, [[50] * 4] * 130)
    source = open_scan(tmp_path).source
    bad = Path(min(file.path for file in set(source.files) - set(source.sample_files())))
    lost = pq.read_table(bad)["id"].to_pylist()
    bad.write_bytes(bad.read_bytes()[:-4] + b"oops")
    scan = open_scan(tmp_path).with_splitting(CUT)
    own = [split for split in scan.reader.splits() if split.file.path == str(bad)]
    assert len(own) == 4
    for split in own:
        with pytest.raises(ReadError, match="its Parquet footer"):
            list(scan.read(split))
    loader = ringfeed.Loader(ringfeed.read(tmp_path, on_error="skip"), 1000, num_workers=0)
    with loader, pytest.warns(match="Skipped"):
        assert ids_in(loader) == sorted(set(range(130 * 200)) - set(lost))
        assert loader.stats().skipped == 1


@pytest.mark.parametrize("group_rows", [7, 100, 330, 2500])
@pytest.mark.parametrize("chunk_bytes", [100, 20_000])
def test_only_a_splits_last_chunk_is_no_multiple(tmp_path, group_rows, chunk_bytes):
    table = mixed_table(2550)
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=group_rows)
    scan = open_scan(tmp_path).with_splitting(Splitting(row_multiple=100))
    splits = checked_chunks(scan, chunk_bytes)
    assert rows_of(chunk for chunks in splits for chunk in chunks) == table.to_pylist()
    assert all(len(chunk) % 100 == 0 for chunks in splits for chunk in chunks[:-1])
    assert sum(len(chunks[-1]) % 100 > 0 for chunks in splits) <= 3


def test_a_map_gets_its_batch_size_from_smaller_row_groups(tmp_path):
    write_ids(tmp_path, [[250] * 13])

    def sized(batch):
        return {"id": batch["id"], "call": [len(batch)] * len(batch)}

    records = ringfeed.read(tmp_path).map_batches(sized, batch_size=1000)
    with ringfeed.Loader(records, 5000, num_workers=0) as loader:
        (batch,) = loader
    assert batch.to_pydict() == {"id": list(range(3250)), "call": [1000] * 3000 + [250] * 250}


def test_row_groups_whose_int96_values_need_other_units_share_a_chunk(tmp_path):
    times = [datetime(2020, 1, 1), datetime(9999, 1, 1), datetime(2021, 1, 1)]
    old = {"use_deprecated_int96_timestamps": True, "row_group_size": 1}
    pq.write_table(pa.table({"t": times}), tmp_path / "a.parquet", **old)
    ((chunk,),) = checked_chunks(open_scan(tmp_path).with_splitting(Splitting(row_multiple=3)), 99)
    assert chunk["t"].to_pylist() == times


def test_dictionaries_too_large_to_join_name_the_type_to_pass(tmp_path):
    schema = pa.schema({"k": pa.dictionary(pa.int8(), pa.string())})
    words = [str(number) for number in range(200)]
    with pq.ParquetWriter(tmp_path / "a.parquet", schema) as writer:
        writer.write_table(pa.table({"k": words[:100]}, schema))
        writer.write_table(pa.table({"k": words[100:]}, schema))
    joined = Splitting(row_multiple=200)
    with pytest.raises(ReadError, match=r"can't be joined.*schema="):
        checked_chunks(open_scan(tmp_path).with_splitting(joined), 1 << 20)
    scan = open_scan(tmp_path, schema={"k": pa.string()}).with_splitting(joined)
    ((chunk,),) = checked_chunks(scan, 1 << 20)
    assert chunk["k"].to_pylist() == words
