import gzip
import io
import os
import random
import tarfile
import threading
from dataclasses import replace

import pyarrow as pa
import pytest

import ringfeed
from helpers.ordinary import quietly
from ringfeed_readers.errors import ReadError, skipping
from ringfeed_readers.formats import tar
from ringfeed_readers.io.file import File
from ringfeed_readers.scan import open_scan

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
END = bytes(1024)


def member(name, data=b"", format=tarfile.GNU_FORMAT, **fields):
    info = tarfile.TarInfo(name)
    for field, value in {"size": len(data), **fields}.items():
        setattr(info, field, value)
    return info.tobuf(format) + data + bytes(-len(data) % 512)


def members(*names):
    return b"".join(member(name, name.encode()) for name in names)


def patched(data, at, value, signed=False):
    """With its first header changed, and that header's checksum made true again."""
    header = bytearray(data[:512])
    header[at : at + len(value)] = value
    header[148:155] = b"%06o\0" % tarfile.calc_chksums(header)[signed]
    return bytes(header) + data[512:]


def expected(path):
    rows = []
    with tarfile.open(path) as archive:
        for info in archive:
            folder, slash, base = info.name.rpartition("/")
            stem, dot, field = base.partition(".")
            if info.isreg() and stem and dot:
                if not rows or rows[-1]["__key__"] != folder + slash + stem:
                    rows.append({"__key__": folder + slash + stem})
                rows[-1][field.lower()] = archive.extractfile(info).read()
    return rows


def each_row(scan, chunk_bytes=1):
    """Each row, without its nulls."""
    for split in scan.reader.splits():
        for chunk in scan.chunks(replace(split, chunk_bytes=chunk_bytes)):
            batch = scan.decode(chunk, split)
            batch.validate(full=True)
            for row in batch.to_pylist():
                yield {name: value for name, value in row.items() if value is not None}


def rows_of(path, chunk_bytes=1, **options):
    return list(each_row(open_scan(path, **options), chunk_bytes))


def survivors(path, **options):
    """The keys that are read when errors are skipped, and the errors."""
    scan, keys = open_scan(path, skip_errors=True, **options), []
    with skipping(True) as errors:
        for row in each_row(scan):
            keys.append(row["__key__"])
    return keys, [str(error) for error in errors]


@pytest.fixture
def shard(tmp_path):
    def write(data, name="a.tar"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


def test_names_split_at_the_first_dot_and_absent_fields_are_null(shard):
    path = shard(members("v1.2/a.jpg", "v1.2/._a.jpg", "v1.2/a.seg.PNG", "./b.jpg") + END)
    assert ringfeed.read(path).head(9).to_pydict() == {
        "__key__": ["v1.2/a", "./b"],
        "jpg": [b"v1.2/a.jpg", b"./b.jpg"],
        "seg.png": [b"v1.2/a.seg.PNG", None],
    }


def test_what_is_no_field_does_not_end_a_sample(shard):
    others = members("README", ".hidden", "d/.x.jpg", "__meta__/x.jpg", "__a.b__")
    for type in (tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE):
        others += member("x.png", type=type, size=700, linkname="l" * 200)
    others += tarfile.TarInfo.create_pax_global_header({"comment": "c"})
    data = others + members("a.jpg") + others + members("a.cls", "__m__.json", "d/__m__/x.jpg")
    rows = rows_of(shard(data + END), skip_links=True)
    assert [row["__key__"] for row in rows] == ["a", "__m__", "d/__m__/x"]
    assert rows[0] == {"__key__": "a", "jpg": b"a.jpg", "cls": b"a.cls"}


@pytest.mark.parametrize("format", FORMATS)
def test_long_names(shard, format):
    key = "é" * 70 + "/" + "k" * 90
    path = shard(member(key + ".a", b"1", format) + member(key + ".b", b"2", format) + END)
    assert rows_of(path) == [{"__key__": key, "a": b"1", "b": b"2"}]


def test_sizes_and_checksums_in_every_notation(shard):
    data = patched(member("a.x", b"abc"), 124, b"\x80" + (3).to_bytes(11, "big"))
    data += patched(member("b.x", b"abc"), 124, b"          3 ")
    data += member("c.x", b"abc", tarfile.PAX_FORMAT, size=0, pax_headers={"size": "3"})
    data += patched(member("é.x", b"abc"), 0, b"", signed=True)
    data += patched(member("v7.x", b"abc", type=tarfile.AREGTYPE), 257, bytes(8))
    data += patched(member("gnu.x", b"abc"), 345, b"14000000000")
    keys = ["a", "b", "c", "é", "v7", "gnu"]
    assert rows_of(shard(data + END)) == [{"__key__": key, "x": b"abc"} for key in keys]


def test_a_tar_in_a_tar_is_one_value(shard):
    inner = members("x.jpg", "y.jpg") + END
    path = shard(member("a.tar", inner) + member("b.tar", END) + END)
    for chunk_bytes in range(1, 5000, 256):
        assert [row["tar"] for row in rows_of(path, chunk_bytes)] == [inner, END]


@pytest.mark.parametrize("seed", range(12))
def test_random_archives_match_tarfile_whatever_the_chunks_and_reads(tmp_path, monkeypatch, seed):
    rng, path = random.Random(seed), tmp_path / "a.tar"
    with tarfile.open(path, "w", format=FORMATS[seed % 3]) as archive:
        for n in range(rng.randrange(1, 60)):
            key = rng.choice(["", "./", "v1.2/", "é" * 60 + "/"]) + str(n)
            names = [f"{key}.{field}" for field in ("jpg", "seg.png", "CLS")]
            for name in rng.sample([*names, key, f"._{n}.jpg"], rng.randrange(1, 6)):
                size = rng.choice([0, 1, 511, 512, 513, 1024, 3000])
                data = rng.choice([rng.randbytes(size), bytes(size), members("x.jpg") + END])
                info = tarfile.TarInfo(name)
                info.size, info.mtime = len(data), rng.choice([0, 0.5])
                archive.addfile(info, io.BytesIO(data))
    scan, chunk_bytes = open_scan(path), rng.randrange(1, 20_000)
    split = replace(scan.reader.splits()[0], chunk_bytes=chunk_bytes)
    offsets = [frame.offset for frame in scan.chunks(split)]

    class Trickle(io.FileIO):
        def readinto(self, buffer):
            return super().readinto(buffer[: rng.randrange(1, 3000)])

    monkeypatch.setattr(File, "open", lambda file: Trickle(file.path))
    monkeypatch.setattr("ringfeed_readers.framing.READ_SIZE", rng.randrange(1, 700))
    assert [frame.offset for frame in scan.chunks(split)] == offsets
    assert list(each_row(scan, chunk_bytes)) == expected(path)


def test_a_cut_anywhere_is_an_error_after_whole_samples(shard):
    data = members("a.jpg", "a.cls") + member("b" * 120 + ".jpg") + members("c.jpg", "c.cls")
    for size in range(128, len(data) + 512, 128):
        keys, errors = survivors(shard(data[:size]))
        assert [key[0] for key in keys] == ["a", "b"][: (size >= 3584) + (size >= 4096)]
        assert len(errors) == 1
    with pytest.raises(ReadError, match=r"a\.tar, offset 3584: the archive has no end marker"):
        rows_of(shard(data))
    for zeros in (512, 1024, 1030, 100_000):
        assert len(rows_of(shard(data + bytes(zeros)))) == 3


@pytest.mark.parametrize(
    "bad",
    [
        b"d" + member("c.jpg")[1:],
        bytes(512) + member("c.jpg"),
        patched(member("c.jpg"), 124, b"\xff" * 12),
        patched(member("c.jpg"), 124, b"00000000009"),
        member("pax", b"99 path=c.jpg\n", type=tarfile.XHDTYPE) + member("c.jpg"),
    ],
    ids=["checksum", "zeroed", "negative", "not octal", "pax"],
)
def test_a_bad_header_loses_the_sample_that_it_may_belong_to(shard, bad):
    keys, errors = survivors(shard(members("a.jpg", "b.jpg") + bad + END))
    assert keys == ["a"]
    assert "offset 1024: a member's header" in errors[0]


def test_joined_archives_need_an_option(shard):
    path = shard((members("a.jpg", "b.jpg", "c.jpg") + END + bytes(512)) * 2)
    with pytest.raises(ReadError, match="concatenated=True"):
        rows_of(path)
    for chunk_bytes in (1, 4000, 99_999):
        rows = rows_of(path, chunk_bytes, concatenated=True)
        assert [row["__key__"] for row in rows] == list("abcabc")


def test_members_that_are_not_adjacent_never_give_halves(shard, tmp_path):
    shard(members("x.jpg", "x.cls") + END, "0.tar")
    bad = shard(members(*[f"{n}.{field}" for field in ("jpg", "cls") for n in range(99)]) + END)
    message = "offset 101376: the members of sample '0' aren't adjacent"
    with pytest.raises(ReadError, match=message):
        ringfeed.read(bad)
    rows = each_row(open_scan(tmp_path, sample_bytes=4096))  # which sees no key twice
    assert next(rows)["__key__"] == "x"
    with pytest.raises(ReadError, match=message):
        next(rows)


def test_a_large_file_is_searched_only_when_errors_are_skipped(shard, monkeypatch):
    monkeypatch.setattr(tar, "_LOOK_AHEAD_BYTES", 0)
    path = shard(members("a.jpg", "a.cls", "b.jpg", "c.jpg", "c.cls", "b.cls") + END)
    keys, errors = survivors(path)
    assert keys == ["a"]
    assert "sample 'b'" in errors[0]
    with pytest.raises(ReadError, match="sample 'b'"):
        rows_of(path, sample_bytes=1)


def test_a_sample_never_spans_shards(shard, tmp_path):
    shard(members("a.jpg") + END, "0.tar")
    shard(END, "1.tar")
    shard(members("a.cls") + END, "2.tar")
    assert [list(row) for row in rows_of(tmp_path)] == [["__key__", "jpg"], ["__key__", "cls"]]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (member("b.JPG"), "offset 2048: sample 'b' has field 'jpg' twice"),
        (member("b.__key__"), "'__key__' twice"),
        (member("b.\udcff"), "isn't UTF-8"),
        (member("b.bin", type=tarfile.GNUTYPE_SPARSE), "sparse"),
        (member("b.bin", b"", FORMATS[2], pax_headers={"GNU.sparse.major": "1"}), "sparse"),
    ],
    ids=["repeated", "key", "name", "sparse", "pax sparse"],
)
def test_a_bad_sample_is_refused_or_left_out(shard, bad, message):
    path = shard(members("a.jpg", "b.jpg") + bad + members("b.cls", "c.cls") + END)
    with pytest.raises(ReadError, match=message):
        rows_of(path)
    with skipping(True) as errors:
        rows = rows_of(path, 99_999, skip_errors=True)
    assert rows == [{"__key__": "a", "jpg": b"a.jpg"}, {"__key__": "c", "cls": b"c.cls"}]
    assert len(errors) == 1


def test_limits(shard):
    path = shard(member("a.x", bytes(600)) + member("a.y", bytes(400)) + members("b.x") + END)
    assert len(rows_of(path, max_record_bytes=1000)) == 2
    with pytest.raises(ReadError, match=r"max_record_bytes \(999\)"):
        rows_of(path, max_record_bytes=999)
    with pytest.raises(ReadError, match="max_record_bytes"):
        rows_of(shard(member("a.x", size=2**62) + END))
    with pytest.raises(ReadError, match="longer than 1 MiB"):
        rows_of(shard(member("a", size=2**40, type=tarfile.GNUTYPE_LONGNAME) + END))
    path = shard(members(*[f"frame.{n}.jpg" for n in range(1025)]) + END)
    with pytest.raises(ReadError, match="over 1,024 different extensions"):
        rows_of(path)
    assert rows_of(path, columns=["7.jpg"]) == [{"7.jpg": b"frame.7.jpg"}]


def test_a_field_that_the_schema_missed_is_refused_unless_it_is_named(shard):
    path = shard(members("a.jpg", "b.jpg", "b.txt") + END)
    with pytest.raises(ReadError, match='"txt" first appears'):
        rows_of(path, sample_bytes=1)
    assert rows_of(path, sample_bytes=1, schema={"txt": pa.string()})[1]["txt"] == "b.txt"


def test_shuffled_workers_deliver_each_sample_once(shard, tmp_path):
    for part, name in enumerate(["0.tar", "1.tgz", "2.tar.gz"]):
        numbers = range(100 * part, 100 * part + 100)
        data = b"".join(members(f"{n}.jpg") + member(f"{n}.cls", b"%d" % n) for n in numbers) + END
        shard(gzip.compress(data) if part else data, name)
    records = ringfeed.read(tmp_path, schema={"cls": pa.int64()})
    with ringfeed.Loader(records, 32, shuffle=True, num_workers=2) as loader:
        rows = [(row["cls"], row["jpg"]) for batch in loader for row in batch.to_pylist()]
    assert rows != sorted(rows) == [(n, b"%d.jpg" % n) for n in range(300)]


def test_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    data = members("a.jpg", "b.jpg") + END
    threading.Thread(target=path.write_bytes, args=[data], daemon=True).start()
    with ringfeed.Loader(ringfeed.read(path, "tar"), 2, num_workers=0) as loader:
        assert [batch["jpg"].to_pylist() for batch in loader] == [[b"a.jpg", b"b.jpg"]]


def test_corpus(corpus):
    lines = [line.split("\t") for line in (corpus / "MANIFEST.tsv").read_text().splitlines()]
    counts = {cells[0]: int(cells[6]) for cells in lines if cells[0].startswith("webdataset/")}
    assert counts
    for name, count in counts.items():
        rows = rows_of(corpus / name, 5000)
        assert len(rows) == count
        assert rows == expected(corpus / name)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_dot_inside_a_key_is_an_error_that_offers_both_readings(shard, on_error):
    path = shard(members("clip_0.5s.wav", "clip_0.7s.wav") + END)
    with pytest.raises(ReadError, match=r'key="stem".*key="prefix"'):
        ringfeed.read(path, on_error=on_error)
    assert [[*row] for row in quietly(path, key="prefix")] == [["__key__", "5s.wav", "7s.wav"]]
    assert [row["__key__"] for row in quietly(path, key="stem")] == ["clip_0.5s", "clip_0.7s"]
    assert len(quietly(shard(members("a.0.jpg", "a.seg.png", "b.0.jpg") + END))) == 2


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("link", ["b.jpg", "b.png"])
@pytest.mark.parametrize("type", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_a_link_is_an_error_unless_it_is_left_out(shard, type, link, on_error):
    path = shard(members("a.jpg", "b.cls") + member(link, type=type, linkname="a.jpg") + END)
    with pytest.raises(ReadError, match=rf"'{link}' is a \w+ link.*skip_links=True"):
        ringfeed.read(path, on_error=on_error)
    assert len(quietly(path, columns=["cls"])) == 2
    assert [row["jpg"] for row in quietly(path, skip_links=True)] == [b"a.jpg", None]


def test_a_json_member_is_parsed_as_the_struct_that_is_asked_for(shard):
    data = member("a.json", b'{\n"w": 3, "other": []}') + members("b.cls")
    options = {"schema": {"json": pa.struct({"w": pa.int32()})}, "columns": ["json"]}
    assert quietly(shard(data + END), **options) == [{"json": {"w": 3}}, {"json": None}]
    assert quietly(shard(data + END), schema={"json": "json"})[0]["json"] == {"w": 3, "other": []}
    with pytest.raises(ReadError, match="field 'json' of sample 'c'"):
        quietly(shard(data + member("c.json", b'{"w": "x"}') + END), **options)
