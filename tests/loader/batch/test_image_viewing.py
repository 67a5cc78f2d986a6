"""`Image` gives what a viewer shows, in each mode and interpolation. Pillow is the oracle."""

import io
import itertools
import struct
import sys
from types import SimpleNamespace

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
import PIL.PngImagePlugin
import pyarrow as pa
import pytest
import torch

from helpers import jpegs
from helpers.pixels import boxes, by_kernel, decoded, errors, opened, png
from ringfeed import Image, Loader, ReadError, read
from ringfeed.batch import pictures

SHAPE = (37, 52)
RNG = np.random.default_rng(2)
PIXELS = jpegs.picture(RNG, *SHAPE)
RGBA = np.dstack([PIXELS, jpegs.picture(RNG, *SHAPE)[:, :, 0]])
DEEP = RNG.integers(0, 1 << 16, (*SHAPE, 4)).astype(">u2")
INTERPOLATIONS = ["bilinear", "nearest"]
if int(PIL.__version__.split(".")[0]) >= 13:  # whose order of the two halves the kernel follows
    INTERPOLATIONS.append("bicubic")
KINDS = {
    "JPEG": ("JPEG", {}),
    "progressive": ("JPEG", {"progressive": True}),
    "PNG": ("PNG", {}),
    "WebP": ("WEBP", {}),
    "TIFF": ("TIFF", {}),
}


def saved(picture, kind="PNG", **options):
    picture = PIL.Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned(orientation, kind="JPEG", pixels=PIXELS, **options):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return saved(pixels, kind, exif=exif, **options)


def whole(data, shape=SHAPE, **options):
    (pixels,), bad = decoded(Image("x", shape, crop=None, **options), [data])
    assert not bad
    return pixels


def resized(picture, shape, interpolation):
    method = PIL.Image.Resampling[interpolation.upper()]
    return np.atleast_3d(picture.resize(shape[::-1], method))


def assert_crops_of(picture, data, most_error, **options):
    """Each random crop is Pillow's, or its mirror image, and both of those occur."""
    image = Image("x", (20, 31), crop="random", flip=True, **options)
    ours, bad = decoded(image, [data] * 12)
    assert not bad
    flips = set()
    for one, box in zip(ours, boxes(image, picture.size[::-1], 12), strict=True):
        theirs = resized(picture.crop(box), image.shape, image.interpolation)
        found = [errors(np.atleast_3d(one), theirs[:, ::step]).max() for step in (1, -1)]
        assert min(found) <= most_error
        flips.add(np.argmin(found))
    assert flips == {0, 1}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_upright_or_as_stored(orientation, kind):
    name, options = KINDS[kind]
    data, stored = turned(orientation, name, **options), opened(saved(PIXELS, name, **options))
    # Some versions of Pillow turn a TIFF twice, so the pixels are turned as a PNG's.
    upright = PIL.ImageOps.exif_transpose(opened(turned(orientation, "PNG", stored)))
    assert upright.size == (SHAPE if orientation > 4 else SHAPE[::-1])
    assert pictures.upright_shape(io.BytesIO(data)) == upright.size[::-1]
    for interpolation in INTERPOLATIONS:
        assert_crops_of(upright, data, 2, interpolation=interpolation)
    assert errors(whole(data, exif=False), stored).max() <= 1


def test_a_turned_jpeg_keeps_the_fast_path_in_either_byte_order():
    entry = struct.pack("<IHHHIH6x", 8, 1, 0x0112, 3, 1, 6)
    plain = saved(PIXELS, "JPEG")
    files = [turned(orientation) for orientation in range(1, 9)]
    files.append(plain[:2] + jpegs.segment(0xE1, b"Exif\0\0II*\0" + entry) + plain[2:])
    image = Image("x", 16, resize=21, flip=False)
    ours, declined = by_kernel(image, files)
    assert not declined and np.array_equal(ours[-1], ours[5])
    assert np.array_equal(by_kernel(image, files, portable=True)[0], ours)
    floats, _ = decoded(Image("x", 16, resize=21, dtype="float32"), files)
    assert np.array_equal(floats, ours / np.float32(255))


def test_an_odd_orientation_is_read_as_pillow_reads_it():
    plain = saved(PIXELS, "JPEG")
    segments = [
        b"Exif\0\0II*\0" + struct.pack("<IHHHII4x", 8, 1, 0x0112, 4, 1, 3),  # as a LONG
        b"Exif\0\0II*\0" + struct.pack("<IH", 8, 9),  # cut short
        b'http://ns.adobe.com/xap/1.0/\0<a tiff:Orientation="3"/>',
    ]
    for segment in segments:
        data = plain[:2] + jpegs.segment(0xE1, segment) + plain[2:]
        with pictures._decoding():
            upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
        assert errors(whole(data), upright).max() <= 1


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_each_mode_and_interpolation_is_pillows(mode, interpolation):
    files = [saved(PIXELS, kind) for kind in ("JPEG", "PNG", "WEBP", "GIF")]
    files += [saved(PIXELS[:, :, 0]), saved(PIXELS[:, :, 0], "JPEG")]
    if mode == "RGBA":
        files.append(saved(RGBA))
    for data in files:
        picture = PIL.Image.open(io.BytesIO(data)).convert(mode)
        assert_crops_of(picture, data, 2, mode=mode, interpolation=interpolation)


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_noise_is_resized_as_pillow_does_at_any_scale(interpolation):
    rng = np.random.default_rng(0)
    for _ in range(60):
        height, width, *shape = rng.integers(1, 90, 4).tolist()
        noise = PIL.Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))
        ours = whole(saved(noise), shape, interpolation=interpolation)
        most = 0 if interpolation == "nearest" else 2
        assert errors(ours, resized(noise, shape, interpolation)).max() <= most


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "index"])
@pytest.mark.parametrize(
    ("size", "resize", "scaled"),
    [(20, None, (20, 28)), ((10, 26), None, (18, 26)), (8, 12, (12, 16)), (8, (9, 11), (9, 11))],
)
def test_a_slide_is_a_resize_and_then_a_crop_at_every_place(size, resize, scaled, mode):
    picture = PIL.Image.fromarray(PIXELS[:, :, 0] if mode == "index" else PIXELS)
    image = Image("x", size, crop="slide", resize=resize, mode=mode)
    theirs = resized(
        picture if mode == "index" else picture.convert(mode), scaled, image.interpolation
    )
    windows = np.lib.stride_tricks.sliding_window_view(theirs, (*image.shape, image.channels))
    windows = windows.reshape(-1, np.prod(windows.shape[3:]))
    ours, _ = decoded(image, [saved(picture)] * 300)
    found = np.abs(ours.reshape(300, 1, -1).astype(np.int16) - windows).max(axis=2)
    assert found.min(axis=1).max() <= 2 and len(set(found.argmin(axis=1))) == len(windows)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_plain_png_needs_no_pillow_with_any_filter(channels, monkeypatch):
    rows = np.random.default_rng(0).integers(0, 256, (SHAPE[0], SHAPE[1] * channels), np.uint8)
    orders = [(4, 0, 1, 2, 3), (3, 4), (2, 1)]
    files = [png(*SHAPE[::-1], 8, channels - 1, rows, b"tEXta\0b", filters=f) for f in orders]
    monkeypatch.delattr(pictures, "load")
    for data in files:
        assert np.array_equal(whole(data), opened(data))


def test_a_png_with_a_spoilt_byte_is_judged_by_pillow(monkeypatch):
    sound = saved(PIXELS[:4, :4])
    files = [sound[:at] for at in range(len(sound))]
    files += [sound[:at] + bytes([byte ^ 4]) + sound[at + 1 :] for at, byte in enumerate(sound)]
    files.append(png(4, 4, 8, 0, [bytes(4)] * 4, filters=(5,)))  # with sound checksums
    ours, bad = decoded(Image("x", 4), files)
    monkeypatch.setattr(pictures, "plain_png", lambda data: None)
    theirs, bad_to_pillow = decoded(Image("x", 4), files)
    assert np.array_equal(ours, theirs) and bad == bad_to_pillow and len(files) - 1 in bad


def test_a_pngs_text_may_hold_its_orientation():
    exif = PIL.Image.Exif()
    exif[0x0112] = 3
    info = PIL.PngImagePlugin.PngInfo()
    info.add_text("Raw profile type exif", f"\nexif\n0\n{exif.tobytes().hex()}")
    assert np.array_equal(whole(saved(PIXELS, pnginfo=info)), PIXELS[::-1, ::-1])


def test_a_webp_that_is_decoded_only_down_to_its_crop_is_exact():
    data = saved(jpegs.picture(np.random.default_rng(0), 131, 70), "WEBP", quality=20)
    for rows in range(1, 132):
        pixels = pictures.lossy_webp_rows(data, (131, 70), rows)
        assert np.array_equal(pixels[:rows, :, :3], np.asarray(opened(data))[:rows])


@pytest.mark.parametrize("decoder", [None, lambda data: SimpleNamespace(get_next=lambda: (b"", 0))])
def test_a_webp_needs_no_private_part_of_pillow(decoder, monkeypatch):
    data = saved(PIXELS, "WEBP")
    expected = np.asarray(opened(data))  # by now, Pillow's plug-in holds the real module
    monkeypatch.setitem(sys.modules, "PIL._webp", SimpleNamespace(WebPAnimDecoder=decoder))
    assert np.array_equal(whole(data), expected)


TRANSPARENT = {
    "RGBA": saved(RGBA),
    "LA": saved(RGBA[:, :, 2:].copy()),
    "palette": saved(PIL.Image.fromarray(PIXELS).convert("P"), transparency=bytes(range(200))),
    "one colour": saved(PIXELS, transparency=tuple(PIXELS[0, 0].tolist())),
    "GIF": saved(PIL.Image.fromarray(PIXELS).quantize(4), "GIF", transparency=1),
    "WebP": saved(RGBA, "WEBP"),
    "TIFF": saved(RGBA, "TIFF"),
}


@pytest.mark.parametrize("name", TRANSPARENT)
def test_transparency_is_laid_over_a_background(name):
    data = TRANSPARENT[name]
    colour, alpha = np.dsplit(np.asarray(PIL.Image.open(io.BytesIO(data)).convert("RGBA")), [3])
    assert alpha.min() < 255
    for options, ground in ({}, 255), ({"background": "teal"}, np.array([0, 128, 128])):
        expected = colour * (alpha / 255) + ground * (1 - alpha / 255)
        assert np.abs(whole(data, **options) - expected).max() <= 1
    assert np.array_equal(whole(data, background=None), colour)


def tiff(samples, bits, photometric, planar=1):
    """One uncompressed strip, in little-endian order."""
    height, width, bands = samples.shape
    tags = {256: width, 257: height, 258: bits, 259: 1, 262: photometric, 273: 8, 277: bands}
    tags |= {278: height, 279: samples.nbytes, 284: planar}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + samples.nbytes) + samples.tobytes()
    return start + struct.pack("<H", len(tags)) + entries + bytes(4)


def deep_png(bands, *more):
    return png(*SHAPE[::-1], 16, [0, 4, 2, 6][bands - 1], DEEP[:, :, :bands].copy(), *more)


def test_a_float_keeps_all_16_bits():
    values, options = DEEP / 65535, {"dtype": "float32"}
    grey, alpha = values[:, :, [0, 0, 0]], values[:, :, 3:]
    key = DEEP[:, :, :1] == DEEP[0, 0, 0]
    for data, expected in [
        (deep_png(1), grey),
        (deep_png(1, b"tRNS" + DEEP[0, 0, :1].tobytes()), np.where(key, 1, grey)),
        (deep_png(2), grey * values[:, :, 1:2] + 1 - values[:, :, 1:2]),
        (deep_png(3), values[:, :, :3]),
        (deep_png(4), values[:, :, :3] * alpha + 1 - alpha),
        (turned(3, "PNG", DEEP[:, :, 0].astype("<u2")), grey[::-1, ::-1]),
        (tiff(DEEP[:, :, :3].astype("<u2"), 16, 2), values[:, :, :3]),
        (b"P5 52 37 65535\n" + DEEP[:, :, 0].tobytes(), grey),
    ]:
        assert np.abs(whole(data, **options) - expected).max() < 1e-6
        assert np.abs(whole(data) - expected * 255).max() < 2
    assert np.abs(whole(deep_png(4), mode="RGBA", **options) - values).max() < 1e-6
    assert np.abs(whole(deep_png(4), background=None, **options) - values[:, :, :3]).max() < 1e-6
    smaller = whole(deep_png(1), (9, 11), mode="L", mean=0.5, std=0.25)
    expected = resized(PIL.Image.fromarray(values[:, :, 0].astype("f4")), (9, 11), "bilinear")
    assert np.abs(smaller - (expected - 0.5) / 0.25).max() < 1e-5


def test_16_bits_travel_to_a_device_as_floats():
    tensors = {"x": Image("x", SHAPE, mode="L", dtype=torch.float32)}
    for data, item_size in (deep_png(1), 4), (saved(PIXELS), 1):
        loader = Loader(
            read(pa.table({"x": [data]})), 1, tensors=tensors, device="meta", num_workers=0
        )
        assert next(iter(loader))["x"].shape == (1, 1, *SHAPE)
        assert loader.stats().bytes // np.prod(SHAPE) == item_size


def test_a_mask_gives_its_stored_ids():
    ids = PIXELS[:, :, 0] // 64
    palette = PIL.Image.frombytes("P", SHAPE[::-1], ids.tobytes())
    palette.putpalette([255, 0, 0, 9, 9, 9, 0, 0, 255, 1, 2, 3])
    two_bits = ids.reshape(SHAPE[0], -1, 4) @ np.array([64, 16, 4, 1], np.uint8)
    for data, expected in [
        (saved(palette, transparency=0), ids),
        (saved(ids), ids),
        (saved(ids > 1), ids > 1),
        (png(*SHAPE[::-1], 2, 0, two_bits), ids),
        (saved(np.dstack([ids] * 3)), ids),
        (deep_png(1), DEEP[:, :, 0]),
        (saved(ids.astype(np.int32) * 70_000 - 1, "TIFF"), ids.astype(int) * 70_000 - 1),
    ]:
        assert whole(data, mode="index").dtype == np.int64
        assert_crops_of(PIL.Image.fromarray(expected.astype(np.int32)), data, 0, mode="index")
    with pytest.raises(ReadError, match='mode="RGB", interpolation="nearest"'):
        whole(saved(palette.convert("RGB")), mode="index")


def test_a_tiff_of_several_pages_needs_one_to_be_chosen():
    first, *others = (PIL.Image.new("L", (8, 8), level) for level in (10, 20, 30))
    stack = saved(first, "TIFF", save_all=True, append_images=others)
    with pytest.raises(ReadError, match=r"3 pages\. Pass page=0"):
        whole(stack)
    assert [whole(stack, page=page).max() for page in range(3)] == [10, 20, 30]
    assert decoded(Image("x", 4, page=3), [stack])[1] == {0: "has no page 3"}
    pyramid = saved(first, "TIFF", save_all=True, append_images=[others[0].resize((4, 4))])
    assert (whole(pyramid) == 10).all()


def test_a_sound_file_that_pillow_cant_decode_isnt_called_damaged():
    with pytest.raises(ReadError, match=r"13 band\(s\) of 16 bits.*tifffile"):  # and isn't skipped
        whole(tiff(np.ones((4, 4, 13), "<u2"), 16, 1))
    with pytest.raises(ReadError, match=r"HEIC.*register_heif_opener"):
        whole(b"\0\0\0\x18ftypheic" + bytes(40))


def test_a_png_may_have_large_metadata():
    info = PIL.PngImagePlugin.PngInfo()
    info.add_text("workflow", "step " * 300_000, zip=True)
    for pixels, mode in itertools.product((PIXELS, RGBA), ("RGB", "RGBA")):
        expected = whole(saved(pixels), mode=mode)
        assert np.array_equal(whole(saved(pixels, pnginfo=info), mode=mode), expected)


def test_a_plug_in_that_the_program_registered_works_in_workers(monkeypatch):
    class Square(PIL.ImageFile.ImageFile):
        format = "SQUARE"

        def _open(self):
            self._size, self.tile = (2, 2), [("raw", (0, 0, 2, 2), 6, ("L", 0, 1))]
            setattr(self, "_mode" if hasattr(self, "_mode") else "mode", "L")

    PIL.Image.init()
    monkeypatch.setattr(PIL.Image, "ID", [*PIL.Image.ID])
    monkeypatch.setattr(PIL.Image, "OPEN", {**PIL.Image.OPEN})
    PIL.Image.register_open("SQUARE", Square, lambda start: start.startswith(b"square"))
    records = read(pa.table({"x": [b"square\1\2\3\4"]}))
    with Loader(records, 1, tensors={"x": Image("x", 2, mode="L")}, num_workers=1) as loader:
        assert next(iter(loader))["x"].tolist() == [[[[1, 2], [3, 4]]]]
    with Loader(records.probe("x"), 1, num_workers=1) as loader:
        assert next(iter(loader))["width"].to_pylist() == [2]
