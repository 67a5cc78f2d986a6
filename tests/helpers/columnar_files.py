"""Tables, and ways to read them back, for the Parquet and Arrow tests."""

import csv
import io
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ringfeed_readers.scan import open_scan


def mixed_table(rows, seed=0):
    """Fixed-width, variable-width, nested and dictionary columns, with nulls."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 5, rows).tolist()
    return pa.table(
        {
            "id": np.arange(rows),
            "score": pa.array(rng.random(rows, np.float32), mask=rng.random(rows) < 0.2),
            "text": [None if n == 4 else f"é{i}" * n for i, n in enumerate(lengths)],
            "tags": [None if n == 3 else list(range(n)) for n in lengths],
            "user": [{"age": n, "names": ["x"] * n} if n else None for n in lengths],
            "kind": pa.array(["abcde"[n] for n in lengths]).dictionary_encode(),
        }
    )


def encode(columns, kind="file", batch_rows=None):
    """The bytes of an Arrow file or stream, or of a .npy file in "C" or "F" order."""
    if kind in ("C", "F"):
        file = io.BytesIO()
        np.save(file, np.asarray(columns, order=kind))
        return file.getvalue()
    table, sink = pa.table(columns), pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd" if "zstd" in kind else None)
    new = pa.ipc.new_stream if "stream" in kind else pa.ipc.new_file
    with new(sink, table.schema, options=options) as writer:
        writer.write_table(table, batch_rows)
    return sink.getvalue().to_pybytes()


def batches_of(scan, **changes):
    splits = (replace(split, **changes) for split in scan.reader.splits())
    return [batch for split in splits for batch in scan.read(split)]


def read_table(paths, format=None, **options):
    scan = open_scan(paths, format, **options)
    return pa.Table.from_batches(batches_of(scan), scan.schema)


def rows_of(batches):
    return [row for batch in batches for row in batch.to_pylist()]


def same_values(table, expected):
    """Equal column by column, where a NaN equals a NaN."""
    return table.schema.equals(expected.schema) and all(
        ours.equals(theirs) or repr(ours.to_pylist()) == repr(theirs.to_pylist())
        for ours, theirs in zip(table.columns, expected.columns, strict=True)
    )


def manifest_rows(corpus, format):
    with open(corpus / "MANIFEST.tsv", encoding="utf-8") as text:
        entries = csv.DictReader(text, delimiter="\t")
        rows = {corpus / e["path"]: int(e["rows"]) for e in entries if e["format"] == format}
    assert rows
    return rows
