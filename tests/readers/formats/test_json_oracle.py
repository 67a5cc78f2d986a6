"""Random and real files, against Python's json."""

import gzip
import json
import random
import struct
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from ringfeed_readers.formats.json_types import JsonPlan
from ringfeed_readers.json_value import JSON_VALUE
from ringfeed_readers.scan import open_scan

LETTERS = 'abc  "\\/\n\r\t\x00\x7fé\u2028€😀{}[],:'


def random_text(rng):
    letters = LETTERS if rng.random() < 0.5 else "abcdé "
    return "".join(rng.choices(letters, k=rng.choice([0, 1, 3, 9, 70, 200])))


LEAVES = [
    random_text,
    lambda rng: rng.random() < 0.5,
    lambda rng: rng.randrange(10 ** rng.randrange(10)),
    lambda rng: rng.randrange(-(2**63), 2**63) >> rng.randrange(64),
    lambda rng: rng.getrandbits(64),
    lambda rng: struct.unpack("d", rng.randbytes(8))[0],
    lambda rng: round(rng.uniform(-1e4, 1e4), rng.randrange(14)),
]


def random_maker(rng, depth):
    """A function that makes values of one random type, with nulls, gaps and keys out of order."""
    choice = rng.random() if depth else 0.9
    if depth > 3 or choice < 0.5:
        make = rng.choice(LEAVES)
    elif choice < 0.58:
        makers = [random_maker(rng, depth + 1) for _ in range(2)]

        def make(rng):
            return rng.choice(makers)(rng)
    elif choice < 0.8:
        item = random_maker(rng, depth + 2)

        def make(rng):
            return [item(rng) for _ in range(rng.choice([0, 1, 2, 5, 40 // depth**2]))]
    else:
        members = {random_text(rng)[:5]: random_maker(rng, depth + 1) for _ in range(5 - depth)}

        def make(rng):
            keys = rng.sample(list(members), len(members)) if rng.random() < 0.3 else members
            return {key: members[key](rng) for key in keys if rng.random() < 0.9}

    return lambda rng: None if depth and rng.random() < 0.05 else make(rng)


def check(found, expected, field):
    if expected is None:
        assert found is None
    elif field.type == JSON_VALUE:
        assert repr(found) == repr(expected)
    elif field.type == pa.string() and not isinstance(expected, str):
        assert found == json.dumps(expected)
    elif isinstance(expected, dict):
        assert expected.keys() <= found.keys()
        for member in field.type:
            check(found[member.name], expected.get(member.name), member)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            check(*pair, field.type.value_field)
    elif isinstance(found, float) and type(expected) is int:
        assert found == expected
    else:
        assert repr(found) == repr(expected)


def check_batches(batches, rows, schema):
    table = pa.Table.from_batches(batches, schema)
    table.validate(full=True)
    check(table.to_pylist(), rows, pa.field("", pa.list_(pa.struct(schema))))


@pytest.mark.parametrize("seed", range(40))
def test_where_splits_fall_never_changes_the_rows(tmp_path, seed):
    rng = random.Random(seed)
    make = random_maker(rng, 0)
    styles = [(", ", ": "), (",", ":"), (" ,\t", " : ")]
    lines = [
        json.dumps(make(rng), ensure_ascii=rng.random() < 0.5, separators=rng.choice(styles))
        for _ in range(rng.randrange(1, 80))
    ]
    data = "".join(line + rng.choice(["\n", "\r\n", "\n\n"]) for line in lines).encode()
    rows = list(map(json.loads, lines))
    path = tmp_path / ("a.jsonl" if seed % 4 else "a.jsonl.gz")
    path.write_bytes(data if seed % 4 else gzip.compress(data))
    scan = open_scan(path)
    (whole,) = scan.reader.splits()
    parts = [replace(whole, chunk_bytes=rng.choice([200, 3000, 1 << 20]))]
    if whole.divisible:
        cuts = [0, *sorted(rng.choices(range(len(data)), k=6)), len(data)]
        parts = [replace(parts[0], start=cuts[i], stop=cuts[i + 1]) for i in range(7)]
    check_batches([batch for part in parts for batch in scan.read(part)], rows, scan.schema)
    plan = JsonPlan(scan.schema, (), False)
    frame = np.frombuffer(data, np.uint8)
    portable, *_ = plan.native.decode(frame, False, plan.import_batch, portable=True)
    check_batches([portable], rows, scan.schema)


@pytest.mark.parametrize("ids", [pa.json_(), pa.list_(pa.int64())])
def test_a_mutated_line_is_taken_exactly_if_python_takes_it(ids):
    rng = random.Random(0)
    sound = b'{"ids": [10, 205,3000, 0, 1234567, 12345678, 9], "y": [-1.5e3, "\\u00e9\\n", true]}'
    lines, expected = [], []
    for _ in range(5000):
        line, at = bytearray(sound), rng.randrange(8, len(sound))
        line[at : at + rng.randrange(2)] = rng.choices(b'01-+.e,: "\\[]{}\x00\xb5', k=at % 3)
        lines.append(bytes(line))
        try:
            value = json.loads(line.decode())["ids"]
        except ValueError:
            continue
        if ids == pa.json_() or all(type(item) is int for item in value):
            expected.append(value)
    plan = JsonPlan(pa.schema({"ids": ids}), (), True)
    frame = np.frombuffer(b"\n".join(lines), np.uint8)
    batch, faults, *_ = plan.native.decode(frame, True, plan.import_batch)
    found = batch["ids"].to_pylist()
    assert (list(map(json.loads, found)) if ids == pa.json_() else found) == expected
    assert len(faults) == len(lines) - len(expected) and len(expected) > 500


def test_the_corpus_gives_its_rows(corpus):
    manifest = [line.split("\t") for line in (corpus / "MANIFEST.tsv").read_text().splitlines()]
    counts = {row[0]: row[manifest[0].index("rows")] for row in manifest}
    paths = sorted((corpus / "jsonl").iterdir())
    assert paths
    for path in paths:
        with pa.input_stream(path) as stream:
            rows = [json.loads(line) for line in stream.read().splitlines() if line.strip()]
        assert len(rows) == int(counts[f"jsonl/{path.name}"])
        scan = open_scan(path)
        batches = [batch for split in scan.reader.splits() for batch in scan.read(split)]
        check_batches(batches, rows, scan.schema)


def test_floats_are_rounded_as_python_rounds_them(tmp_path):
    rng = random.Random(0)
    texts = [
        f"{rng.getrandbits(rng.randrange(50, 70))}e{rng.randrange(-30, 30)}" for _ in range(40_000)
    ]
    texts += [f"{2**53 + odd}.{tail}" for odd in (1, 3) for tail in ("0", "001", "0" * 30 + "1")]
    texts += ["0." + "0" * 400 + "1", "1" + "0" * 400 + ".0", "0." + "0" * 400 + "1e401", "0e999"]
    path = tmp_path / "a.jsonl"
    path.write_text(f'{{"x": [{",".join(texts)}]}}')
    scan = open_scan(path)
    (batch,) = scan.read(*scan.reader.splits())
    assert batch["x"][0].as_py() == list(map(float, texts))
