import io
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ringfeed_readers import File
from ringfeed_readers.errors import ReadError
from ringfeed_readers.formats.lines import TextLineRecordReader


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.txt"


@pytest.mark.parametrize(
    ("data", "records"),
    [
        (b"", []),
        (b"\n", [b""]),
        (b"a\nb", [b"a", b"b"]),
        (b"a\n\n\nb\n", [b"a", b"", b"", b"b"]),
        (b"\xef\xbb\xbfa\r\n\xff\r", [b"\xef\xbb\xbfa\r", b"\xff\r"]),
    ],
)
def test_records_come_untouched_and_then_none(path, data, records):
    path.write_bytes(data)
    with TextLineRecordReader(path) as reader:
        assert [reader.read_record() for _ in range(len(records) + 2)] == [*records, None, None]


@pytest.mark.parametrize("seed", range(30))
def test_buffer_and_read_sizes_never_change_the_records(path, seed):
    rng = random.Random(seed)
    delimiter = bytes([rng.randrange(256)])
    data = rng.randbytes(rng.choice([10, 3000])) + delimiter * rng.randrange(3)
    path.write_bytes(data)
    sizes = {name: rng.choice([1, 2, 7, 300, 1 << 20]) for name in ("buffer_capacity", "read_size")}
    with TextLineRecordReader(path, delimiter=delimiter, **sizes) as reader:
        assert list(reader) == data.removesuffix(delimiter).split(delimiter)


def test_a_record_may_be_longer_than_the_buffer(path):
    path.write_bytes(b"a\n" + b"x" * 3_000_000 + b"\nb")
    assert list(TextLineRecordReader(path, buffer_capacity=16)) == [b"a", b"x" * 3_000_000, b"b"]


def test_the_buffer_is_filled_read_size_at_a_time(path, monkeypatch):
    asked = []

    class Watched(io.FileIO):
        def readinto(self, buffer):
            asked.append(len(buffer))
            return super().readinto(buffer)

    monkeypatch.setattr(File, "open", lambda file: Watched(file.path))
    path.write_bytes(b"a\n" * 500_000)
    with TextLineRecordReader(path, buffer_capacity=200_000, read_size=1000) as reader:
        assert reader.read_record() == b"a"
    assert max(asked) == 1000
    assert 200_000 <= sum(asked) < 300_000


def test_a_late_fifo_gives_each_record_as_soon_as_it_is_whole(path):
    received = threading.Event()

    def write():
        os.mkfifo(path)
        with open(path, "wb", buffering=0) as fifo:
            fifo.write(b"one\ntw")
            in_time = received.wait(20)
            fifo.write(b"o\n" + b"x" * 300_000)
        return in_time

    with TextLineRecordReader(path) as reader, ThreadPoolExecutor() as pool:
        writer = pool.submit(lambda: threading.Event().wait(0.05) or write())
        assert reader.read_record() == b"one"
        received.set()
        assert list(reader) == [b"two", b"x" * 300_000]
        assert writer.result()


def test_a_missing_file_times_out_at_every_read(path):
    reader = TextLineRecordReader(path, file_creation_timeout=0.02)
    for _ in range(2):
        with pytest.raises(ReadError, match=r"a\.txt: did not appear.*file_creation_timeout="):
            reader.read_record()


def test_a_record_over_the_limit_comes_after_those_before_it(path):
    path.write_bytes(b"1234\n12345\n1\n")
    reader = TextLineRecordReader(path, max_record_bytes=4)
    assert reader.read_record() == b"1234"
    with pytest.raises(ReadError, match=r"offset 5: .*max_record_bytes"):
        reader.read_record()


def test_a_closed_reader_refuses_to_read(path):
    path.write_bytes(b"a\nb\n")
    with TextLineRecordReader(path) as reader:
        reader.read_record()
    with pytest.raises(ValueError, match="closed"):
        reader.read_record()


@pytest.mark.parametrize(
    "options",
    [{"delimiter": b"\r\n"}, {"delimiter": "é"}, {"read_size": 0}, {"buffer_capacity": -1}],
)
def test_a_bad_option_is_named(path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        TextLineRecordReader(path, **options)
