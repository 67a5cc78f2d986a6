"""What the kernel leaves to Pillow: other kinds of image, bad ones, and ones that are too large."""

import io
import struct
import subprocess
import sys

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest

from helpers import jpegs
from helpers.pixels import boxes, by_kernel, decoded, errors, opened, png, resized
from ringfeed import Image, ReadError

SHAPE = (37, 52)
PIXELS = jpegs.picture(np.random.default_rng(1), *SHAPE)
WHOLE = Image("x", SHAPE, crop=None)
RANDOM = Image("x", (20, 24), crop="random")
JPEG = jpegs.saved(PIXELS, "JPEG")
TOO_LARGE = "claims more than the limit of 134,217,728 pixels"


def adobe(transform):
    marker = jpegs.segment(0xEE, b"Adobe\0\x64\0\0\0\0" + bytes([transform]))
    return b"\xff\xd8" + marker + jpegs.written(PIXELS, "4:4:4")[2:]


def file_of(pixels, kind):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


OTHERS = {
    "progressive": jpegs.saved(PIXELS, "JPEG", progressive=True),
    "CMYK": jpegs.saved(PIXELS, "JPEG", "CMYK"),
    "RGB by its ids": jpegs.written(PIXELS, "4:4:4", ids=b"RGB"),
    "RGB by Adobe's marker": adobe(0),
    "PNG": jpegs.saved(PIXELS, "PNG"),
    "grey PNG": jpegs.saved(PIXELS, "PNG", "L"),
    "1-bit PNG": jpegs.saved(PIXELS, "PNG", "1"),
    "palette": jpegs.saved(PIXELS, "PNG", "P"),
    "grey with alpha": jpegs.saved(PIXELS, "PNG", "LA"),
    "WebP": jpegs.saved(PIXELS, "WEBP"),
    "lossless WebP": jpegs.saved(PIXELS, "WEBP", lossless=True),
    "GIF": jpegs.saved(PIXELS, "GIF"),
    "BMP": jpegs.saved(PIXELS, "BMP"),
    "TIFF": jpegs.saved(PIXELS, "TIFF"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_kinds_get_pillows_pixels_and_their_rows_crops(name):
    files = [OTHERS[name], JPEG] * 4
    assert by_kernel(RANDOM, files)[1] == [0, 2, 4, 6]
    assert np.array_equal(decoded(WHOLE, files)[0][0], opened(files[0]))
    ours, bad = decoded(RANDOM, files, seed=3)
    assert not bad
    for one, data, box in zip(ours, files, boxes(RANDOM, SHAPE, 8, seed=3), strict=True):
        difference = errors(one, resized(opened(data).crop(box), RANDOM.shape))
        assert difference.max() <= 2 and difference.mean() < 0.4


def test_harmless_extras_keep_the_fast_path():
    thumbnail = jpegs.segment(0xE1, b"Exif\0\0" + jpegs.saved(PIXELS[:8, :8], "JPEG"))
    starts = [thumbnail, jpegs.segment(0xFE, b"\xff\xd9"), b"\xff\xff"]
    files = [JPEG[:2] + start + JPEG[2:] for start in starts] + [JPEG + b"tail", adobe(1)]
    ours, declined = by_kernel(WHOLE, files)
    assert not declined and errors(ours, [opened(data) for data in files]).max() <= 1


def test_16_bit_samples_give_their_high_byte():
    deep = (PIXELS.astype(np.uint16) * 256 + 99).astype(">u2")
    grey = deep[:, :, 0].copy()
    files = [
        png(*SHAPE[::-1], 16, 2, deep),
        png(*SHAPE[::-1], 16, 0, grey),
        b"P5 52 37 65535\n" + grey.tobytes(),
        file_of(grey, "TIFF"),
        file_of(grey.astype("<u2"), "TIFF"),
    ]
    ours, bad = decoded(WHOLE, files)
    assert not bad and np.array_equal(ours[0], PIXELS)
    assert (ours[1:] == PIXELS[:, :, :1]).all()


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_samples_of_no_known_range_are_refused(dtype):
    with pytest.raises(ReadError, match="Decode it in a transform"):  # and is never skipped
        decoded(WHOLE, [file_of(PIXELS[:, :, 0].astype(dtype), "TIFF")])


@pytest.mark.parametrize("restart_interval", [0, 2])
def test_a_jpeg_that_is_cut_anywhere_is_bad_wherever_its_crop_lies(restart_interval):
    data = jpegs.written(PIXELS[:, :20], "4:2:0", step=30, restart_interval=restart_interval)
    image = Image("x", 4, crop="random", scale=(0.01, 0.05))
    ours, bad = decoded(image, [data[:size] for size in range(len(data) + 1)])
    assert list(bad) == list(range(len(data))) and not ours[:-1].any()


@pytest.mark.parametrize("name", ["progressive", "CMYK", "PNG", "WebP", "GIF", "BMP", "TIFF"])
def test_other_kinds_are_bad_when_cut(name):
    data = OTHERS[name]
    _, bad = decoded(RANDOM, [data[: len(data) * tenths // 10] for tenths in range(1, 11)])
    assert list(bad) == list(range(9)) and all("damaged" in cause for cause in bad.values())


def test_bad_rows_say_why_and_spare_their_neighbours():
    spoilt_png = bytearray(OTHERS["PNG"])
    spoilt_png[100:120] = bytes(20)
    no_quantiser = JPEG.replace(b"\xff\xdb", b"\xff\xfe")
    ours, bad = decoded(WHOLE, [JPEG, None, b"", b"<html>", no_quantiser, bytes(spoilt_png), JPEG])
    assert list(bad) == [1, 2, 3, 4, 5]
    assert (bad[1], bad[2]) == ("is null", "is empty")
    assert "starts with b'<html>'" in bad[3] and "damaged" in bad[4] and "damaged" in bad[5]
    assert errors(ours[0], opened(JPEG)).max() <= 1 and np.array_equal(ours[0], ours[-1])


def test_with_a_spoilt_byte_both_paths_agree_and_pillow_says_what_is_bad():
    rng = np.random.default_rng(0)
    data = np.frombuffer(jpegs.written(PIXELS, "4:2:0", step=20, restart_interval=3), np.uint8)
    spoilt = np.tile(data, (600, 1))
    places = np.concatenate([np.arange(200), rng.integers(len(data), size=400)])
    spoilt[np.arange(600), places] ^= 1 << rng.integers(8, size=600, dtype=np.uint8)
    files = list(map(bytes, spoilt))
    vector, declined = by_kernel(RANDOM, files)
    portable, also_declined = by_kernel(RANDOM, files, portable=True)
    assert np.array_equal(vector, portable) and declined == also_declined

    def is_refused(data):
        try:
            opened(data)
        except (OSError, SyntaxError):
            return True
        return False

    refused = [row for row, data in enumerate(files) if is_refused(data)]
    assert list(decoded(RANDOM, files)[1]) == refused and 20 < len(refused) < len(declined) < 500


def test_the_programs_settings_of_pillow_are_neither_used_nor_changed(monkeypatch):
    monkeypatch.setattr(PIL.ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10)
    assert list(decoded(WHOLE, [OTHERS["PNG"], JPEG[:-100]])[1]) == [1]
    assert (PIL.ImageFile.LOAD_TRUNCATED_IMAGES, PIL.Image.MAX_IMAGE_PIXELS) == (True, 10)


def grey_jpeg(width, height):
    """A sound one, in which each block is four zero bits."""
    block = jpegs.written(np.full((8, 8, 3), 128, np.uint8), "grey")
    header = block[:-3].replace(b"\x08\0\x08\0\x08", struct.pack(">BHH", 8, height, width))
    return header + bytes((width + 7) // 8 * ((height + 7) // 8) // 2) + b"\xff\xd9"


def test_an_image_at_the_pixel_limit_is_read():
    image = Image("x", 4, crop="random", scale=(0.0001, 0.0001))
    ours, bad = decoded(image, [grey_jpeg(16384, 8192), grey_jpeg(16384, 8193)])
    assert bad == {1: TOO_LARGE} and (ours[0] == 128).all()


MEASURE = """
import pathlib, sys
from helpers.pixels import decoded
from ringfeed import Image

files = [path.read_bytes() for path in pathlib.Path(sys.argv[1]).iterdir()]
print(*decoded(Image("x", 4), files)[1].values(), sep="\\n")
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def test_more_pixels_are_refused_before_memory_is_taken(tmp_path, pytestconfig):
    side = 12_000
    black = png(side, side, 1, 0, [bytes(side // 8)] * side)
    # Pillow decodes an icon's image, and clears this GIF's frame, as it opens the file.
    icon = struct.pack("<3H4B2H2I", 0, 1, 1, 0, 0, 0, 0, 1, 32, len(black), 22) + black
    screen = b"GIF89a" + struct.pack("<2H3x", side, side) + b"!\xf9\4\x08\0\0\0\0"
    gif = screen + b"," + struct.pack("<4Hx", 0, 0, side, side) + b"\2\2\x44\1\0;"
    webp = bytearray(OTHERS["lossless WebP"])
    webp[21:25] = struct.pack("<I", (side - 1) << 14 | (side - 1))
    files = [grey_jpeg(side, side), black, icon, gif, webp, png(2**31 - 1, 2**31 - 1, 8, 2, [])]
    for number, data in enumerate(files):
        (tmp_path / str(number)).write_bytes(data)
    command = [sys.executable, "-c", MEASURE, tmp_path]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath / "tests", text=True)
    *causes, peak_kib = output.splitlines()
    assert causes == [TOO_LARGE] * len(files)
    assert int(peak_kib) * 1024 < side * side
