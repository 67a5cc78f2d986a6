"""Tensor ids, and finding the columns that Hugging Face and pandas leave in their files."""

import dataclasses
import itertools

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ringfeed import Loader, TensorId, read

ARRAY_2D = {
    "ARROW:extension:name": "datasets.features.features.Array2DExtensionType",
    "ARROW:extension:metadata": '[[2, 3], "int64"]',
}


@pytest.mark.parametrize(
    ("text", "name", "index"),
    [
        ("foo", "foo", 0),
        ("foo:0", "foo", 0),
        ("foo:017", "foo", 17),
        ("^foo", "foo", -1),
        ("a:b:3", "a:b", 3),
        ("^foo:1", "^foo", 1),
        ("foo:", "foo:", 0),
        (":1", ":1", 0),
        ("foo:-1", "foo:-1", 0),
        ("xyz1_17", "xyz1_17", 0),
        ("^", "", -1),
        ("foo:٣", "foo:٣", 0),
        ("foo:1\n", "foo:1\n", 0),
        ("foo:4294967296", "foo", 2**32),
    ],
)
def test_parse(text, name, index):
    assert TensorId.parse(text) == TensorId(name, index)


def test_every_short_text_parses_and_round_trips():
    for size in range(6):
        for letters in itertools.product("a^:01", repeat=size):
            parsed = TensorId.parse("".join(letters))
            assert TensorId.parse(str(parsed)) == parsed


def test_is_immutable_and_hashable():
    assert {TensorId("a"): 1}[TensorId.parse("a:0")] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        TensorId("a").index = 1


@pytest.mark.parametrize("fields", [("a", -2), ("a:1", -1), ("", 1), (1, 0), ("a", "1")])
def test_refuses_what_no_text_names(fields):
    with pytest.raises((TypeError, ValueError)):
        TensorId(*fields)


def only_batch(folder, tensors):
    (batch,) = Loader(read(folder), 9, tensors=tensors, num_workers=0)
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
