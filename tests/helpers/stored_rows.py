"""Rows of text in several formats, as bytes for a store to hold."""

import gzip
import random
import traceback

import pyarrow as pa
import pyarrow.parquet as pq

import ringfeed


def lines(count, salt=0):
    """About 200 bytes each, which don't compress away."""
    rng = random.Random(salt)
    return [f"{salt} {n:06} {rng.randbytes(95).hex()}" for n in range(count)]


def lines_for(name):
    """Enough for a few requests, which for some formats is a request for every few rows."""
    return lines(12_000 if name.endswith((".gz", ".parquet")) else 100)


def encoded(name, texts):
    sink, table = pa.BufferOutputStream(), pa.table({"text": texts, "n": range(len(texts))})
    if name.endswith(".parquet"):
        pq.write_table(table, sink, row_group_size=5000, use_dictionary=False, compression=None)
    elif name.endswith(".arrow"):
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table, 30)
    else:
        text = "".join(line + "\n" for line in texts).encode()
        return gzip.compress(text, 0) if name.endswith(".gz") else text
    return sink.getvalue().to_pybytes()


def texts_of(batches):
    return [text for batch in batches for text in batch["text"].to_pylist()]


def loaded(records, **options):
    with ringfeed.Loader(records, 1000, **{"num_workers": 0, **options}) as loader:
        return texts_of(loader)


def all_said_by(error):
    """Its traceback, and every exception behind it, even those that a traceback leaves out."""
    said, errors = traceback.format_exception(error), [error]
    while errors:
        error = errors.pop()
        said += [str(error), repr(error), repr(vars(error))]
        errors += filter(None, (error.__cause__, error.__context__))
    return "\n".join(said)
