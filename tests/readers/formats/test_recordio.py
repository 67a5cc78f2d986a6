import gzip
import random
import struct
from dataclasses import replace

import pyarrow as pa
import pytest

from helpers.recordios import MAGIC, aws, dmlc, mxnet, parse, part, parts
from ringfeed_readers import ReadError
from ringfeed_readers.errors import Doubt, skipping
from ringfeed_readers.formats.recordio import RecordIOReader
from ringfeed_readers.reader import Splitting
from ringfeed_readers.scan import open_scan


@pytest.fixture
def write(tmp_path):
    def write(*pieces, name="a.rec"):
        (tmp_path / name).write_bytes(b"".join(pieces))
        return tmp_path / name

    return write


def rows(path, chunk_bytes=1 << 20, **options):
    scan, found = open_scan(path, "recordio", **options), []
    for split in scan.reader.splits():
        for batch in scan.read(replace(split, chunk_bytes=chunk_bytes)):
            batch.validate(full=True)
            found += batch.to_pylist()
    return found


def both(path, chunk_bytes=1 << 20, **options):
    """The records, which the plain reader and the format must agree on."""
    with RecordIOReader(path, **options) as reader:
        found = list(reader)
    assert [row["record"] for row in rows(path, chunk_bytes, **options)] == found
    return found


@pytest.mark.parametrize("dialect", ["dmlc", "sagemaker"])
@pytest.mark.parametrize("seed", range(8))
def test_random_records_read_back_under_any_chunk_size(write, dialect, seed):
    rng = random.Random(seed)
    words = [MAGIC, MAGIC, part(b"in"), b"", b"a", b"abcd", rng.randbytes(rng.choice([40, 9000]))]
    payloads = [b"".join(rng.choices(words, k=rng.randrange(9))) for _ in range(150)]

    def anywhere(payload):
        return aws(payload, sorted(rng.choices(range(len(payload) + 1), k=rng.randrange(4))))

    path = write(*map(dmlc if dialect == "dmlc" else anywhere, payloads))
    for chunk_bytes in (1, rng.randrange(2, 500), rng.randrange(500, 200_000)):
        assert both(path, chunk_bytes, dialect=dialect) == payloads


def test_parts_that_either_writer_could_have_cut_are_never_guessed(write):
    path = write(part(b"one"), part(b"AAAA", 1), part(b"BB", 3), part(b"three"))
    assert both(path, dialect="dmlc")[1] == b"AAAA" + MAGIC + b"BB"
    assert both(path, dialect="sagemaker")[1] == b"AAAABB"
    with pytest.raises(ReadError, match=r'offset 12.*dialect="dmlc".*dialect="sagemaker"'):
        rows(path)
    with pytest.raises(Doubt, match="dialect="), skipping(True):
        rows(path, skip_errors=True)
    older = open_scan(path, skip_errors=True).with_splitting(Splitting())
    with skipping(True):
        assert sum(len(batch) for split in older.splits() for batch in older.read(split)) == 2
    with RecordIOReader(path) as reader:
        assert reader.read_record() == b"one"
        with pytest.raises(ReadError, match="dialect="):
            reader.read_record()
        assert list(reader) == [b"three"]


@pytest.mark.parametrize("pieces", [[b"abcd", b"e", b"fg"], [MAGIC, b"x"], [b"abcd", MAGIC]])
def test_parts_that_dmlc_cannot_have_cut_need_no_dialect(write, pieces):
    path = write(parts(pieces))
    assert both(path) == [b"".join(pieces)]
    with pytest.raises(ReadError, match='Pass dialect="sagemaker"'):
        rows(path, dialect="dmlc")


def test_padding_is_not_checked_and_an_empty_file_has_no_records(write):
    assert both(write(part(b"a", pad=b" "), part(b""))) == [b"a", b""]
    assert both(write()) == []


def test_a_compressed_file_is_known_by_its_name(write):
    scan = open_scan(write(gzip.compress(part(b"a")), name="a.rec.gz"))
    assert [b.to_pylist() for b in scan.read(scan.reader.splits()[0])] == [[{"record": b"a"}]]


def test_every_cut_inside_a_record_is_an_error(write):
    last = parts([b"abc", b"defgh", b"i"])
    for size in range(1, len(last)):
        path = write(part(b"good"), last[:size])
        with pytest.raises(ReadError, match="offset 12: the file ends inside a record"):
            rows(path)
        with RecordIOReader(path) as reader:
            assert reader.read_record() == b"good"
            for _ in range(2):
                with pytest.raises(ReadError, match="ends inside"):
                    reader.read_record()


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b"not a record", "magic number"),
        (part(b"a", 2), "first, middle and last"),
        (part(b"a", 3), "first, middle and last"),
        (part(b"a", 1) + part(b"b", 0), "first, middle and last"),
        (part(b"a", 1) + part(b"b", 1), "first, middle and last"),
        (part(b"a", 1) + part(b"b", 7), "first, middle and last"),
        (MAGIC + struct.pack("<I", 2**29 - 1), "max_record_bytes"),
    ],
)
def test_lost_framing_ends_the_file_after_its_good_records(write, bad, cause):
    scan = open_scan(write(part(b"good"), bad, part(b"lost")))
    batches = scan.read(scan.reader.splits()[0])
    assert next(batches).to_pydict() == {"record": [b"good"]}
    with pytest.raises(ReadError, match=f"a.rec, offset 12: .*{cause}"):
        next(batches)


def test_the_limit_covers_all_of_a_records_parts(write):
    assert both(write(part(b"x" * 100)), max_record_bytes=100) == [b"x" * 100]
    for data in (part(b"x" * 101), parts([b"x" * 51] * 2), parts([b""] * 100)):
        with pytest.raises(ReadError, match=r"max_record_bytes \(100\)"):
            rows(write(data), max_record_bytes=100)


def test_mxnet_records_keep_every_label(write):
    image = b"\xff\xd8\xff\xe0" + MAGIC + b"rest"
    payloads = [mxnet(3.0, 2**64 - 1, image, 7), mxnet([1.0, 2.5, -3.0], 1, b"i"), mxnet([4.0], 2)]
    path = write(*map(dmlc, payloads))
    assert rows(path, payload="mxnet") == [
        {"label": [3.0], "id": 2**64 - 1, "id2": 7, "image": image},
        {"label": [1.0, 2.5, -3.0], "id": 1, "id2": 0, "image": b"i"},
        {"label": [4.0], "id": 2, "id2": 0, "image": b""},
    ]
    options = {"payload": "mxnet", "columns": ["label"], "schema": {"label": pa.int64()}}
    with skipping(True) as skipped:
        assert rows(path, **options) == [{"label": 3}, {"label": 4}]
    assert '"label" must hold 1 value(s), but holds 3' in str(*skipped)


@pytest.mark.parametrize("bad", [b"x" * 23, struct.pack("<IfQQf", 2**32 - 1, 0, 0, 0, 0)])
def test_a_short_mxnet_record_is_damage(write, bad):
    path = write(*map(part, [mxnet(0, 1), bad, mxnet(0, 2)]))
    with pytest.raises(ReadError, match="offset 32: a record is too short"):
        rows(path, payload="mxnet")
    with skipping(True):
        assert [row["id"] for row in rows(path, payload="mxnet")] == [1, 2]


@pytest.mark.parametrize("chunk_bytes", [1, 100, 10_000])
def test_attributes_stay_with_their_row_past_a_damaged_one(write, chunk_bytes):
    lines = [(b"\xff%d" % i, b"\xff" if i == 4 else b"%d" % i, b"c%d" % i) for i in range(20)]
    path, names = write(*(part(cell) for line in lines for cell in line)), ["a-ref", "b", "c"]
    with skipping(True) as skipped:
        found = rows(path, chunk_bytes, attribute_names=names)
    assert [tuple(row.values()) for row in found] == [
        (a, b.decode(), c.decode()) for a, b, c in lines[:4] + lines[5:]
    ]
    assert '"b" is text' in str(*skipped)
    assert len(rows(path, attribute_names=names, schema={"b": pa.binary()})) == 20


@pytest.mark.parametrize(
    "options",
    [
        {"payload": "image"},
        {"dialect": "aws"},
        {"sparse": True},
        {"attribute_names": "label"},
        {"attribute_names": ["a", "a"]},
        {"attribute_names": ["a"], "payload": "mxnet"},
    ],
)
def test_a_bad_option_is_named(write, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        open_scan(write(), **options)


def test_the_corpus_image_record(corpus):
    path = corpus / "recordio_mxnet" / "test_image_0.rec"
    (payload,) = parse(path.read_bytes(), MAGIC)
    assert both(path) == [payload]
    expected = {"label": [0.0], "id": 1, "id2": 0, "image": payload[24:]}
    assert rows(path, payload="mxnet") == [expected]
