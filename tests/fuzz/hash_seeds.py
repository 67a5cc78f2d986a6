import random


def seeds() -> list[bytes]:
    rng = random.Random(0)
    return [rng.randbytes(size) for size in (16, 100, 400) * 20]
