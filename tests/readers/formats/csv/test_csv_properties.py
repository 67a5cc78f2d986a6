"""Random files give the rows of Python's `csv` and the values of pyarrow's parser."""

import csv
import io
import random
import struct
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from ringfeed_readers import _csv
from ringfeed_readers.errors import skipping
from ringfeed_readers.scan import open_scan

PIECES = ["a", "é", "😀", " ", ",", ";", "\t", '"', '""', "\n", "\r\n", "#", "7", "x" * 40]
NUMBERS = [pa.int8(), pa.int32(), pa.int64(), pa.uint16(), pa.uint64(), pa.float32(), pa.float64()]


def read(path, rng, **options):
    scan = open_scan(path, **options)
    split = replace(scan.reader.splits()[0], chunk_bytes=int(2 ** rng.uniform(3, 18)))
    table = pa.Table.from_batches(scan.read(split), scan.schema)
    table.validate(full=True)
    return table


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.choice([0, 1, 1, 3, 9])))


def random_cell(rng, type):
    if type == pa.string():
        return random_text(rng)
    if rng.random() < 0.1:
        return rng.choice(["", "NA", "null"])
    if type == pa.bool_():
        return rng.choice(["true", "False", "TRUE"])
    if pa.types.is_integer(type):
        limits = np.iinfo(str(type))
        value = rng.choice([limits.min, limits.max, rng.randint(limits.min, limits.max)])
        return str(value >> rng.choice([0, rng.randrange(type.bit_width)]))
    if type == pa.float64() and rng.random() < 0.3:
        return repr(struct.unpack("d", struct.pack("Q", rng.randrange(0x7FF << 52)))[0])
    value = rng.uniform(-1, 1) * 10 ** rng.randint(-25, 25)
    return f"{value:.{rng.randint(1, 24)}{rng.choice('efg')}}"


@pytest.mark.parametrize("seed", range(24))
def test_typed_columns_equal_pyarrow(tmp_path, seed):
    rng = random.Random(seed)
    types = rng.choices([*NUMBERS, pa.bool_(), pa.string()], k=rng.choice([2, 5, 30]))
    schema = pa.schema([(f"c{i}", type) for i, type in enumerate(types)])
    delimiter, path = rng.choice(",;|\t"), tmp_path / "a.csv"
    with open(path, "w", newline="", encoding="utf-8") as file:
        quoting = rng.choice([csv.QUOTE_MINIMAL] * 3 + [csv.QUOTE_ALL])
        ending = rng.choice(["\n", "\r\n"])
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=ending)
        writer.writerow(schema.names)
        writer.writerows([random_cell(rng, t) for t in types] for _ in range(3000 // len(types)))
    names = rng.sample(schema.names, rng.randint(1, len(types)))
    expected = pyarrow.csv.read_csv(
        path,
        parse_options=pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        convert_options=pyarrow.csv.ConvertOptions(column_types=schema, include_columns=names),
    )
    assert read(path, rng, schema=schema, columns=names, quote='"', skip_empty_rows=False).equals(
        expected
    )


@pytest.mark.parametrize("seed", range(24))
def test_loose_quoting_equals_python(tmp_path, seed):
    rng = random.Random(seed)

    def cell():
        quoted = '"' + random_text(rng).replace('"', '""') + '"'
        tail = "" if "\n" in quoted else rng.choice(["", " "])
        return rng.choice([quoted + tail, "", 'a"b', ' "c', "d" * rng.randrange(80)])

    lines = [",".join(cell() for _ in range(3)) for _ in range(200)]
    text = "a,b,c\n" + "".join(line + rng.choice(["\n", "\r\n", "\n\n"]) for line in lines)
    text = text.rstrip("\r\n") if seed % 2 else text
    (tmp_path / "a.csv").write_bytes(text.encode())
    table = read(
        tmp_path / "a.csv",
        rng,
        schema=dict.fromkeys("abc", pa.string()),
        skip_empty_rows=False,
        header=True,
    )
    assert table.to_pylist() == list(csv.DictReader(io.StringIO(text, newline="")))


@pytest.mark.parametrize("seed", range(10))
def test_skipping_drops_exactly_the_bad_rows(tmp_path, seed):
    rng = random.Random(seed)
    lines, good, bad = [b"s,n,b"], [], []
    for i in range(2000):
        if i and rng.random() < 0.05:
            lines.append(rng.choice([b"x,1.5,", b"\xff,,true", b"x,1", b"x,,maybe", b"x,1,true,"]))
            bad.append(len(lines))
        else:
            n, b = rng.choice([i, None]), rng.choice([True, False, None])
            good.append({"s": f"r{i}", "n": n, "b": b})
            lines.append(f"r{i},{n},{b}".encode())
    (tmp_path / "a.csv").write_bytes(b"\n".join(lines))
    schema = {"n": pa.int64(), "b": pa.bool_()}
    with skipping(True) as skipped:
        table = read(tmp_path / "a.csv", rng, schema=schema, skip_errors=True)
    assert table.to_pylist() == good
    assert [error.line for error in skipped] == bad


def test_the_portable_kernel_equals_the_vector_one():
    rng = random.Random(0)
    cells = ["", "-", "0", "-0", "01", "-01", "1:", "/1", '"5"', *(str(7**n) for n in range(25))]
    cells += [str(rng.randrange(10 ** rng.randint(1, 11))) for _ in range(400)]
    text = "".join(",".join(rng.choices(cells, k=2)) + "\n" for _ in range(20_000))
    columns = [(0, _csv.Kind.INT64, False), (1, _csv.Kind.UINT32, True)]
    schema = pa.schema({"a": pa.int64(), "b": pa.uint32()})
    portable, vector = (
        _csv.Plan((",", 34, False, -1, False), (46, [], ""), [], 2, columns, choice).decode(
            np.frombuffer(text.encode(), np.uint8),
            True,
            lambda address: pa.RecordBatch._import_from_c(address, schema),
        )
        for choice in (True, False)
    )
    assert all(map(len, portable))
    assert portable == vector


@pytest.mark.parametrize("type", [pa.float32(), pa.float64()])
def test_short_decimals_round_once(tmp_path, type):
    rng = random.Random(0)
    floats = np.float32([rng.uniform(1, 99) for _ in range(5000)])
    midway = (floats.astype(float) + np.nextafter(floats, np.float32(99))) / 2
    cells = [f"{x:.14f}"[:16] for x in midway] + ["5.", "-0", "-0.0", "16777217", "2147483648"]
    cells += [f"{rng.uniform(-1e4, 1e4):.{rng.randrange(9)}f}" for _ in range(5000)]
    cells += [str(rng.randrange(10 ** rng.randint(1, 10))) for _ in range(5000)]
    (tmp_path / "a.csv").write_text("\n".join(["x", *cells]))
    options = pyarrow.csv.ConvertOptions(column_types={"x": type})
    expected = pyarrow.csv.read_csv(tmp_path / "a.csv", convert_options=options)["x"]
    found = read(tmp_path / "a.csv", rng, schema={"x": type})["x"]
    assert found.to_numpy().tobytes() == expected.to_numpy().tobytes()
