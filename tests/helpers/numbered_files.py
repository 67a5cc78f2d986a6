"""Files of numbered rows in every format, and steps whose output follows from the numbers."""

import io
import tarfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from helpers import recordios, tfrecords
from helpers.compressors import COMPRESSORS

PACKED_LENGTH = 5


def _table(ids, fills):
    return pa.table({"id": pa.array(ids, pa.int64()), "fill": pa.array(fills, pa.string())})


def _lines(ids, fills, r):
    return "".join(f"{i} {fill}\n" for i, fill in zip(ids, fills, strict=True)).encode()


def _jsonl(ids, fills, r):
    rows = zip(ids, fills, strict=True)
    return "".join(f'{{"id": {i}, "fill": "{fill}"}}\n' for i, fill in rows).encode()


def _csv(ids, fills, r):
    rows = zip(ids, fills, strict=True)
    return ("id,fill\n" + "".join(f'{i},"a\n{fill}"\n' for i, fill in rows)).encode()


def _tfrecord(ids, fills, r):
    rows = ({"id": i, "fill": fill.encode()} for i, fill in zip(ids, fills, strict=True))
    return b"".join(tfrecords.record(tfrecords.example(row)) for row in rows)


def _recordio(ids, fills, r):
    rows = zip(ids, fills, strict=True)
    return b"".join(recordios.aws(f"{i} {fill}".encode(), [1] * (i % 2)) for i, fill in rows)


def _tar(ids, fills, r):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as tar:
        for i, fill in zip(ids, fills, strict=True):
            member = tarfile.TarInfo(f"{i}{fill}.id")  # a long name has a header of its own
            member.size = len(data := b"%d" % i)
            tar.addfile(member, io.BytesIO(data))
    return out.getvalue()


def _npy(ids, fills, r):
    np.save(out := io.BytesIO(), np.array(ids, np.int64))
    return out.getvalue()


def _rows_per_part(ids, r):
    return len(ids) // r.choice([1, 3, 20]) + 1


def _parquet(ids, fills, r):
    codec, out = r.choice(["none", "snappy", "zstd"]), io.BytesIO()
    pq.write_table(_table(ids, fills), out, _rows_per_part(ids, r), compression=codec)
    return out.getvalue()


def _arrow(new, codecs):
    def encode(ids, fills, r):
        table, out = _table(ids, fills), io.BytesIO()
        options = pa.ipc.IpcWriteOptions(compression=r.choice(codecs))
        with new(out, table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=_rows_per_part(ids, r))
        return out.getvalue()

    return encode


class Format(NamedTuple):
    suffix: str
    encode: Callable
    column: str = "id"  # that holds the row's number, or text that starts with it
    options: dict | None = None
    codecs: tuple = tuple(COMPRESSORS)


_TYPED = {"schema": {"id": pa.int64()}}
FORMATS = {
    "lines": Format(".txt", _lines, "text"),
    "jsonl": Format(".jsonl", _jsonl),
    "csv": Format(".csv", _csv, options=_TYPED),
    "tfrecord": Format(".tfrecord", _tfrecord, options=_TYPED),
    "recordio": Format(".rec", _recordio, "record", {"dialect": "sagemaker"}),
    "tar": Format(".tar", _tar, options=_TYPED),
    "npy": Format(".npy", _npy, "values"),
    "parquet": Format(".parquet", _parquet, codecs=("",)),
    "arrow": Format(".arrow", _arrow(pa.ipc.new_file, [None]), codecs=("",)),
    "arrow, compressed": Format(".arrow", _arrow(pa.ipc.new_file, ["lz4", "zstd"]), codecs=("",)),
    "arrow stream": Format(".arrow", _arrow(pa.ipc.new_stream, [None, "zstd"])),
}
TEXT_COLUMNS = ("text", "record")


def write_numbered(folder, format, codec, sizes, first, width, r):
    """Files with this many rows each, numbered from `first`. Each has rows of its own width."""
    folder.mkdir(parents=True)
    for number, size in enumerate(sizes):
        most = r.choice([width // 8, width, width])
        fills = ["x" * r.randint(0, most) for _ in range(size)]
        data = FORMATS[format].encode(range(first, first + size), fills, r)
        path = folder / f"{number:03}{FORMATS[format].suffix}{codec}"
        path.write_bytes(COMPRESSORS[codec](data))
        first += size


def numbers_in(batch):
    """For each row of a RecordBatch or a dict of tensors, its number or, if packed, its list."""
    names = batch if isinstance(batch, dict) else batch.schema.names
    name = next(name for name in ("id", "values", *TEXT_COLUMNS) if name in names)
    values = batch[name].tolist()
    return [int(text.split()[0]) for text in values] if name in TEXT_COLUMNS else values


def _is_kept(i):
    return i % 10 < 7


def _copies(i):
    """From none to three numbers that no other row gives. None is 0, which pads a packed row."""
    return [4 * i + 1 + copy for copy in range((i + 1) % 4)]


def _kept(batch):
    return [_is_kept(i) for i in numbers_in(batch)]


def _mapped(batch):
    return {"id": pa.array(numbers_in(batch), pa.int64())}


def _multiplied(batch):
    return {"id": pa.array([n for i in numbers_in(batch) for n in _copies(i)], pa.int64())}


def _tokenized(batch):
    return {"id": pa.array(map(_copies, numbers_in(batch)), pa.list_(pa.int64()))}


def _kept_expression(column):
    field = pc.field(column)
    if column in TEXT_COLUMNS:
        return pc.match_substring_regex(field, r"^\d*[0-6] ")
    return field - field / 10 * 10 < 7


class Step(NamedTuple):
    add: Callable  # to records, given their column of numbers and a map's batch size
    outputs: Callable  # the numbers that a row with this one becomes
    keeps_columns: bool = False


def _filtered(i):
    return [i] if _is_kept(i) else []


STEPS = {
    "none": Step(lambda records, column, size: records, lambda i: [i], True),
    "expression": Step(
        lambda records, column, size: records.filter(_kept_expression(column)), _filtered, True
    ),
    "filter": Step(lambda records, column, size: records.filter(_kept), _filtered, True),
    "map": Step(
        lambda records, column, size: records.map_batches(_mapped, batch_size=size), lambda i: [i]
    ),
    "multiply": Step(
        lambda records, column, size: records.map_batches(_multiplied, batch_size=size), _copies
    ),
    "pack": Step(
        lambda records, column, size: records.map_batches(_tokenized, batch_size=size).pack(
            "id", PACKED_LENGTH
        ),
        _copies,
    ),
}
