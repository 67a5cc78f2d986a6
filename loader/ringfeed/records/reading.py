"""`read`: from files or a table to `Records`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pyarrow as pa

from ringfeed_readers.reader import MAX_RECORD_BYTES
from ringfeed_readers.scan import open_scan, scan_of, source_for

from ..errors import require_int
from ..steps.arrays import stream_of
from ..tensors import TensorId
from .plan import Plan
from .records import Records
from .sources.table import TableReader


def read(
    paths: Any,
    format: str | None = None,
    *,
    columns: Sequence[str] | None = None,
    schema: pa.Schema | Mapping[str, Any] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    max_errors: int = 100,
    compression: str | None = "infer",
    filesystem: Any = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
    file_creation_timeout: float = 0,
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Any,
) -> Records:
    """Describe the rows of some files. Only a sample is read now, to settle the schema.

    `paths` is a file, folder, glob, brace pattern, URI or FIFO, or a list of them. It may also be
    an Arrow table or a frame, whose rows are copied now. `format` defaults from the suffix, and
    `options` are that format's own. A column written `^name` is read for filters and transforms,
    but not delivered. `__file__` and `__offset__` tell where each row is. With `cache_dir`, a
    store's bytes are kept there as they are read, up to `cache_bytes`.

    >>> _ = (tmp_path / "words.txt").write_text("to\\nbe\\n")
    >>> read(tmp_path / "*.txt").head().to_pydict()
    {'text': ['to', 'be']}
    """
    names, hidden = control_columns(columns)
    if (stream := stream_of(paths)) is not None:
        given = {"format": format, "filesystem": filesystem, "cache_dir": cache_dir, **options}
        if unused := [name for name, value in given.items() if value is not None]:
            raise TypeError(f"A table is no file, so it takes no {unused[0]}=.")
        reader = TableReader(stream, source_for((), names, schema, skips_errors(on_error)))
        return Records(Plan.of(scan_of("table", reader), hidden, max_errors))
    if type(paths).__module__.partition(".")[0] == "datasets":
        raise TypeError(
            'For a Hugging Face data set, pass its Arrow table, dataset.with_format("arrow")[:], '
            "or give the data set itself to Loader."
        )
    if cache_bytes is not None:
        cache_bytes = require_int("cache_bytes", cache_bytes, 1)
        if cache_dir is None:
            raise ValueError("cache_bytes limits a cache. Pass cache_dir= too.")
    scan = open_scan(
        paths,
        format,
        columns=names,
        schema=schema,
        skip_errors=skips_errors(on_error),
        compression=compression,
        filesystem=filesystem,
        cache_dir=cache_dir,
        cache_bytes=cache_bytes,
        file_creation_timeout=file_creation_timeout,
        max_record_bytes=max_record_bytes,
        **options,
    )
    return Records(Plan.of(scan, hidden, max_errors))


def skips_errors(on_error: str) -> bool:
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise' or 'skip', not {on_error!r}.")
    return on_error == "skip"


def control_columns(columns: Sequence[Any] | None) -> tuple[list[str] | None, frozenset[str]]:
    """The columns to read, and those of them that are not delivered."""
    if columns is None:
        return None, frozenset()
    names, hidden, shown = [], set[str](), set[str]()
    for column in [columns] if isinstance(columns, str) else columns:
        control = column.index < 0 if isinstance(column, TensorId) else column.startswith("^")
        name = column.name if isinstance(column, TensorId) else column.removeprefix("^")
        (hidden if control else shown).add(name)
        names.append(name)
    if not shown and not hidden:
        raise ValueError("columns is empty. Name some, or leave it out to read them all.")
    return list(dict.fromkeys(names)), frozenset(hidden - shown)
