import gzip
import io
import os
import random
import threading
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from numpy.lib import format as npy_format

import ringfeed
from ringfeed_readers.errors import ReadError, skipping
from ringfeed_readers.formats import common
from ringfeed_readers.io.file import File
from ringfeed_readers.scan import open_scan

DTYPES = ["?", "i1", "u1", "<i2", ">u2", ">i4", "<u4", "<i8", ">u8", "<f2", ">f4", "<f4", ">f8"]


def saved(array, version=None):
    file = io.BytesIO()
    npy_format.write_array(file, array, version)
    return file.getvalue()


def write(path, data):
    data = data if isinstance(data, bytes) else saved(data)
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
    return path


def header_only(shape):
    file = io.BytesIO()
    fields = {"descr": "<i8", "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(file, fields)
    return file.getvalue()


def read(path, seed=0, skip=False, **options):
    """The values under random cuts and chunk sizes, and the errors that were skipped."""
    rng, scan = random.Random(seed), open_scan(path, skip_errors=skip, **options)
    batches, errors = [], []
    for whole in scan.reader.splits():
        inside = range(1, whole.stop) if whole.divisible else []
        cuts = [0, *sorted(rng.sample(inside, min(7, len(inside)))), whole.stop]
        for start, stop in pairwise(cuts):
            split = replace(whole, start=start, stop=stop, chunk_bytes=rng.randrange(1, 300))
            own = []
            with skipping(skip) as skipped:
                own.extend(scan.read(split))
            assert scan.reader.count(split) in (None, [sum(map(len, own))])
            batches += own
            errors += skipped
    table = pa.Table.from_batches(batches, scan.schema)
    table.validate(full=True)
    return (table["values"].to_pylist(), errors) if skip else table["values"].combine_chunks()


def assert_same(column, array):
    if array.ndim > 1:
        assert tuple(column.type.shape) == array.shape[1:]
        column = column.storage.flatten()
    values = column.to_numpy(zero_copy_only=False)
    assert values.dtype == array.dtype.newbyteorder("=")
    assert values.tobytes() == array.astype(values.dtype).tobytes()


@pytest.mark.parametrize("name", ["a.npy", "a.npy.gz"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_arrays_match_numpy_wherever_they_are_cut(tmp_path, dtype, name):
    rng = np.random.default_rng(DTYPES.index(dtype))
    for seed in range(8):
        shape = (rng.integers(0, 60), *rng.integers(1, 5, seed % 4))
        array = rng.integers(0, 2 if dtype == "?" else 2**15, shape).astype(dtype)
        array = np.asfortranarray(array) if seed >= 4 else array
        path = write(tmp_path / f"{seed}{name}", saved(array, (1 + seed % 3, 0)))
        assert_same(read(path, seed), array)


def test_strings_times_and_records(tmp_path):
    arrays = [
        np.array(["é😀", "", "a\0b"], ">U4"),
        np.array([b"a\0b", b"\xff"]),
        np.array(["2020-02-29T12:00", "NaT"], ">M8[us]"),
        np.array(["2020-02-29"], "M8[D]"),
        np.array([5, -5], "m8[s]"),
    ]
    for array in arrays:
        assert read(write(tmp_path / "a.npy", array)).to_pylist() == array.tolist()
    records = np.array(
        [(1, [2, 3], "x"), (4, [5, 6], "")], [("名", "u1"), ("b", ">f4", 2), ("c", "U1")]
    )
    assert read(write(tmp_path / "b.npy", saved(records, (3, 0)))).to_pylist() == [
        {"名": 1, "b": [2, 3], "c": "x"},
        {"名": 4, "b": [5, 6], "c": ""},
    ]


@pytest.mark.parametrize("shape", [(2,), (2, 3), (2, 3, 2)])
def test_shards_of_differing_dtype_get_one_type(tmp_path, shape):
    small, half = np.full(shape, 7, "i4"), np.full(shape, 0.5, "f4")
    write(tmp_path / "0.npy", small)
    write(tmp_path / "1.npy.gz", half)
    write(tmp_path / "2.npy.gz", b"")
    write(tmp_path / "3.npy", b"")
    assert_same(read(tmp_path), np.concatenate([small, half]))


def test_shards_of_differing_shape(tmp_path):
    write(tmp_path / "0.npy", np.array([[1, 2]], "i2"))
    write(tmp_path / "1.npy", np.array([[3, 4, 5]], "i4"))
    assert read(tmp_path).to_pylist() == [[1, 2], [3, 4, 5]]
    write(tmp_path / "0.npy", np.zeros((1, 2, 3)))
    write(tmp_path / "1.npy", np.zeros((1, 3, 2)))
    with pytest.raises(ReadError, match=r"1\.npy: a row has shape \(3, 2\) here, and \(2, 3\)"):
        read(tmp_path)


def test_a_type_that_is_asked_for_never_changes_a_value(tmp_path):
    schema = {"values": pa.fixed_shape_tensor(pa.uint8(), [2])}
    path = write(tmp_path / "a.npy", np.array([[1, 255]]))
    assert_same(read(path, schema=schema), np.array([[1, 255]], "u1"))
    with pytest.raises(ReadError, match="256"):
        read(write(tmp_path / "b.npy", np.array([[1, 256]])), schema=schema)


@pytest.mark.parametrize("name", ["a.npy", "a.npy.gz"])
def test_a_cut_file_gives_its_whole_rows_and_one_error(tmp_path, name):
    array = np.arange(40).reshape(20, 2)
    for size in (128, 129, 128 + 16 * 7, 128 + 16 * 20 - 1):
        rows, (error,) = read(write(tmp_path / name, saved(array)[:size]), skip=True)
        assert rows == array[: (size - 128) // 16].tolist()
        assert f"offset {size}: the file ends early" in str(error)
    rows, errors = read(write(tmp_path / name, saved(np.asfortranarray(array))[:-8]), skip=True)
    assert (rows, len(errors)) == ([], 1)
    rows, (error,) = read(write(tmp_path / name, saved(array) * 2), skip=True)
    assert rows == array.tolist()
    assert "data follows the array" in str(error)


class Unpickled:
    def __reduce__(self):
        return pytest.fail, ("the array was unpickled",)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.array(1.5), "0-d"),
        (np.array([Unpickled()]), "never unpickled"),
        (np.zeros(1, [("a", "O")]), "never unpickled"),
        (np.zeros(2, "c8"), "complex64"),
        (header_only((2**60, 0)), "is empty"),
        (header_only((1, 2**59)), "max_record_bytes"),
        (header_only((2**62,)), "ends early"),
        (header_only((-1,)), "impossible"),
        (header_only((1,))[:40], "ends inside its header"),
        (header_only((1,)).replace(b"}", b"("), "header can't be read"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "header is longer"),
        (b"PK\x03\x04" + bytes(30), "npz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("name", ["a.npy", "a.npy.gz"])
def test_refusals(tmp_path, name, data, message):
    with pytest.raises(ReadError, match=message):
        read(write(tmp_path / name, data))


def test_a_streamed_fortran_array_is_bounded(tmp_path):
    array = np.zeros((50, 2), order="F")
    assert len(read(write(tmp_path / "a.npy", array), max_record_bytes=16)) == 50
    with pytest.raises(ReadError, match="ascontiguousarray"):
        read(write(tmp_path / "a.npy.gz", array), max_record_bytes=799)


def test_only_arrow_layout_is_mapped_and_writes_never_reach_the_file(tmp_path):
    array = np.arange(6).reshape(3, 2)
    for n, each in enumerate([array, np.asfortranarray(array), array.astype(">i8")]):
        write(tmp_path / f"{n}.npy", each)
    scan = open_scan(tmp_path)
    splits = scan.reader.splits()
    assert [split.mapped for split in splits] == [True, False, False]
    one, two = (next(scan.read(splits[0]))["values"].buffers()[-1] for _ in range(2))
    assert one.address == two.address
    np.frombuffer(one, "i8")[0] = 9
    assert np.load(tmp_path / "0.npy")[0, 0] == 0


def test_many_files_are_split_unopened(tmp_path, monkeypatch):
    for n in range(130):
        write(tmp_path / f"{n:03}.npy", np.array([[n, 0], [n, 1]], order="CF"[n % 2]))
    write(tmp_path / "064x.npy", b"not an array")
    scan = open_scan(tmp_path, skip_errors=True)
    with monkeypatch.context() as patch:
        patch.setattr(File, "open", None)
        patch.setattr(File, "open_random", None)
        assert all(split.divisible for split in scan.reader.splits())
    rows, errors = read(tmp_path, skip=True)
    assert rows == [[n, i] for n in range(130) for i in range(2)]
    assert len(errors) == 1


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("limit", [100, 10**6])
def test_a_store(tmp_path, monkeypatch, order, limit):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    array = np.arange(600, dtype="i4").reshape(100, 2, 3).copy(order)
    monkeypatch.setattr(common, "FETCH_BYTES", 1600)
    memory.pipe(path := f"{tmp_path}/a.npy", saved(array))
    assert_same(read(path, filesystem=memory, max_record_bytes=limit), array)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_loader_delivers_each_row_of_unlike_files_once(tmp_path, shuffle):
    array = np.arange(6000).reshape(-1, 2, 2)
    write(tmp_path / "0.npy", array[:500])
    write(tmp_path / "1.npy", np.asfortranarray(array[500:1000]).astype("i4"))
    write(tmp_path / "2.npy.gz", array[1000:])
    records = ringfeed.read(tmp_path)
    assert records.count() == 1500
    with ringfeed.Loader(records, 64, shuffle=shuffle, num_workers=2 * shuffle) as loader:
        rows = [row for batch in loader for row in batch["values"].to_pylist()]
    assert (sorted(rows) if shuffle else rows) == array.reshape(-1, 4).tolist()


def test_a_pipe_gives_rows_before_it_ends(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    data, delivered = saved(np.arange(8)), threading.Event()

    def produce():
        with open(path, "wb", buffering=0) as pipe:
            pipe.write(data[:-27])
            delivered.wait()
            pipe.write(data[-27:])

    threading.Thread(target=produce, daemon=True).start()
    scan = open_scan(path, "npy")
    chunks = scan.chunks(replace(scan.reader.splits()[0], eager=True))
    assert next(chunks)["values"].to_pylist() == [0, 1, 2, 3]
    delivered.set()
    assert [chunk["values"].to_pylist() for chunk in chunks] == [[4, 5, 6, 7]]


def test_corpus(corpus):
    paths = sorted((corpus / "npy").glob("*.npy"))
    assert paths
    for path in paths:
        if (array := np.load(path)).ndim:
            assert_same(read(path), array)
        else:
            with pytest.raises(ReadError, match="0-d"):
                read(path)
