"""Random crop boxes, against RandomResizedCrop's rule written in NumPy."""

import numpy as np
import pytest

from helpers.pixels import boxes
from ringfeed import Image

COUNT = 20_000


def by_the_rule(rng, shape, scale, ratio):
    """The first of ten draws that fits, or else the largest centred box of an allowed ratio."""
    whole = np.array(shape[::-1])
    areas = whole.prod() * rng.uniform(*scale, (COUNT, 10))
    ratios = np.exp(rng.uniform(*np.log(ratio), (COUNT, 10)))
    drawn = np.rint(np.sqrt(np.stack([areas * ratios, areas / ratios], -1))).astype(int)
    fits = ((drawn > 0) & (drawn <= whole)).all(-1)
    largest = np.minimum(whole, [round(shape[0] * ratio[1]), round(shape[1] / ratio[0])])
    found = fits.any(1, keepdims=True)
    sizes = np.where(found, drawn[np.arange(COUNT), fits.argmax(1)], largest)
    corners = np.where(found, rng.integers(0, whole - sizes + 1), (whole - sizes) // 2)
    return np.hstack([corners, corners + sizes])


def measures(found):
    left, top, right, bottom = np.transpose(found)
    width, height = right - left, bottom - top
    return [left, top, right, bottom, width, height, width * height, width / height, left - top]


def distance(a, b):
    """Kolmogorov and Smirnov's. Samples of one distribution pass 0.025 once in 100,000 times."""
    values = np.union1d(a, b)
    ranks = [np.searchsorted(np.sort(sample), values, "right") for sample in (a, b)]
    return np.abs(ranks[0] - ranks[1]).max() / COUNT


@pytest.mark.parametrize(
    ("shape", "scale", "ratio"),
    [
        ((375, 500), (0.08, 1), (3 / 4, 4 / 3)),
        ((500, 333), (0.2, 0.5), (0.5, 3)),
        ((40, 400), (0.08, 1), (3 / 4, 4 / 3)),  # most take the centred box
        ((401, 40), (0.08, 1), (3 / 4, 4 / 3)),
        ((100, 101), (0.9, 1), (3 / 4, 4 / 3)),
        ((3, 4), (0.01, 1), (3 / 4, 4 / 3)),
        ((1, 1), (0.08, 1), (3 / 4, 4 / 3)),
    ],
)
def test_boxes_have_torchvisions_distribution(shape, scale, ratio):
    ours = boxes(Image("x", 8, crop="random", scale=scale, ratio=ratio), shape, COUNT)
    theirs = by_the_rule(np.random.default_rng(0), shape, scale, ratio)
    assert max(map(distance, measures(ours), measures(theirs))) < 0.025


def test_neighbouring_rows_and_seeds_are_unrelated():
    image = Image("x", 8, crop="random")
    first, second = (np.array(boxes(image, (375, 500), COUNT, seed)) for seed in (0, 1))
    for a, b in ((first[1:], first[:-1]), (first, second), (first[1:], second[:-1])):
        assert np.abs(np.corrcoef(measures(a), measures(b))[:9, 9:]).max() < 0.04


def test_a_box_keeps_a_pixel_where_the_ratio_would_round_it_to_none():
    image = Image("x", 8, crop="random", scale=(1, 1), ratio=(5, 6))
    assert boxes(image, (9, 1), 1) == [(0, 4, 1, 5)]
