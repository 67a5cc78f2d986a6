"""Reading a file as a user would, where any warning that isn't expected is a failure."""

import warnings
from dataclasses import replace

import pyarrow as pa

from ringfeed_readers.scan import open_scan


def write(folder, files):
    """The last file's path."""
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder / name


def read(paths, format=None, chunk_bytes=1 << 20, **options):
    """The table, and the text of each warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scan = open_scan(paths, format, **options)
        splits = [replace(split, chunk_bytes=chunk_bytes) for split in scan.splits()]
        table = pa.Table.from_batches([b for s in splits for b in scan.read(s)], scan.schema)
    table.validate(full=True)
    return table, [str(each.message) for each in caught if each.category is UserWarning]


def quietly(paths, format=None, **options):
    table, said = read(paths, format, **options)
    assert said == []
    return table.to_pylist()


def with_warning(words, paths, format=None, **options):
    table, (said,) = read(paths, format, **options)
    assert all(word in said for word in words), said
    return table.to_pylist()
