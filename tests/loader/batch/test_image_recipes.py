"""`Image` as recipes use it: with a mask, with an augmentation, and in aspect buckets."""

import io
import random
import tarfile

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

from helpers import jpegs
from helpers.datasets import plain
from ringfeed import Image, Loader, ReadError, read

ROWS = 48
IDS = np.random.default_rng(0).integers(0, 256, (12, 16), np.uint8)
RANDOM = {"crop": "random", "flip": True}
SIZES = [(8, 8), (6, 12), (12, 6)]


def file_of(pixels, kind="PNG", **options):
    return jpegs.saved(pixels, kind, "L", **options)


def pairs(photo=None, mask=None, **options):
    columns = {"photo": [photo or file_of(IDS)] * ROWS, "mask": [mask or file_of(IDS)] * ROWS}
    return read(pa.table(columns), **options)


def only_batch(records, state=None, **tensors):
    loader = Loader(records, ROWS, tensors=tensors, num_workers=0, seed=0)
    if state:
        loader.load_state_dict(state(loader.state_dict()))
    (batch,) = loader
    return batch


def photo(**options):
    return Image("photo", 8, mode="L", interpolation="nearest", **options)


def mask(**options):
    return Image("mask", 8, mode="index", **options)


def agreeing(a, b):
    return sum(
        torch.equal(x.squeeze().long(), y.squeeze().long()) for x, y in zip(a, b, strict=True)
    )


@pytest.mark.parametrize("crop", ["random", "slide", "center", None])
def test_a_mask_follows_its_photo_and_a_second_view_follows_neither(crop):
    options = {"crop": crop, "flip": True}
    x, y = photo(**options), mask(**options)
    batch = only_batch(pairs(), y=y, whole=photo(crop=None), x=x, x2=x, y2=y)
    assert batch["y"].shape == (ROWS, 8, 8) and batch["y"].dtype == torch.int64
    assert agreeing(batch["x"], batch["y"]) == agreeing(batch["x2"], batch["y2"]) == ROWS
    assert agreeing(batch["x"], batch["x2"]) < 0.75 * ROWS


def test_a_mask_of_another_resolution_shows_the_same_part():
    records = pairs(mask=file_of(IDS.repeat(3, 0).repeat(3, 1)))
    # With 32 pixels, no pixel's centre lies between two of the source's.
    x = Image("photo", 32, mode="L", interpolation="nearest", **RANDOM)
    batch = only_batch(records, y=Image("mask", 32, mode="index", **RANDOM), x=x)
    assert agreeing(batch["x"], batch["y"]) == ROWS


def test_a_mask_that_cant_line_up_is_refused():
    for own, masks in (RANDOM, {"crop": "random"}), ({"resize": 10}, {}), ({"crop": None}, {}):
        with pytest.raises(ValueError, match="same crop, flip"):
            only_batch(pairs(), x=photo(**own), y=mask(**masks))
    only_batch(pairs(), x=photo(resize=10), y=Image("mask", 4, resize=5, mode="index"))
    with pytest.raises(ReadError, match="mask of 6x12 pixels, for a photo of 16x12"):
        only_batch(pairs(mask=file_of(IDS[:, :6])), x=photo(), y=mask())
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    records = pairs(file_of(IDS, exif=exif), on_error="skip")
    for crop in ("random", None):
        with pytest.raises(ReadError, match="exif=False"):
            only_batch(records, x=photo(crop=crop), y=mask(crop=crop))
    batch = only_batch(records, x=photo(exif=False, **RANDOM), y=mask(exif=False, **RANDOM))
    assert agreeing(batch["x"], batch["y"]) == ROWS


def test_a_state_from_before_crops_were_shared_keeps_each_columns_own():
    def older(state):
        del state["rules"]["shares_draws"]
        return state

    x, y = photo(**RANDOM), Image("mask", 8, mode="L", interpolation="nearest", **RANDOM)
    assert agreeing(*only_batch(pairs(), x=x, y=y).values()) == ROWS
    batch = only_batch(pairs(), older, x=x, y=y)
    assert torch.equal(batch["x"], only_batch(pairs(), x=x)["x"])
    assert torch.equal(batch["y"], only_batch(pairs(), y=y)["y"])
    assert agreeing(*only_batch(pairs(), older, x=x, y=mask(**RANDOM)).values()) == ROWS


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_an_augmentation_runs_between_the_crop_and_the_normalising(mode):
    def darken(picture):
        assert (picture.mode, picture.size) == (mode, (10, 8))
        return picture.point(lambda level: level // 2)

    options = {"mode": mode, **RANDOM}
    cropped = only_batch(pairs(), x=Image("photo", (8, 10), **options))["x"]
    image = Image("photo", (8, 10), augment=darken, mean=0.5, std=0.25, **options)
    assert torch.equal(only_batch(pairs(), x=image)["x"], (cropped // 2 / 255 - 0.5) / 0.25)


def test_an_augmentation_draws_alike_for_a_photo_and_its_mask():
    def turn(picture):
        return picture.rotate(90 * random.randrange(4))

    def turn_and_draw_more(picture):
        return (turn(picture), random.random())[0]

    batch = only_batch(pairs(), x=photo(augment=turn_and_draw_more), y=mask(augment=turn))
    assert agreeing(batch["x"], batch["y"]) == ROWS and len(batch["y"].unique(dim=0)) == 4


def test_an_augmentation_may_return_a_tensor_but_keeps_the_size_and_type():
    def as_tensor(picture):
        return torch.from_numpy(np.array(picture)).permute(2, 0, 1)

    batch = only_batch(pairs(), x=Image("photo", 8, augment=as_tensor), y=Image("photo", 8))
    assert torch.equal(batch["x"], batch["y"])
    for wrong in (lambda picture: picture.resize((4, 4)), lambda picture: as_tensor(picture) / 255):
        with pytest.raises(ValueError, match="ToTensor and Normalize"):
            only_batch(pairs(), x=Image("photo", 8, augment=wrong))


def test_an_augmentation_is_seeded_and_follows_the_program_with_any_workers():
    strength = [0]

    def noise(picture):
        level = random.randrange(50)
        return picture.point(lambda _: level + strength[0])

    def epochs(workers):
        tensors, found = {"x": Image("photo", 2, augment=noise)}, []
        with Loader(pairs(), 12, tensors=tensors, num_workers=workers, seed=0) as loader:
            for strength[0] in (0, 100):
                found.append(torch.cat([batch["x"] for batch in loader]))
        return found

    before = random.getstate()
    first, second = epochs(0)
    assert random.getstate() == before and plain(epochs(2)) == plain([first, second])
    assert len(first.unique()) > 20 and first.max() < 50 and second.min() >= 100
    assert not torch.equal(first + 100, second)


def test_each_row_takes_the_size_of_nearest_shape_undistorted():
    rng = np.random.default_rng(0)
    shapes = rng.integers(8, 30, (90, 2))
    pictures = [PIL.Image.fromarray(jpegs.picture(rng, *shape)) for shape in shapes]
    files = [jpegs.saved(np.asarray(picture), "PNG") for picture in pictures]
    aspects = shapes[:, 1] / shapes[:, 0]
    records = read(pa.table({"id": range(90), "x": files, "aspect": aspects}))
    tensors = {"x": Image("x", SIZES), "id": "id"}
    batches = list(
        Loader(records, 8, shuffle=True, bucket_by="aspect", tensors=tensors, num_workers=0)
    )
    assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == list(range(90))
    assert sum(len(batch["id"]) < 8 for batch in batches) <= len(SIZES)
    for batch in batches:
        for pixels, row in zip(batch["x"].permute(0, 2, 3, 1), batch["id"], strict=True):
            height, width = min(SIZES, key=lambda s: abs(np.log(s[1] / s[0] / aspects[row])))
            tall, wide = shapes[row]
            scaled = max(width, height * wide // tall), max(height, width * tall // wide)
            left, top = round((scaled[0] - width) / 2), round((scaled[1] - height) / 2)
            expected = np.asarray(pictures[row].resize(scaled, PIL.Image.Resampling.BILINEAR))
            expected = expected[top : top + height, left : left + width].astype(int)
            assert pixels.shape == expected.shape and np.abs(pixels.numpy() - expected).max() <= 2


def test_a_list_of_sizes_needs_its_buckets_and_a_state_holds_them():
    records = read(pa.table({"x": [file_of(IDS)], "aspect": [4 / 3]}))

    def make(sizes, **options):
        return Loader(records, 1, tensors={"x": Image("x", sizes)}, num_workers=0, **options)

    with pytest.raises(ValueError, match='bucket_by="aspect"'):
        make(SIZES)
    with pytest.raises(ValueError, match="Leave out drop_last"):
        make(SIZES, bucket_by="aspect", drop_last=True)
    assert next(iter(make([(4, 6)])))["x"].shape == (1, 3, 4, 6)
    with pytest.raises(ValueError, match="image sizes"):
        state = make(SIZES, bucket_by="aspect").state_dict()
        make(SIZES[1:], bucket_by="aspect").load_state_dict(state)


def test_a_tar_of_jpegs_and_pngs_says_how_to_decode_both(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, kind, level in ("1.jpg", "JPEG", 10), ("2.png", "PNG", 200):
            data, info = file_of(np.full((8, 8), level, np.uint8), kind), tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    records = read(tmp_path, on_error="skip")
    with pytest.raises(ReadError, match='no "jpg", but has a "png"') as caught:
        only_batch(records, x=Image("jpg", 1))
    *steps, transform = caught.value.remedy.removesuffix(".").split(". ")
    for step, levels in zip(steps, ([10, 200], [10]), strict=True):
        advised = eval(f"records{step.partition('add ')[2]}", {"records": records, "pc": pc})
        assert only_batch(advised, x=Image("jpg", 1))["x"][:, 0].flatten().tolist() == levels

    options = {"tensors": {"x": Image("jpg", 1)}, "num_workers": 0}
    loader = Loader(records, 2, transform=eval(transform.partition("transform=")[2]), **options)
    loader.load_state_dict(Loader(records, 2, **options).state_dict())
    with pytest.warns(UserWarning, match="Skipped"):
        assert next(iter(loader))["x"][:, 0].flatten().tolist() == [10]


def test_a_bad_image_below_a_root_is_the_errors_file(tmp_path):
    (tmp_path / "a.png").write_bytes(file_of(IDS)[:60])
    with pytest.raises(ReadError) as caught:
        only_batch(read(pa.table({"name": ["a.png"]})), x=Image("name", 8, root=tmp_path))
    assert caught.value.file == str(tmp_path / "a.png")


def test_a_structs_absolute_path_needs_no_root_but_keeps_to_one(tmp_path):
    (tmp_path / "a.png").write_bytes(file_of(IDS))
    image = Image("bytes", IDS.shape, mode="L")
    assert np.array_equal(only_batch(read(tmp_path, load=False), x=image)["x"][0, 0], IDS)
    with pytest.raises(ReadError, match="not below root"):
        only_batch(read(tmp_path, load=False), x=Image("bytes", 8, root=tmp_path / "other"))
    gone = str(tmp_path / "gone.png")
    with pytest.raises(ReadError, match="does not exist") as caught:
        only_batch(read(pa.table({"bytes": [{"bytes": None, "path": gone}]})), x=image)
    assert caught.value.file == gone
