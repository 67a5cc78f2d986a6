import gzip
import json
import random
import struct

import numpy as np
import pyarrow as pa
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

from ringfeed import Loader, Pad, ReadError, read


def write(path, ids, dtype="uint16", header=b""):
    path.write_bytes(header + np.asarray(ids, dtype).tobytes())
    return path


def rows_of(batches):
    return [row for batch in batches for row in batch["input_ids"].to_pylist()]


@pytest.mark.parametrize("seed", range(24))
def test_rows_are_each_files_whole_windows(tmp_path, seed):
    r = random.Random(seed)
    dtype, length = (
        r.choice(["uint8", "uint16", ">u2", "int32", "uint32", "uint64"]),
        r.randint(1, 40),
    )
    overlap, offset, is_npy = r.randrange(length), r.choice([0, 3, 1024]), r.random() < 0.3
    due, least, most = [], np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
    files, longest = r.choice([(1, 300), (4, 300), (130, length + 3)])
    for number in range(files):
        ids = [
            r.randint(least, most)
            for _ in range(r.choice([0, length - 1, length, r.randrange(longest)]))
        ]
        if is_npy:
            np.save(tmp_path / f"{number:03}.npy", np.array(ids, dtype))
        else:
            write(tmp_path / f"{number:03}.bin", ids, dtype, bytes(offset))
        due += [ids[at : at + length] for at in range(0, len(ids) - length + 1, length - overlap)]
    options = {} if is_npy else {"dtype": dtype, "offset": offset}
    options |= {"filesystem": r.choice([None, LocalFileSystem()]), "drop_short": True}
    records = read(tmp_path, "tokens", length=length, overlap=overlap, **options)
    assert records.schema == pa.schema({"input_ids": pa.list_(pa.int64(), length)})
    assert records.count() == len(due)
    assert rows_of(Loader(records, 7, num_workers=0)) == due
    shuffled = rows_of(Loader(records, 7, shuffle=True, num_workers=0))
    assert sorted(shuffled) == sorted(due)
    tensors = r.choice([True, {"input_ids": Pad("input_ids", fill=0)}])
    for shuffle, rows in ((False, due), (True, shuffled)):
        loader = Loader(records, 7, shuffle=shuffle, tensors=tensors, num_workers=0)
        assert [row for batch in loader for row in batch["input_ids"].tolist()] == rows


def test_the_shuffle_is_global(tmp_path):
    for number in range(4):
        write(tmp_path / f"{number}.bin", range(number * 10_000, (number + 1) * 10_000))
    records = read(tmp_path, "tokens", dtype="uint16", length=10)
    loader = Loader(records, 50, num_workers=0, shuffle=True, tensors=True)
    assert len(loader) == 80
    ids = torch.cat([batch["input_ids"] for batch in loader])
    assert ids.dtype == torch.int64
    order = (ids[:, 0] // 10).tolist()
    assert sorted(order) == list(range(4000))
    assert np.abs(np.diff(order)).mean() == pytest.approx(4000 / 3, rel=0.05)


@pytest.mark.parametrize("kind", [pa.int32(), pa.list_(pa.int32(), 2), pa.list_(pa.int32())])
def test_schema_narrows_the_ids_but_changes_none(tmp_path, kind):
    path = write(tmp_path / "a.bin", [1, 70_000, 3, 2**31], "uint32")
    options = {"length": 2, "schema": {"input_ids": kind}}
    with pytest.raises(
        ReadError, match=r"a.bin: holds the id 2147483648, which does not fit int32"
    ):
        read(path, "tokens", dtype=torch.uint32, **options).head()
    write(path, [1, 70_000], "uint32")
    (column,) = read(path, "tokens", dtype=pa.uint32(), **options).head().columns
    assert column.type.value_type == pa.int32() and column.to_pylist() == [[1, 70_000]]


def test_a_headerless_file_may_be_named_npy(tmp_path):
    path = write(tmp_path / "part-0.npy", [1, 2, 3])
    assert rows_of([read(path, "tokens", dtype="uint16", length=3).head()]) == [[1, 2, 3]]


def test_what_would_be_misread_as_ids_is_refused(tmp_path):
    llm_c = struct.pack("<3i", 20240520, 1, 4).ljust(1024, b"\0")
    np.save(tmp_path / "matrix.npy", np.zeros((2, 2), "uint16"))
    np.save(tmp_path / "wide.npy", np.zeros(4, "uint32"))
    np.save(cut := tmp_path / "cut.npy", np.zeros(4, "uint16"))
    cut.write_bytes(cut.read_bytes()[:-2])
    (tmp_path / "a.bin.gz").write_bytes(gzip.compress(bytes(8)))
    for path, message in [
        (write(tmp_path / "odd.bin", [1], header=b"x"), "no whole number of uint16"),
        (write(tmp_path / "llm.bin", [1, 2, 3, 4], header=llm_c), "offset=1024"),
        (write(tmp_path / "a.idx", [1], header=b"MMIDIDX\0\0\0"), "Megatron"),
        (tmp_path / "matrix.npy", 'format="npy"'),
        (tmp_path / "wide.npy", "holds uint32"),
        (cut, "Copy it again"),
        (tmp_path / "a.bin.gz", "is compressed"),
        (tmp_path / "[ao]*", "end differently"),
    ]:
        with pytest.raises((ReadError, ValueError), match=message):
            read(path, "tokens", dtype="uint16", length=2)
    assert read(tmp_path / "llm.bin", "tokens", dtype="uint16", length=2, offset=1024).count() == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "uint16"}, "needs length="),
        ({"length": 2}, 'dtype="uint16"'),
        ({"length": 2, "dtype": "float32"}, "integer type"),
        ({"length": 0, "dtype": "uint16"}, "at least 1"),
        ({"length": 2, "dtype": "uint16", "overlap": 2}, "overlap must be under"),
    ],
)
def test_wrong_options_say_what_is_needed(tmp_path, options, message):
    with pytest.raises((ReadError, ValueError), match=message):
        read(write(tmp_path / "a.bin", [1, 2]), "tokens", **options)


def test_a_replaced_file_or_other_options_are_noticed(tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.bin", range(100))
    loader = Loader(read(tmp_path, "tokens", dtype="uint16", length=5), 4, num_workers=0)
    other = Loader(read(tmp_path, "tokens", dtype="int16", length=5), 4)
    with pytest.raises(ValueError, match="options"):
        other.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert len(list(loader)) == 10
    write(tmp_path / ".new", range(100, 200)).replace(tmp_path / "b.bin")
    with pytest.raises(ReadError, match=r"b\.bin"):
        list(loader)


@pytest.mark.parametrize("filesystem", [None, LocalFileSystem()])
def test_a_dtype_must_agree_with_a_header_or_an_index(tmp_path, filesystem):
    ids = [128_000, 9906, 1917, 128_001]
    header = struct.pack("<3i", 20240801, 7, len(ids)).ljust(1024, b"\0")
    write(tmp_path / "llm.bin", ids, "uint32", header)
    write(tmp_path / "megatron.bin", ids, "int32")
    (tmp_path / "megatron.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, 4, 1))
    for name, offset, dtype in [("llm.bin", 1024, "uint32"), ("megatron.bin", 0, "int32")]:
        options = {"length": 4, "offset": offset, "filesystem": filesystem}
        with pytest.raises(ReadError, match=f'Pass dtype="{dtype}"'):
            read(tmp_path / name, "tokens", dtype="uint16", **options)
        for agreeing in ("int32", "uint32"):
            assert rows_of([read(tmp_path / name, "tokens", dtype=agreeing, **options).head()]) == [
                ids
            ]


def test_ids_that_fill_no_window_are_counted_and_many_short_files_are_refused(tmp_path):
    write(tmp_path / "long.bin", range(1005))
    write(tmp_path / "short.bin", range(9))
    options = {"dtype": "uint16", "length": 11, "overlap": 1}
    assert Loader(read(tmp_path, "tokens", **options), 7).stats().tail_ids == 4 + 9
    write(tmp_path / "shorter.bin", range(8))
    with pytest.raises(ReadError, match=r"short\.bin: has 9 ids.*2%.*drop_short=True"):
        read(tmp_path, "tokens", on_error="skip", **options)
    loader = Loader(read(tmp_path, "tokens", drop_short=True, **options), 7, num_workers=0)
    assert rows_of(loader) == [list(range(at, at + 11)) for at in range(0, 1000, 10)]
    assert loader.stats().tail_ids == 4 + 9 + 8
