"""Files whose rows have ids, and reading those ids back from batches."""

import gzip
import io
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from helpers.tfrecords import example, record


def write_lines(folder, sizes, width=0):
    """Shards of lines that each start with the row's number."""
    folder.mkdir(exist_ok=True)
    first = 0
    for shard, size in enumerate(sizes):
        lines = (f"{i} {'x' * (width + i % 7)}\n" for i in range(first, first + size))
        (folder / f"part-{shard:03}.txt").write_text("".join(lines))
        first += size
    return folder


def write_parquet(folder, sizes, group=100):
    folder.mkdir(exist_ok=True)
    first = 0
    for shard, size in enumerate(sizes):
        numbers = np.arange(first, first + size)
        table = pa.table({"id": numbers, "x": numbers / 2, "name": [f"r{i}" for i in numbers]})
        pq.write_table(table, folder / f"part-{shard:03}.parquet", row_group_size=group)
        first += size
    return folder


def write_gzip(folder, sizes):
    for path in sorted(write_lines(folder, sizes).iterdir()):
        path.with_suffix(".txt.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    return folder


def _writer(suffix, encode):
    """Shards whose bytes `encode` makes from their rows' numbers."""

    def write(folder, sizes):
        for shard, stop in enumerate(np.cumsum(sizes).tolist()):
            (folder / f"{shard:03}{suffix}").write_bytes(encode(range(stop - sizes[shard], stop)))
        return folder

    write.__name__ = f"write_{suffix[1:]}"
    return write


def _arrow(ids):
    table, out = pa.table({"id": np.array(ids, np.int64)}), io.BytesIO()
    with pa.ipc.new_file(out, table.schema) as writer:
        writer.write_table(table, max_chunksize=300)
    return out.getvalue()


def _npy(ids):
    np.save(out := io.BytesIO(), np.array(ids, np.int64))
    return out.getvalue()


def _tar(ids):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        for i in ids:
            member = tarfile.TarInfo(f"{i}.text")
            member.size = len(data := b"%d x" % i)
            tar.addfile(member, io.BytesIO(data))
    return out.getvalue()


def _recordio(ids):
    return b"".join(struct.pack("<II", 0xCED7230A, 8) + b"%-8d" % i for i in ids)


# One for each format, and one that is compressed.
WRITERS = [
    write_lines,
    write_parquet,
    write_gzip,
    _writer(".arrow", _arrow),
    _writer(".tfrecord", lambda ids: b"".join(record(example({"id": i})) for i in ids)),
    _writer(".csv", lambda ids: ("id,x\n" + "".join(f'{i},"a\nb"\n' for i in ids)).encode()),
    _writer(".jsonl", lambda ids: "".join(f'{{"id": {i}}}\n' for i in ids).encode()),
    _writer(".npy", _npy),
    _writer(".tar", _tar),
    _writer(".rec", _recordio),
]
write_arrow, write_tfrecord = WRITERS[3:5]


def ids_of(batch):
    if isinstance(batch, dict):
        return batch["id"].tolist()
    name = next(n for n in ("id", "values", "text", "record") if n in batch.schema.names)
    values = batch[name].to_pylist()
    if name in ("text", "record"):
        return [int(text.split()[0]) for text in values]
    return [value[0] if isinstance(value, list) else value for value in values]


def batches_of(loader):
    return [ids_of(batch) for batch in loader]


def flat(batches):
    return [i for batch in batches for i in batch]
