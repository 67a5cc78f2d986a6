"""The decoder and the resize against Pillow's, and the vector path against the portable one."""

import numpy as np
import PIL.Image
import pytest
import torch

from helpers import jpegs
from helpers.pixels import boxes, by_kernel, decoded, errors, kernel, opened, resized
from ringfeed import Image

TINY = [(1, 1), (1, 7), (9, 1), (2, 2), (3, 4), (2, 5), (8, 8), (16, 16), (17, 33)]
ANY_BOX = {"crop": "random", "scale": (0.01, 1), "ratio": (0.2, 5)}
ROWS = 24


def shape_up_to(rng, longest):
    return tuple(rng.integers(1, longest, 2).tolist())


def assert_close(differences):
    """Tighter than a mean of 0.75 over all images, and of 2 in each."""
    assert max(difference.max() for difference in differences) <= 2
    assert np.mean([difference.mean() for difference in differences]) < 0.3


@pytest.mark.parametrize("restart_interval", [0, 1, 5])
@pytest.mark.parametrize("sampling", jpegs.SAMPLINGS)
def test_random_crops_are_pillows_on_either_path(sampling, restart_interval):
    rng = np.random.default_rng([restart_interval, *sampling.encode()])
    differences, edges = [], set()
    for seed, shape in enumerate([*TINY, (48, 64), (45, 71), shape_up_to(rng, 80)]):
        pixels, step = jpegs.picture(rng, *shape), rng.choice([1, 6, 40])
        data = jpegs.written(pixels, sampling, step=step, restart_interval=restart_interval)
        image, picture = Image("x", shape_up_to(rng, 50), **ANY_BOX), opened(data)
        ours, bad = decoded(image, [data] * ROWS, seed)
        assert not bad
        for one, box in zip(ours, boxes(image, shape, ROWS, seed), strict=True):
            differences.append(errors(one, resized(picture.crop(box), image.shape)))
            if min(shape) > 16:
                edges |= set(enumerate(np.equal(box, (0, 0, *picture.size))))
        portable, declined = by_kernel(image, [data] * ROWS, seed, portable=True)
        if sampling in jpegs.COMMON_SAMPLINGS and shape[1] > 4:
            assert not declined
        assert declined or np.array_equal(portable, ours)
    assert_close(differences)
    assert len(edges) == 8  # each side of a box has been on the image's edge, and off it


@pytest.mark.parametrize("sampling", jpegs.COMMON_SAMPLINGS)
def test_the_decoder_alone_is_within_a_level_of_pillows(sampling):
    rng = np.random.default_rng(list(sampling.encode()))
    for step in (1, 9, 300):
        shape = tuple(rng.integers(5, 60, 2).tolist())
        data = jpegs.written(jpegs.picture(rng, *shape), sampling, step=step)
        (ours,), declined = by_kernel(Image("x", shape, crop=None), [data])
        difference = errors(ours, opened(data))
        assert not declined and difference.max() <= 1 and difference.mean() < 0.01


@pytest.fixture(scope="module")
def photos():
    """What Pillow writes. In one batch, each finds the tables and memory that the last one left."""
    rng = np.random.default_rng(0)
    settings = [
        {"quality": quality, "subsampling": subsampling, "optimize": subsampling == 1}
        for quality in (10, 75, 100)
        for subsampling in (0, 1, 2)
    ]
    settings += [{"mode": "L"}, {"restart_marker_rows": 1}, {"restart_marker_blocks": 7}]
    shapes = rng.integers(60, 300, (len(settings), 2))
    return [
        jpegs.saved(jpegs.picture(rng, *shape), "JPEG", **options)
        for shape, options in zip(shapes, settings, strict=True)
    ]


def centre_of(picture, resize, shape):
    if isinstance(resize, int):
        resize = tuple(int(resize * side / min(picture.size)) for side in picture.size[::-1])
    top, left = (round((whole - part) / 2) for whole, part in zip(resize, shape, strict=True))
    return resized(picture, resize)[top : top + shape[0], left : left + shape[1]]


@pytest.mark.parametrize(
    ("size", "options", "resize"),
    [
        (224, {"resize": 256}, 256),
        (31, {}, 31),
        ((20, 33), {"resize": 40}, 40),
        ((20, 33), {"resize": (25, 36)}, (25, 36)),
        ((20, 33), {}, (20, 33)),
        (50, {"crop": None}, (50, 50)),
        ((1, 700), {"crop": None}, (1, 700)),
        (1, {"crop": None}, (1, 1)),
    ],
)
def test_centre_crops_and_stretches_are_pillows_on_either_path(photos, size, options, resize):
    image = Image("x", size, **options)
    ours, declined = by_kernel(image, photos)
    assert not declined
    theirs = [centre_of(opened(data), resize, image.shape) for data in photos]
    assert_close(list(map(errors, ours, theirs)))
    assert np.array_equal(by_kernel(image, photos, portable=True)[0], ours)


def test_the_resize_alone_is_pillows_on_either_path():
    rng = np.random.default_rng(0)
    differences = []
    for shape in [*TINY, (2, 5000), (5000, 2), *(shape_up_to(rng, 150) for _ in range(100))]:
        pixels = rng.integers(0, 256, (*shape, 3), np.uint8)
        image = Image("x", shape_up_to(rng, 60), crop=None)
        vector, portable = np.empty((2, *image.shape, 3), np.uint8)
        kernel(image, vector).resize(0, shape, pixels)
        kernel(image, portable, portable=True).resize(0, shape, pixels)
        assert np.array_equal(vector, portable)
        differences.append(errors(vector, resized(PIL.Image.fromarray(pixels), image.shape)))
    assert_close(differences)


@pytest.mark.parametrize("portable", [False, True])
def test_a_flip_mirrors_half_of_the_same_crops(photos, portable):
    files = photos * 25
    plain, flipped = (
        by_kernel(Image("x", (6, 13), crop="random", flip=flip), files, portable=portable)[0]
        for flip in (False, True)
    )
    is_same = (flipped == plain).all((1, 2, 3))
    is_mirrored = (flipped == plain[:, :, ::-1]).all((1, 2, 3))
    assert (is_same | is_mirrored).all() and 0.4 < is_mirrored.mean() < 0.6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_floats_are_the_levels_normalised_in_float32(photos, dtype):
    files = [*photos[:3], jpegs.saved(np.asarray(opened(photos[0])), "PNG")]
    mean, std = torch.tensor([0.1, 0.5, 0.7]), torch.tensor([0.2, 0.3, 0.9])
    image = Image("x", 40, mean=mean, std=std, dtype=dtype)
    out, _ = decoded(image, files)
    expected = (torch.from_numpy(decoded(Image("x", 40), files)[0]) / 255 - mean) / std
    assert torch.equal(torch.from_numpy(out).view(dtype), expected.to(dtype))
