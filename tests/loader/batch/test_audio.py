"""`Audio` against decoding each whole file, and resampling that with soxr."""

import io
import struct
import sys
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pytest
import torch

from helpers.recordings import movie, signal, sound, sound_by_ffmpeg
from ringfeed import Audio, Loader, ReadError, Video, read
from ringfeed.batch.audio import read_wave
from ringfeed.batch.encoded import BadMedia
from ringfeed.batch.ends import sole_recording
from ringfeed.batch.signatures import format_of

av, soundfile, soxr = map(pytest.importorskip, ("av", "soundfile", "soxr"))

RATE = 16_000
SOUNDS = {
    "WAV": (44_100, 2, "WAV", None),
    "WAV of 24 bits": (RATE, 1, "WAV", "PCM_24"),
    "WAV that can't seek": (8000, 1, "WAV", "GSM610"),
    "AIFF": (11_025, 3, "AIFF", None),
    "SPHERE": (8000, 1, "NIST", None),
    "FLAC": (RATE, 2, "FLAC", None),
    "MP3": (RATE, 1, "MP3", None),
    "Vorbis": (22_050, 1, "OGG", "VORBIS"),
    "Opus": (24_000, 1, "OGG", "OPUS"),
}
BY_FFMPEG = {
    "M4A": lambda: sound_by_ffmpeg(signal(5, 22_050, 2), 22_050, "mp4", "aac", aac_pns="0"),
    "ALAC": lambda: sound_by_ffmpeg(signal(5, RATE), RATE, "ipod", "alac"),
    "AAC": lambda: sound_by_ffmpeg(signal(5, RATE), RATE, "adts", "aac", aac_pns="0"),
    # Its first frame is loud, so a guess from that frame's size falls short.
    "MP3 with no tag": lambda: sound(signal(5, RATE), RATE, "MP3")[288:],
    "MP3 after zeros": lambda: bytes(99) + sound(signal(5, RATE), RATE, "MP3")[288:],
    "MP3 in WAV": lambda: sound_by_ffmpeg(signal(5, RATE), RATE, "wav", "libmp3lame"),
    "WAV of no length": lambda: _with(
        _with(sound(signal(5, RATE), RATE), 4, bytes(4)), 40, bytes(4)
    ),
    "FLAC of no length": lambda: _with(sound(signal(5, RATE), RATE, "FLAC"), 22, bytes(4)),
}


def _with(data, place, value):
    return data[:place] + value + data[place + len(value) :]


def batch_of(files, on_error="raise", **tensors):
    records = read(pa.table({"a": files}), on_error=on_error)
    (batch,) = Loader(records, len(files), tensors=tensors, num_workers=0)
    return {key: tensor.numpy() for key, tensor in batch.items()}


def waves(files, **options):
    return batch_of(files, x=Audio("a", RATE, **options))["x"]


def resampled(samples, rate):
    return samples if rate == RATE else soxr.resample(samples, rate, RATE)


def by_pyav(data):
    with av.open(io.BytesIO(data)) as container:
        as_floats, frames = av.AudioResampler("fltp"), container.decode(audio=0)
        parts = [part.to_ndarray() for frame in frames for part in as_floats.resample(frame)]
        return np.concatenate(parts, 1).T.copy(), container.streams.audio[0].rate


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-6)


def check_parts(data, whole):
    """`whole` is the mono recording at `RATE`."""
    spare = len(whole) - 4000
    assert_close(waves([data], seconds=0.25)[0], whole[:4000])
    assert_close(waves([data], seconds=0.25, crop="center")[0], whole[spare // 2 :][:4000])
    for draw in np.linspace(0, 1 - 1e-9, 12):
        part = read_wave(Audio("a", RATE, seconds=0.25, crop="random"), io.BytesIO(data), draw)
        assert_close(part[0], whole[int(draw * (spare + 1)) :][:4000])


@pytest.mark.parametrize("name", SOUNDS)
def test_samples_are_soundfiles_resampled_by_soxr(name, tmp_path):
    rate, channels, *format = SOUNDS[name]
    (tmp_path / "a.raw").write_bytes(data := sound(signal(5, rate, channels), rate, *format))
    with soundfile.SoundFile(io.BytesIO(data)) as file:
        samples = file.read(file.frames, "float32", always_2d=True)
    whole = resampled(samples.mean(1), rate)
    np.testing.assert_array_equal(waves([data])[0], whole)
    np.testing.assert_array_equal(waves(["a.raw"], root=tmp_path)[0], whole)
    np.testing.assert_array_equal(waves([data], mono=False)[0], resampled(samples, rate).T)
    check_parts(data, whole)


@pytest.mark.parametrize("name", BY_FFMPEG)
def test_other_formats_are_pyavs(name):
    samples, rate = by_pyav(data := BY_FFMPEG[name]())
    if name == "M4A":
        samples = samples[: 5 * rate]  # the rest pads its last frame
    assert_close(waves([data], mono=False)[0], resampled(samples, rate).T)
    check_parts(data, resampled(samples.mean(1), rate))


def test_webm_is_whole_and_is_sought_to_within_a_millisecond():
    data = sound_by_ffmpeg(signal(4, 48_000), 48_000, "webm", "libopus", compression_level="0")
    whole = by_pyav(data)[0][:, 0]
    np.testing.assert_array_equal(batch_of([data], x=Audio("a", 48_000))["x"][0], whole)
    (part,) = batch_of([data], x=Audio("a", 48_000, seconds=0.5, crop="center"))["x"]
    starts = range(84_000 - 48, 84_000 + 49)
    assert min(abs(whole[start:][:24_000] - part).max() for start in starts) < 1e-4


def test_rows_are_padded_with_zeros_which_the_mask_tells():
    parts = [signal(seconds, RATE, seed=1)[:, 0] for seconds in (0.1, 0.3, 0)]
    files = [sound(part, RATE, subtype="FLOAT") for part in parts]
    for seconds, length in ((None, 4800), (0.2, 3200), (0.5, 8000)):
        mask, wave = (Audio("a", RATE, seconds=seconds, mask=mask) for mask in (True, False))
        batch = batch_of(files, mask=mask, wave=wave)
        assert batch["wave"].dtype == np.float32 and batch["mask"].dtype == np.int64
        for part, row, ones in zip(parts, batch["wave"], batch["mask"], strict=True):
            np.testing.assert_array_equal(row, np.pad(part, (0, length))[:length])
            np.testing.assert_array_equal(ones, np.arange(length) < len(part))


def test_mono_fills_every_channel_and_other_channels_are_silent():
    parts = [signal(0.1, RATE, channels) for channels in (1, 2, 3)]
    one, two, three = waves([sound(part, RATE, subtype="FLOAT") for part in parts], mono=False)
    assert (one == parts[0].T).all() and (three == parts[2].T).all()
    assert (two[:2] == parts[1].T).all() and not two[2].any()


def test_columns_share_a_random_crop_and_a_column_named_twice_does_not():
    ramp = np.arange(1004, dtype=np.float32)
    files = [sound(ramp, 1000, subtype="FLOAT")] * 100
    specs = {k: Audio(k[0], 1000, seconds=1, crop="random") for k in ("noisy", "clean", "n again")}
    (batch,) = Loader(read(pa.table({"n": files, "c": files})), 100, tensors=specs, num_workers=0)
    assert set(batch["noisy"][:, 0].tolist()) == {0, 1, 2, 3, 4}
    assert torch.equal(batch["noisy"], batch["clean"])
    assert not torch.equal(batch["noisy"], batch["n again"])


def test_a_long_recording_is_sought_into(tmp_path):
    """The file is sparse, and decoding it whole would take 3.6 GB."""
    size, ramp = 1_800_000_000, np.arange(RATE, dtype=np.int16)
    with (tmp_path / "long.wav").open("wb") as file:
        file.write(_with(sound(ramp[:0], RATE), 40, struct.pack("<I", size)))
        file.seek(44 + size // 2 - RATE)
        file.write(ramp.tobytes())
        file.truncate(44 + size)
    part = waves(["long.wav"], root=tmp_path, seconds=1, crop="center")
    np.testing.assert_array_equal(part[0] * 2**15, ramp)
    with pytest.raises(ReadError, match=r"long\.wav.*56,250 seconds.*seconds="):
        waves(["long.wav"], root=tmp_path)


def test_a_wav_that_was_written_to_a_pipe_is_whole():
    data = sound(signal(0.1, RATE), RATE)
    for size in (0xFFFFFFFF, 0x7FFFF000, len(data)):
        np.testing.assert_array_equal(
            waves([_with(data, 40, struct.pack("<I", size))]), waves([data])
        )


def test_a_bad_file_is_named_or_skipped(tmp_path):
    samples = signal(3, RATE)
    wav, flac = sound(samples, RATE), sound(samples, RATE, "FLAC")
    whole = [sound(samples, RATE, format) for format in ("WAV", "AIFF", "FLAC", "MP3", "OGG")]
    bad = [data[: len(data) * 3 // 4] for data in [*whole, BY_FFMPEG["ALAC"]()]]
    bad += [b"", b"no sound", movie(range(2))]
    bad += [_with(flac, 22, b"\xff" * 4)]  # these are absurdly long
    bad += [_with(wav, 24, struct.pack("<I", rate)) for rate in (1, 100)]
    for number, data in enumerate(bad):
        (tmp_path / str(number)).write_bytes(data)
        with pytest.raises(ReadError, match=r'the audio .*on_error="skip"') as caught:
            waves([str(number)], root=tmp_path)
        assert caught.value.file == str(tmp_path / str(number))
    with pytest.warns(UserWarning, match="Skipped"):
        specs = {"x": Audio("a", RATE), "mask": Audio("a", RATE, mask=True)}
        batch = batch_of([*bad, None, wav], "skip", **specs)
    assert (batch["x"] == waves([wav])).all() and batch["mask"].shape == (1, 3 * RATE)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_false_size_prints_nothing(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (ignored := []).append)
    data = sound(signal(0.05, RATE), RATE, "AIFF")
    batch_of(
        [_with(data, at, b"\xff") for at in range(12, 54)], "skip", x=Audio("a", RATE, seconds=0.1)
    )
    assert not ignored


def test_a_missing_library_is_named_and_never_skipped(monkeypatch):
    wav, m4a = sound(signal(0.1, 8000), 8000), BY_FFMPEG["ALAC"]()
    for name, data, spec, remedy in [
        ("soundfile", wav, Audio("a", RATE), "soundfile soxr"),
        ("soxr", wav, Audio("a", RATE), "soundfile soxr"),
        ("av", m4a, Audio("a", RATE), "'av>=17.1' soxr"),
        ("av", m4a, Video("a", 1, 8), "'av>=17.1' soxr"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(ImportError, match=f"install {remedy}"):
            patch.setitem(sys.modules, name, None)
            batch_of([data], "skip", x=spec)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 0}, "rate must be at least 1"),
        ({"seconds": float("nan")}, "seconds must be above 0"),
        ({"crop": "end", "seconds": 1}, "crop must be"),
        ({"crop": "random"}, "Pass seconds="),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Audio(**{"column": "a", "rate": RATE, **options})


def _mp3(seconds):
    return sound(signal(seconds, RATE), RATE, "MP3")


def _tagged_mp3(seconds):
    return sound_by_ffmpeg(signal(seconds, RATE), RATE, "mp3", "libmp3lame")


def _ogg(seconds, codec):
    return sound(signal(seconds, RATE), RATE, "OGG", codec)


@cache
def _long(format):
    """Several megabytes of noise."""
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (2_000_000, 1)).astype(np.float32)
    if format == "FLAC":
        return sound(noise, RATE, "FLAC")
    return sound_by_ffmpeg(noise, RATE, "ogg", "flac")


LAST_TAG = b"TAG" + bytes(125)
JOINED = {
    "MP3": lambda: _mp3(2) + _mp3(0.1),
    "MP3 with tags": lambda: _tagged_mp3(2) + LAST_TAG + _tagged_mp3(3),
    "MP3 that goes on with no header": lambda: _mp3(2) + _mp3(3)[288:],
    "FLAC": lambda: sound(signal(2, RATE), RATE, "FLAC") * 2,
    "Vorbis": lambda: _ogg(2, "VORBIS") + _ogg(3, "VORBIS"),
    "Vorbis with one serial number": lambda: _ogg(2, "VORBIS") * 2,
    "long FLAC": lambda: _long("FLAC") * 2,
    "long FLAC, then short": lambda: _long("FLAC") + sound(signal(0.1, RATE), RATE, "FLAC"),
    "short FLAC, then long": lambda: sound(signal(1, RATE), RATE, "FLAC") + _long("FLAC"),
    "long Ogg with one serial number": lambda: _long("OGG") * 3,
    "long Ogg, then short": lambda: _long("OGG") + _ogg(1, "OPUS"),
    "Opus": lambda: _ogg(3, "OPUS") + _ogg(1, "OPUS"),
    "FLAC in Ogg": lambda: b"".join(
        sound_by_ffmpeg(signal(seconds, RATE), RATE, "ogg", "flac") for seconds in (2, 3)
    ),
}


@pytest.mark.parametrize("name", JOINED)
def test_joined_recordings_are_refused_and_never_skipped(tmp_path, name):
    (tmp_path / "a.mp3").write_bytes(JOINED[name]())
    records = read(tmp_path, on_error="skip")
    with pytest.raises(ReadError, match=r"(?s)a\.mp3.*several recordings.*Encode them again"):
        list(Loader(records, 1, num_workers=0, tensors={"x": Audio("bytes", RATE)}))


@pytest.mark.parametrize("codec", ["VORBIS", "OPUS"])
def test_an_ogg_file_that_is_cut_anywhere_in_a_page_is_refused(codec):
    data = _ogg(9, codec)
    last = data.rfind(b"OggS")
    for stop in (last - 1, last - 500, last + 4, last + 27, last + 30, len(data) - 1):
        with pytest.raises(BadMedia, match="is cut"):
            read_wave(Audio("x", RATE), io.BytesIO(data[:stop]))


@pytest.mark.parametrize("format", ["FLAC", "OGG"])
def test_a_long_recording_is_not_searched_whole_for_a_join(format):
    class Counting(io.BytesIO):
        count = 0

        def read(self, size):
            self.count += size
            return super().read(size)

    file = Counting(_long(format))
    sole_recording(file, format_of(file))
    assert file.count < 0.65 * len(_long(format))


@pytest.mark.parametrize("after", [LAST_TAG, b"ID3\4\0\0\0\0\0\1\0", bytes(9000)])
@pytest.mark.parametrize(
    "make", [_mp3, _tagged_mp3, *(partial(_ogg, codec=c) for c in ("VORBIS", "OPUS"))]
)
def test_a_tag_or_padding_at_the_end_is_no_second_recording(make, after):
    assert read_wave(Audio("x", RATE), io.BytesIO(make(2) + after)).shape == (1, 2 * RATE)
