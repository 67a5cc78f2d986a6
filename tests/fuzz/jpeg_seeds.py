import numpy as np
import PIL.Image

from helpers import jpegs


def seeds() -> list[bytes]:
    rng = np.random.default_rng(0)
    found = []
    for sampling in jpegs.COMMON_SAMPLINGS:
        for height, width, interval in ((8, 9, 0), (19, 40, 0), (33, 21, 2)):
            pixels = jpegs.picture(rng, height, width)
            data = jpegs.written(pixels, sampling, restart_interval=interval)
            found.append(rng.bytes(5) + data)
    for quality in (5, 80, 100):
        for options in ({"optimize": True}, {"subsampling": 0}):
            data = jpegs.saved(jpegs.picture(rng, 17, 24), "JPEG", quality=quality, **options)
            found.append(rng.bytes(5) + data)
    for orientation in range(2, 9):
        exif = PIL.Image.Exif()
        exif[0x0112] = orientation
        data = jpegs.saved(jpegs.picture(rng, 17, 24), "JPEG", exif=exif)
        found.append(rng.bytes(4) + b"\x54" + data)  # a multiple of 4 asks for a whole crop
    return found
