import gzip
import os
import pickle
import random
import struct
import threading
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from crc32c import crc32c
from google.protobuf.message import DecodeError

from helpers.remedies import advised
from helpers.tfrecords import example, masked_crc, parse, payloads, record, write
from ringfeed_readers import Frame, _tfrecord
from ringfeed_readers.errors import ReadError, skipping
from ringfeed_readers.formats.tfrecord import TFRecordReader
from ringfeed_readers.scan import open_scan

SEQUENCES = {"payload": "sequence_example"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tfrecord"


def rows(path, chunk_bytes=1 << 20, **options):
    scan, found = open_scan(str(path), "tfrecord", **options), []
    for split in scan.reader.splits():
        for batch in scan.read(replace(split, chunk_bytes=chunk_bytes)):
            batch.validate(full=True)
            assert batch.schema == scan.schema
            found += batch.to_pylist()
    return found


def present(rows):
    """As text, so that a NaN equals a NaN."""
    return [repr(sorted((k, v) for k, v in row.items() if v is not None)) for row in rows]


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, body):
    return varint(number << 3 | 2) + varint(len(body)) + body


KEYS = {"": 3, "a": 3, "b": 3, "é": 2, "s": 1, "long_key_1": 3, "long_key_2": 2, "k" * 130: 1}


def odd_payload(rng, sequences, oddness):
    """Every spelling that protobuf allows, and with `oddness` 0 only the usual one."""

    def odd():
        return rng.random() < oddness

    def junk():
        return rng.choice([b"\x78\x05", field(9, b"xy"), b"\x7b\x08\x01\x7c"]) if odd() else b""

    def values(kind):
        count = rng.choice([1, 1, 1, 1, 0, 2, 30])
        if kind == 1:
            return b"".join(field(1, rng.randbytes(rng.randrange(9))) for _ in range(count))
        if kind == 2:
            tag, run = b"\x0d", [struct.pack("<f", rng.random()) for _ in range(count)]
        else:
            tag, run = b"\x08", [varint(rng.getrandbits(rng.randint(1, 64))) for _ in range(count)]
        return b"".join(tag + one for one in run) if odd() else field(1, b"".join(run))

    def feature(kind):
        if rng.random() < 0.05:
            return junk()
        kinds = [rng.randint(1, 3) for _ in range(2 * odd())] + [kind]
        return b"".join(field(k, values(k) + junk() + values(k) * odd()) + junk() for k in kinds)

    def steps(kind):
        return b"".join(field(1, feature(kind)) + junk() for _ in range(rng.randrange(4)))

    def entries(prefix, value):
        keys = [key for key in KEYS if rng.random() < 0.9] + ["a"] * odd()
        if odd():
            rng.shuffle(keys)
        for key in keys:
            name = (prefix + key).encode()
            parts = [field(1, name)] if name or not odd() else []
            parts += [field(2, value(KEYS[key])) for _ in range(1 + odd() - odd())]
            if odd():
                rng.shuffle(parts)
            yield field(1, field(1, b"b") * (bool(name) and odd()) + b"".join(parts)) + junk()

    def message():
        parts = [field(1, b"".join(entries("", feature))), junk()]
        parts += [field(2, b"".join(entries("steps_", steps)))] * sequences
        return b"".join(parts[:: -1 if odd() else 1])

    return message() + message() * odd()


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("seed", range(9))
def test_any_spelling_in_any_chunks_decodes_as_protobuf_does(path, seed, sequences):
    rng = random.Random(seed)
    written = [odd_payload(rng, sequences, seed % 3 * 0.1) for _ in range(80)]
    write(path, written)
    parsed = list(map(parse, written))
    for size in (1, rng.randrange(9000), 1 << 20):
        found = rows(path, size or 1, **(SEQUENCES if sequences else {}))
        assert present(found) == present(parsed)
    assert list(found[0]) == sorted(found[0])
    found = rows(path, columns=["a"], **(SEQUENCES if sequences else {}))
    assert found == [{"a": row.get("a")} for row in parsed]


def test_a_changed_byte_under_a_sound_crc_is_refused_or_read_as_protobuf_does(path):
    good = example({"a": 2**40, "b": -1, "c": 1.5, "d": [b"x", b"yz"], "long_key_1": [1, 300]})
    schema = open_scan(str(write(path, [good]))).schema
    scan = open_scan(str(path), schema=schema, columns=schema.names, skip_errors=True)
    (split,), sound = scan.splits(), parse(good)
    for at in range(len(good)):
        for bit in range(8):
            bad = good[:at] + bytes([good[at] ^ 1 << bit]) + good[at + 1 :]
            data = np.frombuffer(b"".join(map(record, [good, bad, good])), np.uint8)
            with skipping(True) as skipped:
                batch = scan.decode(Frame(split.file, 0, data), split)
            batch.validate(full=True)
            found = batch.to_pylist()
            assert len(found) + len(skipped) == 3
            assert found[0] == found[-1] == sound
            try:
                expected = parse(bad)
            except DecodeError:  # a feature that isn't selected goes unchecked
                assert skipped or None in found[1].values()
            else:
                both = [key for key in expected if key in found[1]]
                assert skipped or [repr(found[1][k]) for k in both] == [
                    repr(expected[k]) for k in both
                ], bad


def test_absent_kindless_and_empty_features_differ(path):
    cases = [{"x": 1}, {}, {"x": None, "y": None}, {"x": int}, {"x": [1, 2]}]
    write(path, map(example, cases))
    assert [row["x"] for row in rows(path)] == [[1], None, None, [], [1, 2]]
    assert open_scan(str(path)).schema == pa.schema({"x": pa.large_list(pa.int64()), "y": "null"})


@pytest.mark.parametrize(
    ("type", "stored", "expected"),
    [
        (pa.int64(), -(2**63), -(2**63)),
        (pa.int8(), 7, 7),
        (pa.float32(), 1.5, 1.5),
        (pa.float64(), 1.5, 1.5),
        (pa.binary(), b"\xff", b"\xff"),
        (pa.string(), "é".encode(), "é"),
        (pa.list_(pa.large_string()), [b"a", b""], ["a", ""]),
        (pa.list_(pa.int64(), 1), 4, [4]),
        (pa.list_(pa.binary(), 2), [b"a", b"b"], [b"a", b"b"]),
        (pa.list_(pa.list_(pa.int64(), 2)), [1, 2, 3, 4], [[1, 2], [3, 4]]),
        (pa.fixed_shape_tensor(pa.float32(), [2, 2]), [1.0, 2.0, 3.0, 4.0], [1, 2, 3, 4]),
    ],
    ids=str,
)
@pytest.mark.parametrize("nulls", [0, 1])
def test_the_schema_gives_a_feature_its_shape(path, type, stored, expected, nulls):
    write(path, [example({"x": stored}), *[b""] * nulls] * 70)
    found = rows(path, schema={"x": type, "unseen": type})
    assert [row["x"] for row in found] == [expected, *[None] * nulls] * 70
    assert all(row["unseen"] is None for row in found)


@pytest.mark.parametrize(
    ("type", "good", "bad", "words"),
    [
        (pa.int64(), 1, [1, 2], "has 2 values"),
        (pa.int64(), 1, int, "has 0 values"),
        (pa.list_(pa.float32(), 2), [1.0, 2.0], 1.0, "has 1 value"),
        (pa.string(), b"a", b"\xff", "holds bytes that aren't UTF-8"),
        (pa.large_list(pa.int64()), 1, 1.0, "holds float values"),
    ],
)
def test_a_misfit_is_placed_and_can_be_skipped_or_overridden(path, type, good, bad, words):
    good, bad = example({"a": 1, "x": good}), example({"a": 2, "x": bad})
    write(path, [good, bad, b"", bad + good])
    message = f'a.tfrecord, offset {len(good) + 16}: feature "x" {words}.*schema='
    with pytest.raises(ReadError, match=message):
        rows(path, schema={"x": type})
    with skipping(True) as skipped:
        found = rows(path, schema={"x": type}, skip_errors=True)
    assert ([row["a"] for row in found], len(skipped)) == ([[1], None, [1]], 1)


def test_a_conflict_matters_only_in_a_selected_column(path):
    write(path, [example({"a": 1, "x": 1}), example({"a": 2, "x": b"1"})])
    with pytest.raises(ReadError, match='"x" holds bytes'):
        open_scan(str(path))
    assert rows(path, columns=["a"]) == [{"a": [1]}, {"a": [2]}]


def test_a_late_feature_is_read_as_its_error_says(path):
    write(path, [example({"a": 1}), example({"a": 2, "late": 0.5})])
    (found,) = advised(path, '"late" first appears', sample_bytes=1)
    assert found == [{"a": [1], "late": None}, {"a": [2], "late": [0.5]}]


def test_a_reader_that_has_decoded_still_pickles(path):
    write(path, [example({"a": 1})])
    scan = open_scan(str(path))
    (split,) = scan.reader.splits()
    assert list(scan.read(split)) == list(pickle.loads(pickle.dumps(scan)).read(split))


def test_feature_lists_take_shapes_and_keep_apart_from_the_context(path):
    write(path, [example({"x": 1}, {"x": [2.0], "y": [1, None]}), example({}, {"x": []})])
    assert rows(path, schema={"y": pa.list_(pa.int64(), 2)}, **SEQUENCES) == [
        {"x@context": [1], "x@feature_lists": [[2.0]], "y": [1, None]},
        {"x@context": None, "x@feature_lists": [], "y": None},
    ]
    with pytest.raises(ReadError, match="has 2 steps"):
        rows(path, schema={"y": pa.list_(pa.int64(), 3)}, **SEQUENCES)
    with pytest.raises(ValueError, match="x@context"):
        rows(path, schema={"x": pa.int64()}, **SEQUENCES)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize(
    ("payload", "remedy"),
    [(b"hello world", "bytes"), (b"\x18\x01", "bytes"), (example({}, {"x": [1]}), "sequence_")],
)
def test_another_payload_names_the_option(path, payload, remedy, skip):
    with pytest.raises(ReadError, match=f'payload="{remedy}'):
        rows(write(path, [payload]), skip_errors=skip)


@pytest.mark.parametrize("portable", [False, True])
def test_crc32c_at_every_length(portable):
    data = random.Random(0).randbytes(7000)
    for size in range(len(data) - 7):
        part = data[size % 8 :][:size]
        assert _tfrecord.crc32c(part, portable) == crc32c(part)


def test_records_come_untouched_even_if_they_hold_records(path):
    written = [b"", record(b"inner") * 3, random.Random(0).randbytes(3 << 20), b"z"]
    with TFRecordReader(write(path, written)) as reader:
        assert (list(reader), reader.read_record()) == (written, None)
    with pytest.raises(ValueError, match="closed"):
        reader.read_record()
    for size in (1, 30, 1 << 20):
        assert [row["record"] for row in rows(path, size, payload="bytes")] == written


@pytest.mark.parametrize("payload", ["bytes", "example"])
def test_any_flipped_bit_or_cut_is_an_error_at_its_record(path, payload):
    one = record(example({"a": 1}))
    for at in range(len(one)):
        flipped = one[:at] + bytes([one[at] ^ 4]) + one[at + 1 :]
        for data, kept in ((flipped + one, 1 + (at >= 12)), (one[: at or 1], 1)):
            path.write_bytes(one + data)
            with pytest.raises(ReadError, match=f"offset {len(one)}:"):
                rows(path, payload=payload)
            with TFRecordReader(path) as reader:
                assert reader.read_record() == one[12:-4]
                for _ in range(3 - kept):
                    with pytest.raises(ReadError, match=f"offset {len(one)}:"):
                        reader.read_record()
            if kept == 2:
                with skipping(True) as skipped:
                    found = rows(path, payload=payload, skip_errors=True)
                assert (len(found), len(skipped)) == (2, 1)


def test_a_huge_length_names_the_limit(path):
    length = struct.pack("<Q", 2**62)
    path.write_bytes(length + masked_crc(length))
    with pytest.raises(ReadError, match="max_record_bytes"):
        rows(path)


def test_a_late_fifo_gives_each_record_as_it_comes(path):
    taken = threading.Event()

    def feed():
        os.mkfifo(path)
        with open(path, "wb", buffering=0) as pipe:
            pipe.write(record(b"one") + record(b"two")[:5])
            taken.wait()
            pipe.write(record(b"two")[5:])

    with TFRecordReader(path) as reader:
        threading.Thread(target=feed, daemon=True).start()
        assert reader.read_record() == b"one"
        taken.set()
        assert list(reader) == [b"two"]


def test_the_corpus_gives_its_counts_and_protobufs_values(corpus, path):
    manifest = [line.split("\t") for line in (corpus / "MANIFEST.tsv").read_text().splitlines()]
    entries = [entry for entry in manifest if entry[0].startswith("tfrecord/")]
    assert entries
    for name, format, *_, count, _ in entries:
        data = (corpus / name).read_bytes()
        path.write_bytes(gzip.decompress(data) if "gzip" in format else data)
        stored = list(payloads(path.read_bytes()))
        if "raw" in format:
            found = rows(path, payload="bytes")
            assert found == [{"record": payload} for payload in stored]
            with pytest.raises(ReadError, match='payload="bytes"'):
                rows(path)
        else:
            found = rows(path, **(SEQUENCES if "sequence" in format else {}))
            assert present(found) == present(map(parse, stored))
        assert len(found) == int(count)
