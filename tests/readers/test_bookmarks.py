"""A split's frames depend on its data alone: not on where reading begins, nor on read sizes."""

import io
import json
import random
import tarfile
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.fs
import pytest

from helpers import recordios, tfrecords
from helpers.compressors import COMPRESSORS
from ringfeed_readers.errors import ReadError, Unavailable, skipping
from ringfeed_readers.formats.tfrecord import TFRecordFormat
from ringfeed_readers.io.file import File
from ringfeed_readers.reader import Splitting
from ringfeed_readers.scan import open_scan

SEEDS = range(12)


def widths(r):
    most = r.choice([3, 40, 900])
    return [r.choice([9000, *[r.randrange(most)] * 30]) for _ in range(r.randrange(30, 90))]


def draw_csv(r):
    top = r.choice(["", "\ufeff", "# a comment\n\n", "sep=;\n"])
    mark, end = ";" if "sep" in top else r.choice(",\t"), r.choice(["\n", "\r\n"])
    quoted = ['"é""b"'] if mark == "\t" else ['"a\nb"', '"é""\r\n,"']
    rows = [f"{i}{mark}{r.choice(quoted)}{mark}w{'x' * n}" for i, n in enumerate(widths(r))]
    text = top + end.join([mark.join(["id", "note", "fill"]), *rows]) + r.choice(["", end])
    return ".csv", text.encode(), {}


def draw_tfrecord(r):
    data = b"".join(tfrecords.record(r.randbytes(n)) for n in widths(r))
    return ".tfrecord", data, {"payload": "bytes"}


def draw_recordio(r):
    payloads = [r.randbytes(n + 4) + r.choice([b"", recordios.MAGIC * 2]) for n in widths(r)]
    if r.random() < 0.5:
        return ".rec", b"".join(map(recordios.dmlc, payloads)), {"dialect": "dmlc"}
    data = b"".join(recordios.aws(one, [1, 3]) for one in payloads[len(payloads) % 3 :])
    return ".rec", data, {"attribute_names": ["a-ref", "b-ref", "c-ref"]}


def draw_sagemaker(r):
    """Sparse rows that are so wide that frames are divided."""
    keys = [range(min(n, 50)) for n in widths(r)]
    rows = [recordios.tensor([1.0] * len(k), keys=k, shape=[30_000]) for k in keys]
    data = b"".join(recordios.aws(recordios.record({"values": row})) for row in rows)
    return ".rec", data, {"payload": "sagemaker"}


def archive(members, format=tarfile.PAX_FORMAT):
    out, shared = io.BytesIO(), {"comment": "for all members"}
    with tarfile.open(fileobj=out, mode="w", format=format, pax_headers=shared) as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return out.getvalue()


def draw_tar(r):
    members, optional = [], r.random() < 0.4
    for number, width in enumerate(widths(r)):
        key = f"{r.choice(['', 'long/' * 40])}{r.randrange(1000)}-{number}"
        members.append((f"{key}.bin", r.randbytes(width)))
        if not optional or number < 9 or r.random() < 0.9:
            members.append((f"{key}.cls", b"7"))
    format, copies = r.choice([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]), r.choice([1, 2])
    return ".tar", archive(members, format) * copies, {"concatenated": r.random() < 0.7}


def draw_lines(r):
    encoding = r.choice(["utf-8", "utf-8", "utf-16", "shift_jis"])
    text = "".join(f"{i} 語{'x' * n}\n" for i, n in enumerate(widths(r)))
    return ".txt", text.encode(encoding), {"encoding": encoding}


def draw_jsonl(r):
    return ".jsonl", "".join(json.dumps({"a": "x" * n}) + "\n" for n in widths(r)).encode(), {}


WITH_BOOKMARKS = [draw_csv, draw_tfrecord, draw_recordio, draw_sagemaker, draw_tar]


def damage(r, data):
    """The data as it is, or cut, or with other bytes somewhere in its second half."""
    at = r.randrange(len(data) // 2, len(data))
    other = r.choice([b'\n"', b"\xff", bytes(600), r.randbytes(600)])
    return r.choice([data, data[:at], data[:at] + other + data[at + len(other) :]])


class Reading(NamedTuple):
    frames: list
    error: tuple | None


def reading(scan, split, first=0, bookmark=()):
    frames = []
    try:
        for f in scan.chunks(split, first, bookmark):
            frames.append((f.offset, f.data.tobytes(), f.line, f.context, f.bookmark))
    except ReadError as error:
        return Reading(frames, (type(error), error.cause, error.offset, error.line))
    return Reading(frames, None)


def opened(path, chunk_bytes, **options):
    scan = open_scan(path, sample_bytes=4000 if str(path).endswith(".tar") else 1, **options)
    scan = scan.with_splitting(Splitting(same_everywhere=True))
    return scan, replace(scan.reader.splits()[0], chunk_bytes=chunk_bytes)


def on_a_store(path):
    store = pyarrow.fs.SubTreeFileSystem(str(path.parent), pyarrow.fs.LocalFileSystem())
    return {"path": path.name, "filesystem": store}


class Reads:
    """Watches every stream: it notes the ranges that are read, and can shorten or fail reads."""

    def __init__(self, monkeypatch):
        self.ranges, self.size, self.fails_at = [], lambda: None, None
        open_file = File.open

        def watched(file, start=0, stop=None):
            return Watched(self, open_file(file, start, stop), start)

        monkeypatch.setattr(File, "open", watched)


class Watched:
    def __init__(self, reads, stream, at):
        self.reads, self.stream, self.at, self.close = reads, stream, at, stream.close

    def readinto(self, buffer):
        room = memoryview(buffer)[: self.reads.size()]
        if self.reads.fails_at is not None:
            room = room[: self.reads.fails_at - self.at]
            if not room:
                raise Unavailable("a", "the store fails")
        count = self.stream.readinto(room)
        self.reads.ranges.append((self.at, self.at + count))
        self.at += count
        return count


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("draw", WITH_BOOKMARKS)
def test_a_bookmark_gives_the_frames_and_the_error_of_an_unbroken_reading(tmp_path, draw, seed):
    r = random.Random(seed)
    suffix, data, options = draw(r)
    (path := tmp_path / f"a{suffix}").write_bytes(damage(r, data))
    options |= {"skip_errors": True} if seed % 4 == 1 else {}
    options |= {"max_record_bytes": 8000, "skip_errors": True} if seed % 6 == 5 else {}
    size = r.choice([1, 700, 5000, 1 << 20])
    scan, split = opened(path, size, **options)
    frames, error = reading(scan, split)
    if draw is not draw_tar:
        assert all(bookmark for *_, bookmark in frames)
    if seed % 2:
        scan, split = opened(chunk_bytes=size, **on_a_store(path), **options)
    for first in r.sample(range(1, len(frames) + 1), min(len(frames), 10)):
        bookmark = tuple(json.loads(json.dumps(frames[first - 1][-1])))
        assert reading(scan, split, first, bookmark) == (frames[first:], error)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("draw", [*WITH_BOOKMARKS, draw_lines, draw_jsonl])
def test_no_frame_depends_on_read_sizes(tmp_path, monkeypatch, draw, seed):
    r = random.Random(seed)
    suffix, data, options = draw(r)
    codec = r.choice(list(COMPRESSORS))
    stored = COMPRESSORS[codec](damage(r, data))
    path = tmp_path / f"a{suffix}{codec}"
    path.write_bytes(damage(r, stored) if codec else stored)
    options |= {"skip_errors": True, "max_record_bytes": r.choice([8000, 1 << 20])}
    size = r.choice([1, 700, 5000, 1 << 20]) if codec else r.choice([700, 5000, 1 << 20])
    with skipping(True) as unreadable:
        scan, split = opened(path, size, **options)
    if unreadable:
        return
    expected = reading(scan, split)
    if draw is draw_lines:
        options |= {name: r.choice([7, 300]) for name in ("buffer_capacity", "read_size")}
    assert reading(*opened(chunk_bytes=size, **on_a_store(path), **options)) == expected
    Reads(monkeypatch).size = lambda: r.choice([1, 3, 100, 511, 5000])
    monkeypatch.setattr("ringfeed_readers.framing.READ_SIZE", r.choice([16, 1000]))
    assert reading(*opened(path, size, **options)) == expected


def written(tmp_path, draw, seed=0):
    """A sound file that is many reads long."""
    if draw is draw_tar:
        r = random.Random(seed)
        members = [(f"{r.random():.12f}"[2:] + ".bin", r.randbytes(500)) for _ in range(200)]
        suffix, data, options = ".tar", archive(members), {}
    elif draw is draw_csv:
        rows = (f"{(i + seed) % 10},text\n" for i in range(30_000))
        suffix, data, options = ".csv", ("id,name\n" + "".join(rows)).encode(), {}
    else:
        suffix, data, options = draw(random.Random(0))
        data *= 200_000 // len(data) + 1
    (path := tmp_path / f"a{suffix}").write_bytes(data)
    return path, options


@pytest.mark.parametrize("draw", WITH_BOOKMARKS)
def test_only_the_top_and_the_rest_are_read(tmp_path, monkeypatch, draw):
    path, options = written(tmp_path, draw)
    scan, split = opened(path, 3000, **options)
    frames, _ = reading(scan, split)
    first, reads = len(frames) * 9 // 10, Reads(monkeypatch)
    assert reading(scan, split, first, frames[first - 1][-1]) == (frames[first:], None)
    top, rest = 16 << 10, frames[first][0] - (2 << 10)
    assert rest > 4 * top
    assert all(stop <= top or start >= rest for start, stop in reads.ranges)


@pytest.mark.parametrize("draw", WITH_BOOKMARKS)
def test_a_file_rewritten_at_its_size_is_an_error_that_is_never_skipped(tmp_path, draw):
    path, options = written(tmp_path, draw)
    scan, split = opened(path, 3000, **options)
    frames, _ = reading(scan, split)
    data = path.read_bytes()
    path.write_bytes(data[:1000] + data[1001:] + b"\n")
    scan, split = opened(path, 3000, **options, skip_errors=True)
    with pytest.raises(Unavailable, match=r"offset \d+: the file has changed"), skipping(True):
        next(scan.chunks(split, len(frames) - 9, frames[-10][-1]))


def test_a_csv_header_that_has_become_unreadable_is_such_a_change(tmp_path):
    path, _ = written(tmp_path, draw_csv)
    scan, split = opened(path, 3000)
    bookmark = next(scan.chunks(split)).bookmark
    path.write_bytes(path.read_bytes().replace(b"id,name", b"id,n\0me"))
    with pytest.raises(Unavailable), skipping(True):
        next(scan.chunks(split, 1, bookmark))


@pytest.mark.parametrize("draw", WITH_BOOKMARKS)
def test_a_store_that_fails_cuts_no_frame_short(tmp_path, monkeypatch, draw):
    path, options = written(tmp_path, draw)
    scan, split = opened(path, 60_000, **options)
    whole, _ = reading(scan, split)
    Reads(monkeypatch).fails_at = 110_000
    frames, (kind, *_) = reading(scan, split)
    assert kind is Unavailable
    assert frames and frames == whole[: len(frames)]
    assert frames[-1][0] < 70_000


def test_a_header_alone_is_given_once(tmp_path):
    (tmp_path / "a.csv").write_text("id,name\n")
    scan, split = opened(tmp_path, 100)
    (frame,) = scan.chunks(split)
    assert not list(scan.chunks(split, 1, frame.bookmark))


@pytest.mark.parametrize(
    ("name", "encoding", "eager"),
    [("a.csv.gz", "utf-8", False), ("a.csv", "utf-16", False), ("a.csv", "utf-8", True)],
)
def test_no_bookmark_where_an_offset_is_no_place(tmp_path, name, encoding, eager):
    data = ("id,name\n" + "1,one\n" * 99).encode(encoding)
    (tmp_path / name).write_bytes(COMPRESSORS[name[5:]](data))
    scan, split = opened(tmp_path, 100, encoding=encoding)
    assert {frame.bookmark for frame in scan.chunks(replace(split, eager=eager))} == {()}


@pytest.mark.parametrize("method", ["frames", "chunks"])
def test_a_subclass_that_picks_its_own_frames_is_asked_for_them(tmp_path, method):
    def every_other(self, split, schema=None, first=0):
        return islice(TFRecordFormat.frames(self, split), 2 * first, None, 2)

    path, options = written(tmp_path, draw_tfrecord)
    scan, split = opened(path, 3000, **options)
    subclass = type("EveryOther", (TFRecordFormat,), {method: every_other})
    scan = replace(scan, reader=subclass(scan.source, **options))
    frames, _ = reading(scan, split)
    assert reading(scan, split, 3, frames[2][-1]) == (frames[3:], None)


@pytest.mark.parametrize("look_ahead", [0, 1 << 20])
@pytest.mark.parametrize("skip_errors", [False, True])
@pytest.mark.parametrize("again", [["3.extra"], ["3.a"], ["25.a", "25.b"], ["3.a", "3.b"]])
def test_a_tar_key_that_comes_again(tmp_path, monkeypatch, again, skip_errors, look_ahead):
    monkeypatch.setattr("ringfeed_readers.formats.tar._LOOK_AHEAD_BYTES", look_ahead)
    names = [f"{key}.{field}" for key in range(40) for field in "ab"]
    names[60:60] = again
    (tmp_path / "a.tar").write_bytes(archive((name, b"x") for name in names))
    scan, split = opened(tmp_path / "a.tar", 4000, skip_errors=skip_errors, columns=["a", "b"])
    frames, error = reading(scan, split)
    assert "aren't adjacent" in error[1]
    resumed = reading(scan, split, 5, frames[4][-1])
    if again == ["3.a", "3.b"] and not skip_errors:  # two whole samples, as the docs say
        assert resumed.error is None and resumed.frames[: len(frames) - 5] == frames[5:]
    else:
        assert resumed == (frames[5:], error)


@pytest.mark.parametrize("codec", ["", ".gz", ".zst"])
@pytest.mark.parametrize("draw", [draw_csv, draw_tfrecord, draw_recordio, draw_tar])
def test_a_suspended_split_holds_no_frame_and_less_than_it_states(tmp_path, draw, codec):
    path, options = written(tmp_path, draw)
    data = path.read_bytes() * 30
    (path := tmp_path / f"long{path.suffix}{codec}").write_bytes(COMPRESSORS[codec](data))
    options |= {"concatenated": True} if draw is draw_tar else {}
    scan, split = opened(path, 2 << 20, **options)
    stated = scan.reader.open_bytes(fetching=False)
    assert stated == scan.reader.open_bytes(fetching=True)
    for chunks in scan.chunks(split), scan.chunks(split, 1, next(scan.chunks(split)).bookmark):
        before = pa.total_allocated_bytes()
        assert len(next(chunks).data) >= 2 << 20
        assert pa.total_allocated_bytes() - before < min(stated, 2 << 20)
