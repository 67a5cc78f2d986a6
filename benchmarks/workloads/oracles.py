"""What each job must deliver from a shard, worked out without ringfeed."""

import csv
import functools
import gzip
import json
import tarfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from .common import BUCKETS, DENSE, MOST_TAGS, SAMPLE_REPEATS, SPARSE, WINDOW, decode

Batches = Iterator[dict[str, Any]]

_CLICK = np.dtype([("label", "i8"), ("dense", "f4", len(DENSE)), ("sparse", "i8", len(SPARSE))])
_RAGGED = np.dtype([*_CLICK.descr, ("tags", "i8", MOST_TAGS)])

# tf.train.Example's wire layout, so that protobuf alone can parse one.
_EXAMPLE = """
name: "example.proto"
message_type { name: "Floats" field { name: "value" number: 1 label: 3 type: TYPE_FLOAT } }
message_type { name: "Ints" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type { name: "Feature" field { name: "floats" number: 2 type_name: "Floats" }
                               field { name: "ints" number: 3 type_name: "Ints" } }
message_type { name: "Entry" field { name: "key" number: 1 type: TYPE_STRING }
                             field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "entries" number: 1 label: 3 type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


def lines(path: str) -> Batches:
    yield _lines(Path(path).read_bytes())


def docs_jsonl(path: str) -> Batches:
    with open(path, "rb") as file:
        yield _documents(file)


def clicks_csv(path: str) -> Batches:
    yield _fields(np.loadtxt(path, _CLICK, delimiter=",", skiprows=1, ndmin=1))


def clicks_parquet(path: str) -> Batches:
    for batch in pyarrow.parquet.ParquetFile(path).iter_batches():
        yield {
            "label": batch["label"].to_numpy(),
            "dense": np.column_stack([batch[name].to_numpy() for name in DENSE]),
            "sparse": np.column_stack([batch[name].to_numpy() for name in SPARSE]),
        }


def clicks_tfrecord(path: str) -> Batches:
    def row(found: dict[str, Any]) -> tuple[Any, ...]:
        dense = [found[name].floats.value[0] for name in DENSE]
        sparse = [found[name].ints.value[0] for name in SPARSE]
        return found["label"].ints.value[0], dense, sparse

    yield _examples(path, row, _CLICK)


def tensors_arrow(path: str) -> Batches:
    with pa.ipc.open_file(path) as file:
        for index in range(file.num_record_batches):
            yield {"image": 255 - file.get_batch(index)["image"].to_numpy_ndarray()}


def images_tar(path: str) -> Batches:
    for sample in _tar_samples(path):
        yield {"image": decode(sample["jpg"])[None], "label": [int(sample["cls"])]}


def messy_csv(path: str) -> Batches:
    with open(path, encoding="utf-8", newline="") as file:
        columns = {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}
    numbers = {"label": [int(cell) for cell in columns["label"]]}
    for name in DENSE:
        counts = [float(cell or "nan") for cell in columns[name]]
        numbers[name] = np.ma.masked_invalid(np.array(counts, np.float32))
    yield columns | numbers


def messy_hashed(path: str) -> Batches:
    from sklearn.utils import murmurhash3_32

    hashed = functools.cache(lambda text: murmurhash3_32(text, positive=True) % BUCKETS)
    for columns in messy_csv(path):
        yield {
            "label": columns["label"],
            "dense": np.column_stack([columns[name].filled(0) for name in DENSE]),
            "sparse": np.column_stack([list(map(hashed, columns[name])) for name in SPARSE]),
        }


def stored_parquet(path: str) -> Iterator[pa.RecordBatch]:
    return pyarrow.parquet.ParquetFile(path).iter_batches(4096)


def docs_gzip(path: str) -> Batches:
    with gzip.open(path) as file:
        yield _documents(file)


def ragged_tfrecord(path: str) -> Batches:
    def row(found: dict[str, Any]) -> tuple[Any, ...]:
        dense = [found[name].floats.value[0] if name in found else 0 for name in DENSE]
        sparse = [found[name].ints.value[0] if name in found else -1 for name in SPARSE]
        tags = found["tags"].ints.value if "tags" in found else []
        return found["label"].ints.value[0], dense, sparse, _padded(tags)

    yield _examples(path, row, _RAGGED)


def ragged_parquet(path: str) -> Batches:
    for batch in pyarrow.parquet.ParquetFile(path).iter_batches():
        yield {
            "label": batch["label"].to_numpy(),
            "dense": np.column_stack([batch[name].fill_null(0).to_numpy() for name in DENSE]),
            "sparse": np.column_stack([batch[name].fill_null(-1).to_numpy() for name in SPARSE]),
            "tags": np.array([_padded(tags or []) for tags in batch["tags"].to_pylist()]),
        }


def lines_gzip(path: str) -> Batches:
    with gzip.open(path) as file:
        yield _lines(file.read())


def docs_zstd(path: str) -> Batches:
    with pa.input_stream(path, compression="zstd") as file:
        yield _documents(file.read().splitlines())


def photos_tar(path: str) -> Batches:
    """A photo at a time and still encoded, as `checks` takes them."""
    for sample in _tar_samples(path):
        yield {"jpeg": sample["jpg"], "label": int(sample["cls"])}


def photos_folders(path: str) -> Batches:
    for photo in Path(path).glob("*/*"):
        yield {"jpeg": photo.read_bytes(), "label": int(photo.parent.name)}


def pngs_parquet(path: str) -> Batches:
    for row in pyarrow.parquet.read_table(path).to_pylist():
        yield {"png": row["img"]["bytes"], "label": row["label"]}


def dataset_small(path: str) -> Batches:
    yield from [{"sample": np.load(path)}] * SAMPLE_REPEATS


def tokens_bin(path: str) -> Batches:
    ids = np.fromfile(path, np.uint16)
    yield {"input_ids": ids[: len(ids) // WINDOW * WINDOW].reshape(-1, WINDOW).astype(np.int64)}


def chats_parquet(path: str) -> Batches:
    """A chat at a time, as `checks` takes them."""
    for batch in pyarrow.parquet.ParquetFile(path).iter_batches():
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
            yield {"input_ids": ids.values.to_numpy(), "labels": labels.values.to_numpy()}


photos_large = photos_tar
photos_webp = photos_folders
dataset_large = dataset_small


def _tar_samples(path: str) -> Iterable[dict[str, bytes]]:
    samples: dict[str, dict[str, bytes]] = {}
    with tarfile.open(path) as archive:
        for member in archive:
            key, _, extension = member.name.partition(".")
            if content := archive.extractfile(member):
                samples.setdefault(key, {})[extension] = content.read()
    return samples.values()


def _lines(data: bytes) -> dict[str, Any]:
    return {"text": data.decode().removesuffix("\n").split("\n")}


def _documents(lines: Iterable[bytes | str]) -> dict[str, Any]:
    documents = [json.loads(line) for line in lines]
    return {key: [document[key] for document in documents] for key in documents[0]}


def _examples(path: str, row: Callable[[dict[str, Any]], Any], layout: np.dtype) -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_EXAMPLE, descriptor_pb2.FileDescriptorProto()))
    example = message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))

    @functools.cache  # a shard repeats its rows, and parsing them all would take minutes
    def parse(payload: bytes) -> bytes:
        found = {entry.key: entry.value for entry in example.FromString(payload).features.entries}
        return np.array(row(found), layout).tobytes()

    rows = bytearray()
    with open(path, "rb") as file:
        while header := file.read(12):
            rows += parse(file.read(int.from_bytes(header[:8], "little")))
            file.read(4)
    return _fields(np.frombuffer(rows, layout))


def _padded(tags: Any) -> list[int]:
    return [*tags, *[-1] * (MOST_TAGS - len(tags))]


def _fields(rows: np.ndarray) -> dict[str, Any]:
    return {name: rows[name] for name in rows.dtype.names}
