import random


def seeds() -> list[bytes]:
    rng = random.Random(0)
    return [rng.randbytes(12) + pixels for pixels in (b"\xff", b"\0\xff", rng.randbytes(97)) * 12]
