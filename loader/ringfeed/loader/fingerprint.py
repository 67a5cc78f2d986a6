"""What a state and the other ranks must agree with: the data, and the settings that order it."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

from ..job import Feed, Job
from ..order.splits import SplitTable


def fingerprint(job: Job, settings: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides which rows make which batch. Data that was moved keeps its fingerprint."""
    facts: dict[str, Any] = {**settings}
    if len(job.feeds) > 1:
        facts["weights"] = list(job.rules.settings.weights)
    for number, feed in enumerate(job.feeds):
        suffix = f" of source {number}" if len(job.feeds) > 1 else ""
        facts |= {
            name + suffix: value for name, value in _feed_facts(feed, job.tables[number]).items()
        }
    return facts


def _feed_facts(feed: Feed, table: SplitTable) -> dict[str, Any]:
    scan, files = feed.scan, feed.scan.source.files
    names = [(os.path.basename(file.path), file.size, *file.keys) for file in files]
    options = {k: v for k, v in scan.options.items() if k not in ("buffer_capacity", "read_size")}
    return {
        "format": scan.format,
        "files": f"{len(files)} of {sum(f.size or 0 for f in files)} bytes, {_digest(names)}",
        "options": _digest(sorted((name, _plain(value)) for name, value in options.items())),
        "columns": None if scan.schema is None else _digest(scan.schema.names),
        "steps": [step.name for step in feed.steps],
        "splits": [len(table), table.chunk_bytes],
    }


def _plain(value: Any) -> Any:
    """An option, without what differs from run to run: addresses, and the order of a set."""
    if isinstance(value, list | tuple | set | frozenset):
        items = [_plain(item) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    return (
        repr(value) if isinstance(value, str | bytes | int | float | None) else type(value).__name__
    )


def _digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=6).hexdigest()
