"""The kernel for Parquet's usual columns, held equal to pyarrow."""

from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers.columnar_files import batches_of, read_table
from ringfeed_readers.errors import ReadError
from ringfeed_readers.formats.parquet import decoding, reader
from ringfeed_readers.scan import open_scan

TYPES = ["int32", "uint32", "int64", "uint64", "float32", "float64", "int8", "uint16", "float16"]
TEXTS = [pa.string(), pa.large_string(), pa.binary(), pa.large_binary()]
CODECS = ["none", "snappy", "zstd", "gzip", "lz4", "brotli"]
ENCODINGS = {
    name: ["BYTE_STREAM_SPLIT" if "float" in name else "DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"]
    for name in TYPES
} | {"text": ["DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"]}


@pytest.fixture
def left_to_pyarrow(monkeypatch):
    """The names of the columns that pyarrow was asked for."""
    names, real = set(), decoding.RowGroupDecoder.with_pyarrow

    def spy(self, leaves):
        names.update(leaf.column for leaf in leaves)
        return real(self, leaves)

    monkeypatch.setattr(decoding.RowGroupDecoder, "with_pyarrow", spy)
    return names


def numbers(rng, rows, type):
    """Any bit pattern, of few or many kinds, in short or long runs, with few or many nulls."""
    kinds = 1 << rng.integers(16)
    pool = np.frombuffer(rng.bytes(kinds * np.dtype(type).itemsize), type)
    runs = rng.choice([1, 1, rng.choice([1, 9, 700])], rows)
    values = pool[rng.integers(kinds, size=rows)].repeat(runs)[:rows]
    mask = rng.random(rows) < rng.choice([0, 0, 0.001, 0.3, 1])
    return pa.array(values, mask=mask.repeat(rng.permutation(runs))[:rows])


def strings(rng, rows, type):
    text, kinds = "".join(rng.choice(list("aé😀\0"), 528)), 1 << rng.integers(8)
    pool = [text[n : n + size] for n, size in enumerate(rng.choice([0, 3, 9, 400], kinds))]
    picks = pa.array(rng.integers(len(pool), size=rows), mask=nulls(rng, rows))
    return pa.array(pool).cast(type).take(picks)


def booleans(rng, rows):
    return pa.array(rng.random(rows) < rng.choice([0.001, 0.5]), mask=nulls(rng, rows))


def decimals(rng, rows):
    digits = int(rng.choice([2, 9, 10, 18, 19, 38]))
    pool = [
        int(rng.choice([-1, 1])) * (int.from_bytes(rng.bytes(16), "big") % 10**digits)
        for _ in range(99)
    ]
    picks = pa.array(rng.integers(len(pool), size=rows), mask=nulls(rng, rows))
    return pa.array(pool, pa.decimal128(digits)).take(picks)


def times(rng, rows, type):
    return pa.array(rng.integers(-(9 * 10**15), 9 * 10**15, rows), type, mask=nulls(rng, rows))


def nulls(rng, rows):
    return rng.random(rows) < rng.choice([0, 0, 0.001, 0.3, 1])


def field_for(rng, name, array):
    return pa.field(name, array.type, bool(array.null_count or rng.integers(2)))


def nested(rng, rows, depth=0, lists=0):
    """Structs, maps and up to three levels of lists, each nullable or not."""
    kind = rng.integers(2 if depth == 4 else 7)
    if kind == 0 and rng.random() < 0.3:
        return booleans(rng, rows)
    if kind == 0:
        others = decimals(rng, rows), times(rng, rows, pa.timestamp("us", "UTC"))
        return (numbers(rng, rows, "int64"), *others)[rng.integers(3)]
    if kind == 1:
        return strings(rng, rows, rng.choice(TEXTS))
    mask = pa.array(nulls(rng, rows))
    if kind == 2 or lists == 3:
        members = [nested(rng, rows, depth + 1, lists) for _ in range(rng.integers(1, 3))]
        fields = [field_for(rng, f"m{n}", member) for n, member in enumerate(members)]
        return pa.StructArray.from_arrays(members, fields=fields, mask=mask)
    if kind == 3 and not depth:
        return pa.FixedSizeListArray.from_arrays(nested(rng, 3 * rows, depth + 1, lists + 1), 3)
    sizes = rng.integers(rng.integers(2), rng.choice([3, 20_000 // (rows + 1) + 3]), rows)
    sizes[np.array(mask)] = 0
    items = nested(rng, int(sizes.sum()), depth + 1, lists + 1)
    if kind == 6:
        offsets = pa.array(np.append(0, sizes.cumsum()), pa.int32())
        return pa.MapArray.from_arrays(offsets, np.arange(len(items)), items, mask=mask)
    array, type = (pa.ListArray, pa.list_) if kind == 4 else (pa.LargeListArray, pa.large_list)
    item = field_for(rng, "element", items)
    return array.from_arrays(np.append(0, sizes.cumsum()), items, type(item), mask=mask)


def bits(table):
    """Floats as integers, so that every NaN equals itself and no other."""
    same_width = {pa.float16(): pa.uint16(), pa.float32(): pa.uint32(), pa.float64(): pa.uint64()}
    columns = [column.combine_chunks() for column in table.columns]
    return table.schema, [
        c.view(same_width[c.type]) if c.type in same_width else c for c in columns
    ]


def chunks_alone(scan, chunk_bytes):
    """Each row group's chunks, read by the index of its pages, from the last to the first."""
    for split in scan.splits():
        index = scan.reader.chunk_index(replace(split, chunk_bytes=chunk_bytes))
        numbers = reversed(range(len(index)))
        backwards = [next(index.read(scan.reader, n, scan.schema)) for n in numbers]
        yield from (scan.decode(chunk, split) for chunk in reversed(backwards))


def chunks_in_rooms(scan, size):
    """Chunks of several row groups, in memory of which there may be too little."""
    rooms = []

    def room(_):
        rooms.append(np.full(size, 0xA5, np.uint8))
        return rooms[-1]

    scan = scan.with_splitting(replace(scan.source.splitting, joined_bytes=1 << 28))
    (split,) = scan.splits()
    chunks = list(scan.read(replace(split, chunk_bytes=2 << 20, room=room)))
    return [chunk.copy_to(pa.default_cpu_memory_manager()) for chunk in chunks]


@pytest.mark.parametrize("seed", range(30))
def test_any_way_of_writing_gives_pyarrows_values(tmp_path, monkeypatch, seed, left_to_pyarrow):
    monkeypatch.setattr(reader, "_MOST_WASTED_CHUNKS", 1 << 30)
    rng, path = np.random.default_rng(seed), tmp_path / "a.parquet"
    rows = int(rng.choice([1, 7, 1025, 4_001, 12_000]))
    columns = {type: numbers(rng, rows, type) for type in TYPES}
    columns |= {f"nested{n}": nested(rng, rows) for n in range(4)}
    columns |= {"flag": booleans(rng, rows), "none": pa.nulls(rows)}
    columns["nones"] = pa.array([[None] * (row % 3) for row in range(rows)], pa.list_(pa.null()))
    columns |= {"price": decimals(rng, rows), "time": times(rng, rows, pa.timestamp("ns"))}
    columns["key"] = decimals(rng, rows).view(pa.binary(16))
    columns["text"] = strings(rng, rows, rng.choice(TEXTS))
    others = {
        "id": pa.repeat(pa.scalar(b"abc", pa.binary(3)), rows),
        "huge": decimals(rng, rows).cast(pa.decimal256(50)),
    }
    others = dict(list(others.items())[: seed % 3])
    columns |= others
    fields = [field_for(rng, name, columns[name]) for name in rng.permutation(list(columns))]
    codec, encodings = CODECS[seed % len(CODECS)], None
    if seed % 5 < 2:
        encodings = {name: str(rng.choice(choices)) for name, choices in ENCODINGS.items()}
    pq.write_table(
        pa.table(columns, pa.schema(fields)),
        path,
        compression=codec,
        compression_level=1 if codec == "brotli" else None,
        use_dictionary=not encodings,
        column_encoding=encodings,
        store_decimal_as_integer=bool(rng.integers(2)),
        use_deprecated_int96_timestamps=not rng.integers(3),
        dictionary_pagesize_limit=rng.choice([512, 1 << 20]),  # past it, pages turn plain
        data_page_version=rng.choice(["1.0", "2.0"]),
        data_page_size=rng.choice([100, 5000, 1 << 20]),
        write_batch_size=rng.choice([61, 1024]),
        row_group_size=rng.choice([3000, 1 << 20]),
        write_page_checksum=bool(rng.integers(2)),
    )
    scan = open_scan(path)
    table = pa.Table.from_batches(
        batches_of(scan, chunk_bytes=int(rng.choice([rows * 4 + 1000, 1 << 20])))
    )
    table.validate(full=True)
    entered = pa.Table.from_batches(chunks_alone(scan, max(1, table.nbytes // 9)))
    joined = pa.Table.from_batches(chunks_in_rooms(scan, int(rng.choice([2_000, 1 << 24]))))
    assert bits(table) == bits(entered) == bits(joined) == bits(pq.read_table(path))
    assert left_to_pyarrow == set(others)


@pytest.mark.parametrize("writer", ["duckdb", "duckdb v2", "polars"])
def test_other_writers_files_are_decoded_by_the_kernel(tmp_path, writer, left_to_pyarrow):
    rng, path = np.random.default_rng(1), str(tmp_path / "a.parquet")
    table = pa.table({f"x{n}": numbers(rng, 30_000, TYPES[n % 8]) for n in range(24)})
    table = table.append_column("text", strings(rng, 30_000, pa.string()))
    table = table.append_column("flag", booleans(rng, 30_000))
    offsets = np.append(0, rng.integers(3, size=30_000).cumsum())
    items = pa.StructArray.from_arrays(
        [strings(rng, 60_000, pa.string()), numbers(rng, 60_000, "int32")], ["a", "b"]
    )
    table = table.append_column("lists", pa.ListArray.from_arrays(offsets, items))
    table = table.append_column("price", decimals(rng, 30_000))
    table = table.append_column("key", pa.array(rng.integers(1 << 40, size=30_000).astype(str)))
    library = pytest.importorskip(writer.split()[0])
    if writer != "polars":
        version = "v2" if "v2" in writer else "v1"
        library.from_arrow(table).query("t", f"copy t to '{path}' (parquet_version {version})")
    else:
        library.from_arrow(table).write_parquet(path, compression="zstd")
    entered = pa.Table.from_batches(chunks_alone(open_scan(path), 1 << 20))
    if "v2" in writer:  # pyarrow refuses the widths of its deltas
        expected = library.read_parquet(path).to_arrow_table().cast(entered.schema)
    else:
        expected = pq.read_table(path)
    assert bits(read_table(path)) == bits(entered) == bits(expected)
    assert not left_to_pyarrow


@pytest.mark.parametrize("seed", range(12))
def test_categories_keep_pyarrows_dictionaries(tmp_path, monkeypatch, seed, left_to_pyarrow):
    """Each row group has its own. A shuffle weighs them, so saved states depend on them."""
    rng, path = np.random.default_rng(seed), tmp_path / "a.parquet"
    index_type = ["int8", "uint8", "int16", "uint32"][seed % 4]

    def group():
        words = pa.array(rng.choice(120, rng.integers(1, 90), replace=False).astype(str))
        picks = pa.array(rng.integers(len(words), size=900), index_type, mask=nulls(rng, 900))
        flat = pa.DictionaryArray.from_arrays(picks, words, ordered=bool(seed % 2))
        return pa.table({"flat": flat, "lists": pa.ListArray.from_arrays(np.arange(901), flat)})

    with pq.ParquetWriter(path, group().schema, data_page_size=100, write_batch_size=99) as writer:
        for _ in range(4):
            writer.write_table(group())

    def chunks():
        return batches_of(open_scan(path), chunk_bytes=3000), chunks_in_rooms(
            open_scan(path), 1 << 20
        )

    ours = chunks()
    assert not left_to_pyarrow
    monkeypatch.setattr(decoding, "_CODECS", {})
    assert ours == chunks() and left_to_pyarrow


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_categories_in_plain_pages_are_left_to_pyarrow(tmp_path, use_dictionary, left_to_pyarrow):
    """Its writer turns to plain pages when the dictionary changes within a row group."""
    halves = [pa.array(list(letters) * 50).dictionary_encode() for letters in ("ab", "cd")]
    table = pa.table({"n": np.arange(200), "word": pa.chunked_array(halves)})
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=use_dictionary)
    assert read_table(tmp_path / "a.parquet").to_pylist() == table.to_pylist()
    assert left_to_pyarrow == {"word"}


def test_files_that_differ_only_in_how_a_column_is_stored_are_each_read_right(tmp_path):
    table = pa.table(
        {
            "x": pa.array([1, -2, None], pa.decimal128(9)),
            "t": pa.array([1, 2, 3], pa.timestamp("ns")),
        }
    )
    for number, (as_integer, as_int96) in enumerate(product([False, True], repeat=2)):
        options = {
            "store_decimal_as_integer": as_integer,
            "use_deprecated_int96_timestamps": as_int96,
        }
        pq.write_table(table, tmp_path / f"{number}.parquet", **options)
    assert read_table(tmp_path) == pa.concat_tables([table] * 4)


def test_a_page_that_snappy_cannot_shorten_needs_no_call(tmp_path, monkeypatch, left_to_pyarrow):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(decoding, "decompress", lambda *_: b"")
    for rows in (33, 2047, 2048, 8192):
        table = pa.table([rng.integers(1 << 63, size=rows)], pa.schema([("x", pa.int64(), False)]))
        pq.write_table(table, tmp_path / f"{rows}.parquet", use_dictionary=False)
        assert read_table(tmp_path / f"{rows}.parquet") == table and not left_to_pyarrow


def test_deltas_of_every_width_are_undone(tmp_path, left_to_pyarrow):
    rng, path = np.random.default_rng(0), tmp_path / "a.parquet"
    columns = {f"x{n}": rng.integers(1 << n, size=700, dtype="u8").cumsum() for n in range(65)}
    table = pa.table(columns | {f"{name} low": x.astype("u4") for name, x in columns.items()})
    pq.write_table(table, path, use_dictionary=False, column_encoding="DELTA_BINARY_PACKED")
    assert read_table(path) == table and not left_to_pyarrow


def test_pyarrow_goes_on_from_where_the_kernel_declines(tmp_path, monkeypatch, left_to_pyarrow):
    """The third page is one that the kernel can't use, as it seems to inflate to nothing."""
    table = pa.table({"x": np.arange(900_000)})
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False, max_rows_per_page=140_000)
    real = decoding.decompress

    def decompress(*arguments):
        page = real(*arguments)
        return b"" if np.int64(300_000).tobytes() in bytes(page) else page

    monkeypatch.setattr(decoding, "decompress", decompress)
    assert read_table(tmp_path / "a.parquet") == table and left_to_pyarrow == {"x"}


@pytest.mark.parametrize("rows", [300, 100_000])
@pytest.mark.parametrize("encoding", ["PLAIN", "BYTE_STREAM_SPLIT"])
def test_a_false_page_size_takes_no_memory(tmp_path, rows, encoding):
    path, pool = tmp_path / "a.parquet", pa.default_memory_pool()
    options = {"use_dictionary": False, "column_encoding": encoding, "compression": "none"}
    table = pa.table({"x": np.arange(float(rows))})
    pq.write_table(table, path, max_rows_per_page=300, data_page_version="1.0", **options)
    data = path.read_bytes()
    assert data[4:7] == b"\x15\x00\x15" and data[6:9] == data[9:12]  # its type, and its two sizes
    path.write_bytes(data[:10] + b"\x80\x80\x80\x80\x08" + data[12:200] + data[203:])  # 1 GiB
    before = pool.total_bytes_allocated()
    with pytest.raises(ReadError, match="row group 0"):
        read_table(path)
    assert pool.total_bytes_allocated() - before < 8 << 20


@pytest.mark.parametrize("cut", [[0, 1, 3], [0, 2, 3]])
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_a_string_must_be_utf8_by_itself(tmp_path, cut, use_dictionary):
    data = "aé".encode() if cut[1] == 2 else b"a\xff\xff"
    buffers = [None, pa.py_buffer(np.array(cut, np.int32)), pa.py_buffer(data)]
    table = pa.table({"x": pa.Array.from_buffers(pa.string(), 2, buffers)})
    pq.write_table(
        table, tmp_path / "a.parquet", use_dictionary=use_dictionary, write_statistics=False
    )
    with pytest.raises(ReadError, match="UTF"):
        read_table(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("compression", "is_nested"), [("none", True), ("snappy", False), ("zstd", False)]
)
def test_a_damaged_page_gives_an_error_or_what_pyarrow_reads(tmp_path, compression, is_nested):
    rng, path, refused = np.random.default_rng(2), tmp_path / "a.parquet", 0
    values = rng.integers(20, size=300)
    column = pa.array(values, mask=values < 3)
    if is_nested:
        column = pa.ListArray.from_arrays([0, 0, *range(3, 150, 7)], column.cast(pa.string()))
    table = pa.table({"x": column})
    pq.write_table(table, path, compression=compression, max_rows_per_page=100)
    data = path.read_bytes()
    step = 1 if compression == "none" else 2  # Most compressed bytes test only the codec.
    for place in range(4, len(data) - pq.read_metadata(path).serialized_size - 8, step):
        damaged = bytearray(data)
        damaged[place] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            found = read_table(path)
        except ReadError:
            refused += 1
            continue
        if found != table:  # damaged levels can make more rows than the footer has
            assert found == pq.ParquetFile(path).read(use_threads=False)[: len(table)], place
    assert refused > 50


def test_the_length_of_a_dictionarys_next_entry_completes_no_character(tmp_path):
    data = "é".encode()[:1] + b"x" * "é".encode()[1]
    buffers = [None, pa.py_buffer(np.array([0, 1, len(data)], np.int32)), pa.py_buffer(data)]
    table = pa.table({"x": pa.Array.from_buffers(pa.string(), 2, buffers)})
    pq.write_table(table, tmp_path / "a.parquet", write_statistics=False)
    with pytest.raises(ReadError, match="UTF"):
        read_table(tmp_path / "a.parquet")
