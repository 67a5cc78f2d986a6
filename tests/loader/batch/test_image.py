"""`Image` in a loader: its tensors, their randomness, and bad images."""

import io
import json
import tarfile

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from helpers.datasets import plain
from ringfeed import Image, Loader, Pad, ReadError, mix, read
from ringfeed.batch.image_rows import ImageWriter

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photo(number):
    """Its red is its number, and its green and blue run across and down."""
    y, x = np.mgrid[:48, :64]
    pixels = np.stack([np.full_like(x, 5 * number), 4 * x, 5 * y], -1).astype(np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=98, subsampling=0)
    return file.getvalue()


def write_tar(path, count, bad=()):
    with tarfile.open(path, "w") as tar:
        for number in range(count):
            data = photo(number)[:-300] if number in bad else photo(number)
            for suffix, content in {"jpg": data, "cls": b"%d" % number}.items():
                info = tarfile.TarInfo(f"{number:03}.{suffix}")
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
    return path


def numbers_in(images):
    return (images[:, 0].float().mean((1, 2)) / 5).round().long().tolist()


def test_images_are_channels_last_beside_their_rows_for_any_workers(tmp_path):
    records = read(write_tar(tmp_path / "a.tar", 40), schema={"cls": pa.int64()})
    image = Image("jpg", (20, 24), crop="random", flip=True)

    def epochs(workers):
        tensors = {"x": image, "y": "cls", "view": image}
        with Loader(records, 16, shuffle=True, tensors=tensors, num_workers=workers) as loader:
            return list(loader) + list(loader)

    batches = epochs(0)
    assert plain(epochs(2)) == plain(batches)
    for batch in batches:
        x = batch["x"]
        assert list(batch) == ["x", "y", "view"] and x.dtype == torch.uint8
        assert x.shape[1:] == (3, 20, 24) and x.is_contiguous(memory_format=torch.channels_last)
        assert numbers_in(x) == numbers_in(batch["view"]) == batch["y"].tolist()
    crops = [one.numpy().tobytes() for b in batches for key in ("x", "view") for one in b[key]]
    assert len(set(crops)) > 150  # of 160


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_device_normalises_to_what_a_worker_does(tmp_path, dtype):
    records = read(write_tar(tmp_path / "a.tar", 4))

    def first(image, **options):
        loader = Loader(records, 4, tensors={"x": image}, num_workers=0, **options)
        return loader, next(iter(loader))["x"]

    _, pixels = first(Image("jpg", 32))
    mean, std = torch.tensor([MEAN, STD])[:, :, None, None]
    expected = ((pixels / 255 - mean) / std).to(dtype)
    image = Image("jpg", 32, mean=MEAN, std=STD, dtype=dtype)
    assert torch.equal(first(image)[1], expected)
    loader, sent = first(image, device="meta")
    assert (sent.dtype, sent.shape, sent.stride()) == (dtype, pixels.shape, pixels.stride())
    assert loader.stats().bytes < 1.1 * pixels.nbytes
    torch.testing.assert_close(image.finish(pixels.permute(0, 2, 3, 1)), expected)


@pytest.mark.parametrize("as_dict", [False, True])
def test_it_takes_a_transforms_bytes(tmp_path, as_dict):
    def fetch(batch):
        columns = {"photo": [photo(int(text)) for text in batch["text"].to_pylist()], "y": [7, 8]}
        return columns if as_dict else pa.record_batch(columns)

    (tmp_path / "a.txt").write_text("3\n9\n")
    tensors = {"x": Image("photo", 8), "y": "y"}
    (batch,) = Loader(read(tmp_path), 2, transform=fetch, tensors=tensors, num_workers=0)
    assert numbers_in(batch["x"]) == [3, 9] and batch["y"].tolist() == [7, 8]


def test_a_column_that_holds_no_images_is_refused_at_once(tmp_path):
    records = read(write_tar(tmp_path / "a.tar", 1), schema={"cls": pa.int64()})
    with pytest.raises(TypeError, match="encoded bytes"):
        Loader(records, 1, tensors={"x": Image("cls", 8)})
    with pytest.raises(TypeError, match="pass root="):
        Loader(records, 1, tensors={"x": Image("__key__", 8)})
    with pytest.raises(ValueError, match="no column 'png'"):
        Loader(records, 1, tensors={"x": Image("png", 8)})


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_image_names_its_file_and_key_after_the_batches_before_it(tmp_path, workers):
    write_tar(tmp_path / "a.tar", 8), write_tar(tmp_path / "b.tar", 8, bad={5})
    loader = Loader(read(tmp_path), 5, tensors={"x": Image("jpg", 8)}, num_workers=workers)
    seen = []
    with pytest.raises(ReadError, match=r'"005".*on_error="skip"') as caught:
        seen.extend(loader)
    assert caught.value.file == str(tmp_path / "b.tar") and len(seen) == 2


def test_a_bad_image_in_a_folder_is_the_errors_file(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/0.jpg").write_bytes(photo(0))
    (tmp_path / "cat/1.jpg").write_bytes(photo(1)[:-300])
    with pytest.raises(ReadError) as caught:
        list(Loader(read(tmp_path), 2, tensors={"x": Image("bytes", 8)}, num_workers=0))
    assert caught.value.file == str(tmp_path / "cat/1.jpg")


@pytest.mark.parametrize("workers", [0, 1])
def test_skipping_shortens_a_batch_even_to_nothing_and_resumes(tmp_path, workers):
    bad = {1, 4, 5, 6, 7, 10}
    images = [{"bytes": b"no" if n in bad else photo(n), "path": f"{n}.jpg"} for n in range(11)]
    table = pa.table({"image": images, "y": range(11), "tags": [[n] * (n % 3) for n in range(11)]})
    pq.write_table(table, tmp_path / "a.parquet")
    tensors = {"x": Image("image", 8), "y": "y", "tags": Pad("tags", fill=-1), "at": "tags:1"}

    def make():
        return Loader(read(tmp_path, on_error="skip"), 4, tensors=tensors, num_workers=workers)

    with make() as loader, pytest.warns(UserWarning, match=r'Skipped .*"\d+.jpg"'):
        steps = [(batch, json.dumps(loader.state_dict())) for batch in loader]
        assert (loader.stats().skipped, loader.stats().rows) == (6, 5)
    batches = [batch for batch, _ in steps]
    assert [batch["y"].tolist() for batch in batches] == [[0, 2, 3], [], [8, 9]]
    assert [numbers_in(batch["x"]) for batch in batches] == [[0, 2, 3], [], [8, 9]]
    assert batches[0]["tags"].tolist() == [[-1, -1], [2, 2], [-1, -1]]
    assert batches[1]["x"].shape == (0, 3, 8, 8) and batches[1]["at"].tolist() == [0]
    with make() as resumed, pytest.warns(UserWarning):
        resumed.load_state_dict(json.loads(steps[0][1]))
        assert plain(list(resumed)) == plain(batches[1:])


@pytest.mark.filterwarnings("ignore:Skipped")
def test_bad_images_count_against_max_errors_but_an_endless_stream_spends_each_once(tmp_path):
    path = write_tar(tmp_path / "a.tar", 8, bad={0, 3, 6})
    options = {"tensors": {"x": Image("jpg", 8)}, "num_workers": 0}
    with pytest.raises(ReadError, match="max_errors=2"):
        list(Loader(read(path, on_error="skip", max_errors=2), 2, **options))
    loader = Loader(read(path, on_error="skip", max_errors=3), 8, steps_per_epoch=5, **options)
    assert [len(batch["x"]) for batch in loader] == [5] * 5


def test_in_a_mix_only_the_source_that_skips_does(tmp_path):
    lenient = read(write_tar(tmp_path / "a.tar", 4, bad={0}), on_error="skip")
    strict = read(write_tar(tmp_path / "b.tar", 4, bad={3}))
    options = {"tensors": {"x": Image("jpg", 8)}, "num_workers": 0, "steps_per_epoch": 9}
    batches = iter(Loader(mix([lenient, strict], [1, 1]), 4, **options))
    with pytest.warns(UserWarning, match="a.tar"):
        assert len(next(batches)["x"]) == 3
    with pytest.raises(ReadError, match=r"b\.tar"):
        next(batches)


def test_pixels_are_delivered_where_they_were_decoded(tmp_path, monkeypatch):
    def noting(image, seed, out, leaders):
        addresses.append(out.ctypes.data)
        return ImageWriter(image, seed, out, leaders)

    addresses = []
    monkeypatch.setattr("ringfeed.batch.image.ImageWriter", noting)
    records = read(write_tar(tmp_path / "a.tar", 4), schema={"cls": pa.int64()})
    (batch,) = Loader(records, 4, tensors={"x": Image("jpg", 8), "y": "cls"}, num_workers=0)
    assert addresses == [batch["x"].data_ptr()] and batch["y"].data_ptr() < addresses[0]


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("dtype", ["uint8", "bfloat16"])
def test_skipping_a_row_leaves_the_other_rows_crops_as_they_were(tmp_path, dtype):
    def only_batch(bad):
        records = read(write_tar(tmp_path / "a.tar", 4, bad), on_error="skip")
        tensors = {"x": Image("jpg", 8, crop="random", dtype=dtype)}
        (batch,) = Loader(records, 4, tensors=tensors, num_workers=0)
        return batch["x"]

    whole, short = only_batch(()), only_batch({1})
    assert short.dtype == getattr(torch, dtype) and torch.equal(short, whole[[0, 2, 3]])
