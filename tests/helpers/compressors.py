"""Whole files in each codec, written by libraries."""

import bz2
import gzip
import zlib

import pyarrow as pa

COMPRESSORS = {
    "": bytes,
    ".gz": lambda data: gzip.compress(data, 1, mtime=0),
    ".zlib": lambda data: zlib.compress(data, 1),
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    ".bz2": lambda data: bz2.compress(data, 1),
}
