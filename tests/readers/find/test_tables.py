"""Tables and saved data sets, whose folders hold more files than are current."""

import json
import struct
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed
from helpers.advice import doubt, options_in, paths_in
from helpers.ordinary import quietly, write
from ringfeed import ReadError
from ringfeed_readers.find import tables

PART = "00000000-0000-0000-0000-000000000000.parquet"
Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


@pytest.fixture
def deltalake():
    return pytest.importorskip("deltalake")


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


def test_a_delta_table_gives_its_current_rows(root, place, deltalake):
    cities = ["São Paulo", "a/b", "50%", None]
    rows = pa.table({"id": range(8), "city": cities * 2})
    feed = {"delta.enableChangeDataFeed": "true"}
    deltalake.write_deltalake(root, rows, partition_by=["city"], configuration=feed)
    table = deltalake.DeltaTable(root)
    table.delete("id < 2")
    table.create_checkpoint()
    table.update(new_values={"id": 70}, predicate="id = 7")
    expected = by_id(pa.table(table.scan()).to_pylist())
    assert [row["id"] for row in expected] == [2, 3, 4, 5, 6, 70]
    for name in ("", "**/*.parquet"):
        assert by_id(quietly(root / name, **place)) == expected
    assert quietly(root / "city=a%2Fb", **place) == [{"id": 5, "city": "a/b"}]
    for path in root.glob("city=a%2Fb/*"):
        path.unlink()
    with pytest.raises(ReadError, match="is a current file, but does not exist"):
        ringfeed.read(root, on_error="skip", **place)


def test_a_delta_table_is_found_among_many_other_folders(root, place, deltalake):
    for number in range(70):
        (root / f"{number:02}").mkdir(parents=True)
        pq.write_table(pa.table({"id": [number]}), root / f"{number:02}" / PART)
    for id in (-1, 70):
        deltalake.write_deltalake(root / "z/table", pa.table({"id": [id]}), mode="overwrite")
    assert quietly(root, **place) == [{"id": id} for id in range(71)]


def test_a_commit_between_the_search_and_the_log_loses_no_row(root, place, deltalake, monkeypatch):
    for id in range(2):
        deltalake.write_deltalake(root, pa.table({"id": [id]}), mode="append")
    possible_tables = tables._possible_tables

    def after_a_commit(found):
        deltalake.DeltaTable(root).optimize.compact()
        return possible_tables(found)

    monkeypatch.setattr(tables, "_possible_tables", after_a_commit)
    assert by_id(quietly(root, **place)) == [{"id": 0}, {"id": 1}]


def write_delta(root, protocol, configuration, field, added):
    """A table of the ids 0 to 9, whose log follows Delta's PROTOCOL.md."""
    root.mkdir()
    pq.write_table(
        pa.table({field.get("delta.columnMapping.physicalName", "id"): range(10)}), root / PART
    )
    column = {"name": "id", "type": "long", "nullable": True, "metadata": field}
    metadata = {
        "id": "a",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": [column]}),
        "partitionColumns": [],
        "configuration": configuration,
    }
    file = {"path": PART, "partitionValues": {}, "size": (root / PART).stat().st_size}
    file |= {"modificationTime": 1, "dataChange": True, "stats": '{"numRecords": 10}'}
    actions = [{"protocol": protocol}, {"metaData": metadata}, {"add": file | added}]
    write(root, {f"_delta_log/{0:020}.json": "\n".join(map(json.dumps, actions))})


def vector_of_rows_0_and_9():
    bitmap = struct.pack("<IQIIIHHIHH", 1681511377, 1, 0, 12346, 1, 0, 1, 16, 0, 9)
    words = struct.iter_unpack(">I", bitmap)
    text = "".join(Z85[word // 85**power % 85] for (word,) in words for power in range(4, -1, -1))
    return {
        "storageType": "i",
        "pathOrInlineDv": text,
        "sizeInBytes": len(bitmap),
        "cardinality": 2,
    }


VECTORS = {"minReaderVersion": 3, "minWriterVersion": 7}
VECTORS |= dict.fromkeys(["readerFeatures", "writerFeatures"], ("deletionVectors",))
MAPPED = (
    {"minReaderVersion": 2, "minWriterVersion": 5},
    {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "1"},
    {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "col-1"},
    {},
)


@pytest.mark.parametrize(
    ("log", "words", "ids"),
    [
        (MAPPED, "column mapping", range(10)),
        (
            (VECTORS, {}, {}, {"deletionVector": vector_of_rows_0_and_9()}),
            "deletion v",
            range(1, 9),
        ),
    ],
)
def test_delta_features_that_files_cannot_honour_are_refused(
    root, place, deltalake, log, words, ids
):
    write_delta(root, *log)
    remedy = doubt(words, ringfeed.read, root, **place)
    call = remedy[remedy.index("ringfeed.read") :].rstrip(".")
    records = eval(call, {"ringfeed": ringfeed, "deltalake": deltalake, "path": root})
    assert pa.table(records).to_pydict() == {"id": list(ids)}


def test_a_delta_table_needs_the_library_and_a_sound_log(root, deltalake, monkeypatch):
    write_delta(root, VECTORS, {}, {}, {})
    assert len(quietly(root)) == 10
    write(root, {f"_delta_log/{1:020}.json": "{"})
    with pytest.raises(ReadError, match="whose log can't be read"):
        quietly(root)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ReadError, match=r"pip install .ringfeed\[delta\]"):
        quietly(root)


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/1.commit", "Hudi"),
        ("data/.hoodie_partition_metadata", "Hudi"),
    ],
)
def test_a_table_that_only_its_library_knows_is_refused(root, place, log, words):
    write(root, {log: "{}", f"data/{PART}": ""})
    pq.write_table(pa.table({"id": [1]}), root / "data" / PART)
    for name in ("", "data", "**/*.parquet"):
        assert "ringfeed.read(" in doubt(words, ringfeed.read, root / name, **place)
    assert quietly([root / "data" / PART], **place) == [{"id": 1}]


def save(folder, *shards):
    """What `datasets` writes in `save_to_disk`, which deletes no earlier shard."""
    names = [f"data-{number:05}-of-{len(shards):05}.arrow" for number in range(len(shards))]
    state = {"_data_files": [{"filename": name} for name in names]}
    write(folder, {"state.json": json.dumps(state), "dataset_info.json": "{}"})
    for name, id in zip(names, shards, strict=True):
        with pa.ipc.new_stream(folder / name, pa.schema({"id": pa.int64()})) as writer:
            writer.write_table(pa.table({"id": [id]}))


def test_a_data_set_that_was_saved_twice_gives_its_last_rows(root, place):
    save(root, 1), save(root, 2, 3)
    assert quietly(root, **place) == quietly(root / "*.arrow", **place) == [{"id": 2}, {"id": 3}]
    assert quietly(root / "data-00001*", **place) == [{"id": 3}]
    assert quietly(root / "data-00000-of-00001.arrow", **place) == [{"id": 1}]
    (root / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(ReadError, match=r"00001-of-00002\.arrow: is a current file"):
        quietly(root, **place)


def test_the_splits_of_a_dataset_dict_are_read_apart_whatever_their_names(root, place):
    save(root / "holdout", 1), save(root / "train", 2)
    assert len(quietly(root, **place)) == 2
    write(root, {"dataset_dict.json": '{"splits": ["train", "holdout"]}'})
    remedy = doubt("several parts", ringfeed.read, root, **place)
    assert quietly(paths_in(remedy), **place) == [{"id": 2}]
    assert quietly(paths_in(remedy, 1), **place) == [{"id": 1}, {"id": 2}]


def write_rows(root, format, *rows):
    """A file for each row."""
    root.mkdir()
    for number, row in enumerate(rows):
        path = root / f"{number}.{format}"
        if format == "parquet":
            pq.write_table(pa.Table.from_pylist([row]), path)
        elif format == "csv":
            path.write_text(",".join(row) + "\n" + ",".join(map(str, row.values())) + "\n")
        else:
            path.write_text(json.dumps([row], indent=1) if format == "json" else json.dumps(row))


@pytest.mark.parametrize("format", ["csv", "json", "jsonl", "parquet"])
def test_tables_with_no_column_in_common_are_not_joined_unasked(root, format):
    write_rows(root, format, {"user": 1}, {"user": 2}, {"item": 3})
    remedy = doubt(f"2.{format}: has no column in common", ringfeed.read, root)
    doubt("no column in common", ringfeed.read, root, columns=["user"])
    table = pa.Table.from_pylist(quietly(root, **options_in(remedy)))
    assert table.to_pydict() == {"user": [1, 2, None], "item": [None, None, 3]}


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])
def test_columns_may_drift_from_file_to_file(root, format):
    write_rows(root, format, {"a": 1}, {"c": 2}, {"b": 3, "c": 4}, {"a": 5, "b": 6})
    assert [row["c"] for row in quietly(root)] == [None, 2, 4, None]
