"""`Records.probe` against the sizes and durations that the files were written with."""

import io

import PIL.Image
import pyarrow as pa
import pytest

from helpers.recordings import movie, signal, sound, sound_by_ffmpeg
from ringfeed import Audio, Loader, ReadError, Video, mix, read

NAMES = ["width", "height", "aspect", "seconds"]


def photo(width, height, orientation=1):
    exif = PIL.Image.Exif()
    exif[274] = orientation
    PIL.Image.new("RGB", (width, height)).save(file := io.BytesIO(), "JPEG", exif=exif)
    return file.getvalue()


def probed(files):
    table = pa.table(read(pa.table({"file": files})).probe("file"))
    return table.drop_columns("file").to_pylist()


def test_each_kind_of_media_gets_the_columns_that_apply():
    assert probed([photo(6, 4), photo(6, 3, orientation=6)]) == [
        {"width": 6, "height": 4, "aspect": 1.5},
        {"width": 3, "height": 6, "aspect": 0.5},
    ]
    samples = signal(1.25, 8000)
    sounds = [sound(samples, 8000, format) for format in ("WAV", "FLAC", "MP3", "OGG")]
    sounds.append(sound_by_ffmpeg(samples, 8000, "mp4", "aac"))
    assert probed(sounds) == [{"seconds": 1.25}] * 5
    upright, turned = probed([movie(range(36)), movie(range(12), turn=(90, False))])
    assert upright == {"width": 48, "height": 32, "aspect": 1.5, "seconds": 1.5}
    assert turned == {"width": 32, "height": 48, "aspect": 2 / 3, "seconds": 0.5}
    picture, speech = probed([photo(6, 4), sounds[0]])
    assert list(picture) == NAMES and picture["seconds"] is None and speech["width"] is None


def test_a_mix_of_videos_and_photos_gets_all_the_columns():
    sources = [read(pa.table({"file": [data]})) for data in (movie(range(12)), photo(6, 4))]
    (batch,) = Loader(mix(sources, [1, 1]).probe("file"), 2, steps_per_epoch=1, num_workers=0)
    found = zip(batch["width"].to_pylist(), batch["seconds"].to_pylist(), strict=True)
    assert dict(found) == {48: 0.5, 6: None}


def test_an_image_is_not_taken_for_a_transport_stream():
    PIL.Image.new("P", (6, 4)).save(file := io.BytesIO(), "GIF", comment=b"G" * 250)
    assert probed([file.getvalue().ljust(400, b"G")]) == [{"width": 6, "height": 4, "aspect": 1.5}]


def test_a_bad_file_is_named_or_is_a_counted_skip(tmp_path):
    for name in "ac":
        (tmp_path / f"{name}.wav").write_bytes(sound(signal(0.5, 8000), 8000))
    (tmp_path / "b.wav").write_bytes(b"no sound")
    with pytest.raises(ReadError) as caught:
        read(tmp_path).probe("bytes").head()
    assert caught.value.file == str(tmp_path / "b.wav")
    loader = Loader(read(tmp_path, on_error="skip").probe("bytes"), 3, num_workers=0)
    with pytest.warns(UserWarning, match=r"Skipped .*b\.wav"):
        (batch,) = loader
    assert batch["path"].to_pylist() == ["a.wav", "c.wav"] and loader.stats().skipped == 1
    assert batch["seconds"].to_pylist() == [0.5, 0.5]


@pytest.mark.parametrize("load", [True, False])
def test_a_folder_of_speech_is_batched_by_duration(tmp_path, load):
    for number in range(24):
        (tmp_path / f"{number}.flac").write_bytes(sound(signal(1 + number % 3, 800), 800, "FLAC"))
    clips = read(tmp_path, load=load).probe("bytes")
    tensors = {"seconds": "seconds", "mask": Audio("bytes", 400, mask=True)}
    options = {"bucket_by": "seconds", "max_tokens": 8.0, "num_workers": 0}
    batches = list(Loader(clips, 64, shuffle=True, tensors=tensors, **options))
    assert sum(batch["mask"].sum() for batch in batches) == 48 * 400
    for batch in batches:
        assert (batch["mask"].sum(1) == batch["seconds"] * 400).all()
        assert batch["mask"].numel() <= 8 * 400


def test_a_folders_videos_travel_as_paths_and_a_bad_one_is_named(tmp_path):
    (tmp_path / "a.mp4").write_bytes(movie(range(12)))
    (row,) = read(tmp_path).probe("bytes").head().to_pylist()
    assert row["bytes"] == {"bytes": None, "path": str(tmp_path / "a.mp4")}
    assert row["seconds"] == 0.5
    (tmp_path / "b.mp4").write_bytes(b"no video")
    with pytest.raises(ReadError) as caught:
        list(Loader(read(tmp_path), 2, tensors={"x": Video("bytes", 1, 8)}, num_workers=0))
    assert caught.value.file == str(tmp_path / "b.mp4")
