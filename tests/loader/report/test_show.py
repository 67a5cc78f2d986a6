"""A loader's repr, and `Loader.show` as a browser and a terminal would take it."""

import base64
import io
import os
import sys
import wave
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset

from helpers.recordings import all_frames, movie, picture, signal, sound
from helpers.writers import write_lines, write_parquet
from ringfeed import Audio, DataLoader, Image, Loader, Video, mix, read

HOSTILE = '"></td><script>alert(1)</script><img src=x>\x1b[2J\u202e'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.pictures, self.sounds = set(), "", [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        file = io.BytesIO(base64.b64decode(dict(attributes).get("src", "").partition(",")[2]))
        if tag == "img":
            self.pictures.append(np.asarray(PIL.Image.open(file)))
        elif tag == "audio":
            with wave.open(file) as reader:
                samples = np.frombuffer(reader.readframes(reader.getnframes()), "<i2") / 2**15
                self.sounds.append((samples, reader.getframerate()))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def shown(monkeypatch):
    """What a notebook is given to display: a page, and its plain text."""

    def show(loader):
        bundles = []
        display = SimpleNamespace(display=lambda bundle, raw: bundles.append(bundle))
        with monkeypatch.context() as patch:
            shell = SimpleNamespace(get_ipython=object, display=display)
            patch.setitem(sys.modules, "IPython", shell)
            loader.show()
        (bundle,) = bundles
        return Page(bundle["text/html"]), bundle["text/plain"]

    return show


def png(pixels):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_a_repr_has_the_source_batch_size_workers_length_and_rank(tmp_path, monkeypatch):
    rows = read(write_parquet(tmp_path / "a", [100]))
    text = repr(loader := Loader(rows, 8, num_workers=3, drop_last=True))
    assert text.startswith("<Loader of part-000.parquet (parquet, 1 file, ") and len(loader) == 12
    assert text.endswith(", 100 rows): batch_size=8, num_workers=3, 12 batches, rank 0 of 1>")
    assert repr(Loader(rows, 8, rank=1, world_size=2)).endswith("about 7 batches, rank 1 of 2>")
    assert "length unknown" in repr(Loader(read(write_lines(tmp_path / "b", [9])), 8))
    text = repr(Loader(mix([rows, rows], [1, 1]), 8, steps_per_epoch=1))
    assert "mix of 2 sources" in text and ", 1 batch, " in text

    class Stream(IterableDataset):
        __iter__ = None

        def __len__(self):
            raise SystemExit("It may be dear.")

    dataset = TensorDataset(torch.arange(9))
    facts = "of TensorDataset: batch_size=4, num_workers=1, 3 batches, rank 0 of 1>"
    assert repr(Loader(dataset, 4, num_workers=1)) == f"<Loader {facts}"
    assert repr(DataLoader(dataset, 4, num_workers=1)) == f"<DataLoader {facts}"
    assert "length unknown" in repr(DataLoader(Stream(), None))
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "rank unknown" in repr(loader)


def test_it_shows_the_epochs_first_batch_and_changes_nothing(capsys):
    records = read(pa.table({"n": range(50)}))
    loader = Loader(records, 6, shuffle=True, tensors=True, num_workers=0)
    loader.set_epoch(3)
    batches = iter(loader)
    first, _ = next(batches), next(batches)
    state, generator = loader.state_dict(), torch.get_rng_state()
    loader.show()
    assert capsys.readouterr().out == f"{loader}\nbatch['n']: int64 [6] = {first['n'].tolist()}\n"
    assert loader.state_dict() == state and loader.stats().batches == 2
    assert torch.equal(torch.get_rng_state(), generator) and len(list(batches)) == 7


def test_it_needs_no_other_rank_and_refuses_a_pipe(tmp_path, capsys):
    lines = read(write_lines(tmp_path, [20, 20]))
    Loader(lines, 2, rank=1, world_size=2, num_workers=0).show()
    assert "RecordBatch of 2 rows" in capsys.readouterr().out
    Loader(lines, 99, drop_last=True, num_workers=0).show()
    assert "no batches" in capsys.readouterr().out
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(TypeError, match="pipe"):
        Loader(read(tmp_path / "fifo", "lines"), 2).show()


def test_a_dataset_is_shown_by_a_worker(shown):
    class Digits:
        was_used = False

        def __len__(self):
            return 2

        def __getitem__(self, index):
            self.was_used = True
            return torch.linspace(-2, 3, 64).reshape(1, 8, 8), {"name": f"digit {index}"}

    page, _ = shown(Loader(digits := Digits(), 2, num_workers=1))
    np.testing.assert_allclose(page.pictures[1].ravel(), np.linspace(0, 255, 64), atol=0.51)
    assert "float32 [2, 1, 8, 8]" in page.text and "digit 1" in page.text and not digits.was_used


def test_pictures_are_shown_as_they_were_before_normalising(shown):
    ids = np.arange(32 * 48, dtype=np.uint8).reshape(32, 48) % 3
    records = read(pa.table({"photo": [png(picture(0))], "mask": [png(ids)]}))
    tensors = {
        "x": Image("photo", (32, 48), mean=(0.4, 0.5, 0.6), std=0.2),
        "half": Image("photo", (32, 48), dtype="bfloat16"),
        "y": Image("mask", (32, 48), mode="index"),
    }
    page, text = shown(Loader(records, 1, tensors=tensors, num_workers=0))
    photo, half, mask = page.pictures
    np.testing.assert_array_equal(photo, picture(0))
    np.testing.assert_allclose(half, picture(0), atol=1)
    assert len(np.unique(np.dstack([mask, ids]).reshape(-1, 4), axis=0)) == 3
    assert len(np.unique(mask[..., 0])) == 3 and "bfloat16 [1, 3, 32, 48]" in text


def test_audio_has_a_player_and_a_video_frames(shown, tmp_path):
    for name in ("av", "soundfile"):
        pytest.importorskip(name)
    samples, video = signal(0.2, 16_000), movie(range(4))
    (tmp_path / "a.mp4").write_bytes(video)
    columns = {
        "sound": [sound(samples, 16_000, "FLAC")],
        "video": [{"bytes": None, "path": str(tmp_path / "a.mp4")}],
        "cut": [video[:600]],
        "genes": [b"G" * 600],
    }
    records = read(pa.table(columns))
    tensors = {"x": Audio("sound", 16_000), "y": Video("video", 4, (32, 48))}
    page, _ = shown(Loader(records, 1, tensors=tensors, num_workers=0))
    preview = Page(records._repr_html_())
    for ((played, rate),) in (page.sounds, preview.sounds):
        np.testing.assert_allclose(played, samples[:, 0], atol=1e-4)
        assert rate == 16_000
    np.testing.assert_array_equal(page.pictures, all_frames(video))
    np.testing.assert_array_equal(preview.pictures, all_frames(video)[:1])
    assert "<MP4, 600 B>" in preview.text and "b'GGG" in preview.text and "<FLAC" in repr(records)


def test_users_text_stays_text(shown):
    class Odd:
        def __repr__(self):
            return HOSTILE

    Odd.__name__ = HOSTILE

    def collate(rows):
        return {HOSTILE: torch.ones(1, 1, 8, 8), "a": [HOSTILE], "b": Odd(), "c": torch.tensor(0.5)}

    records = read(pa.table({HOSTILE: [HOSTILE]}))
    dataset = type(HOSTILE, (list,), {})([0])
    for data, options in (
        (records, {}),
        (records, {"tensors": True}),
        (dataset, {"collate_fn": collate}),
    ):
        page, text = shown(Loader(data, 1, num_workers=0, **options))
        assert "script" not in page.tags and len(page.pictures) == (data is dataset)
        assert (page.text + text).replace("\n", "").isprintable()
        assert "<script>alert(1)" in page.text and "<script>alert(1)" in text
