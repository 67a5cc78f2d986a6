"""Tables and frames as sources and as results, `select`, `keep=True`, and known lengths."""

import pickle
import random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from helpers.numbered_files import write_numbered
from ringfeed import Loader, read
from ringfeed.records.records import plan_of
from ringfeed.runtime.pickling import share

ROWS = {"id": [1, 2, 3], "text": ["a", None, "c"]}


@pytest.mark.parametrize("make", [pa.table, pa.record_batch, pd.DataFrame, pl.DataFrame])
def test_a_table_or_frame_is_a_source_and_a_result(make):
    records = read(make(ROWS))
    assert pa.table(records).to_pydict() == ROWS
    assert len(Loader(records, 2)) == 2
    assert records.map_batches(lambda batch: make(batch.to_pydict())).head().to_pydict() == ROWS
    assert pickle.loads(pickle.dumps(records)).head().to_pydict() == ROWS


def test_only_a_named_index_is_a_column_and_a_series_is_still_paths(tmp_path):
    frame = pd.DataFrame(ROWS)
    assert read(frame.iloc[[2, 0]]).schema.names == ["id", "text"]
    assert read(frame.set_index("id")).schema.names == ["text", "id"]
    (path := tmp_path / "a.txt").write_text("row\n")
    for paths in (pd.Series([str(path)]), pd.Series([path]), pl.Series([str(path)])):
        assert read(paths).head().to_pydict() == {"text": ["row"]}


def test_a_table_is_copied_at_once_and_workers_map_that_copy():
    values = np.arange(200_000)
    records = read(
        pa.table({"id": values, "other": values}), columns=["id"], schema={"id": "int32"}
    )
    values[:] = 0
    shared = share(plan_of(records).sources)
    assert shared.file is None
    assert sum(len(pickled) for pickled, _ in shared.pickles) < 10_000
    with Loader(records, 50_000, shuffle=True, tensors=True, num_workers=2) as loader:
        ids = np.concatenate([batch["id"] for batch in loader])
    assert ids.dtype == np.int32
    assert np.array_equal(np.sort(ids), np.arange(200_000))


def test_empty_tables_and_another_tables_state():
    assert list(Loader(read(pa.table(ROWS)[:0]), 2, shuffle="global", num_workers=0)) == []
    state = Loader(read(pa.table(ROWS)), 2).state_dict()
    Loader(read(pa.table(ROWS)), 2).load_state_dict(state)
    with pytest.raises(ValueError, match="another loader"):
        Loader(read(pa.table(ROWS).take([2, 1, 0])), 2).load_state_dict(state)


def test_select_orders_renames_and_passes_control_columns_on():
    records = read(pa.table({**ROWS, "w": [0, 1, 1]}), columns=["id", "text", "^w"])
    assert records.select(["text", "id"]).schema.names == ["text", "id"]
    chosen = records.select({"y": "id", "z": "id"}).filter(pc.field("w") > 0)
    assert chosen.head().to_pydict() == {"y": [2, 3], "z": [2, 3]}
    assert records.select(["w"]).head().to_pydict() == {"w": [0, 1, 1]}
    with pytest.raises(ValueError, match='no column "x"'):
        records.select(["x"]).head()


def test_keep_replaces_in_place_and_adds_at_the_end():
    def doubled(batch):
        return {"new": [0.5] * len(batch), "id": pc.multiply(batch["id"], 2)}

    for schema in (None, {"new": pa.float32(), "id": pa.int8()}):
        records = read(pa.table(ROWS)).map_batches(doubled, keep=True, schema=schema, batch_size=2)
        assert records.schema.names == ["id", "text", "new"]
        assert pa.table(records).to_pydict() == {**ROWS, "id": [2, 4, 6], "new": [0.5] * 3}
    with pytest.raises(ValueError, match="a row for each of its 3, not 1"):
        read(pa.table(ROWS)).map_batches(lambda batch: {"x": [1]}, keep=True).head()


@pytest.mark.parametrize("format", ["parquet", "arrow", "npy"])
def test_a_length_needs_no_count_where_metadata_tells_it(tmp_path, format):
    write_numbered(tmp_path / "a", format, "", [70, 31], 0, 9, random.Random(0))
    records = read(tmp_path)
    assert len(Loader(records.select(records.schema.names[:1]), 10)) == 11
    assert len(Loader(records, 10, rank=1, world_size=2, num_workers=0)) == 6
    for unknown in (records.split([0.5, 0.5])[0], read(tmp_path, on_error="skip")):
        with pytest.raises(TypeError, match="count"):
            len(Loader(unknown, 10))
