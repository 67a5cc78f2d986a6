"""Parquet columns that no step and no tensor needs aren't read, and that changes no batch."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed

ROWS = 20_000


@pytest.fixture
def paths(tmp_path):
    """A sound file, and a copy in which the named columns can't be decoded."""

    def write(*spoiled):
        ids = np.arange(ROWS)
        columns = {"id": ids, "size": ids % 7, "x": ids / 2, "text": list(map(str, ids))}
        columns["pair"] = pa.StructArray.from_arrays([ids, -ids], ["up", "down"])
        sound, damaged = tmp_path / "sound.parquet", tmp_path / "damaged.parquet"
        pq.write_table(pa.table(columns), sound, row_group_size=1000)
        data, footer = bytearray(sound.read_bytes()), pq.read_metadata(sound)
        for group in map(footer.row_group, range(footer.num_row_groups)):
            for name in spoiled:
                start = group.column(list(columns).index(name)).dictionary_page_offset
                data[start : start + 16] = b"\xff" * 16
        damaged.write_bytes(data)
        return sound, damaged

    return write


def ids_of(records, **options):
    options |= {"seed": 3, "shuffle_buffer_bytes": 100_000, "num_workers": 0}
    return [batch["id"].tolist() for batch in ringfeed.Loader(records, 100, **options)]


@pytest.mark.parametrize(
    ("options", "unread"),
    [
        ({}, ["size", "x", "text"]),
        ({"shuffle": "window"}, ["size", "x"]),
        ({"shuffle": "window", "bucket_by": "size"}, ["x"]),
    ],
)
def test_tensors_need_only_their_columns_and_keep_the_order_of_all(paths, options, unread):
    sound, damaged = map(ringfeed.read, paths(*unread))
    assert ids_of(damaged, tensors=["id", "pair.down"], **options) == ids_of(sound, **options)
    with pytest.raises(ringfeed.ReadError):
        ids_of(damaged, **options)


def test_a_first_select_needs_only_its_columns(paths):
    _, damaged = paths("x", "text")
    batches = ids_of(ringfeed.read(damaged).select({"id": "size"}), shuffle="window")
    assert sorted(n for batch in batches for n in batch) == sorted(np.arange(ROWS) % 7)


def test_a_function_sees_every_column(paths):
    def length(batch):
        return {"id": [len(text) for text in batch["text"].to_pylist()]}

    records = ringfeed.read(paths()[0])
    wanted = ids_of(records.map_batches(length), tensors=["id"])
    assert wanted[0][:11] == [1] * 10 + [2]
    assert ids_of(records, transform=length, tensors=["id"]) == wanted
