"""The kernel for Parquet's plain numbers, held equal to pyarrow."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers.columnar_files import batches_of, read_table
from ringfeed_readers.errors import ReadError
from ringfeed_readers.formats.parquet import decoding as parquet_decoding
from ringfeed_readers.scan import open_scan

TYPES = ["int32", "uint32", "int64", "uint64", "float32", "float64"]


@pytest.fixture
def left_to_pyarrow(monkeypatch):
    """The names of the columns that pyarrow was asked for."""
    names, real = set(), parquet_decoding._Decoder.with_pyarrow

    def spy(self, leaves):
        names.update(leaf.column for leaf in leaves)
        return real(self, leaves)

    monkeypatch.setattr(parquet_decoding._Decoder, "with_pyarrow", spy)
    return names


def numbers(rng, rows, type):
    """Any bit pattern, of few or many kinds, in short or long runs, with few or many nulls."""
    kinds = 1 << rng.integers(16)
    pool = np.frombuffer(rng.bytes(kinds * np.dtype(type).itemsize), type)
    runs = rng.choice([1, 1, rng.choice([1, 9, 700])], rows)
    values = pool[rng.integers(kinds, size=rows)].repeat(runs)[:rows]
    mask = rng.random(rows) < rng.choice([0, 0, 0.001, 0.3, 1])
    return pa.array(values, mask=mask.repeat(rng.permutation(runs))[:rows])


def bits(table):
    """Floats as integers, so that every NaN equals itself and no other."""
    same_width = {pa.float32(): pa.uint32(), pa.float64(): pa.uint64()}
    columns = [column.combine_chunks() for column in table.columns]
    return table.schema, [
        c.view(same_width[c.type]) if c.type in same_width else c for c in columns
    ]


@pytest.mark.parametrize("seed", range(60))
def test_any_way_of_writing_gives_pyarrows_values(tmp_path, seed, left_to_pyarrow):
    rng, path = np.random.default_rng(seed), tmp_path / "a.parquet"
    rows = int(rng.choice([1, 7, 1025, 9_001, 40_000]))
    columns = {type: numbers(rng, rows, type) for type in TYPES}
    others = {"text": pa.array(np.arange(rows).astype(str)), "small": numbers(rng, rows, "int16")}
    others = dict(list(others.items())[: seed % 3])
    columns |= others
    fields = [
        pa.field(name, columns[name].type, bool(columns[name].null_count or rng.integers(2)))
        for name in rng.permutation(list(columns))
    ]
    pq.write_table(
        pa.table(columns, pa.schema(fields)),
        path,
        compression=rng.choice(["none", "snappy", "zstd"]),
        use_dictionary=bool(rng.integers(4)),
        dictionary_pagesize_limit=rng.choice([512, 1 << 20]),  # past it, pages turn plain
        data_page_version=rng.choice(["1.0", "2.0"]),
        data_page_size=rng.choice([100, 5000, 1 << 20]),
        write_batch_size=rng.choice([61, 1024]),
        row_group_size=rng.choice([3000, 1 << 20]),
        write_page_checksum=bool(rng.integers(2)),
    )
    scan = open_scan(path)
    table = pa.Table.from_batches(batches_of(scan, chunk_bytes=int(rng.choice([9000, 1 << 20]))))
    table.validate(full=True)
    assert bits(table) == bits(pq.read_table(path))
    assert left_to_pyarrow == set(others)


@pytest.mark.parametrize("writer", ["duckdb", "polars"])
def test_other_writers_files_are_decoded_by_the_kernel(tmp_path, writer, left_to_pyarrow):
    rng, path = np.random.default_rng(1), str(tmp_path / "a.parquet")
    table = pa.table({f"x{n}": numbers(rng, 30_000, TYPES[n % 6]) for n in range(24)})
    library = pytest.importorskip(writer)
    if writer == "duckdb":
        library.from_arrow(table).write_parquet(path)
    else:
        library.from_arrow(table).write_parquet(path, compression="zstd")
    assert bits(read_table(path)) == bits(pq.read_table(path))
    assert not left_to_pyarrow


@pytest.mark.parametrize(
    "options",
    [
        {"compression": {"b": "gzip"}},
        {"use_dictionary": False, "column_encoding": {"b": "BYTE_STREAM_SPLIT"}},
        {"use_dictionary": False, "column_encoding": {"b": "DELTA_BINARY_PACKED"}},
    ],
)
def test_a_column_stored_in_another_way_is_left_to_pyarrow(tmp_path, options, left_to_pyarrow):
    table = pa.table({name: np.arange(100) * ord(name) for name in "abc"})
    pq.write_table(table, tmp_path / "a.parquet", **options)
    assert read_table(tmp_path / "a.parquet") == table and left_to_pyarrow == {"b"}


def test_pyarrow_goes_on_from_where_the_kernel_declines(tmp_path, monkeypatch, left_to_pyarrow):
    """The third page is one that the kernel can't use, as it seems to inflate to nothing."""
    table = pa.table({"x": np.arange(900_000)})
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False, max_rows_per_page=140_000)
    pages, real = iter(range(99)), parquet_decoding._decompress
    monkeypatch.setattr(
        parquet_decoding, "_decompress", lambda *args: b"" if next(pages) == 2 else real(*args)
    )
    assert read_table(tmp_path / "a.parquet") == table and left_to_pyarrow == {"x"}


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_a_damaged_page_gives_an_error_or_what_pyarrow_reads(tmp_path, compression):
    rng, path, refused = np.random.default_rng(2), tmp_path / "a.parquet", 0
    values = rng.integers(20, size=300)
    table = pa.table({"x": pa.array(values, mask=values < 3)})
    pq.write_table(table, path, compression=compression, max_rows_per_page=100)
    data = path.read_bytes()
    for place in range(4, len(data) - pq.read_metadata(path).serialized_size - 8):
        damaged = bytearray(data)
        damaged[place] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            found = read_table(path)
        except ReadError:
            refused += 1
            continue
        assert found == table or found == pq.ParquetFile(path).read(use_threads=False), place
    assert refused > 50
