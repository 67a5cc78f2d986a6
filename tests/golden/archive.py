"""How `inputs.tar.xz` was made. No test runs this: encoders give other bytes in other versions."""

import bz2
import gzip
import io
import json
import lzma
import struct
import tarfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from crc32c import crc32c

from golden.inputs import ARCHIVE, text_of

SHARDS = (310, 17, 160)  # rows in each file: unequal, so that ranks differ and share a file
MANY = tuple(40 + 13 * (n % 4) for n in range(20))  # more files than a shuffle holds open
OVER_128 = tuple(24 + n % 7 for n in range(131))  # more files than are opened to plan a run


def rows_of(ids):
    return [
        {"id": i, "text": text_of(i), "x": i / 4, "tokens": [2 + i % 97] * (1 + i % 5)} for i in ids
    ]


def lines(ids):
    return "".join(f"{text_of(i)}\n" for i in ids).encode()


def csv(ids):
    body = "".join(f'{i},"{text_of(i)}",{"" if i % 11 == 5 else i / 4}\n' for i in ids)
    return f"id,text,x\n{body}".encode()


def jsonl(ids):
    return "".join(f"{json.dumps(row)}\n" for row in rows_of(ids)).encode()


def parquet(ids, group=90):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows_of(ids)), sink, group, compression="none")
    return sink.getvalue()


def arrow(ids, new=pa.ipc.new_file, codec=None):
    sink, table = io.BytesIO(), pa.Table.from_pylist(rows_of(ids))
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=codec)) as writer:
        writer.write_table(table, max_chunksize=45)
    return sink.getvalue()


def npy(ids, order="C"):
    sink = io.BytesIO()
    np.save(sink, np.array([range(i, i + 6) for i in ids], "<i8", order=order))
    return sink.getvalue()


def tfrecord(ids):
    def field(number, data):  # all are shorter than 128 bytes, so a length is one byte
        return bytes([number << 3 | 2, len(data)]) + data

    def checked(data):
        crc = crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    def record(i):
        varint = bytes([i] if i < 128 else [i & 127 | 128, i >> 7])
        features = {b"id": field(3, field(1, varint))}
        features[b"text"] = field(1, field(1, text_of(i).encode()))
        entries = (field(1, field(1, name) + field(2, value)) for name, value in features.items())
        example = field(1, b"".join(entries))
        return checked(struct.pack("<Q", len(example))) + checked(example)

    return b"".join(map(record, ids))


def recordio(ids):
    payloads = (struct.pack("<IfQQ", 0, i % 10, i, 0) + text_of(i).encode() for i in ids)
    return b"".join(
        struct.pack("<II", 0xCED7230A, len(data)) + data + bytes(-len(data) % 4)
        for data in payloads
    )


def tar_of(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return sink.getvalue()


def tar(ids):
    fields = {"cls": lambda i: str(i % 10), "txt": text_of}
    return tar_of({f"{i}.{name}": make(i).encode() for i in ids for name, make in fields.items()})


def damaged_jsonl(ids):
    return b"".join(b'{"id": oops}\n' if i % 60 == 31 else jsonl([i]) for i in ids)


def damaged_tfrecord(ids):
    """Some payloads fail their checksum, and each file ends inside a record."""
    records = (tfrecord([i]) for i in ids)
    flipped = (r[:-1] + bytes([r[-1] ^ 1]) if n % 70 == 9 else r for n, r in enumerate(records))
    return b"".join(flipped)[:-7]


CODECS = {
    "gz": lambda data: gzip.compress(data, mtime=0),
    "zlib": zlib.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    "bz2": bz2.compress,
}

# Each folder's suffix, encoder, and rows in each file.
FOLDERS = {
    "lines": ("txt", lines, SHARDS),
    "lines-gzip": ("txt.gz", lines, SHARDS),
    "lines-bz2": ("txt.bz2", lines, SHARDS),
    "csv": ("csv", csv, SHARDS),
    "csv-lz4": ("csv.lz4", csv, SHARDS),
    "csv-20": ("csv", csv, MANY),
    "csv-131": ("csv", csv, OVER_128),
    "jsonl": ("jsonl", jsonl, SHARDS),
    "jsonl-zstd": ("jsonl.zst", jsonl, SHARDS),
    "jsonl-20": ("jsonl", jsonl, MANY),
    "jsonl-gzip-20": ("jsonl.gz", jsonl, MANY),
    "jsonl-damaged": ("jsonl", damaged_jsonl, SHARDS),
    "parquet": ("parquet", parquet, SHARDS),
    "parquet-131": ("parquet", lambda ids: parquet(ids, 16), OVER_128),
    "arrow": ("arrow", arrow, SHARDS),
    "arrow-zstd": ("arrow", lambda ids: arrow(ids, codec="zstd"), SHARDS),
    "arrow-stream": ("arrows", lambda ids: arrow(ids, pa.ipc.new_stream), SHARDS),
    "arrow-stream-gzip": ("arrows.gz", lambda ids: arrow(ids, pa.ipc.new_stream), SHARDS),
    "arrow-131": ("arrow", arrow, OVER_128),
    "npy": ("npy", npy, SHARDS),
    "npy-fortran": ("npy", lambda ids: npy(ids, "F"), SHARDS),
    "npy-gzip": ("npy.gz", npy, SHARDS),
    "tfrecord": ("tfrecord", tfrecord, SHARDS),
    "tfrecord-zlib": ("tfrecord.zlib", tfrecord, SHARDS),
    "tfrecord-damaged": ("tfrecord", damaged_tfrecord, SHARDS),
    "recordio": ("rec", recordio, SHARDS),
    "recordio-zstd": ("rec.zst", recordio, SHARDS),
    "tar": ("tar", tar, (50, 3, 24)),
    "tar-gzip": ("tar.gz", tar, (50, 3, 24)),
}


def files():
    for folder, (suffix, encode, counts) in FOLDERS.items():
        compress = CODECS.get(suffix.rpartition(".")[2], bytes)
        for number, count in enumerate(counts):
            first = sum(counts[:number])
            yield f"{folder}/{number:03}.{suffix}", compress(encode(range(first, first + count)))
    for suffix, encode in {"parquet": parquet, "arrow": arrow, "csv": csv}.items():
        for number in range(4):
            folder = f"hive-{suffix}/day={number // 2}/kind={'ab'[number % 2]}"
            yield f"{folder}/part.{suffix}", encode(range(200 * number, 210 * number + 95))


if __name__ == "__main__":
    with ARCHIVE.open("xb") as file:
        file.write(lzma.compress(tar_of(dict(files()))))
