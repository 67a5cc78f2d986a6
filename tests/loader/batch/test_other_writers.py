"""What Hugging Face and pandas leave in their files."""

import pyarrow as pa
import pyarrow.parquet as pq

import ringfeed

ARRAY_2D = {
    "ARROW:extension:name": "datasets.features.features.Array2DExtensionType",
    "ARROW:extension:metadata": '[[2, 3], "int64"]',
}


def only_batch(folder, tensors):
    (batch,) = ringfeed.Loader(ringfeed.read(folder), 9, tensors=tensors, num_workers=0)
    return {key: tensor.tolist() for key, tensor in batch.items()}


def test_an_array2d_has_its_shape_unless_its_offsets_are_asked_for(tmp_path):
    rows = [[[1, 2, 3], [4, 5, 6]], [[7, 8, 9], [0, 1, 2]]]
    field = pa.field("x", pa.list_(pa.list_(pa.int64())), metadata=ARRAY_2D)
    pq.write_table(pa.table([rows], pa.schema([field])), tmp_path / "a.parquet")
    assert only_batch(tmp_path, True) == only_batch(tmp_path, {"x": "x"}) == {"x": rows}
    flat = only_batch(tmp_path, {"x": "x", "rows": "x:1"})
    assert flat == {"x": [1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 1, 2], "rows": [0, 2, 4]}


def test_an_index_that_some_shard_lacks_is_no_tensor(tmp_path):
    pq.write_table(pa.table({"x": [1], "__index_level_0__": [7]}), tmp_path / "a.parquet")
    assert only_batch(tmp_path, True) == {"x": [1], "__index_level_0__": [7]}
    pq.write_table(pa.table({"x": [2]}), tmp_path / "b.parquet")
    assert only_batch(tmp_path, True) == {"x": [1, 2]}
