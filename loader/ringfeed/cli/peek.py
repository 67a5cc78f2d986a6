"""`ringfeed peek`: the schema and the first rows."""

import argparse
import base64
import math
import shutil
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from ringfeed_readers.find.folders import count_files
from ringfeed_readers.memory import TEXT_TYPES
from ringfeed_readers.reader import Split
from ringfeed_readers.scan import Scan

from ..records.preview import Preview, as_text, leaf_text, plain, preview_of, type_text
from ..records.records import plan_of
from . import records_from, show, show_json

_SAMPLE_BYTES = 1 << 20


def run(options: argparse.Namespace) -> int:
    sample = {} if options.full_sample else {"sample_bytes": _SAMPLE_BYTES}
    plan = plan_of(records_from(options, **sample))
    (source,) = plan.sources
    scan, files = source.scan, source.scan.source.files
    # Standard input is this command's own, but a named FIFO's rows are meant for another reader.
    ours = all(file.descriptor is not None for file in files if file.is_pipe)
    preview = preview_of(plan, options.rows, use_pipes=ours)
    is_inferred = source.traits.is_framed and scan.format != "lines"
    if sample and is_inferred and sum(Split.whole(file).size for file in files) > _SAMPLE_BYTES:
        preview.notes.append(
            f"Types are from a sample of {_SAMPLE_BYTES >> 20} MiB. "
            "For those that read() settles, pass --full-sample."
        )
    if options.json:
        show_json(_document(scan, preview))
    else:
        width = max(40, shutil.get_terminal_size((100, 0)).columns)
        show(as_text(replace(preview, error=None), width))
    if preview.error is not None:
        raise preview.error
    return 0


def _document(scan: Scan, preview: Preview) -> dict[str, Any]:
    files = scan.source.files
    return {
        "format": scan.format,
        "files": count_files(files),
        "bytes": sum(file.size or 0 for file in files),
        "total_rows": preview.total,
        "schema": [
            {"name": field.name, "type": type_text(field.type), "nullable": field.nullable}
            for field in preview.schema
        ],
        "rows": [_json_object(preview.schema.names, row) for row in preview.rows],
        "notes": preview.notes,
        "error": None if preview.error is None else str(preview.error),
    }


def _json_object(names: Iterable[str], values: Iterable[pa.Scalar]) -> dict[str, Any]:
    """A row or a struct as a JSON object. A repeated name gets another `_` at its end.

    >>> _json_object(["x", "x", "y"], map(pa.scalar, [b"hi", float("inf"), [1, None]]))
    {'x': 'aGk=', 'x_': 'inf', 'y': [1, None]}
    """
    members: dict[str, Any] = {}
    for name, value in zip(names, values, strict=True):
        while name in members:
            name += "_"
        members[name] = _json_value(value)
    return members


def _json_value(value: pa.Scalar) -> Any:
    """The whole value, in a form that strict JSON can hold."""
    value = plain(value)
    kind = value.type
    if not value.is_valid:
        return None
    if isinstance(value, pa.BinaryScalar):
        data = value.as_buffer().to_pybytes()
        if kind in TEXT_TYPES:
            return data.decode(errors="replace")
        return base64.b64encode(data).decode()
    if isinstance(value, pa.StructScalar):
        return _json_object(kind.names, (value[index] for index in range(kind.num_fields)))
    if isinstance(value, pa.ListScalar):
        return [_json_value(item) for item in value.values]
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return value.as_py()
    text = leaf_text(value)
    return float(text) if pa.types.is_floating(kind) and math.isfinite(float(text)) else text
