"""Seeded synthetic shards, in the shapes that people train on.

A shard repeats one run of rows, which keeps writing quick. Each writer takes the shard's path, its
generator and the scale.
"""

import io
import json
import struct
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from numpy.random import Generator

from .common import DENSE, SPARSE


def lines(path: Path, rng: Generator, scale: float) -> None:
    rows, repeats = _size(25_000, 40, scale)
    run = "".join(f"{text}\n" for text in _texts(rng, rows, typical_words=16))
    path.write_bytes(run.encode() * repeats)


def docs_jsonl(path: Path, rng: Generator, scale: float) -> None:
    rows, repeats = _size(4_000, 8, scale)
    run = io.StringIO()
    for number, text in enumerate(_texts(rng, rows, typical_words=300)):
        document = {"id": number, "score": number / 7, "text": f"{text}\n"}
        print(json.dumps(document, ensure_ascii=False), file=run)
    path.write_bytes(run.getvalue().encode() * repeats)


def clicks_csv(path: Path, rng: Generator, scale: float) -> None:
    rows, repeats = _size(25_000, 8, scale)
    pyarrow.csv.write_csv(pa.concat_tables([_clicks(rng, rows)] * repeats), path)


def clicks_parquet(path: Path, rng: Generator, scale: float) -> None:
    rows, repeats = _size(125_000, 8, scale)
    table = pa.concat_tables([_clicks(rng, rows)] * repeats)
    pyarrow.parquet.write_table(table, path, row_group_size=rows)


def clicks_tfrecord(path: Path, rng: Generator, scale: float) -> None:
    from crc32c import crc32c

    rows, repeats = _size(5_000, 40, scale)
    run = bytearray()
    for example in map(_example, _clicks(rng, rows).to_pylist()):
        for part in (len(example).to_bytes(8, "little"), example):
            crc = crc32c(part)
            masked = ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32
            run += part + masked.to_bytes(4, "little")
    path.write_bytes(run * repeats)


def tensors_arrow(path: Path, rng: Generator, scale: float) -> None:
    rows, repeats = _size(64, 32, scale)
    pixels = rng.integers(256, size=(rows, 3, 224, 224), dtype=np.uint8)
    columns = [pa.FixedShapeTensorArray.from_numpy_ndarray(pixels), rng.integers(1000, size=rows)]
    run = pa.record_batch(columns, names=["image", "label"])
    with pa.ipc.new_file(path, run.schema) as file:
        file.write_table(pa.Table.from_batches([run] * repeats))


def images_tar(path: Path, rng: Generator, scale: float) -> None:
    from PIL import Image

    jpegs = [io.BytesIO() for _ in range(32)]
    for jpeg in jpegs:  # enlarged noise compresses about as a photograph does
        noise = Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8))
        noise.resize((500, 375), Image.Resampling.BICUBIC).save(jpeg, "JPEG", quality=90)
    with tarfile.open(path, "w") as archive:
        for number in range(max(1, round(1024 * scale))):
            fields = {"jpg": jpegs[number % 32].getvalue(), "cls": str(number % 1000).encode()}
            for extension, content in fields.items():
                header = tarfile.TarInfo(f"{path.stem}-{number:06}.{extension}")
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))


def _size(rows: int, repeats: int, scale: float) -> tuple[int, int]:
    """A run's rows and repeats at this scale. The run shrinks only once one is too many."""
    if scaled := round(repeats * scale):
        return rows, scaled
    return max(1, round(rows * repeats * scale)), 1


def _texts(rng: Generator, count: int, typical_words: int) -> list[str]:
    """Zipf-distributed words. The accented letter keeps ASCII-only shortcuts out."""
    alphabet = np.array([*map(chr, range(ord("a"), ord("z") + 1)), "é"])
    spellings = [rng.choice(alphabet, size) for size in rng.integers(2, 10, size=20_000)]
    vocabulary = np.array(["".join(letters) for letters in spellings], dtype=object)
    sizes = rng.lognormal(np.log(typical_words), 0.6, count).astype(int).clip(min=1)
    return [" ".join(vocabulary[rng.zipf(1.2, size) % vocabulary.size]) for size in sizes]


def _clicks(rng: Generator, rows: int) -> pa.Table:
    """Criteo's shape: a label, 13 counts, and 26 hashed ids of 10 to 10 million kinds."""
    label = (rng.random(rows) < 0.25).astype(np.int64)
    counts = [rng.geometric(0.02, rows).astype(np.float32) for _ in DENSE]
    kinds = [10 ** (n % 7 + 1) for n in range(len(SPARSE))]
    ids = [(rng.zipf(1.1, rows) % kind * 0x9E3779B1) & 0xFFFFFFFF for kind in kinds]
    return pa.table([label, *counts, *ids], names=["label", *DENSE, *SPARSE])


def _example(row: dict[str, Any]) -> bytes:
    """A tf.train.Example, written by hand because protobuf doesn't fix the order of a map."""
    features = b""
    for name, value in row.items():
        kind, packed = (2, struct.pack("<f", value)) if name in DENSE else (3, _varint(value))
        feature = _nest(kind, _nest(1, packed))
        features += _nest(1, _nest(1, name.encode()) + _nest(2, feature))
    return _nest(1, features)


def _nest(field: int, content: bytes) -> bytes:
    return bytes([field * 8 + 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    rest, low = divmod(number, 128)
    return bytes([low + 128]) + _varint(rest) if rest else bytes([low])
