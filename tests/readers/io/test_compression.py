"""Compressed files and pipes give the plain file's rows, and damage is never silent."""

import bz2
import gzip
import lzma
import os
import random
import struct
import subprocess
import sys
import zlib
from contextlib import closing

import pyarrow as pa
import pytest

import ringfeed
from helpers.stored_rows import loaded
from ringfeed_readers import ReadError
from ringfeed_readers.find.paths import find_files
from ringfeed_readers.io.compression import recognize
from ringfeed_readers.io.file import File
from ringfeed_readers.io.streams import read_fully
from ringfeed_readers.scan import open_scan

PACK = {
    "gzip": lambda data: gzip.compress(data, 1),
    "zlib": lambda data: zlib.compress(data, 1),
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}
SUFFIX = {"gzip": "gz", "zlib": "zlib", "bz2": "bz2", "zstd": "zst", "lz4": "lz4", "xz": "xz"}
LINES = [f"{n} {random.Random(n % 97).getrandbits(200)}" for n in range(9000)]
TEXT = "".join(line + "\n" for line in LINES).encode()
every_codec = pytest.mark.parametrize("codec", PACK)


def lines(paths, into=None, **options):
    into = [] if into is None else into
    scan = open_scan(paths, "lines", **options)
    for split in scan.reader.splits():
        for batch in scan.read(split):
            into += batch["text"].to_pylist()
    return into


def until_error(file, read_size):
    data, buffer = bytearray(), bytearray(read_size)
    with closing(file.open()) as stream, pytest.raises(ReadError) as caught:
        while count := stream.readinto(buffer):
            data += buffer[:count]
    return bytes(data), caught.value


@every_codec
def test_members_cut_mid_line_and_empty_ones_give_every_row(tmp_path, codec):
    parts = [TEXT[:1001], b"", TEXT[1001:300_007], TEXT[300_007:]]
    for name, data in [
        ("a", PACK[codec](b"")),
        ("b", b""),
        ("c", b"".join(map(PACK[codec], parts))),
    ]:
        (tmp_path / f"{name}.txt.{SUFFIX[codec]}").write_bytes(data)
    assert lines(tmp_path) == LINES


@pytest.mark.parametrize(
    ("name", "format", "codec"),
    [
        ("a.TXT.GZ", "lines", "gzip"),
        ("a.txt.gzip", "lines", "gzip"),
        ("a.txt.bgz", "lines", "gzip"),
        ("a.txt.zstd", "lines", "zstd"),
        ("data_tfrecord-00000-of-00012.gz", "tfrecord", "gzip"),
        ("a.parquet.gzip", "parquet", None),
        ("a.gz.txt", "lines", None),
    ],
)
def test_the_name_gives_format_and_codec(tmp_path, name, format, codec):
    (tmp_path / name).touch()
    found, [file] = find_files(tmp_path)
    assert (found, file.compression) == (format, codec)


@every_codec
def test_a_cut_is_an_error_after_the_rows_before_it(tmp_path, codec):
    path = tmp_path / f"a.txt.{SUFFIX[codec]}"
    path.write_bytes(PACK[codec](TEXT[:-3]) + PACK[codec](TEXT[-3:])[:5])
    rows = []
    with pytest.raises(ReadError, match=f"{codec} stream is cut short"):
        lines(path, rows)
    assert rows == LINES[:-1]


def test_a_cut_gives_all_that_zlib_recovers_at_any_read_size(tmp_path):
    packed, path = PACK["gzip"](TEXT), tmp_path / "a.gz"
    for cut in [1, 30, len(packed) // 2, len(packed) - 1]:
        path.write_bytes(packed[:cut])
        expected = zlib.decompressobj(31).decompress(packed[:cut])
        for read_size in (333, 65_536, 1 << 22):
            data, error = until_error(File(str(path), cut, "gzip"), read_size)
            assert (data, error.offset) == (expected, len(expected))


@every_codec
def test_a_member_may_end_anywhere_in_a_read(tmp_path, codec):
    """The codec reads 64 KiB at a time, and a member's trailer may lie across that edge."""
    noise, path = random.Random(0).randbytes(1 << 16), tmp_path / "a"
    fitting = 2 * len(noise) - len(PACK[codec](noise))
    for size in range(fitting - 4, fitting + 14):
        packed = PACK[codec](noise[:size]) + PACK[codec](b"next")
        path.write_bytes(packed)
        buffer = bytearray(1 << 17)
        with closing(File(str(path), len(packed), codec).open()) as stream:
            assert buffer[: read_fully(stream, buffer)] == noise[:size] + b"next"


def test_a_flipped_bit_is_an_error(tmp_path):
    packed = bytearray(PACK["gzip"](TEXT))
    packed[-6] ^= 1
    (tmp_path / "a.txt.gz").write_bytes(packed)
    with pytest.raises(ReadError, match="gzip stream is damaged"):
        lines(tmp_path)


def test_a_zstd_window_may_take_2_gib_and_no_more(tmp_path):
    def write(window):
        block = struct.pack("<I", 2 << 3 | 1)[:3] + b"a\n"
        (tmp_path / "a.txt.zst").write_bytes(b"\x28\xb5\x2f\xfd\x00" + bytes([window]) + block)

    write((31 - 10) << 3)
    assert lines(tmp_path) == ["a"]
    write((32 - 10) << 3)
    with pytest.raises(ReadError, match="window is over 2 GiB"):
        lines(tmp_path)


@every_codec
def test_zeros_may_follow_the_last_member_and_no_other(tmp_path, codec):
    path, packed = tmp_path / f"a.txt.{SUFFIX[codec]}", PACK[codec](b"a\nb")
    path.write_bytes(packed + bytes(100_000))
    assert lines(path) == ["a", "b"]
    for damaged in (packed + bytes(100_001) + packed, packed + b"more text", bytes(100)):
        path.write_bytes(damaged)
        with pytest.raises(ReadError, match=codec):
            lines(path)


@pytest.mark.parametrize("zeros", [4, 100_000])
def test_only_xz_allows_padding_between_its_streams(tmp_path, zeros):
    for codec in ("xz", "gzip"):
        path = tmp_path / f"a.txt.{SUFFIX[codec]}"
        path.write_bytes(PACK[codec](b"a\n") + bytes(zeros) + PACK[codec](b"b\n"))
    assert lines(tmp_path / "a.txt.xz") == ["a", "b"]
    with pytest.raises(ReadError, match="zeros lie between"):
        lines(path)


@pytest.mark.parametrize("codec", ["gzip", "xz"])
def test_an_endless_line_is_refused_at_the_limit(tmp_path, codec):
    (tmp_path / f"a.txt.{SUFFIX[codec]}").write_bytes(PACK[codec](b"a" * (1 << 22)) * 2000)
    with pytest.raises(ReadError, match="max_record_bytes"):
        lines(tmp_path, max_record_bytes=1 << 20)


@every_codec
def test_a_name_that_misleads_gets_the_option_to_pass(tmp_path, codec):
    packed, other = PACK[codec](TEXT), "zst" if codec != "zstd" else "gz"
    for name, data, option in [
        ("a.txt", packed, codec),
        (f"b.txt.{SUFFIX[codec]}", TEXT, None),
        (f"c.txt.{other}", packed, codec),
    ]:
        (tmp_path / name).write_bytes(data)
        with pytest.raises(ReadError, match=f'compression="?{option}'):
            lines(tmp_path / name, encoding=None)
        assert lines(tmp_path / name, compression=option) == LINES


def test_data_that_only_starts_like_a_codec_is_plain():
    assert recognize(b"x^2 + y^2\n") is None
    assert recognize(struct.pack("<Q", 0x088B1F) + TEXT[:4088]) is None


def test_unknown_codecs_are_refused(tmp_path):
    (tmp_path / "a.txt").touch()
    with pytest.raises(ValueError, match="compression must be one of"):
        lines(tmp_path, compression="rar")


def test_a_file_that_ends_before_its_listed_size_is_an_error(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    data, error = until_error(File(str(tmp_path / "a"), 5), 2)
    assert (data, error.offset) == (b"abc", 3) and "shrunk" in error.cause


def test_a_failing_read_is_a_read_error(tmp_path):
    with open(tmp_path / "a", "wb") as unreadable:
        _, error = until_error(File("a", None, descriptor=unreadable.fileno()), 2)
    assert "can't be read" in error.cause


@pytest.mark.parametrize("codec", [None, *PACK])
def test_a_pipe_gives_what_has_come_without_waiting_for_more(codec):
    pack = PACK.get(codec, bytes)
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    _, [file] = find_files(f"/dev/fd/{reading}", "lines", compression=codec)
    assert (file.descriptor, file.size) == (reading, None)
    buffer = bytearray(100)
    with closing(file.open()) as stream:  # which is closed while the producer is still there
        for message in (b"one\n", b"two\n"):
            os.write(writing, pack(message))
            assert buffer[: stream.readinto(buffer)] == message
    os.close(reading)
    os.close(writing)


def test_standard_input_reaches_a_loader_without_workers():
    reading, writing = os.pipe()
    os.write(writing, PACK["zstd"](b"a\nb\n"))
    os.close(writing)
    original = os.dup(0)
    os.dup2(reading, 0)
    try:
        assert loaded(ringfeed.read("-", "lines", compression="zstd")) == ["a", "b"]
    finally:
        os.dup2(original, 0)
        os.close(original)
        os.close(reading)


def test_standard_input_reaches_a_worker():
    code = (
        "import ringfeed\n"
        "records = ringfeed.read('-', 'lines', compression='zstd')\n"
        "for batch in ringfeed.Loader(records, 1000, num_workers=1):\n"
        "    print(*batch['text'].to_pylist(), sep='\\n')"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], input=PACK["zstd"](TEXT), capture_output=True, timeout=120
    )
    assert done.stdout == TEXT, done.stderr


def test_a_second_reader_of_a_fifo_is_refused(tmp_path):
    os.mkfifo(tmp_path / "a.txt")
    [file] = open_scan(tmp_path / "a.txt").source.files  # with no writer, an open would hang
    with open(file.path, "r+b", buffering=0):
        with closing(file.open()), pytest.raises(ReadError, match="another reader"):
            file.open()
        file.open().close()
