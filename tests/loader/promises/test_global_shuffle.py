"""`shuffle="global"`."""

import gzip
import random

import numpy as np
import pyarrow as pa
import pytest

from helpers.numbered_files import numbers_in, write_numbered
from ringfeed import Loader, ReadError, mix, read


def loader_of(records, **options):
    return Loader(records, 100, shuffle="global", shuffle_buffer_bytes=1, num_workers=0, **options)


def numbers(batches):
    return [n for batch in batches for n in numbers_in(batch)]


def write(path, table, new=pa.ipc.new_file, **options):
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=70)


@pytest.mark.parametrize("kind", ["npy", "arrow", "stream", "table", "cache"])
def test_it_is_uniform_and_exactly_once_and_its_state_fits_no_other_shuffle(tmp_path, kind):
    table = pa.table({"id": range(3000), "text": pa.array(["a", "b"] * 1500).dictionary_encode()})
    if kind in ("npy", "arrow"):
        write_numbered(tmp_path / "a", kind, "", [1000, 0, 2000], 0, 9, random.Random(0))
    elif kind == "stream":
        write(tmp_path / "a.arrow", table, pa.ipc.new_stream)
    records = read(table if kind in ("table", "cache") else tmp_path)
    records = records.cache(tmp_path) if kind == "cache" else records
    loader = loader_of(records, uneven="allow")
    first, second = numbers(loader), numbers(loader)
    assert sorted(first) == sorted(second) == list(range(3000))
    assert first != second
    assert abs(np.corrcoef(first, range(3000))[0, 1]) < 0.06
    assert len({n // 100 for n in first[:100]}) > 24
    with pytest.raises(ValueError, match="shuffle"):
        Loader(records, 100, shuffle=True, shuffle_buffer_bytes=1).load_state_dict(
            loader.state_dict()
        )


def test_files_of_several_schemas_and_partitions_give_their_usual_rows(tmp_path):
    tables = {
        "day=1": {"id": pa.array(range(90), "int8")},
        "day=2": {"x": ["a"] * 9, "id": [-1] * 9},
    }
    for folder, columns in tables.items():
        (tmp_path / folder).mkdir()
        write(tmp_path / folder / "a.arrow", pa.table(columns))
    records = read(tmp_path, columns=["id", "x", "day", "__file__", "__offset__"])
    with Loader(records, 100, shuffle="global", num_workers=1) as loader:
        (batch,) = loader
    assert (
        batch.sort_by([("day", "ascending"), ("__offset__", "ascending")]).to_pydict()
        == pa.table(records).to_pydict()
    )
    assert batch["day"].to_pylist() != sorted(batch["day"].to_pylist())


def test_arrays_of_any_dtype_and_a_mix(tmp_path):
    values = np.arange(600).reshape(100, 2, 3)
    np.save(tmp_path / "a.npy", values[:50].astype(">i2"))
    np.save(tmp_path / "b.npy", values[50:].astype("i4"))
    (batch,) = loader_of(mix([read(tmp_path)], [1]), tensors=True, steps_per_epoch=1)
    assert sorted(batch["values"].tolist()) == values.tolist()


def test_a_damaged_row_is_named_or_skipped_alone(tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.arrow", pa.table({"text": [f"{name}{n:03}" for n in range(50)]}))
    path = tmp_path / "b.arrow"
    path.write_bytes(path.read_bytes().replace(b"b007", b"b\xff07"))
    with pytest.raises(ReadError, match=r"b\.arrow"):
        list(loader_of(read(tmp_path)))
    with pytest.warns(UserWarning, match=r"Skipped .*b\.arrow"):
        assert sum(map(len, loader_of(read(tmp_path, on_error="skip")))) == 99


def test_without_random_access_the_error_names_cache(tmp_path):
    write(tmp_path / "a.arrow", pa.table({"id": range(9)}), compression="zstd")
    (tmp_path / "a.txt").write_text("a\n")
    taken = read(pa.table({"id": [1]})).filter(lambda batch: [True]).take(1)
    for records in (read(tmp_path / "a.arrow"), read(tmp_path / "a.txt"), taken):
        with pytest.raises(ValueError, match=r"\.cache\("):
            loader_of(records)
    with pytest.raises(ValueError, match="shuffle must be"):
        Loader(taken, 1, shuffle="Global")


def test_a_cache_of_class_sorted_gzip_fills_a_batch_with_classes(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(
        gzip.compress(b"".join(b"%d\n" % c * 25 for c in range(1000)))
    )
    records = read(tmp_path / "a.txt.gz").cache(tmp_path)
    loader = Loader(records, 256, shuffle="global", drop_last=True, num_workers=0)
    assert np.mean([len(batch["text"].unique()) for batch in loader]) > 220
