import struct

import numpy as np


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + bytes(4)


def seeds() -> list[bytes]:
    rng = np.random.default_rng(0)
    found = []
    for colour_type, channels in ((0, 1), (2, 3)):
        header = chunk(b"IHDR", struct.pack(">IIBB3x", 7, 5, 8, colour_type))
        rows = (chunk(b"IDAT", bytes([kind]) + rng.bytes(7 * channels)) for kind in range(5))
        text = chunk(b"tEXt", b"Title\0a")
        found.append(b"\x89PNG\r\n\x1a\n" + header + text + b"".join(rows) + chunk(b"IEND", b""))
    return found
