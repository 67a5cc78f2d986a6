"""Choosing the format, and which of the files that were found are read.

A file that the user named is never left out. A search of a folder or a pattern may also come
across files that the user doesn't mean, which are left out with a warning, or refused.
"""

import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from ..errors import ReadError, ignoring_damage
from ..io.compression import SUFFIXES, codec_of
from ..io.file import members_of
from ..registry import registry
from .listing import Found, is_data, match_on_disk, may_be_data

FILES = "files"  # the format that reads a `Folder`, with a row for each file

# These formats give their suffixes up to any other that claims them. So .json means jsonl.
_YIELDING_FORMATS = ("json", "npz")
_COMPRESSED = tuple(SUFFIXES)
# Beside its own unpacked copy, such a file is left out, as is a zip's member.
_LEFT_OUT_TWINS = (".xz", ".bgz")
_SHARD_NUMBER = re.compile(r"[-_.]\d+(-of-\d+)?$")
_LAST_WORD = re.compile(r"[-_]([a-z]+)$")
_SPLIT_WORD = re.compile(
    r"(?<![^-_. /])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![^-_. /\d])", re.IGNORECASE
)

_POINTER = b"version https://git-lfs"
_POINTER_BYTES = range(50, 200)  # the sizes that a Git LFS pointer can have
_REMOTE_CHECKS = 2  # how many objects are checked for a pointer, as each takes a request


_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)*/[^/]*$")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_HUDI_FILE = re.compile(r"(.*)_\d+-\d+-\d+_\d+\.parquet")
_MOST_TABLES = 64


class Suffixes:
    """Tells a format from a file's name. The suffixes of a `wanted` format win over any other's."""

    def __init__(self, wanted: str | None = None) -> None:
        names = [name for name in reversed(registry.names()) if name != FILES]
        names.sort(key=lambda name: name not in _YIELDING_FORMATS)
        if wanted:
            names.append(wanted)  # the last format to claim a suffix has it
        self._formats = {suffix: name for name in names for suffix in registry.suffixes(name)}
        self.endings = tuple(sorted(self._formats, key=len, reverse=True))
        self._media = registry.suffixes(FILES)

    def is_media(self, path: str) -> bool:
        """Whether a name says image, audio or video, and no other format claims it."""
        name = path.lower()
        return name.endswith(self._media) and not name.endswith(self.endings)

    def format_of(self, path: str) -> str | None:
        """The format of the longest known ending, looking past compression and a shard's number."""
        name, endings = os.path.basename(path).lower(), self.endings
        if name.endswith(_COMPRESSED) and not name.endswith(endings):
            name = name.rpartition(".")[0]
        if not name.endswith(endings):
            name, numbered = _SHARD_NUMBER.subn("", name)
            if numbered and not name.endswith(endings):
                name = _LAST_WORD.sub(r".\1", name)
        return next((self._formats[ending] for ending in endings if name.endswith(ending)), None)


def settle_format(
    found: list[Found], format: str | None, compression: str | None
) -> tuple[str, list[Found]]:
    """Settle the one format, and leave out the files of others that a search came across."""
    is_media = Suffixes(format).is_media
    found = [item for item in found if item.root is None or not is_media(item.path)] or found
    named = _with_formats(found, format, compression)
    if format:
        kinds = {kind for _, kind in named}
        wanted = {format, None} if format in kinds else kinds
    else:
        format = _only_format(named)
        wanted = {format}
    kept = [item for item, kind in named if kind in wanted or item.root is None]
    left = [item.path for item, kind in named if kind not in wanted and item.root is not None]
    if left:
        remedy = "To read them too, list the files and pass format=."
        warnings.warn(
            f"Left out {len(left)} file(s) whose names don't say {format}, such as {left[0]!r}. "
            + remedy,
            stacklevel=2,
        )
    return format, _without_twins(kept)


def _with_formats(
    found: list[Found], wanted: str | None, compression: str | None
) -> list[tuple[Found, str | None]]:
    """Each file with the format that its name tells, and a zip archive's members in its place."""
    suffixes = Suffixes(wanted)
    named = [(item, suffixes.format_of(item.path)) for item in found]
    has_data = not wanted and any(kind and not _may_be_stray(item, kind) for item, kind in named)
    result: list[tuple[Found, str | None]] = []
    for item, kind in named:
        if has_data and _may_be_stray(item, kind):
            result.append((item, None))
        elif _is_zip(item, compression, suffixes) and (not wanted or kind in (None, wanted)):
            result += [(each, suffixes.format_of(each.path) or kind) for each in _unzipped(item)]
        else:
            result.append((item, kind))
    return result


def _may_be_stray(item: Found, kind: str | None) -> bool:
    """Whether a search takes a file for data only if it finds no other.

    A folder of data often also holds statistics in an .npz, an index in a .bgz, or some archive.
    """
    is_side_file = kind in (None, "npz") or item.path.lower().endswith(".bgz")
    return is_side_file and item.root is not None


def _only_format(named: list[tuple[Found, str | None]]) -> str:
    """The format that the names agree on."""
    examples: dict[str, str] = {}
    for item, kind in named:
        if kind:
            examples.setdefault(kind, item.path)
        elif item.root is None:
            raise _unsettled(item.path)
    first, _ = named[0]
    if not examples and first.member:
        cause = f"The archive {first.member.archive.path!r} holds no table, text or records"
        raise ValueError(f"{cause}. Unpack a folder of images or audio, or pass format=.")
    if not examples:
        raise _unsettled(first.path)
    if len(examples) > 1:
        listing = ", ".join(f"{kind} ({path!r})" for kind, path in examples.items())
        raise ValueError(f"The files are of several formats: {listing}. Pass format=.")
    return next(iter(examples))


def _unsettled(path: str) -> ValueError:
    known = ", ".join(registry.names())
    return ValueError(f"The name {path!r} doesn't tell its format. Pass format=, one of: {known}.")


def _is_zip(item: Found, compression: str | None, suffixes: Suffixes) -> bool:
    """Whether a file is an archive to look into, and not one that a format claims by its name."""
    if item.size is None or codec_of(item.path, compression) != "zip":
        return False
    return compression != "infer" or not item.path.lower().endswith(suffixes.endings)


def _unzipped(archive: Found) -> list[Found]:
    """An archive's data files, found as a search of a folder would find them."""
    root = archive.path if archive.root is None else archive.root
    members = [
        Found(member.path, member.size, root, member.filesystem, member.version, member)
        for member in members_of(archive.stored())
        if may_be_data(part for part in member.entry.filename.split("/") if part != ".")
    ]
    if not members:
        raise ReadError(archive.path, "holds no data files", remedy="Check the archive.")
    return members


def _without_twins(found: list[Found]) -> list[Found]:
    """Warn of files that a search found both packed and unpacked, and leave some kinds out."""
    paths = {item.path for item in found}
    kept, twice, left = [], [], []
    for item in found:
        is_twin = item.root is not None and not paths.isdisjoint(_unpacked_paths(item))
        if is_twin and (item.member or item.path.lower().endswith(_LEFT_OUT_TWINS)):
            left.append(item.path)
            continue
        kept.append(item)
        if is_twin:
            twice.append(item.path)
    if left:
        warnings.warn(
            f"Left out {len(left)} packed file(s) that also lie unpacked, such as {left[0]!r}.",
            stacklevel=2,
        )
    if twice:
        warnings.warn(
            f"{len(twice)} compressed file(s) also lie unpacked, such as {twice[0]!r}, and both "
            "are read. If they hold the same rows, pass a pattern that matches one kind.",
            stacklevel=2,
        )
    return kept


def _unpacked_paths(item: Found) -> list[str]:
    """The paths at which a packed file would lie if it had been unpacked."""
    if item.member is None:
        return [item.path.rpartition(".")[0]] if codec_of(item.path, "infer") else []
    archive, name = item.member.archive.path, item.member.entry.filename
    folder, stem = archive.rpartition("/")[0], archive.rpartition(".")[0]
    return [f"{folder}/{name}", f"{stem}/{name}"]


def without_underscored(found: list[Found], format: str | None) -> list[Found]:
    """Leave out names such as `_DSC1.txt`, which may be a writer's own, if there is other data."""
    if not any("/_" in item.path or item.path.startswith("_") for item in found):
        return found
    suffixes = Suffixes()
    usual = [item for item in found if item.root is None or is_data(item.parts)]
    formats = {suffixes.format_of(item.path) for item in usual}
    if not usual or (not format and formats == {None}):
        return [item for item in found if is_data(item.parts[:-1])] or found
    left = [
        item.path
        for item in found
        if item.root is not None and is_data(item.parts[:-1]) and not is_data(item.parts)
        if suffixes.format_of(item.path) in formats
    ]
    if left:
        warnings.warn(
            f"Left out {len(left)} file(s) whose names start with an underscore, such as "
            f"{left[0]!r}. To read them too, list the files.",
            stacklevel=2,
        )
    return usual


def warn_of_held_out(found: list[Found]) -> None:
    """Warn if files of one format are named for training and for testing."""
    examples: dict[str | None, dict[str, tuple[Found, re.Match[str]]]] = {}
    suffixes = None
    for item in found:
        words = list(_SPLIT_WORD.finditer("/".join(item.parts)))
        if item.root is not None and len({word[1].lower() for word in words}) == 1:
            suffixes = suffixes or Suffixes()
            splits = examples.setdefault(suffixes.format_of(item.path), {})
            splits.setdefault(words[0][1].lower(), (item, words[0]))
    for format, splits in examples.items():
        if format and "train" in splits and len(splits) > 1:
            names = sorted(word[0] for _, word in splits.values())
            item, word = splits["train"]
            rest = word.string[word.end() :]
            pattern = item.path.removesuffix(rest) + ("" if rest.startswith("/") else "*")
            warnings.warn(
                f"{item.root!r} holds the splits {', '.join(names)}, and all are read as one. "
                f"To train on one, pass {pattern!r}.",
                stacklevel=2,
            )


def refuse_lfs_pointers(found: list[Found]) -> None:
    """Raise if a file is the pointer that Git leaves for a large file that it hasn't fetched."""
    small = [item for item in found if item.size is not None and item.size in _POINTER_BYTES]
    local = [item for item in small if item.store is None]
    remote = [item for item in small if item.store is not None]
    for item in local + remote[:_REMOTE_CHECKS]:
        start = b""
        with ignoring_damage(), item.stored().open_binary() as file:
            start = file.read(len(_POINTER))
        if start == _POINTER:
            cause = "is a Git LFS pointer, and not the file itself"
            raise ReadError(item.path, cause, remedy="Run `git lfs pull` in its repository.")


def refuse_stale_tables(found: list[Found]) -> None:
    """Raise if the files belong to a Delta, Iceberg or Hudi table with dead rows.

    Such a table keeps files whose rows were deleted or replaced. A table that was only ever
    appended to has none, and passes.
    """
    for folder, files in _possible_tables(found).items():
        for kind, log_pattern, is_sound, live_files in _TABLE_KINDS:
            if not (log := _match(f"{folder}/{log_pattern}", files[0].store)):
                continue
            with suppress(ValueError, LookupError, TypeError, AttributeError):  # an unreadable log
                if is_sound([item.path[len(folder) :].lstrip("/") for item in files], log):
                    continue
            cause = f"is {kind} table, and its files may hold deleted or replaced rows"
            remedy = f"Pass a list of the live files, such as {live_files}."
            raise ReadError(folder, cause, remedy=remedy)


def _match(pattern: str, store: Any) -> list[Found]:
    if store is None:
        return match_on_disk(pattern, lambda parts: True)
    from .remote import StoreFinder

    return StoreFinder(store).match(pattern, lambda parts: True)


def _possible_tables(found: list[Found]) -> dict[str, list[Found]]:
    """The folders that may be tables, each with its files.

    A lookup in a store is dear, so there a file counts only if its name has the UUID that all these
    writers give it.
    """
    tables: dict[str, list[Found]] = {}
    for item in found:
        is_parquet = item.path.endswith(".parquet") and not item.member
        if item.root is not None and is_parquet and (not item.store or _UUID.search(item.path)):
            folder = _PARTITIONS.sub("", item.path)
            for candidate in dict.fromkeys([item.root, folder, folder.removesuffix("/data")]):
                if candidate in tables or len(tables) < _MOST_TABLES:
                    tables.setdefault(candidate, []).append(item)
    return tables


def _is_sound_delta(names: list[str], log: list[Found]) -> bool:
    live = set()
    for action in _delta_actions(log):
        if removed := action.get("remove"):
            live.discard(unquote(removed["path"]))
        if (added := action.get("add")) and not added.get("deletionVector"):
            live.add(unquote(added["path"]))
    return live.issuperset(names)


def _delta_actions(log: list[Found]) -> Iterator[dict[str, Any]]:
    """The actions of a Delta log's last checkpoint, and of each commit since."""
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
    """Hudi starts a rewritten file's name as the old one's, so no two names may start alike."""
    actions = {item.path.rpartition(".")[2] for item in log}
    groups = {match[1] for match in map(_HUDI_FILE.fullmatch, names) if match}
    is_plain = "commit" in actions and actions.isdisjoint({"deltacommit", "replacecommit"})
    return is_plain and len(groups) == len(names)


def _bytes_of(item: Found) -> bytes:
    with item.stored().open_binary() as file:
        return file.read()


# Each kind's name, the pattern of its log, its test, and code that lists live files.
_TABLE_KINDS = (
    ("a Delta", "_delta_log", _is_sound_delta, "deltalake.DeltaTable(path).file_uris()"),
    (
        "an Iceberg",
        "metadata/*.metadata.json",
        _is_sound_iceberg,
        "[task.file.file_path for task in table.scan().plan_files()] from pyiceberg",
    ),
    ("a Hudi", ".hoodie", _is_sound_hudi, 'spark.read.format("hudi").load(path).inputFiles()'),
)
