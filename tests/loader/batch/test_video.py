"""`Video` against a decode of every frame in order."""

import io
import socket
import struct

import numpy as np
import pyarrow as pa
import pytest
import torch

from helpers.recordings import all_frames, movie, signal, sound_by_ffmpeg
from ringfeed import Audio, Loader, ReadError, Video, read
from ringfeed.batch import video as video_module

av = pytest.importorskip("av")

SHAPE = 32, 48
STEADY = range(72)
UNSTEADY = np.cumsum([0, *np.random.default_rng(0).choice([1, 1, 2, 7], 71)])
B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
# x265's cutree writes past its buffers for a frame as narrow as these.
X265 = {"x265-params": "log-level=none:pools=none:cutree=0"}
MOVIES = {
    "B-frames": lambda: movie(STEADY, **B_FRAMES),
    "open groups": lambda: movie(STEADY, **{"x264-params": "b-adapt=0:scenecut=0:open-gop=1"}),
    "fragments": lambda: movie(STEADY, muxing={"movflags": "frag_keyframe+empty_moov"}),
    "edit list": lambda: movie(range(-5, 72), **B_FRAMES),
    "HEVC": lambda: movie(STEADY, codec="libx265", **X265),
    "Matroska": lambda: movie(STEADY, "matroska", **B_FRAMES),
    "WebM with no duration": lambda: movie(STEADY, "webm", "libvpx", muxing={"live": "1"}),
    "transport stream": lambda: movie(STEADY, "mpegts", **B_FRAMES),
    "FLV": lambda: movie(STEADY, "flv", **B_FRAMES),
    "Xvid": lambda: movie(STEADY, "avi", "mpeg4", bf="2"),
    "WMV": lambda: movie(STEADY, "asf", "wmv2"),
    # These have no true time for each frame, or no frame that a decoder can start at.
    "H.264 in AVI": lambda: movie(STEADY, "avi", **B_FRAMES),
    "program stream": lambda: movie(STEADY, "mpeg", "mpeg2video", bf="2"),
    "intra refresh": lambda: movie(STEADY, **{"x264-params": "intra-refresh=1:scenecut=0"}),
}
COUNTED = ("H.264 in AVI", "program stream", "intra refresh")


def clips(files, *arguments, size=SHAPE, on_error="raise", **options):
    """`[B, frames, H, W, 3]`"""
    records = read(pa.table({"clip": files}), on_error=on_error)
    tensors = {"x": Video("clip", *arguments, size, **options)}
    (batch,) = Loader(records, len(files), tensors=tensors, num_workers=0)
    return batch["x"].permute(0, 1, 3, 4, 2).numpy()


def numbers(data, *arguments, copies=1, **options):
    """Each delivered frame's place in the sequential decode, which it must equal exactly."""
    places = {frame.tobytes(): number for number, frame in enumerate(all_frames(data))}
    found = clips([data] * copies, *arguments, **options)
    return [[places[frame.tobytes()] for frame in clip] for clip in found]


@pytest.mark.parametrize("name", MOVIES)
def test_frames_are_those_of_a_sequential_decode(name, monkeypatch):
    data = MOVIES[name]()
    assert len(all_frames(data)) == 72
    if name not in COUNTED:
        monkeypatch.delattr(video_module, "_CountedTimeline")
    assert numbers(data, 8) == [list(range(32, 40))]
    assert numbers(data, 5, fps=8) == [[29, 32, 35, 38, 41]]
    assert numbers(data, 6, clip="even") == [np.linspace(0, 71, 6).astype(int).tolist()]
    assert numbers(data, 75) == numbers(data, 75, clip="even") == [[*STEADY, 71, 71, 71]]
    for step, fps in ((1, None), (4, 6)):
        for clip in numbers(data, 4, fps=fps, clip="random", copies=10):
            assert clip == list(range(clip[0], clip[0] + 4 * step, step))


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_variable_rate_gives_the_frame_that_is_on_screen(format):
    data = movie(UNSTEADY, format, **B_FRAMES)

    def on_screen(times):
        return (np.searchsorted(UNSTEADY, times, "right") - 1).tolist()

    for clip in numbers(data, 6, fps=8, clip="random", copies=20):
        times = UNSTEADY[clip[0]] + 3 * np.arange(6)
        assert clip == on_screen(times) and times[-1] <= UNSTEADY[-1]
    for clip in numbers(data, 30, clip="random", copies=10):
        assert clip == list(range(clip[0], clip[0] + 30))
    assert numbers(data, 9, clip="even") == [on_screen(np.linspace(0, UNSTEADY[-1], 9))]


def test_a_random_clip_may_start_at_any_frame_that_leaves_room():
    starts = [clip[0] for clip in numbers(movie(range(6)), 3, clip="random", copies=80)]
    assert len(counts := np.bincount(starts)) == 4 and counts.min() > 10


def test_a_short_or_slow_video_repeats_frames():
    assert numbers(movie(range(1)), 2, clip="random") == [[0, 0]]
    assert numbers(movie(range(7)), 5, fps=8, clip="random") == [[0, 3, 6, 6, 6]]
    assert numbers(movie(range(3), "matroska", rate=1), 5, fps=2) == [[0, 0, 1, 1, 2]]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_rotation_tag_is_applied(degrees, mirrored):
    data = movie(range(3), turn=(degrees, mirrored))
    shown = np.rot90(all_frames(data), degrees // 90, (1, 2))  # PyAV's are counterclockwise
    shown = shown[:, :, ::-1] if mirrored else shown
    np.testing.assert_array_equal(clips([data], 3, size=shown.shape[1:3])[0], shown)


def test_a_clip_has_one_crop_and_flip_and_is_normalised():
    data = movie(range(4))
    frames = all_frames(data)[:, :, 8:40]
    found = clips([data] * 12, 4, size=32, flip=True, mean=0.5, std=0.25)
    levels = np.rint((found * 0.25 + 0.5) * 255)
    flips = [np.array_equal(clip, frames[:, :, ::-1]) for clip in levels]
    assert found.dtype == np.float32 and 0 < sum(flips) < 12
    assert all(
        flip or np.array_equal(clip, frames) for clip, flip in zip(levels, flips, strict=True)
    )


class Counting(io.BytesIO):
    taken = 0

    def read(self, size):
        self.taken += len(data := super().read(size))
        return data


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_long_video_is_sought_into(format):
    with av.open(file := Counting(), "w", format) as container:
        stream = container.add_stream("mjpeg", 24, width=48, height=32, pix_fmt="yuvj420p")
        noise = np.random.default_rng(0).integers(256, size=(*SHAPE, 3), dtype=np.uint8)
        (key,) = stream.encode(av.VideoFrame.from_ndarray(noise, "rgb24"))
        for number in range(8000):
            packet = av.Packet(bytes(key))
            packet.stream, packet.time_base, packet.is_keyframe = stream, key.time_base, True
            packet.pts = packet.dts = number
            container.mux(packet)
    for clip in ("center", "even"):
        file.taken = 0
        out = np.zeros((3, *SHAPE, 3), np.uint8)
        video_module.write_clip(Video("a", 3, SHAPE, clip=clip), file, 0, out)
        assert out.any() and file.taken < len(file.getvalue()) / 4


def _claiming(data, box, offset, value):
    place = data.index(box) + offset
    return data[:place] + value + data[place + len(value) :]


def bad_files():
    mp4, mkv = movie(STEADY, muxing={"movflags": "frag_keyframe"}), movie(STEADY, "matroska")
    jpegs = movie(range(2), "avi", "mjpeg", strict="unofficial")
    return {
        "empty": b"",
        "text": b"no video",
        "null": None,
        "no index": movie(STEADY)[:3000],
        "cut MP4": mp4[: len(mp4) * 2 // 3],
        "cut Matroska": mkv[: len(mkv) // 2],
        "only sound": sound_by_ffmpeg(signal(0.2, 8000), 8000, "mp4", "aac"),
        "absurd size": _claiming(jpegs, b"\xff\xc0", 5, struct.pack(">HH", 16000, 16000)),
        "absurd duration": _claiming(mkv, b"\x44\x89\x88", 3, struct.pack(">d", 1e12)),
    }


def test_a_bad_file_is_named_or_skipped(tmp_path):
    good, bad = movie(range(4)), bad_files()
    for name, data in bad.items():
        if data is not None:
            (tmp_path / name).write_bytes(data)
        with pytest.raises(ReadError, match=r'the video .*on_error="skip"') as caught:
            clips([name], 2, root=tmp_path)
        assert caught.value.file == str(tmp_path / name)
    records = read(pa.table({"clip": [*bad.values(), good], "n": range(10)}), on_error="skip")
    loader = Loader(records, 10, tensors={"x": Video("clip", 4, SHAPE), "n": "n"}, num_workers=0)
    with pytest.warns(UserWarning, match="Skipped"):
        (batch,) = loader
    assert batch["n"].tolist() == [9] and loader.stats().skipped == 9
    assert torch.equal(batch["x"][0].permute(0, 2, 3, 1), torch.from_numpy(all_frames(good)))


def test_a_file_can_not_lead_to_another_file_or_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(movie(range(4), "mpegts"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        lists = {
            "a.ffconcat": "ffconcat version 1.0\nfile other.ts\n",
            "b.m3u8": playlist.format("other.ts"),
            "c.m3u8": playlist.format(url),
            "d.mp3": "ID3\4\0\0\0\0\0\0ffconcat version 1.0\nfile other.ts\n",
        }
        for name, text in lists.items():
            (tmp_path / name).write_text(text)
        for name in ("a.ffconcat", "b.m3u8"):  # left to itself, FFmpeg follows them
            with av.open(name) as container:
                assert container.streams.video
        for name in [*lists, url, "concat:other.ts"]:
            for spec in (Video("a", 1, 8, root="."), Audio("a", 8000, root=".")):
                with pytest.raises(ReadError, match=r"no known format|does not exist"):
                    list(
                        Loader(read(pa.table({"a": [name]})), 1, tensors={"x": spec}, num_workers=0)
                    )
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 0}, "frames must be at least 1"),
        ({"fps": 0}, "fps must be above 0"),
        ({"clip": "start"}, "clip must be"),
        ({"clip": "even", "fps": 8}, "Leave out fps="),
        ({"mean": 0.5}, "Video's mean and std"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Video(**{"column": "a", "frames": 4, "size": 8, **options})


def test_columns_share_a_clip_and_a_column_named_twice_does_not():
    files = [movie(range(9), "avi", "mpeg4")] * 8
    options = {"clip": "random", "crop": "random", "flip": True}
    specs = {key: Video(key[0], 2, 8, **options) for key in ("left", "right", "left again")}
    (batch,) = Loader(read(pa.table({"l": files, "r": files})), 8, tensors=specs, num_workers=0)
    assert torch.equal(batch["left"], batch["right"])
    assert not torch.equal(batch["left"], batch["left again"])


def test_a_random_clip_comes_with_its_own_sound():
    """Each frame's brightness, and each sample's value, tells its time."""
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        video = container.add_stream("ffv1", 24, width=8, height=8, pix_fmt="bgr0")
        audio = container.add_stream("pcm_f32le", 1000, layout="mono")
        for number in range(96):
            frame = av.VideoFrame.from_ndarray(np.full((8, 8, 3), number, np.uint8), "rgb24")
            container.mux(video.encode(frame))
        times = np.arange(4000, dtype=np.float32)[None] / 1000
        frame = av.AudioFrame.from_ndarray(times, "flt", "mono")
        frame.sample_rate, frame.pts = 1000, 0
        container.mux([*video.encode(), *audio.encode(frame), *audio.encode()])
    specs = {
        "sound": Audio("a", 1000, seconds=1, crop="random"),
        "clip": Video("a", 8, 8, fps=8, clip="random"),
    }
    (batch,) = Loader(read(pa.table({"a": [file.getvalue()] * 9})), 9, tensors=specs, num_workers=0)
    heard, seen = batch["sound"][:, 0], batch["clip"][:, 0, 0, 0, 0] / 24
    assert heard.std() > 0.3 and (heard - seen).abs().max() <= 1 / 8
