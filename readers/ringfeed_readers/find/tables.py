"""Folders whose own records say which of their files are current.

Delta, Iceberg and Hudi tables keep the files of deleted rows, and Hugging Face's `save_to_disk`
keeps the shards of earlier saves. Files that the user named are read as they are.
"""

import json
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from ..errors import Doubt, ReadError, Unavailable
from ..places import keys_of
from .listing import Finder, Found, match_on_disk
from .parts import several_parts

_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)+$")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SAVED_SHARD = re.compile(r"/data-\d{5}-of-\d{5}\.arrow$")
_MOST_LOOKUPS = 8  # beyond so many folders of a store, one listing tells which have logs
_LOGS = ("_delta_log", ".hoodie", "metadata")
# The reader features that leave a Delta table's rows just as its files store them. Deletion
# vectors do so until one is written.
_PLAIN_FEATURES = {"deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
_DELTA_ROWS = "deltalake.DeltaTable(path).scan()"
_ICEBERG_ROWS = "catalog.load_table(name).scan().to_arrow()"
_HUDI_ROWS = "pa.Table.from_batches(hudi.HudiTableBuilder.from_base_uri(path).build().read())"
# A pattern that marks a table or its data folder, its kind, and the code that gives its rows.
_CATALOGUED = (
    ("metadata/*.metadata.json", "an Iceberg", _ICEBERG_ROWS),
    (".hoodie", "a Hudi", _HUDI_ROWS),
    (".hoodie_partition_metadata", "a Hudi", _HUDI_ROWS),
)


class _Snapshot(NamedTuple):
    folder: str
    store: Any
    current: set[str]  # the paths of the files that hold its rows


def current_files(found: list[Found], search_again: Callable[[], list[Found]]) -> list[Found]:
    """Leave out the files that a table or a saved data set has given up."""
    snapshots = [*_saved_data_sets(found), *_delta_tables(found)]
    if not snapshots:
        return found
    current = set().union(*(snapshot.current for snapshot in snapshots))
    if current - {item.path for item in found}:
        # The search may be for some of the files, or a writer may have committed since it began.
        found = search_again()
        for folder, store, own in snapshots:
            if missing := own - {item.path for item in _match(folder, store)}:
                cause = "is a current file, but does not exist"
                raise Unavailable(min(missing), cause, remedy="Copy the whole folder again.")
    folders = tuple(f"{snapshot.folder}/" for snapshot in snapshots)
    kept = [
        item
        for item in found
        if item.path in current
        or not (item.path.startswith(folders) and (_is_parquet(item) or _is_saved_shard(item)))
    ]
    if not kept:
        cause = "is not a current file of its table, and nor is any other that was found"
        raise ReadError(found[0].path, cause, remedy="A list of files is read as it is.")
    return kept


def _is_parquet(item: Found) -> bool:
    return item.path.endswith(".parquet") and item.root is not None and not item.member


def _is_saved_shard(item: Found) -> bool:
    return bool(_SAVED_SHARD.search(item.path)) and item.root is not None and not item.member


def _match(pattern: str, store: Any) -> list[Found]:
    match = match_on_disk if store is None else _finder(store).match
    return match(pattern, lambda parts: True)


def _finder(store: Any) -> Finder:
    from .remote import StoreFinder

    return StoreFinder(store)


def _saved_data_sets(found: list[Found]) -> Iterator[_Snapshot]:
    """The folders that `save_to_disk` wrote. It raises at several splits of a `DatasetDict`."""
    shards = filter(_is_saved_shard, found)
    saved = {(item.path.rpartition("/")[0], item.store): item.pattern for item in shards}
    splits: dict[tuple[str, Any, str | None], list[str]] = defaultdict(list)
    for (folder, store), pattern in saved.items():
        for state in _match(f"{folder}/state.json", store):
            yield _Snapshot(folder, store, {f"{folder}/{name}" for name in _listed_shards(state)})
        above, _, name = folder.rpartition("/")
        splits[above, store, pattern].append(name)
    for (above, store, _), names in splits.items():
        if len(names) > 1 and _match(f"{above}/dataset_dict.json", store):
            raise several_parts(above, sorted(names, key=lambda name: name != "train"))


def _listed_shards(state: Found) -> set[str]:
    with state.stored().open_binary() as file:
        try:
            return {entry["filename"] for entry in json.load(file)["_data_files"]}
        except (ValueError, LookupError, TypeError) as error:
            cause, remedy = "doesn't list a saved data set's files", "Pass a list of the shards."
            raise Doubt(state.path, cause, remedy=remedy) from error


def _delta_tables(found: list[Found]) -> Iterator[_Snapshot]:
    """The Delta tables that the files lie in. It raises at a table that needs its catalog."""
    for folder, store in _possible_tables(found):
        for marker, kind, rows in _CATALOGUED:
            if _match(f"{folder}/{marker}", store):
                cause = f"is of {kind} table, whose files may hold deleted rows and dropped columns"
                remedy = f"Pass its rows, as ringfeed.read({rows}). A list of files is read as is."
                raise Doubt(folder, cause, remedy=remedy)
        if log := _match(f"{folder}/_delta_log", store):
            yield _Snapshot(folder, store, {f"{folder}/{n}" for n in _delta_files(folder, log)})


def _possible_tables(found: list[Found]) -> Iterator[tuple[str, Any]]:
    """The folders from each search's start down to its Parquet files, and their stores.

    A lookup in a store is dear, so there a file counts only if its name has the UUID that all these
    writers give it.
    """
    searches: dict[tuple[str, Any], set[str]] = defaultdict(set)
    for item in filter(_is_parquet, found):
        if item.store is None or _UUID.search(item.path):
            searches[item.root or "", item.store].add(item.path.rpartition("/")[0])
    seen = set()
    for (root, store), folders in searches.items():
        above = _PARTITIONS.sub("", root)  # a search may start among a table's partitions
        below = set()
        for folder in {_PARTITIONS.sub("", folder) for folder in folders}:
            while len(folder) > len(root):
                below.add(folder)
                folder = folder.rpartition("/")[0]
        if store is not None and len(below) > _MOST_LOOKUPS:
            listed = (f"{root}/{name}" for name in _finder(store).folders_below(root))
            below &= {path.rpartition("/")[0] for path in listed if path.endswith(_LOGS)}
        for folder in sorted({above.removesuffix("/data"), above, root, *below}):
            if (folder, store) not in seen:
                seen.add((folder, store))
                yield folder, store


def _delta_files(folder: str, log: list[Found]) -> set[str]:
    try:
        from deltalake import DeltaTable
    except ImportError as error:
        remedy = 'Run `pip install "ringfeed[delta]"`.'
        raise Unavailable(folder, "is a Delta table", remedy=remedy) from error
    with _on_disk(folder, log) as local:
        try:
            table = DeltaTable(local)
            protocol, metadata = table.protocol(), table.metadata()
            added = pa.table(table.get_add_actions())
        except Exception as error:  # the library raises errors of many kinds
            cause = f"is a Delta table whose log can't be read: {error}"
            raise Unavailable(folder, cause, remedy="Check the table with deltalake.") from error
    names = set(map(unquote, added["path"].to_pylist()))
    features = set(protocol.reader_features or ()) - _PLAIN_FEATURES - {"columnMapping"}
    if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
        features.add("column mapping")
    if "deletion_vector" in added.column_names and any(added["deletion_vector"].to_pylist()):
        features.add("deletion vectors")
    if any(name.startswith("/") or "://" in name for name in names):
        features.add("files of another table")
    partitions = set(metadata.partition_columns)
    if any(partitions - dict(keys_of(name, "", above=False)).keys() for name in names):
        features.add("partitions that its paths don't tell")
    if features:
        cause = f"is a Delta table with {', '.join(sorted(features))}, so its files aren't its rows"
        raise Doubt(folder, cause, remedy=f"Pass its rows, as ringfeed.read({_DELTA_ROWS}).")
    return names


@contextmanager
def _on_disk(folder: str, log: list[Found]) -> Iterator[str]:
    """A local folder with a Delta table's log, so the library needs no login of its own."""
    if log[0].store is None:
        yield folder
        return
    checkpoints = (item.parts[0][:20] for item in log if item.path.endswith(".checkpoint.parquet"))
    first = max(checkpoints, default="")  # names start with a version, and older ones aren't needed
    with tempfile.TemporaryDirectory() as local:
        for item in log:
            if item.parts[0] >= first and {"..", "_last_checkpoint"}.isdisjoint(item.parts):
                copy = Path(local, "_delta_log", *item.parts)
                copy.parent.mkdir(parents=True, exist_ok=True)
                with item.stored().open_binary() as source, copy.open("wb") as target:
                    shutil.copyfileobj(source, target)
        yield local
