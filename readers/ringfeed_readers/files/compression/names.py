"""The codecs, by a file's name and by its first bytes."""

import re
import zlib

CODECS = ("gzip", "zlib", "zstd", "lz4", "bz2", "xz", "zip")
SUFFIXES = {
    **dict.fromkeys((".gz", ".gzip", ".tgz", ".bgz"), "gzip"),
    **dict.fromkeys((".zlib", ".zz", ".deflate"), "zlib"),
    **dict.fromkeys((".zst", ".zstd"), "zstd"),
    ".lz4": "lz4",
    ".bz2": "bz2",
    ".xz": "xz",
    ".zip": "zip",
}
HEAD_BYTES = 4 << 10

MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zlib": re.compile(rb"\x78[\x01\x5e\x9c\xda]"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
    "lz4": re.compile(rb"\x04\x22\x4d\x18"),
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "zip": re.compile(rb"PK\x03\x04[\x0a-\x3f]\x00..[\x00\x08]\x00", re.DOTALL),
}


def codec_of(path: str, compression: str | None) -> str | None:
    """The codec that `compression=` means for a file.

    >>> codec_of("a.jsonl.ZST", "infer"), codec_of("a.gz", None), codec_of("a", "GZIP")
    ('zstd', None, 'gzip')
    """
    if compression is None:
        return None
    if compression == "infer":
        return SUFFIXES.get("." + path.rpartition(".")[2].lower()) if "." in path else None
    codec = SUFFIXES.get(f".{compression}".lower())
    if codec is None:
        known = ", ".join(map(repr, ("infer", None, *CODECS)))
        raise ValueError(f"compression must be one of {known}, not {compression!r}.")
    return codec


def recognize(head: bytes) -> str | None:
    """The codec of a file that starts with these `HEAD_BYTES`. It only ever words a refusal."""
    codec = next((codec for codec, magic in MAGIC.items() if magic.match(head)), None)
    if codec not in ("gzip", "zlib"):
        return codec
    trial = zlib.decompressobj(32 + zlib.MAX_WBITS)  # a record's length can look like their magic
    try:
        trial.decompress(head)
    except zlib.error:
        return None
    return codec if trial.eof or len(head) >= HEAD_BYTES else None


def remedy_for(codec: str) -> str:
    """What to do about a file that turns out to have this codec."""
    return f'Pass compression="{codec}".'
