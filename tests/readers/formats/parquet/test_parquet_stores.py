"""Row groups that come from a store in pieces, and what an open one holds."""

import errno
import tracemalloc
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem

from helpers.columnar_files import mixed_table
from ringfeed_readers.errors import Unavailable, skipping
from ringfeed_readers.formats.parquet import decoding, fetching
from ringfeed_readers.io import stores
from ringfeed_readers.reader import Splitting
from ringfeed_readers.scan import open_scan

NEW = Splitting(cuts_unlisted=True, same_everywhere=True)


class Store(LocalFileSystem):
    """A folder that is read as a store is. It logs the ranges, and answers `lasts` requests."""

    protocol, cachable = "logged", False

    def __init__(self):
        super().__init__()
        self.log, self.lasts = [], None

    def cat_file(self, path, start, end):
        if self.lasts is not None and len(self.log) >= self.lasts:
            raise TimeoutError
        self.log.append((start, end))
        return super().cat_file(path, start, end)


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(stores, "RETRY_SECONDS", ())
    return Store()


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(fetching, "_AHEAD_BYTES", 40_000)
    monkeypatch.setattr(fetching, "_SMALLEST_PIECE_BYTES", 3000)
    monkeypatch.setattr(fetching, "_BUFFER_BYTES", 2000)


def from_store(path, store, **options):
    scan = open_scan(str(path), filesystem=store, **options).with_splitting(NEW)
    assert scan.source.files[0].is_remote
    return scan


def chunks_of(scan, chunk_bytes=20_000):
    splits = [replace(split, chunk_bytes=chunk_bytes) for split in scan.reader.splits()]
    return [chunk for split in splits for chunk in scan.read(split)]


def write_mixed(path, **options):
    table = mixed_table(12_000)
    times = [datetime(2020, 1, 1) + timedelta(seconds=n) for n in range(len(table))]
    table = table.append_column("t", [times]).append_column("same", pa.repeat(1, len(table)))
    options = {"data_page_size": 2000, "use_deprecated_int96_timestamps": True, **options}
    pq.write_table(table, path, row_group_size=7000, **options)
    return path


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "compression": None}])
def test_pieces_give_a_disks_chunks_and_none_is_fetched_twice(tmp_path, store, options):
    path = write_mixed(tmp_path / "a.parquet", **options)
    scan = from_store(path, store)
    store.log.clear()
    chunks = chunks_of(scan)
    assert pa.Table.from_batches(chunks).to_pylist() == pq.read_table(path).to_pylist()
    assert chunks == chunks_of(open_scan(path).with_splitting(NEW))
    pieces = [stop - start for start, stop in store.log if stop - start <= 40_000]
    assert len(pieces) > 30 and len(set(store.log)) == len(store.log)


@pytest.mark.usefixtures("small_pieces")
def test_pyarrow_starts_over_on_pieces_where_the_kernel_declines(tmp_path, store, monkeypatch):
    values, path = np.arange(400_000), tmp_path / "a.parquet"
    pq.write_table(pa.table({"x": values}), path, data_page_size=50_000, use_dictionary=False)
    calls, decompress = count(), decoding.decompress
    monkeypatch.setattr(
        decoding, "decompress", lambda *page: decompress(*page) if next(calls) < 50 else b""
    )
    chunks = chunks_of(from_store(path, store))
    assert next(calls) == 51
    np.testing.assert_array_equal(pa.Table.from_batches(chunks)["x"], values)


@pytest.mark.usefixtures("small_pieces")
def test_whichever_request_goes_unanswered_nothing_is_skipped(tmp_path, store):
    path = write_mixed(tmp_path / "a.parquet")

    def read_all():
        store.log.clear()
        scan = from_store(path, store, skip_errors=True)
        scan.reader.open_bytes(fetching=True)
        with skipping(enabled=True):
            chunks_of(scan)

    read_all()
    for requests in [0, 1, *range(2, len(store.log) // 2, 3)]:
        store.lasts = requests
        with pytest.raises(Unavailable, match="the store fails"):
            read_all()


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EIO, "Input/output error")])
def test_a_shortage_in_the_kernels_calls_is_never_skipped(tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    pq.write_table(pa.table({"x": range(100)}), tmp_path / "a.parquet")
    scan = open_scan(tmp_path, skip_errors=True)
    monkeypatch.setattr(decoding, "decompress", fail)
    with pytest.raises(Unavailable), skipping(enabled=True):
        chunks_of(scan)


def test_open_row_groups_share_one_read_ahead(tmp_path, store, monkeypatch):
    monkeypatch.setattr(fetching, "_AHEAD_BYTES", 4 << 20)
    values, path = np.random.default_rng(0).random(1 << 20), tmp_path / "a.parquet"
    options = {"data_page_size": 100_000, "use_dictionary": False, "compression": None}
    pq.write_table(pa.table({"x": values, "y": -values}), path, **options)
    scan = from_store(path, store)
    (split,) = scan.reader.splits()
    tracemalloc.start()  # it sees the fetched bytes, and not the decoders'
    try:
        rows = sum(len(c[0]) for c in zip(*(scan.chunks(split) for _ in range(4)), strict=True))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert rows == len(values) and peak < path.stat().st_size
    assert not fetching._open_groups


@pytest.mark.parametrize("page_bytes", [1 << 18, 1 << 24])
def test_open_bytes_follows_the_pages_and_not_where_the_file_is(
    tmp_path, store, monkeypatch, page_bytes
):
    path, rng = tmp_path / "a.parquet", np.random.default_rng(0)
    table = pa.table({"v": [rng.bytes(1000) for _ in range(24_000)]})
    options = {"data_page_size": page_bytes, "use_dictionary": False, "write_batch_size": 64}
    pq.write_table(table, path, compression="lz4", **options)
    monkeypatch.setattr(decoding, "_CODECS", {})  # so pyarrow decodes it, which holds the most
    scan = open_scan(path).with_splitting(NEW)
    (split,) = scan.reader.splits()
    before = pa.total_allocated_bytes()
    held = max(pa.total_allocated_bytes() - before for _ in scan.chunks(split))
    assert held / 3 < scan.reader.open_bytes(fetching=False) < 2 * held
    stated = from_store(path, store).reader.open_bytes(fetching=True)
    assert stated == scan.reader.open_bytes(fetching=True) < held * 2 + (3 << 20)


def test_open_bytes_under_the_first_releases_splitting_is_its_figure(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "a.parquet"
    pq.write_table(pa.table({"x": rng.random(400_000), "y": np.zeros(400_000)}), path)
    x, y = map(pq.read_metadata(path).row_group(0).column, range(2))
    on_disk = (2 << 20) + y.total_uncompressed_size + (2 << 20)
    stored = x.total_compressed_size + y.total_compressed_size
    reader = open_scan(path).reader
    assert reader.open_bytes(fetching=False) == on_disk
    assert reader.open_bytes(fetching=True) == on_disk + stored
