"""What a state and the other ranks must agree with: the data, and the settings that order it.

Data that was moved keeps its fingerprint. Every fact is frozen by the format that introduced it.
"""

import dataclasses
import enum
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from .job import Job
from .order.cursors import SplitTable
from .order.rules import digest
from .order.state import GIVEN_WEIGHTS
from .records.plan import Plan
from .source import Source

_BUFFER_OPTIONS = ("buffer_capacity", "read_size")


def fingerprint(plan: Plan, job: Job, settings: Mapping[str, Any], version: int) -> dict[str, Any]:
    """All that decides which rows make which batch, as a state of that format has it."""
    facts: dict[str, Any] = {**settings}
    if len(job.sources) > 1:
        facts["weights"] = list(job.rules.settings.weights)
        facts[GIVEN_WEIGHTS] = list(plan.given_weights)
    for number, (source, table) in enumerate(zip(job.sources, job.tables, strict=True)):
        own = source_facts(source, table, plan.settled[number].schema, version)
        facts |= {name + suffix_of(number, len(job.sources)): value for name, value in own.items()}
    return facts


def source_facts(
    source: Source, table: SplitTable, schema: pa.Schema | None, version: int
) -> dict[str, Any]:
    facts = _format1_facts(source, table)
    return facts | _format2_facts(source, schema) if version > 1 else facts


def suffix_of(number: int, sources: int) -> str:
    """That the names of a source's facts have."""
    return f" of source {number}" if sources > 1 else ""


def _format1_facts(source: Source, table: SplitTable) -> dict[str, Any]:
    scan, files = source.scan, source.files
    names = [(os.path.basename(file.path), file.size, *file.keys) for file in files]
    return {
        "format": scan.format,
        "files": f"{len(files)} of {sum(f.size or 0 for f in files)} bytes, {digest(names)}",
        "options": digest([(name, _outline(value)) for name, value in _options(source)]),
        "columns": None if scan.schema is None else digest(scan.schema.names),
        "steps": source.step_names,
        "splits": [len(table), table.chunk_bytes],
    }


def _format2_facts(source: Source, schema: pa.Schema | None) -> dict[str, Any]:
    identity = source.identity
    return {
        **({} if identity is None else {"files": identity}),
        "options": digest([(name, _described(value)) for name, value in _options(source)]),
        "types": digest(_described([source.scan.schema, schema])),
        "filter values": digest(_described([step.values for step in source.steps])),
        "split sizes": digest([(split.start, split.stop, split.size) for split in source.splits]),
    }


def _options(source: Source) -> list[tuple[str, Any]]:
    options = source.scan.options
    return [(name, options[name]) for name in sorted(options) if name not in _BUFFER_OPTIONS]


def _outline(value: Any) -> Any:
    """A plain option or a list of them. Of anything else, only its class."""
    if isinstance(value, list | tuple):
        return [_outline(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_outline, value), key=repr)
    is_plain = isinstance(value, str | bytes | int | float | None)
    return repr(value) if is_plain else type(value).__name__


def _described(value: Any) -> Any:
    """A value, without what differs from run to run: addresses, and the order of a set or dict."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return _described(value.to_pylist())
    if isinstance(value, pa.Schema):
        return [(field.name, _type_words(field.type)) for field in value]
    if isinstance(value, pa.DataType):
        return _type_words(value)
    if isinstance(value, enum.Enum):
        return value.name
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return sorted(map(_described, value.items()), key=repr)
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_described, value), key=repr)
    if type(value).__module__ in ("datetime", "decimal", "uuid"):
        return str(value)
    return getattr(value, "__name__", None) or _outline(value)


def _type_words(kind: pa.DataType) -> Any:
    """Without the names of lists' items, which differ by writer and by version."""
    if isinstance(kind, pa.BaseExtensionType):
        return [kind.extension_name, _type_words(kind.storage_type)]
    if not kind.num_fields:
        return str(kind)
    fields = [kind.field(index) for index in range(kind.num_fields)]
    names = [field.name for field in fields] if pa.types.is_struct(kind) else []
    size = getattr(kind, "list_size", None)
    return [kind.id, size, names, [_type_words(field.type) for field in fields]]
