"""Delta, Iceberg and Hudi tables. Their folders keep files whose rows were deleted or replaced."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from ...errors import ReadError
from ..disk import match_on_disk
from ..names import Found

_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)*/[^/]*$")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_HUDI_FILE = re.compile(r"(.*)_\d+-\d+-\d+_\d+\.parquet")
_MOST_TABLES = 64


def refuse_stale_tables(found: list[Found]) -> None:
    """A table that was only ever appended to is its files, and passes."""
    for folder, files in _possible_tables(found).items():
        for kind in _KINDS:
            log = _match(f"{folder}/{kind.log}", files[0].store)
            if log and not _is_sound(kind, folder, files, log):
                cause = f"is {kind.name} table, and its files may hold deleted or replaced rows"
                remedy = f"Pass a list of the live files, such as {kind.live_files}."
                raise ReadError(folder, cause, remedy=remedy)


def _match(pattern: str, store: Any) -> list[Found]:
    if store is None:
        return match_on_disk(pattern, lambda parts: True)
    from ..listing import Listing

    return Listing(store).match(pattern, lambda parts: True)


def _possible_tables(found: list[Found]) -> dict[str, list[Found]]:
    """A lookup in a store is dear, and all these writers put a UUID in their files' names."""
    tables: dict[str, list[Found]] = {}
    for item in found:
        is_parquet = item.path.endswith(".parquet") and not item.member
        if item.root is not None and is_parquet and (not item.store or _UUID.search(item.path)):
            folder = _PARTITIONS.sub("", item.path)
            for candidate in dict.fromkeys([item.root, folder, folder.removesuffix("/data")]):
                if candidate in tables or len(tables) < _MOST_TABLES:
                    tables.setdefault(candidate, []).append(item)
    return tables


def _is_sound(kind: "_Kind", folder: str, files: list[Found], log: list[Found]) -> bool:
    names = [item.path[len(folder) :].lstrip("/") for item in files]
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # a log that is unreadable
        return kind.is_sound(names, log)
    return False


def _is_sound_delta(names: list[str], log: list[Found]) -> bool:
    live = set()
    for action in _delta_actions(log):
        if removed := action.get("remove"):
            live.discard(unquote(removed["path"]))
        if (added := action.get("add")) and not added.get("deletionVector"):
            live.add(unquote(added["path"]))
    return live.issuperset(names)


def _delta_actions(log: list[Found]) -> Iterator[dict[str, Any]]:
    """Those of the last checkpoint, and of each commit since."""
    by_name = {item.path.rpartition("/")[2]: item for item in log}
    checkpoints = [name for name in by_name if re.fullmatch(r"\d+\.checkpoint.*\.parquet", name)]
    last = max((int(name.partition(".")[0]) for name in checkpoints), default=-1)
    for name in checkpoints:
        if int(name.partition(".")[0]) == last:
            import pyarrow.parquet as pq

            checkpoint = pq.ParquetFile(pa.BufferReader(_bytes_of(by_name[name])))
            yield from checkpoint.read(["add.path", "add.deletionVector"]).to_pylist()
    commits = [name for name in by_name if re.fullmatch(r"\d+\.json", name)]
    for version, name in sorted((int(name.partition(".")[0]), name) for name in commits):
        if version > last:
            yield from map(json.loads, filter(bytes.strip, _bytes_of(by_name[name]).splitlines()))


def _is_sound_iceberg(names: list[str], log: list[Found]) -> bool:
    def version(item: Found) -> int:
        return int(re.findall(r"\d+", item.path.rpartition("/")[2])[0])

    snapshots = json.loads(_bytes_of(max(log, key=version)))["snapshots"]
    summaries = [snapshot["summary"] for snapshot in snapshots]
    most = max(int(summary.get("total-data-files", len(names))) for summary in summaries)
    return {summary["operation"] for summary in summaries} == {"append"} and len(names) <= most


def _is_sound_hudi(names: list[str], log: list[Found]) -> bool:
    """A file that was written again keeps the start of its name."""
    actions = {item.path.rpartition(".")[2] for item in log}
    groups = {match[1] for match in map(_HUDI_FILE.fullmatch, names) if match}
    is_plain = "commit" in actions and actions.isdisjoint({"deltacommit", "replacecommit"})
    return is_plain and len(groups) == len(names)


def _bytes_of(item: Found) -> bytes:
    with item.stored().open_binary() as file:
        return file.read()


class _Kind(NamedTuple):
    name: str
    log: str  # a pattern, below the table's folder
    is_sound: Callable[[list[str], list[Found]], bool]
    live_files: str


_KINDS = (
    _Kind("a Delta", "_delta_log", _is_sound_delta, "deltalake.DeltaTable(path).file_uris()"),
    _Kind(
        "an Iceberg",
        "metadata/*.metadata.json",
        _is_sound_iceberg,
        "[task.file.file_path for task in table.scan().plan_files()] from pyiceberg",
    ),
    _Kind("a Hudi", ".hoodie", _is_sound_hudi, 'spark.read.format("hudi").load(path).inputFiles()'),
)
