import numpy as np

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
    return found
