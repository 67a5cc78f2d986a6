"""Seeds that depend on nothing but their inputs."""

import hashlib


def derive(*parts: int | str) -> int:
    """64 bits from a path of names and numbers. Saved states rely on this never changing."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
