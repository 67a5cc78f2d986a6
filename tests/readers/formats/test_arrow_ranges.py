"""Arrow and .npy splits under the choices of `Splitting`, on a disk and on a store."""

import os
import pickle
import resource
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import fs

import ringfeed
from helpers.columnar_files import encode, mixed_table, rows_of
from ringfeed_readers.errors import ReadError, Unavailable, skipping
from ringfeed_readers.formats import npy
from ringfeed_readers.formats.arrow import ranges as arrow_ranges
from ringfeed_readers.io.file import File
from ringfeed_readers.io.stores import _Object
from ringfeed_readers.reader import Splitting
from ringfeed_readers.scan import open_scan

NEW = Splitting(cuts_unlisted=True, same_everywhere=True)
KINDS = ["file", "zstd", "stream", "zstd stream"]


def scans(folder, splitting=NEW, **options):
    """The folder on a disk, and on a store."""
    store = fs.SubTreeFileSystem(str(folder.parent), fs.LocalFileSystem())
    found = open_scan(folder, **options), open_scan(folder.name, filesystem=store, **options)
    return [scan.with_splitting(splitting) for scan in found]


def ranges(scan, parts=5, chunk_bytes=3000):
    rng = np.random.default_rng(0)
    for split in scan.reader.splits():
        cuts = sorted(rng.integers(split.start, split.stop + 1, parts - 1).tolist())
        for start, stop in pairwise([split.start, *(cuts if split.divisible else []), split.stop]):
            yield replace(split, start=start, stop=stop, chunk_bytes=chunk_bytes)


def chunks_of(scan, **options):
    """Each chunk's rows, and the errors that were skipped. Counts are held to the rows."""
    chunks, errors = [], []
    for split in ranges(scan, **options):
        batches = []
        with skipping(scan.source.skip_errors) as skipped:
            batches.extend(scan.read(split))
        for batch in batches:
            batch.validate(full=True)
        own = [rows_of(batches)] if split.divisible else [b.to_pylist() for b in batches]
        assert scan.reader.count(split) in (None, list(map(len, own)))
        chunks += own
        errors += [(error.cause, error.offset) for error in skipped]
    return chunks, errors


def same_chunks(folder, splitting=NEW, parts=5, **options):
    disk, store = scans(folder, splitting, **options)
    facts = [
        [
            (s.start, s.stop, s.size, s.divisible, s.viewable, scan.reader.count(s))
            for s in ranges(scan, parts)
        ]
        for scan in (disk, store)
    ]
    assert facts[0] == facts[1]
    assert all(split.mapped == split.viewable for split in disk.reader.splits())
    assert not any(split.mapped for split in store.reader.splits())
    found = chunks_of(disk, parts=parts)
    assert found == chunks_of(store, parts=parts)
    return found


def flat(chunks):
    return [row for chunk in chunks for row in chunk]


def every_type(rows):
    numbers = pa.array(range(rows))
    words = pa.array([None if i % 7 == 0 else f"word {i}" * (i % 5) for i in range(rows)])
    codes = pa.array(np.arange(rows) % 2, pa.int8())
    lists = [None if i % 5 == 0 else [f"{i}" * 9, None][: i % 3] for i in range(rows)]
    columns = {
        "null": pa.nulls(rows),
        "flag": [None if i % 4 == 0 else i % 3 == 0 for i in range(rows)],
        "view": words.cast(pa.string_view()),
        "large": words.cast(pa.large_binary()),
        "deep": pa.array([[own, own] for own in lists], pa.large_list(pa.list_(pa.string_view()))),
        "map": pa.array(
            [[(f"{i}", i)] * (i % 2) for i in range(rows)], pa.map_(pa.string(), pa.int32())
        ),
        "pairs": pa.array([[f"{i}", None] for i in range(rows)], pa.list_(pa.string(), 2)),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(
            np.arange(rows * 4).reshape(-1, 2, 2)
        ),
        "decimal": numbers.cast(pa.decimal128(20)),
        "sparse": pa.UnionArray.from_sparse(codes, [numbers, words]),
        "dense": pa.UnionArray.from_dense(codes, numbers.cast(pa.int32()), [numbers, words]),
        "runs": pa.RunEndEncodedArray.from_arrays([9, rows], ["a", None]),
        "list view": pa.array(lists, pa.list_view(pa.string())),
    }
    table = mixed_table(rows)
    for name, column in columns.items():
        table = table.append_column(name, pa.array(column) if isinstance(column, list) else column)
    return table


@pytest.fixture
def in_parts(monkeypatch):
    """No record batch is small enough to be fetched whole."""
    monkeypatch.setattr(arrow_ranges, "GAP_BYTES", 0)
    monkeypatch.setattr(arrow_ranges, "_TINY_BYTES", 0)


@pytest.fixture
def requests(monkeypatch):
    """The size of each request to a store."""
    sizes, fetch = [], _Object.fetch

    def counted(*args, **options):
        data = fetch(*args, **options)
        sizes.append(len(data))
        return data

    monkeypatch.setattr(_Object, "fetch", counted)
    return sizes


@pytest.mark.parametrize("batch_rows", [37, None])
@pytest.mark.parametrize("columns", [None, ["view", "kind", "runs"]])
@pytest.mark.parametrize("limit", [1000, 10**9])
def test_a_store_gives_a_disks_ranges_of_every_type(tmp_path, in_parts, batch_rows, columns, limit):
    table = every_type(150)
    (tmp_path / "a.arrow").write_bytes(encode(table, "file", batch_rows))
    chunks, _ = same_chunks(tmp_path, parts=9, columns=columns, max_record_bytes=limit)
    assert flat(chunks) == table.select(columns or table.column_names).to_pylist()
    assert sum(map(bool, chunks)) > 5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("multiple", [1, 16])
@pytest.mark.parametrize("folder", ["", "day=3"])
def test_a_store_gives_a_disks_chunks(tmp_path, kind, multiple, folder):
    table = mixed_table(300)
    (tmp_path / folder).mkdir(exist_ok=True)
    (tmp_path / folder / "a.arrow").write_bytes(encode(table, kind, 37))
    chunks, _ = same_chunks(tmp_path, replace(NEW, row_multiple=multiple))
    keys = {"day": 3} if folder else {}
    assert flat(chunks) == [row | keys for row in table.to_pylist()]
    *others, _ = filter(None, chunks)
    assert others and all(len(chunk) % multiple == 0 for chunk in others)


@pytest.mark.parametrize("name", ["a.npy", "a.npy.gz"])
@pytest.mark.parametrize(("order", "short"), [("C", 0), ("F", 0), ("F", 10**6)])
@pytest.mark.parametrize("multiple", [1, 16])
def test_a_store_gives_a_disks_npy_chunks(tmp_path, monkeypatch, name, order, short, multiple):
    monkeypatch.setattr(npy, "_SHORT_COLUMN_BYTES", short)
    array = np.arange(900).reshape(300, 3)
    with pa.output_stream(tmp_path / name) as file:
        file.write(encode(array, order))
    chunks, _ = same_chunks(tmp_path, replace(NEW, row_multiple=multiple))
    assert [row["values"] for row in flat(chunks)] == array.tolist()
    *others, _ = filter(None, chunks)
    assert others and all(len(chunk) % multiple == 0 for chunk in others)


@pytest.mark.parametrize("seed", range(20))
def test_rounded_ranges_of_uneven_record_batches_give_each_row_once(tmp_path, seed):
    rng, start = np.random.default_rng(seed), 0
    schema = pa.schema({"x": pa.int64(), "pad": pa.binary()})
    with pa.ipc.new_file(tmp_path / "a.arrow", schema) as writer:
        for rows in rng.choice([0, 1, 5, 40, 200], 8):
            pad = [bytes(int(rng.choice([0, 3000])) // max(rows, 1))] * rows
            writer.write(pa.record_batch([np.arange(start, start + rows), pad], schema))
            start += rows
    splitting = replace(NEW, row_multiple=int(rng.choice([2, 7, 64, 1000])))
    chunks, _ = same_chunks(tmp_path, splitting, parts=15)
    assert [row["x"] for row in flat(chunks)] == list(range(start))


@pytest.mark.parametrize("kind", [*KINDS, "C", "F"])
@pytest.mark.parametrize("multiple", [1, 64])
def test_a_stores_bytes_are_fetched_about_once(tmp_path, requests, kind, multiple):
    """Each chunk is read by a process of its own, which knows nothing of the file."""
    array = np.random.default_rng(0).integers(0, 2**62, (20_000, 50))
    is_npy = kind in ("C", "F")
    data = encode(array if is_npy else {"x": array.ravel()}, kind, 5000)
    (tmp_path / f"a.{'npy' if is_npy else 'arrow'}").write_bytes(data)
    _, store = scans(tmp_path, replace(NEW, row_multiple=multiple, runs=8))
    splits = list(ranges(store, parts=8))
    requests.clear()
    rows = sum(len(b) for split in splits for b in pickle.loads(pickle.dumps(store)).read(split))
    assert rows == (len(array) if is_npy else array.size)
    assert len(data) * 0.99 < sum(requests) < len(data) * 1.3


@pytest.mark.parametrize("batch_rows", [1000, 20_000])
def test_a_shuffled_state_moves_to_a_store_whose_bytes_are_fetched_about_once(
    tmp_path, requests, batch_rows
):
    ids = np.arange(150_000)
    data = encode({"id": ids} | {f"c{n}": ids * n for n in range(19)}, "file", batch_rows)
    (tmp_path / "a.arrow").write_bytes(data)
    store = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    disk, remote = (
        ringfeed.Loader(records, 1000, shuffle=True, shuffle_buffer_bytes=16 << 20, num_workers=0)
        for records in (ringfeed.read(tmp_path), ringfeed.read("a.arrow", filesystem=store))
    )
    batches = iter(disk)
    seen = next(batches)["id"].to_pylist()
    remote.load_state_dict(disk.state_dict())
    rest = flat(batch["id"].to_pylist() for batch in remote)
    assert rest == flat(batch["id"].to_pylist() for batch in batches)
    assert sorted(seen + rest) == ids.tolist()
    assert sum(requests) < 1.3 * len(data)


def test_a_split_that_counts_rows_is_rounded_too(tmp_path):
    (tmp_path / "a.arrow").write_bytes(encode({"x": range(100)}, "file", 7))
    scan = open_scan(tmp_path).with_splitting(Splitting(row_multiple=30))
    assert scan.reader.splits()[0].viewable
    chunks, _ = chunks_of(scan, parts=20)
    assert [len(chunk) for chunk in chunks if chunk] == [30, 30, 30, 10]


@pytest.mark.parametrize("batch_rows", [100, None])
@pytest.mark.parametrize("text", [pa.string(), pa.string_view()])
def test_a_range_takes_few_requests_for_few_bytes(tmp_path, requests, batch_rows, text):
    ids = pa.array(np.arange(10**6, 10**6 + 300_000))
    words = ids.cast(pa.string())
    if text != pa.string():
        words = words.cast(text)
    table = pa.table({"id": ids, "text": words})
    (tmp_path / "a.arrow").write_bytes(encode(table, "file", batch_rows))
    _, store = scans(tmp_path)
    (split,) = store.reader.splits()
    assert len(requests) < 8
    requests.clear()
    part = replace(split, start=split.stop * 50 // 100, stop=split.stop * 51 // 100)
    rows = pa.Table.from_batches(store.read(part))
    assert rows.equals(table.slice(rows["id"][0].as_py() - 10**6, len(rows)))
    assert len(rows) == pytest.approx(3000, abs=100)
    assert len(requests) <= 4 and sum(requests) < split.stop // 50


def test_narrow_columns_of_many_record_batches_are_fetched_side_by_side(
    tmp_path, in_parts, monkeypatch
):
    table = mixed_table(400)
    (tmp_path / "a.arrow").write_bytes(encode(table, "file", 10))
    _, store = scans(tmp_path, columns=["user"])
    (split,) = store.reader.splits()
    rounds, open_random = [], File.open_random
    monkeypatch.setattr(File, "open_random", lambda *a: rounds.append(a) or open_random(*a))
    assert rows_of(store.read(split)) == table.select(["user"]).to_pylist()
    assert len(rounds) == 5  # the dictionary, the headers, two levels of offsets, and the values


def test_bad_text_costs_the_same_rows_on_a_disk_and_a_store(tmp_path, in_parts):
    data = encode({"x": [f"row {i:03}" for i in range(200)]})
    (tmp_path / "a.arrow").write_bytes(data.replace(b"row 100", b"row \xff00"))
    found = []
    for scan in scans(tmp_path, skip_errors=True):
        with skipping(True) as skipped:
            found.append([rows_of(scan.read(split)) for split in ranges(scan, 9)])
        assert len(skipped) == 1
    assert found[0] == found[1] and 100 < len(flat(found[0])) < 200


def unsampled(count):
    sampled = {i * (count - 1) // 127 for i in range(128)}
    return [number for number in range(count) if number not in sampled]


def test_many_files_are_mapped_and_odd_ones_give_each_row_or_error_once(tmp_path, monkeypatch):
    def table(number, rows=4):
        words = pa.chunked_array([pa.array([f"{number}"] * rows).dictionary_encode()])
        return pa.table({"x": np.arange(rows) + 1000 * number, "word": words})

    files = {number: (encode(table(number)), table(number)) for number in range(140)}
    odd = iter(unsampled(140))
    for kind in KINDS[1:]:
        number = next(odd)
        files[number] = encode(table(number, 90), kind, 20), table(number, 90)
    two = pa.concat_tables([table(998), table(999)])  # each with a dictionary of its own
    files[next(odd)] = encode(two, "stream") + encode(two, "stream"), pa.concat_tables([two, two])
    files[next(odd)] = encode(table(0)[:0]), table(0)[:0]
    files[next(odd)] = encode(two, "stream")[:-20], table(998)
    files[next(odd)] = encode(table(0))[:-20], table(0)[:0]
    files[next(odd)] = b"not Arrow data" * 9, table(0)[:0]
    for number, (data, _) in files.items():
        (tmp_path / f"{number:03}.arrow").write_bytes(data)
    expected = [row for _, rows in files.values() for row in rows.to_pylist()]
    for multiple in (1, 3):
        splitting = replace(NEW, row_multiple=multiple)
        chunks, errors = same_chunks(tmp_path, splitting, parts=3, skip_errors=True)
        assert flat(chunks) == expected
        assert len(errors) == 3

    opened, open_random = set(), File.open_random
    monkeypatch.setattr(File, "open_random", lambda f, *a: opened.add(f.path) or open_random(f, *a))
    scan = open_scan(tmp_path).with_splitting(NEW)
    splits = scan.reader.splits()
    assert len(opened) == 128 and all(split.mapped for split in splits)
    assert scan.reader.count(splits[0]) == [4]


def test_many_compressed_files_are_cut_into_runs(tmp_path):
    stream = unsampled(130)[0]
    for number in range(130):
        data = encode({"x": np.arange(6) + 6 * number}, KINDS[1 + (number == stream)], 2)
        (tmp_path / f"{number:03}.arrow").write_bytes(data)
    scan = open_scan(tmp_path).with_splitting(replace(NEW, run_bytes=200))
    assert len(scan.reader.splits()) > 300
    assert flat(chunks_of(scan)[0]) == [{"x": x} for x in range(780)]


def test_many_npy_files_are_mapped_and_odd_ones_still_read(tmp_path):
    arrays = np.arange(140 * 8).reshape(140, 4, 2)
    files = [encode(array, "C") for array in arrays]
    fortran, swapped, cut, garbage, *_ = unsampled(140)
    files[fortran] = encode(arrays[fortran], "F")
    files[swapped] = encode(arrays[swapped].astype(">i4"), "C")
    files[cut], files[garbage] = files[cut][:-3], b"not an array"
    for number, data in enumerate(files):
        (tmp_path / f"{number:03}.npy").write_bytes(data)
    assert all(split.mapped for split in scans(tmp_path)[0].reader.splits())
    chunks, errors = same_chunks(tmp_path, parts=2, skip_errors=True)
    expected = arrays.tolist()
    expected[cut].pop()
    expected[garbage].clear()
    assert [row["values"] for row in flat(chunks)] == flat(expected)
    assert len(errors) == 2


@pytest.mark.parametrize("suffix", ["arrow", "npy"])
def test_views_of_many_files_leave_descriptors(tmp_path, suffix):
    most = len(os.listdir("/proc/self/fd")) + 150
    for number in range(most):
        data = encode([number], "C") if suffix == "npy" else encode({"values": [number]})
        (tmp_path / f"{number:04}.{suffix}").write_bytes(data)
    scan = open_scan(tmp_path).with_splitting(NEW)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, limits[1]))
    try:
        batches = [batch for split in scan.reader.splits() for batch in scan.read(split)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert rows_of(batches) == [{"values": number} for number in range(most)]


@pytest.mark.parametrize("error", [ReadError, Unavailable])
def test_no_range_is_silent_about_a_file_that_cant_be_fetched(tmp_path, monkeypatch, error):
    for number in range(130):
        (tmp_path / f"{number:03}.arrow").write_bytes(encode({"x": range(100)}))
    _, store = scans(tmp_path)
    split = store.reader.splits()[unsampled(130)[0]]

    def fail(*_):
        raise error("a.arrow", "is gone")

    monkeypatch.setattr(_Object, "fetch", fail)
    with pytest.raises(error, match="is gone"):
        list(store.read(replace(split, start=100, stop=200)))


def long_second_row():
    text = pa.array(["a", "b" * 2000, "c"])
    codes = pa.array([0, 0, 0], pa.int8())
    return {
        "string": text,
        "view": text.cast(pa.string_view()),
        "dictionary": text.dictionary_encode(),
        "list": pa.array([[1], [2] * 200, []]),
        "nested": pa.array([{"s": ["a"]}, {"s": ["b" * 600] * 2}, None]),
        "runs": pa.RunEndEncodedArray.from_arrays([1, 2, 3], text),
        "union": pa.UnionArray.from_sparse(codes, [text]),
        "list view": pa.array([[1], [2] * 200, []], pa.list_view(pa.int64())),
    }


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("name", long_second_row())
def test_a_long_row_is_refused_or_skipped_alone(tmp_path, in_parts, kind, name):
    table = pa.table({"id": [0, 1, 2], "x": long_second_row()[name]})
    (tmp_path / "a.arrow").write_bytes(encode(table, kind))
    for scan in [
        *scans(tmp_path, max_record_bytes=1000),
        open_scan(tmp_path, max_record_bytes=1000),
    ]:
        with pytest.raises(ReadError, match=r"a record is longer than max_record_bytes \(1,000\)"):
            chunks_of(scan)
    chunks, errors = same_chunks(tmp_path, max_record_bytes=1000, skip_errors=True)
    assert flat(chunks) == table.to_pylist()[::2] and len(errors) == 1
    assert len(flat(same_chunks(tmp_path, max_record_bytes=1000, columns=["id"])[0])) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_huge_row_is_refused_before_it_is_held(tmp_path, requests, kind):
    (tmp_path / "a.arrow").write_bytes(encode({"id": [1], "x": [bytes(20 << 20)]}, kind))
    default, pool = pa.default_memory_pool(), _POOL
    pa.set_memory_pool(pool)
    try:
        for scan in scans(tmp_path, max_record_bytes=1 << 20):
            with pytest.raises(ReadError, match="max_record_bytes"):
                chunks_of(scan)
    finally:
        pa.set_memory_pool(default)
    assert pool.max_memory() < 1 << 20 and sum(requests) < 8 << 20
    assert flat(chunks_of(open_scan(tmp_path, max_record_bytes=99, columns=["id"]))[0]) == [
        {"id": 1}
    ]


_POOL = pa.proxy_memory_pool(pa.default_memory_pool())  # it must outlive its buffers


def test_rows_of_a_fixed_size_are_held_to_the_limit(tmp_path):
    for name, width in ("a", 126), ("b", 125):
        column = pa.array(np.ones((3, width)).tolist(), pa.list_(pa.float64(), width))
        (tmp_path / f"{name}.arrow").write_bytes(encode({"x": column}))
    schema = {"x": pa.large_list(pa.float64())}
    chunks, errors = same_chunks(tmp_path, max_record_bytes=1000, skip_errors=True, schema=schema)
    assert flat(chunks) == [{"x": [1] * 125}] * 3 and len(errors) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_rows_just_within_the_limit_are_read_quietly(tmp_path, kind):
    table = pa.table({"x": [bytes([i]) * (1 << 20) for i in range(18)]})
    (tmp_path / "a.arrow").write_bytes(encode(table, kind))
    for scan in scans(tmp_path, max_record_bytes=1 << 20):
        assert flat(chunks_of(scan)[0]) == table.to_pylist()


@pytest.mark.parametrize("kind", ["zstd", "zstd stream"])
def test_a_length_that_no_machine_could_hold_is_damage(tmp_path, kind):
    stated, absurd = (size.to_bytes(8, "little") for size in (40_008, 1 << 60))
    data = encode({"x": range(5001)}, kind)
    (tmp_path / "a.arrow").write_bytes(data.replace(stated, absurd))
    chunks, errors = same_chunks(tmp_path, skip_errors=True)
    assert not flat(chunks) and len(errors) == 1


def test_random_damage_on_a_store_gives_an_error_or_valid_rows(tmp_path, in_parts):
    data, rng = encode(mixed_table(12), "file", 6), np.random.default_rng(5)
    store, refused = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), 0
    for number, place in enumerate(rng.integers(0, len(data), 100)):
        damaged = bytearray(data)
        damaged[place] ^= 1 << rng.integers(8)
        (tmp_path / f"{number}.arrow").write_bytes(damaged)
        try:
            scan = open_scan(f"{number}.arrow", filesystem=store, max_record_bytes=200)
            chunks, _ = chunks_of(scan.with_splitting(NEW), parts=3)
        except ReadError:
            refused += 1
        else:
            assert len(flat(chunks)) == 12
    assert refused > 15


@pytest.mark.parametrize("kind", [*KINDS, "C", "F"])
@pytest.mark.parametrize("files", [1, 130])
def test_a_file_that_cant_be_opened_for_now_is_never_skipped(tmp_path, kind, files):
    is_npy = kind in ("C", "F")
    data = encode(np.ones((9, 2)) if is_npy else {"x": range(9)}, kind)
    for number in range(files):
        (tmp_path / f"{number:03}.{'npy' if is_npy else 'arrow'}").write_bytes(data)
    scan = open_scan(tmp_path, skip_errors=True).with_splitting(NEW)
    split = scan.reader.splits()[-1]
    scan = pickle.loads(pickle.dumps(scan))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    for attempt in scan.reader.splits, lambda: list(scan.read(split)):
        with pytest.raises(Unavailable, match="ulimit"), skipping(True):
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            try:
                attempt()
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sum(map(len, scan.read(split))) == 9


@pytest.mark.parametrize("kind", KINDS)
def test_a_failed_allocation_is_neither_skipped_nor_remembered(tmp_path, monkeypatch, kind):
    def fail(*_, **__):
        raise pa.ArrowMemoryError("malloc of size 64 failed")

    (tmp_path / "a.arrow").write_bytes(encode({"x": range(9)}, kind))
    for scan in scans(tmp_path, skip_errors=True):
        (split,) = scan.reader.splits()
        scan = pickle.loads(pickle.dumps(scan))
        with monkeypatch.context() as patch, pytest.raises(Unavailable), skipping(True):
            patch.setattr(pa.ipc, "open_stream" if "stream" in kind else "open_file", fail)
            list(scan.read(split))
        assert sum(map(len, scan.read(split))) == 9
