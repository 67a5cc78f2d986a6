"""Test images, and a baseline JPEG writer for the files that Pillow reads but can't write."""

import io
import itertools
import struct

import numpy as np
import PIL.Image

# Each component's blocks in an MCU, across and down.
COMMON_SAMPLINGS = {
    "4:4:4": ((1, 1), (1, 1), (1, 1)),
    "4:2:0": ((2, 2), (1, 1), (1, 1)),
    "4:2:2": ((2, 1), (1, 1), (1, 1)),
    "4:4:0": ((1, 2), (1, 1), (1, 1)),
    "4:4:4 in tall MCUs": ((1, 2), (1, 2), (1, 2)),
    "4:2:2 in tall MCUs": ((2, 2), (1, 2), (1, 2)),
    "unlike chromas": ((2, 2), (2, 1), (1, 2)),
    "grey": ((1, 1),),
    "grey that claims 2x2": ((2, 2),),
}
RARE_SAMPLINGS = {
    "4:1:1": ((4, 1), (1, 1), (1, 1)),
    "4:1:0": ((4, 2), (1, 1), (1, 1)),
    "thirds": ((3, 1), (1, 1), (1, 1)),
    "coarse luma": ((1, 1), (2, 2), (2, 2)),
}
SAMPLINGS = COMMON_SAMPLINGS | RARE_SAMPLINGS

_ZIGZAG = sorted(
    itertools.product(range(8), repeat=2),
    key=lambda place: (sum(place), place[0] if sum(place) % 2 else place[1]),
)
_COSINES = np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * np.pi / 8) / 2
_COSINES[0] /= np.sqrt(2)
# Of a table's symbols, from the commonest: codes that are short, that just fit a look-up, and long.
_CODE_LENGTHS = [2, 2, 3, 4, 4, 5, 5, 6, 6, 7, 7, 8, 9, 10, 10, 11, 11, 12, 13, 14, 15] + [16] * 235


def picture(rng, height, width):
    """RGB pixels with smooth parts, noise, and saturated edges."""
    coarse = PIL.Image.fromarray(rng.integers(0, 256, (4, 5, 3), np.uint8))
    pixels = np.asarray(coarse.resize((width, height), PIL.Image.Resampling.BICUBIC), float)
    pixels += rng.normal(0, rng.choice([0, 3, 40]), pixels.shape)
    for _ in range(3):
        top, left = rng.integers(height), rng.integers(width)
        pixels[top : top + height // 3, left : left + width // 4] = 255 * rng.integers(0, 2, 3)
    return pixels.clip(0, 255).astype(np.uint8)


def saved(pixels, kind, mode="RGB", **options):
    """A file that Pillow writes."""
    out = io.BytesIO()
    PIL.Image.fromarray(pixels).convert(mode).save(out, kind, **options)
    return out.getvalue()


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def written(pixels, sampling, *, step=6, restart_interval=0, ids=b"\1\2\3"):
    """A JPEG with no JFIF segment, whose coefficients are rounded to a multiple of `step`."""
    factors = SAMPLINGS[sampling]
    intervals = _intervals(_mcus(pixels, factors, step), restart_interval)
    symbols = [symbol for interval in intervals for symbol in interval]
    tables = [_by_frequency(symbols, table) for table in ("dc", "ac")]
    frame = struct.pack(">BHHB", 8, *pixels.shape[:2], len(factors))
    scan = bytes([len(factors)])
    for name, (across, down) in zip(ids, factors, strict=False):
        frame += bytes([name, across << 4 | down, 0])
        scan += bytes([name, 0])
    if step < 256:
        data = b"\xff\xd8" + segment(0xDB, bytes([0] + [step] * 64)) + segment(0xC0, frame)
    else:
        quantiser = b"\x10" + struct.pack(">H", step) * 64
        data = b"\xff\xd8" + segment(0xDB, quantiser) + segment(0xC1, frame)
    for kind, table in enumerate(tables):
        counts = np.bincount(_CODE_LENGTHS[: len(table)], minlength=17)[1:].tolist()
        data += segment(0xC4, bytes([kind << 4, *counts, *table]))
    if restart_interval:
        data += segment(0xDD, struct.pack(">H", restart_interval))
    data += segment(0xDA, scan + b"\0\x3f\0")
    codes = {"dc": _codes(tables[0]), "ac": _codes(tables[1])}
    for number, interval in enumerate(intervals):
        if number:
            data += bytes([0xFF, 0xD0 + (number - 1) % 8])
        bits = "".join(codes[table][symbol] + value for table, symbol, value in interval)
        bits += "1" * (-len(bits) % 8)
        data += int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0")
    return data + b"\xff\xd9"


def _mcus(pixels, factors, step):
    """Each MCU's blocks, as (component, its 64 coefficients)."""
    factors = factors if len(factors) > 1 else ((1, 1),)
    wide, high = np.max(factors, axis=0)
    planes = np.asarray(PIL.Image.fromarray(pixels).convert("YCbCr")) - 128.0
    margins = [(0, -pixels.shape[0] % (8 * high)), (0, -pixels.shape[1] % (8 * wide)), (0, 0)]
    planes = np.pad(planes, margins, "wrap")  # unlike the edges, so that to use them shows
    for top in range(0, planes.shape[0], 8 * high):
        for left in range(0, planes.shape[1], 8 * wide):
            area = planes[top : top + 8 * high, left : left + 8 * wide]
            blocks = []
            for component, (across, down) in enumerate(factors):
                samples = area[:: high // down, :: wide // across, component]
                for block in samples.reshape(down, 8, across, 8).swapaxes(1, 2).reshape(-1, 8, 8):
                    values = np.rint(_COSINES @ block @ _COSINES.T / step).astype(int).tolist()
                    blocks.append((component, [values[y][x] for y, x in _ZIGZAG]))
            yield blocks


def _intervals(mcus, length):
    """Each restart interval's symbols, as (table, symbol, the bits of its value)."""
    intervals = []
    for number, blocks in enumerate(mcus):
        if number == 0 or (length and number % length == 0):
            symbols, previous = [], [0, 0, 0]
            intervals.append(symbols)
        for component, (dc, *others) in blocks:
            symbols.append(_symbol("dc", 0, dc - previous[component]))
            previous[component], zeros = dc, 0
            for value in others:
                if value:
                    symbols += [("ac", 0xF0, "")] * (zeros // 16)
                    symbols.append(_symbol("ac", zeros % 16, value))
                zeros = 0 if value else zeros + 1
            if zeros:
                symbols.append(("ac", 0, ""))
    return intervals


def _symbol(table, zeros, value):
    size = abs(value).bit_length()
    bits = format(value if value > 0 else value + 2**size - 1, f"0{size}b") if size else ""
    return table, zeros << 4 | size, bits


def _by_frequency(symbols, table):
    counts = np.bincount([symbol for kind, symbol, _ in symbols if kind == table])
    return np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()


def _codes(table):
    codes, code, previous = {}, 0, 0
    for symbol, length in zip(table, _CODE_LENGTHS, strict=False):
        code <<= length - previous
        codes[symbol] = format(code, f"0{length}b")
        code, previous = code + 1, length
    return codes
