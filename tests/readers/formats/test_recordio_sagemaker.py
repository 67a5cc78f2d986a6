import random
from dataclasses import replace

import pyarrow as pa
import pytest

from helpers.recordios import Record, UnpackedRecord, aws, dense_row, parse, part, record, tensor
from helpers.remedies import advised
from ringfeed_readers import ReadError
from ringfeed_readers.errors import skipping
from ringfeed_readers.scan import open_scan

GOOD = record({"x": tensor([1, 2])})


@pytest.fixture
def write(tmp_path):
    def write(*payloads, frame=part):
        (tmp_path / "a.pbr").write_bytes(b"".join(map(frame, payloads)))
        return tmp_path / "a.pbr"

    return write


def batches(path, chunk_bytes=1 << 20, **options):
    scan = open_scan(path, "recordio", payload="sagemaker", **options)
    for batch in scan.read(replace(scan.reader.splits()[0], chunk_bytes=chunk_bytes)):
        batch.validate(full=True)
        yield batch


def rows(path, chunk_bytes=1 << 20, **options):
    return [row for batch in batches(path, chunk_bytes, **options) for row in batch.to_pylist()]


def present(found):
    return [{name: value for name, value in row.items() if value is not None} for row in found]


@pytest.mark.parametrize("seed", range(8))
def test_random_records_match_protobuf_under_any_chunk_size(write, seed):
    rng = random.Random(seed)

    def entries():
        found = {}
        for key in rng.sample(["float32", "float64", "int32", "mixed"], rng.randrange(5)):
            kind = rng.choice(["float32", "float64", "int32"]) if key == "mixed" else key
            size, scale = rng.randrange(12), 1 if kind == "int32" else 0.1
            values = [rng.randrange(-(2**31), 2**31) * scale for _ in range(size)]
            sparse = {"keys": rng.sample(range(20), size), "shape": [20]}
            found[key] = tensor(values, kind, **rng.choice([{}, sparse]))
        return found

    def message():
        return record(entries(), entries(), rng.choice([Record, UnpackedRecord]))

    def frame(payload):
        return aws(payload, sorted(rng.choices(range(len(payload) + 1), k=rng.randrange(3))))

    # Two messages in a row are one, in which a repeated key's last value wins.
    payloads = [message() + rng.choice([b"", message(), b"\x78\x01"]) for _ in range(60)]
    path, expected = write(*payloads, frame=frame), list(map(dense_row, payloads))
    for chunk_bytes in (1, rng.randrange(2, 20_000)):
        assert present(rows(path, chunk_bytes)) == expected


def test_a_shape_alone_is_a_row_of_zeros(write):
    forms = [tensor(shape=[3]), tensor([5], keys=[1], shape=[3]), tensor([7, 8]), tensor(), {}]
    path = write(*(record({"x": form}) for form in forms), b"")
    assert [row["x"] for row in rows(path)] == [[0, 0, 0], [0, 5, 0], [7, 8], [], None, None]
    assert [tuple(row.values()) for row in rows(path, sparse=True)] == [
        ([], [], [3]),
        ([5], [1], [3]),
        ([7, 8], [0, 1], [2]),
        ([], [], [0]),
        *[(None, None, None)] * 2,
    ]


def test_every_field_has_a_column_of_its_own(write):
    features = {
        "image": tensor([b"\xff", b""], "bytes", content_type="image/png"),
        "label_y": tensor([1]),
        "m": tensor([9], "int32", keys=[2], shape=[2, 2]),
        "m.shape": tensor([2]),
        "uid": tensor([3]),
    }
    path = write(record(features, {"y": tensor([4])}, uid="é", metadata="", configuration="{}"))
    assert rows(path) == [
        {
            "image": [b"\xff", b""],
            "image.content_type": "image/png",
            "label_y@features": [1],
            "m": [0, 0, 9, 0],
            "m.shape": [2, 2],
            "m.shape@features": [2],
            "uid@features": [3],
            "label_y": [4],
            "uid": "é",
            "metadata": "",
            "configuration": "{}",
        }
    ]


def test_schema_gives_scalars_and_fixed_shapes(write):
    full = record({"x": tensor([1], keys=[3], shape=[4])}, {"y": tensor([2], "float64")})
    path = write(full, b"", full)
    for type, value in [
        (pa.list_(pa.float32(), 4), [0, 0, 0, 1]),
        (pa.list_(pa.list_(pa.uint8(), 2), 2), [[0, 0], [0, 1]]),
        (pa.fixed_shape_tensor(pa.float32(), [2, 2]), [0, 0, 0, 1]),
    ]:
        (batch,) = batches(path, schema={"x": type, "label_y": pa.int64()})
        assert batch.schema.types == [type, pa.int64()]
        assert batch.to_pydict() == {"x": [value, None, value], "label_y": [2, None, 2]}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (GOOD[:-1], "not a SageMaker protobuf Record"),
        (tensor([1], keys=[0]), "has no shape"),
        (tensor([1], keys=[2], shape=[2]), "keys here"),
        (tensor([1, 2], keys=[1, 1], shape=[2]), "keys here"),
        (tensor([1, 2], keys=[1], shape=[2]), "keys here"),
        (tensor([1, 2], shape=[3]), "can't hold its 2 value"),
        (tensor(shape=[2**40, 2**40]), "has a shape"),
        (tensor(shape=[2**62]), "max_record_bytes. Pass sparse=True"),
        (tensor([b"a"], "bytes"), "holds bytes"),
        (tensor([0.1], "float64"), "its type would change"),
        (tensor([2**24 + 1], "int32"), "its type would change"),
    ],
)
def test_a_damaged_record_is_refused_or_left_out_whole(write, bad, cause):
    bad = bad if isinstance(bad, bytes) else record({"a": tensor([1]), "x": bad})
    path = write(GOOD, bad, GOOD)
    schema = {"a": pa.float32(), "x": pa.list_(pa.float32())}
    with pytest.raises(ReadError, match=f"a.pbr, offset {len(part(GOOD))}: .*{cause}"):
        rows(path, schema=schema)
    with skipping(True) as skipped:
        found = rows(path, columns=list(schema), schema=schema, skip_errors=True)
    assert found == [{"a": None, "x": [1, 2]}] * 2
    assert len(skipped) == 1


def test_another_payload_is_refused_at_once(write):
    with pytest.raises(ReadError, match="Check payload="):
        open_scan(write(b"\xff\xd8\xff"), payload="sagemaker")


def test_a_key_after_the_sample_is_refused_unless_the_schema_names_it(write):
    path = write(GOOD, record({"late": tensor([3], keys=[1], shape=[2])}))
    (found,) = advised(path, '"late" first appears', payload="sagemaker", sample_bytes=1)
    assert found == [{"x": [1, 2], "late": None}, {"x": None, "late": [0, 3]}]
    named = {"sample_bytes": 1, "schema": {"late": pa.list_(pa.float32())}}
    assert present(rows(path, **named))[1] == {"late": [0, 3]}
    stored = {"late": [3], "late.keys": [1], "late.shape": [2]}
    assert present(rows(path, sparse=True, **named))[1] == stored


def test_wide_sparse_rows_make_chunks_of_bounded_size(write):
    path = write(*(record({"x": tensor([1], keys=[i], shape=[50_000])}) for i in range(100)))
    found = [(len(batch), batch.nbytes) for batch in batches(path, 100_000)]
    assert sum(size for size, _ in found) == 100
    assert max(nbytes for _, nbytes in found) < 500_000
    assert [len(batch) for batch in batches(path, 100_000, sparse=True)] == [100]


def test_the_corpus_matches_protobuf_and_its_manifest(corpus):
    lines = [line.split("\t") for line in (corpus / "MANIFEST.tsv").read_text().splitlines()]
    counts = {corpus / f[0]: int(f[6]) for f in lines if f[0].startswith("recordio_protobuf/")}
    assert set(counts) == set((corpus / "recordio_protobuf").iterdir())
    for path, count in counts.items():
        payloads = parse(path.read_bytes())
        assert len(payloads) == count
        found = rows(path, 4096)
        for row in found:
            row.pop("values.shape", None)
        assert found == list(map(dense_row, payloads)), path
        for row, payload in zip(rows(path, sparse=True), payloads, strict=True):
            value = Record.FromString(payload).features["values"]
            stored = getattr(value, value.WhichOneof("value"))
            assert row["values"] == list(stored.values)
            assert row["values.keys"] == list(stored.keys or range(len(stored.values)))
