import io
import itertools
import random
import struct

import pytest

from ringfeed_readers.errors import ReadError
from ringfeed_readers.framing import LostFraming, cut_frames, too_long
from ringfeed_readers.io.file import File
from ringfeed_readers.reader import Split

LIMIT = 1 << 24
DAMAGE = 0xFFFFFFFF


class Dribble(io.BytesIO):
    """A stream whose reads come short, and which may end in an error."""

    def __init__(self, data, sizes, failure=None):
        super().__init__(data)
        self.sizes, self.failure, self.buffers = iter(sizes), failure, []

    def readinto(self, buffer):
        if not self.buffers or self.buffers[-1] is not buffer.base:
            self.buffers.append(buffer.base)
        count = super().readinto(buffer[: next(self.sizes)])
        if not count and self.failure:
            raise self.failure
        return count


def record(size):
    return struct.pack("<I", size) + bytes([size % 251]) * size


def length_prefixed(limit):
    def cut(data, target, final):
        end = 0
        while end < target and end + 4 <= len(data):
            (size,) = struct.unpack_from("<I", data, end)
            if size == DAMAGE:
                raise LostFraming(end, "a length is damaged")
            if size > limit:
                raise too_long(end, limit)
            if end + 4 + size > len(data):
                break
            end += 4 + size
        return end

    return cut


def frames_of(stream, target, limit=LIMIT, cut=None, eager=False, **options):
    cut = cut or length_prefixed(limit)
    split = Split(File("a", None), 0, 0, 0, chunk_bytes=target, eager=eager)
    return cut_frames(split, cut, limit, open_stream=lambda: stream, **options)


def until_error(frames):
    data = bytearray()
    with pytest.raises(ReadError) as caught:
        for frame in frames:
            data += frame.data.tobytes()
    return data, caught.value


@pytest.mark.parametrize("seed", range(20))
def test_frames_end_where_data_and_target_say(seed):
    rng = random.Random(seed)
    records = [record(rng.choice([0, 1, 9, 500, 70_000, 200_000])) for _ in range(30)]
    target = rng.choice([1, 4, 600, 65_536, 300_000, 1 << 23])
    expected = [b""]
    for one in records:
        if len(expected[-1]) >= target:
            expected.append(b"")
        expected[-1] += one
    sizes = (rng.choice([1, 3, 5000, 1 << 20]) for _ in itertools.count())
    stream = Dribble(b"".join(records), sizes)
    frames = list(frames_of(stream, target, read_size=rng.choice([None, 4096])))
    assert [frame.data.tobytes() for frame in frames] == expected
    assert [f.offset for f in frames] == [0, *itertools.accumulate(map(len, expected[:-1]))]
    assert stream.closed


def test_an_empty_file_has_no_frames(tmp_path):
    (tmp_path / "a").touch()
    assert not list(cut_frames(Split.whole(File(str(tmp_path / "a"), 0)), length_prefixed(9), 9))


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("target", [1, 30, 1 << 20])
@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        (b"\1\0", "ends inside a record"),
        (record(50)[:-1], "ends inside a record"),
        (struct.pack("<I", DAMAGE) + record(3), "length is damaged"),
        (record(101) + record(3), "max_record_bytes"),
    ],
)
def test_whole_records_come_before_the_error(tail, cause, target, eager):
    good = record(100) + record(7) * 9
    stream = Dribble(good + tail, itertools.cycle([5, 64]))
    data, error = until_error(frames_of(stream, target, 100, eager=eager))
    assert (data, error.offset) == (good, len(good))
    assert cause in error.cause


@pytest.mark.parametrize("tail", [b"", record(9)[:-1]])
def test_a_failing_stream_gives_its_whole_records_and_its_own_error(tail):
    failure = ReadError("a", "the gzip stream is cut")
    stream = Dribble(record(5) * 4 + tail, itertools.repeat(7), failure)
    assert until_error(frames_of(stream, 10)) == (record(5) * 4, failure)


def test_an_endless_record_is_refused_after_few_scans():
    scanned = []
    stream = Dribble(bytes(1 << 23), itertools.repeat(1 << 16))
    frames = frames_of(stream, 100, 1 << 22, lambda data, *_: scanned.append(len(data)) or 0)
    _, error = until_error(frames)
    assert "max_record_bytes" in error.cause
    assert max(scanned) < 5 << 20
    assert sum(scanned) < 4 << 22


def test_eager_frames_do_not_wait_for_the_next_read():
    stream = Dribble(record(6) * 3, itertools.repeat(15))
    frames = frames_of(stream, 1 << 20, eager=True)
    first = next(frames)
    assert stream.tell() == 15
    assert [len(frame.data) for frame in frames] == [20]
    assert first.data.tobytes() == record(6)


def test_a_long_eager_record_is_not_copied_at_every_read():
    stream = Dribble(record(1 << 22), itertools.repeat(4096))
    assert [len(frame.data) for frame in frames_of(stream, 100, eager=True)] == [4 + (1 << 22)]
    assert len(stream.buffers) < 10
