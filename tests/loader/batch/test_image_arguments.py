"""`Image`'s arguments, and the columns that it takes."""

import numpy as np
import pyarrow as pa
import pytest

from helpers import jpegs
from helpers.pixels import decoded
from ringfeed import Image, ReadError

LEVELS = [10, 120, 240]
FILES = [jpegs.saved(np.full((8, 8, 3), level, np.uint8), "JPEG", quality=100) for level in LEVELS]


def levels_in(column, **options):
    pixels, bad = decoded(Image("x", 1, **options), column)
    return pixels[:, 0, 0, 0].tolist(), bad


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"size": 0}, ValueError, "size"),
        ({"size": 20_000}, ValueError, "at most 16384"),
        ({"size": (1, 2, 3)}, ValueError, "height, width"),
        ({"crop": "centre"}, ValueError, '"center", "random" or None'),
        ({"flip": 0.5}, TypeError, "True or False"),
        ({"resize": 7}, ValueError, "larger resize"),
        ({"resize": 9, "crop": "random"}, ValueError, 'Pass crop="center"'),
        ({"scale": (0.5, 1)}, ValueError, 'Pass crop="random"'),
        ({"scale": (1, 0.5), "crop": "random"}, ValueError, "least, most"),
        ({"scale": (8, 100), "crop": "random"}, ValueError, "share of the area"),
        ({"ratio": (0, 1), "crop": "random"}, ValueError, "above 0"),
        ({"mean": 0.5}, ValueError, "go together"),
        ({"mean": (0, 0), "std": 1}, ValueError, "each channel"),
        ({"mean": 0, "std": 0}, ValueError, "above 0"),
        ({"mean": float("nan"), "std": 1}, ValueError, "finite"),
        ({"mean": 0, "std": 1, "dtype": "uint8"}, ValueError, "float dtype"),
        ({"dtype": "int32"}, TypeError, "one of uint8"),
        ({"mode": "P"}, ValueError, '"RGBA" or "index"'),
        ({"mode": "L", "mean": (0, 0, 0), "std": 1}, ValueError, "each channel"),
        ({"mode": "index", "mean": 0, "std": 1}, ValueError, "int64 ids"),
        ({"mode": "index", "dtype": "float32"}, ValueError, "int64 ids"),
        ({"interpolation": "lanczos"}, ValueError, "bicubic"),
        ({"augment": "flip"}, TypeError, "function of a PIL image"),
        ({"background": (0, 0, 256)}, ValueError, "0 to 255"),
        ({"size": [(8, 16), (4, 8)]}, ValueError, "one shape"),
        ({"size": [(8, 16), (8, 8)], "resize": 16}, ValueError, "Leave out resize"),
        ({"root": "s3://photos"}, ValueError, 'format="files"'),
    ],
)
def test_wrong_arguments_are_refused_at_once(options, error, words):
    with pytest.raises(error, match=words):
        Image("x", **{"size": 8} | options)


COLUMNS = {
    "binary": pa.array(FILES),
    "large": pa.array(FILES, pa.large_binary()),
    "view": pa.array(FILES, pa.binary_view()),
    "slice": pa.array([b"no", *FILES], pa.large_binary())[1:],
    "dictionary": pa.array(FILES).dictionary_encode(),
    "struct": pa.array([{"bytes": data, "path": "a.jpg"} for data in [b"no", *FILES]])[1:],
}


@pytest.mark.parametrize("name", COLUMNS)
def test_bytes_are_taken_in_any_layout(name):
    assert levels_in(COLUMNS[name]) == (LEVELS, {})


def test_a_null_over_a_sound_images_bytes_is_bad():
    buffers = [pa.py_buffer(bytes([0b101])), *COLUMNS["large"].buffers()[1:]]
    column = pa.Array.from_buffers(pa.large_binary(), 3, buffers)
    assert levels_in(column)[1] == {1: "is null"}


def test_paths_are_read_below_the_root_alone(tmp_path):
    root = tmp_path / "photos"
    (root / "cats").mkdir(parents=True)
    (root / "cats" / "a.jpg").write_bytes(FILES[0])
    (outside := tmp_path / "photos.jpg").write_bytes(FILES[1])
    inside = ["cats/a.jpg", str(root / "cats" / "a.jpg")]
    levels, bad = levels_in([*inside, "../photos.jpg", str(outside), "b.jpg", "cats"], root=root)
    assert levels == [10, 10, 0, 0, 0, 0]
    assert "not below root" in bad[2] and "not below root" in bad[3]
    assert "does not exist" in bad[4] and "not a file" in bad[5]

    rows = [{"bytes": None, "path": "cats/a.jpg"}, {"bytes": FILES[2], "path": "b.jpg"}]
    assert levels_in(rows, root=root) == ([10, 240], {})
    with pytest.raises(ValueError, match="Pass root="):
        levels_in(rows)
    with pytest.raises(ReadError, match="unmounted"):  # no image is at fault, so none is skipped
        levels_in(["a.jpg"], root=tmp_path / "unmounted")
