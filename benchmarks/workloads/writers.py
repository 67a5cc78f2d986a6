"""Seeded synthetic shards, in the shapes that people train on.

A shard repeats one run of rows, which keeps writing quick. Each writer takes the shard's path, its
generator and the scale.
"""

import csv
import gzip
import io
import json
import shutil
import struct
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from numpy.random import Generator, default_rng

from . import photos
from .common import DENSE, IGNORED, MOST_TAGS, SHARDS, SIDE, SPARSE, VOCABULARY


def lines(path: Path, rng: Generator, scale: float) -> None:
    rows, repeats = _size(25_000, 40, scale)
    path.write_bytes(_lines(rng, rows) * repeats)


def docs_jsonl(path: Path, rng: Generator, scale: float) -> None:
    rows, repeats = _size(4_000, 8, scale)
    path.write_bytes(_documents(rng, rows) * repeats)


def clicks_csv(path: Path, rng: Generator, scale: float) -> None:
    rows, repeats = _size(25_000, 8, scale)
    pyarrow.csv.write_csv(pa.concat_tables([_clicks(rng, rows)] * repeats), path)


def clicks_parquet(path: Path, rng: Generator, scale: float) -> None:
    rows, repeats = _size(125_000, 8, scale)
    table = pa.concat_tables([_clicks(rng, rows)] * repeats)
    pyarrow.parquet.write_table(table, path, row_group_size=rows)


def clicks_tfrecord(path: Path, rng: Generator, scale: float) -> None:
    rows, repeats = _size(5_000, 40, scale)
    path.write_bytes(_tfrecords(_clicks(rng, rows).to_pylist()) * repeats)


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
    numbers = range(_count(1024, scale))
    _write_tar(path, ((jpegs[number % 32].getvalue(), number % 1000) for number in numbers))


def messy_csv(path: Path, rng: Generator, scale: float) -> None:
    """Clicks as they are logged: empty cells, ids in hex, and a title that may need quotes."""
    rows, repeats = _size(8_000, 12, scale)
    run = io.StringIO()
    writer = csv.writer(run, lineterminator="\n")
    clicks = _with_nulls(rng, _clicks(rng, rows)).to_pylist()
    for row, text in zip(clicks, texts(rng, rows, typical_words=5), strict=True):
        counts = [None if row[name] is None else int(row[name]) for name in DENSE]
        ids = [None if row[name] is None else f"{row[name]:08x}" for name in SPARSE]
        title = ("{}", "{}, new", 'The "{}"')[rng.integers(3)].format(text)
        writer.writerow([row["label"], *counts, *ids, title])
    header = ",".join(["label", *DENSE, *SPARSE, "title"])
    path.write_bytes(f"{header}\n".encode() + run.getvalue().encode() * repeats)


def ragged_tfrecord(path: Path, rng: Generator, scale: float) -> None:
    """A null is a missing feature, and every record has its features in an order of its own."""
    rows, repeats = _size(2_500, 40, scale)
    examples = []
    for row in _ragged_clicks(rng, rows).to_pylist():
        present = [name for name, value in row.items() if value is not None]
        examples.append({present[n]: row[present[n]] for n in rng.permutation(len(present))})
    path.write_bytes(_tfrecords(examples) * repeats)


def ragged_parquet(path: Path, rng: Generator, scale: float) -> None:
    rows, repeats = _size(62_500, 4, scale)
    table = pa.concat_tables([_ragged_clicks(rng, rows)] * repeats)
    pyarrow.parquet.write_table(table, path, row_group_size=rows)


def mixed_parquet(path: Path, rng: Generator, scale: float) -> None:
    """Nullable numbers and short strings in zstd, by pyarrow, Polars and DuckDB in turn."""
    import duckdb
    import polars

    table = mixed_table(rng, _count(1_000_000, scale))
    shard = int(path.stem.partition("-")[2])
    group = (65_536, 122_880, 262_144, 1 << 20)[shard % 4]
    if shard % 3 == 0:
        pyarrow.parquet.write_table(table, path, row_group_size=group, compression="zstd")
    elif shard % 3 == 1:
        polars.from_arrow(table).write_parquet(path, row_group_size=group)
    else:
        duckdb.from_arrow(table).write_parquet(str(path), compression="zstd", row_group_size=group)


def mixed_table(rng: Generator, rows: int) -> pa.Table:
    words = pa.array(texts(rng, 20_000, typical_words=2))
    columns = {"id": np.arange(rows)}
    columns |= {f"float{n}": rng.normal(size=rows).astype(np.float32) for n in range(4)}
    columns |= {f"price{n}": rng.lognormal(3, 1, rows).round(2) for n in range(2)}
    columns |= {f"count{n}": rng.zipf(1.2, rows) % 10 ** (n + 2) for n in range(6)}
    columns |= {f"word{n}": words.take(rng.zipf(1.1, rows) % (20 * 10**n)) for n in range(4)}
    columns["key"] = pa.array(rng.integers(1 << 40, size=rows)).cast(pa.string())
    return _with_nulls(rng, pa.table(columns))


def vectors_parquet(path: Path, rng: Generator, scale: float) -> None:
    rows = _count(40_000, scale)
    vectors = pa.ListArray.from_arrays(
        np.arange(rows + 1) * 768, rng.random(rows * 768, np.float32)
    )
    _write_parquet(path, rng, pa.table({"id": np.arange(rows), "vector": vectors}), 5_000)


def docs_parquet(path: Path, rng: Generator, scale: float) -> None:
    rows, repeats = _size(4_000, 12, scale)
    table = pa.table({"score": rng.random(rows), "text": texts(rng, rows, typical_words=300)})
    _write_parquet(path, rng, pa.concat_tables([table] * repeats), 1_000)


def ids_parquet(path: Path, rng: Generator, scale: float) -> None:
    sizes = rng.lognormal(np.log(300), 0.8, _count(100_000, scale)).astype(int).clip(8, 4096)
    ids = (rng.zipf(1.1, sizes.sum()) % VOCABULARY).astype(np.int32)
    lists = pa.ListArray.from_arrays(np.append(0, sizes.cumsum()), ids)
    _write_parquet(path, rng, pa.table({"input_ids": lists}), 5_000)


def jpegs_parquet(path: Path, rng: Generator, scale: float) -> None:
    """Random bytes compress as JPEGs do, and no two are the same."""
    sizes = rng.integers(40_000, 180_000, _count(1_500, scale)).tolist()
    table = pa.table({"jpg": map(rng.bytes, sizes), "label": rng.integers(1000, size=len(sizes))})
    _write_parquet(path, rng, table, 100)


def _write_parquet(path: Path, rng: Generator, table: pa.Table, group: int) -> None:
    """Shards differ in their codec, and in their row groups' size."""
    options = {"row_group_size": group << rng.integers(4), "compression": "snappy"}
    if rng.random() < 0.5:
        options["compression"] = "zstd"
    pyarrow.parquet.write_table(table, path, **options)


def lines_gzip(path: Path, rng: Generator, scale: float) -> None:
    """A member for each run, so that it is compressed once."""
    rows, repeats = _size(25_000, 12, scale)
    path.write_bytes(gzip.compress(_lines(rng, rows), compresslevel=6, mtime=0) * repeats)


def docs_gzip(path: Path, rng: Generator, scale: float) -> None:
    rows, repeats = _size(4_000, 8, scale)
    path.write_bytes(gzip.compress(_documents(rng, rows), compresslevel=6, mtime=0) * repeats)


def docs_zstd(path: Path, rng: Generator, scale: float) -> None:
    """A frame for each run, so that no run is stored as a copy of the last."""
    rows, repeats = _size(4_000, 8, scale)
    frame = pa.Codec("zstd", compression_level=3).compress(_documents(rng, rows), asbytes=True)
    path.write_bytes(frame * repeats)


def photos_tar(path: Path, rng: Generator, scale: float) -> None:
    _write_tar(path, _usual_photos(rng, scale))


def photos_folders(path: Path, rng: Generator, scale: float) -> None:
    """The photos of all the shards of `photos_tar`, so it draws from their generators."""
    shutil.rmtree(path, ignore_errors=True)
    for shard in range(SHARDS):
        for number, (jpeg, label) in enumerate(_usual_photos(default_rng(shard), scale)):
            folder = path / f"{label:03}"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{shard}-{number:06}.jpg").write_bytes(jpeg)


def photos_webp(path: Path, rng: Generator, scale: float) -> None:
    shutil.rmtree(path, ignore_errors=True)
    for number, (jpeg, label) in enumerate(_usual_photos(rng, 4 * scale)):
        (folder := path / f"{label:03}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number:06}.webp").write_bytes(photos.as_webp(jpeg))


def pngs_parquet(path: Path, rng: Generator, scale: float) -> None:
    """As the Hugging Face Hub stores CIFAR."""
    numbers = range(_count(6250, scale))
    run = [{"bytes": photos.small_png(rng), "path": ""} for _ in numbers[:100]]
    columns = {"img": [run[n % 100] for n in numbers], "label": [n % 10 for n in numbers]}
    pyarrow.parquet.write_table(pa.table(columns), path, row_group_size=100, use_dictionary=False)


def photos_large(path: Path, rng: Generator, scale: float) -> None:
    _write_tar(path, photos.labelled(rng, _count(128, scale), distinct=4, shapes=photos.LARGE))


def dataset_small(path: Path, rng: Generator, scale: float) -> None:
    np.save(path, rng.random((_count(65_536, scale), 32), np.float32))


def dataset_large(path: Path, rng: Generator, scale: float) -> None:
    np.save(path, rng.random((_count(1024, scale), 3, SIDE, SIDE), np.float32))


def tokens_bin(path: Path, rng: Generator, scale: float) -> None:
    rng.integers(VOCABULARY, size=_count(32 << 20, scale), dtype=np.uint16).tofile(path)


def chats_parquet(path: Path, rng: Generator, scale: float) -> None:
    """The first third of each chat is its prompt. No id is 0, which stands for padding."""
    sizes = np.clip(rng.lognormal(np.log(300), 0.8, _count(25_000, scale)), 8, 4096).astype(int)
    offsets = np.append(0, np.cumsum(sizes))
    ids = rng.integers(1, VOCABULARY, offsets[-1], np.int32)
    labels = ids.copy()
    for start, size in zip(offsets[:-1], sizes, strict=True):
        labels[start : start + size // 3 + 1] = IGNORED
    columns = [pa.ListArray.from_arrays(offsets, values) for values in (ids, labels)]
    table = pa.table(columns, names=["input_ids", "labels"])
    pyarrow.parquet.write_table(table, path, row_group_size=1000)


def _usual_photos(rng: Generator, scale: float) -> Iterable[tuple[bytes, int]]:
    return photos.labelled(rng, _count(1024, scale), distinct=64, shapes=photos.USUAL)


def _write_tar(path: Path, labelled: Iterable[tuple[bytes, int]]) -> None:
    with tarfile.open(path, "w") as archive:
        for number, (jpeg, label) in enumerate(labelled):
            for extension, content in {"jpg": jpeg, "cls": str(label).encode()}.items():
                header = tarfile.TarInfo(f"{path.stem}-{number:06}.{extension}")
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))


def _count(rows: int, scale: float) -> int:
    return max(1, round(rows * scale))


def _size(rows: int, repeats: int, scale: float) -> tuple[int, int]:
    """A run's rows and repeats at this scale. The run shrinks only once one is too many."""
    if scaled := round(repeats * scale):
        return rows, scaled
    return max(1, round(rows * repeats * scale)), 1


def _lines(rng: Generator, rows: int) -> bytes:
    return "".join(f"{text}\n" for text in texts(rng, rows, typical_words=16)).encode()


def _documents(rng: Generator, rows: int) -> bytes:
    run = io.StringIO()
    for number, text in enumerate(texts(rng, rows, typical_words=300)):
        document = {"id": number, "score": number / 7, "text": f"{text}\n"}
        print(json.dumps(document, ensure_ascii=False), file=run)
    return run.getvalue().encode()


def texts(rng: Generator, count: int, typical_words: int) -> list[str]:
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


def _with_nulls(rng: Generator, clicks: pa.Table) -> pa.Table:
    """A column's share of nulls is 0%, 10%, 20% or 30%. The label has none."""
    columns = [
        pa.array(column.to_numpy(), mask=rng.random(len(column)) < n % 4 / 10)
        for n, column in enumerate(clicks.columns)
    ]
    return pa.table(columns, names=clicks.column_names)


def _ragged_clicks(rng: Generator, rows: int) -> pa.Table:
    """Clicks with nulls, and a list of tags, which may be null or empty."""
    missing = rng.random(rows) < 0.1
    lengths = (rng.geometric(0.2, rows) - 1).clip(max=MOST_TAGS)
    lengths[missing] = 0
    offsets = np.append(0, lengths.cumsum())
    ids = rng.zipf(1.1, offsets[-1]) % 1_000_000
    tags = pa.ListArray.from_arrays(offsets, ids, mask=pa.array(missing))
    return _with_nulls(rng, _clicks(rng, rows)).append_column("tags", tags)


def _tfrecords(rows: list[dict[str, Any]]) -> bytes:
    from crc32c import crc32c

    run = bytearray()
    for example in map(_example, rows):
        for part in (len(example).to_bytes(8, "little"), example):
            crc = crc32c(part)
            masked = ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32
            run += part + masked.to_bytes(4, "little")
    return bytes(run)


def _example(row: dict[str, Any]) -> bytes:
    """A tf.train.Example, written by hand because protobuf doesn't fix the order of a map."""
    features = b""
    for name, value in row.items():
        if name in DENSE:
            kind, packed = 2, struct.pack("<f", value)
        elif name == "tags":
            kind, packed = 3, b"".join(map(_varint, value))
        else:
            kind, packed = 3, _varint(value)
        feature = _nest(kind, _nest(1, packed) if packed else b"")
        features += _nest(1, _nest(1, name.encode()) + _nest(2, feature))
    return _nest(1, features)


def _nest(field: int, content: bytes) -> bytes:
    return bytes([field * 8 + 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    rest, low = divmod(number, 128)
    return bytes([low + 128]) + _varint(rest) if rest else bytes([low])
