"""What first appears after the sample is refused in every format, unless it would go nowhere."""

import io
import json
import tarfile

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import ringfeed
from helpers.ordinary import quietly
from helpers.remedies import advised
from ringfeed_readers import ReadError

FILES, UNSAMPLED = 256, 1


def write_tar(path, row):
    with tarfile.open(path, "w") as archive:
        for name, data in row.items():
            member = tarfile.TarInfo(f"{path.stem}.{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def write_arrow(path, row):
    table = pa.Table.from_pylist([row])
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "csv": lambda path, row: path.write_text(f"{','.join(row)}\n{str([*row.values()])[1:-1]}"),
    "jsonl": lambda path, row: path.write_text(json.dumps(row)),
    "parquet": lambda path, row: pq.write_table(pa.Table.from_pylist([row]), path),
    "arrow": write_arrow,
    "tar": write_tar,
}


def shards(folder, suffix, usual, odd):
    for number in range(FILES):
        WRITERS[suffix](folder / f"{number:03}.{suffix}", odd if number == UNSAMPLED else usual)
    return folder


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_late_column_is_read_as_its_error_says(tmp_path, suffix):
    first, late = (b"1", b"2") if suffix == "tar" else (1, 0.5)
    shards(tmp_path, suffix, {"a": first}, {"a": first, "b": late})
    (rows,) = advised(tmp_path, rf'001\.{suffix}: "b" first appears.*schema=.*columns=')
    assert [row["b"] for row in rows] == [None, late] + [None] * (FILES - 2)
    assert quietly(tmp_path, columns=["a"]) == [{"a": first}] * FILES


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_late_member_is_read_as_its_error_says(tmp_path, suffix):
    usual, odd = {"n": 1, "m": [{"a": 1}]}, {"n": 1, "m": [{"a": 1, "b": "x"}]}
    shards(tmp_path, suffix, usual, odd)
    (rows,) = advised(tmp_path, '"m.b" first appears', columns=["m"])
    assert rows[UNSAMPLED]["m"] == odd["m"]
    narrow = {"m": pa.list_(pa.struct({"a": pa.int64()}))}
    assert quietly(tmp_path, schema=narrow) == [usual] * FILES


@pytest.mark.parametrize(
    ("suffix", "odd"), [("jsonl", {"b": None}), ("parquet", {"b": None, "__index_level_0__": 7})]
)
def test_a_late_column_that_holds_nothing_is_no_loss(tmp_path, suffix, odd):
    assert quietly(shards(tmp_path, suffix, {"a": 1}, {"a": 1} | odd)) == [{"a": 1}] * FILES


def test_what_nothing_would_deliver_is_no_error(tmp_path):
    path, usual = tmp_path / "a.jsonl", {"ids": [1, 2], "n": 1, "m": {"a": 1}}
    odd = usual | {"new": 1, "m": {"b": 2}}
    path.write_text("\n".join(map(json.dumps, [usual] * 9 + [odd])))
    records = ringfeed.read(path, sample_bytes=1)

    def batches(records, **options):
        with ringfeed.Loader(records, 10, num_workers=0, **options) as loader:
            return list(loader)

    assert batches(records, tensors=["n"])[0]["n"].tolist() == [1] * 10
    assert records.filter(pc.field("n") > 0).select(["ids"]).count() == 10
    assert len(batches(records.pack("ids", 2))[0]) == 10
    for delivering, options in [
        (records, {"tensors": True}),
        (records.select(["m"]), {}),
        (records, {"tensors": ["n"], "transform": lambda batch: batch}),
        (records.map_batches(lambda batch: batch).select(["n"]), {}),
    ]:
        with pytest.raises(ReadError, match="first appears here"):
            batches(delivering, **options)
