"""The one format of the files that were found, and those of them that are read."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from ..errors import ReadError, ignoring_damage
from ..folder import Folder
from ..io.compression import SUFFIXES, codec_of
from ..io.zips import members_of
from ..registry import registry
from .local import Found, is_data, match_on_disk, may_be_data

# The format that a file's name tells.

FILES = "files"

_COMPRESSED = tuple(SUFFIXES)
_SHARD_NUMBER = re.compile(r"[-_.]\d+(-of-\d+)?$")
_LAST_WORD = re.compile(r"[-_]([a-z]+)$")


class Suffixes:
    """The endings that are known now. Those of a `wanted` format win over any other's."""

    def __init__(self, wanted: str | None = None) -> None:
        self._formats = formats_by_suffix()
        if wanted:
            self._formats |= dict.fromkeys(registry.suffixes(wanted), wanted)
        self.endings = tuple(sorted(self._formats, key=len, reverse=True))

    def format_of(self, path: str) -> str | None:
        return self._formats.get(suffix_of(path, self.endings))


# Files of these formats often lie beside the data, and other formats use their suffixes too.
_SIDE_FORMATS = ("json", "npz", "tokens")


def takes_folder(format: str) -> bool:
    return all(getattr(creator, "takes_folder", False) for creator in registry[format])


def formats_by_suffix() -> dict[str, str]:
    """Images and audio say nothing here: beside another format's files, they are left out."""
    names = [name for name in reversed(registry.names()) if not takes_folder(name)]
    names.sort(key=lambda name: name not in _SIDE_FORMATS)  # the last to claim a suffix has it
    return {suffix: name for name in names for suffix in registry.suffixes(name)}


def suffix_of(path: str, endings: tuple[str, ...]) -> str:
    """The longest known ending, looking past compression and a shard's number."""
    name = os.path.basename(path).lower()
    if name.endswith(_COMPRESSED) and not name.endswith(endings):
        name = name.rpartition(".")[0]
    if not name.endswith(endings):
        name, numbered = _SHARD_NUMBER.subn("", name)
        if numbered and not name.endswith(endings):
            name = _LAST_WORD.sub(r".\1", name)
    return next((ending for ending in endings if name.endswith(ending)), "")


# Zip archives as folders, and files that lie beside their own compressed copies.

_ONCE_REFUSED = (".xz", ".bgz")  # a search has always read twins of the other codecs


def is_zip(item: Found, compression: str | None, suffixes: Suffixes) -> bool:
    """Not if a user's own format claims the archive's name."""
    if item.size is None or codec_of(item.path, compression) != "zip":
        return False
    return compression != "infer" or not item.path.lower().endswith(suffixes.endings)


def unzipped(archive: Found) -> list[Found]:
    """Its data files, as a search of a folder finds them."""
    root = archive.path if archive.root is None else archive.root
    members = [
        Found(member.path, member.size, root, member.filesystem, member.version, member)
        for member in members_of(archive.stored())
        if may_be_data(part for part in member.entry.filename.split("/") if part != ".")
    ]
    if not members:
        raise ReadError(archive.path, "holds no data files", remedy="Check the archive.")
    return members


def without_twins(found: list[Found]) -> list[Found]:
    """Less what a search found both packed and unpacked."""
    paths = {item.path for item in found}
    kept, twice, once = [], [], []
    for item in found:
        is_twin = item.root is not None and not paths.isdisjoint(_unpacked_paths(item))
        if is_twin and (item.member or item.path.lower().endswith(_ONCE_REFUSED)):
            once.append(item.path)
            continue
        kept.append(item)
        if is_twin:
            twice.append(item.path)
    if once:
        warnings.warn(
            f"Left out {len(once)} packed file(s) that also lie unpacked, such as {once[0]!r}.",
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
    """Where its bytes would lie, once unpacked."""
    if item.member is None:
        return [item.path.rpartition(".")[0]] if codec_of(item.path, "infer") else []
    archive, name = item.member.archive.path, item.member.entry.filename
    folder, stem = archive.rpartition("/")[0], archive.rpartition(".")[0]
    return [f"{folder}/{name}", f"{stem}/{name}"]


def settle_format(
    found: list[Found], format: str | None, compression: str | None
) -> tuple[str, list[Found]]:
    """The one format, and the files less those of another kind that a search came across."""
    suffixes = Suffixes(format)
    found, kinds = _with_kinds(found, format, compression, suffixes)
    if format:
        wanted = {format, None} if format in kinds else set(kinds)
    else:
        format = _only_format(found, kinds)
        wanted = {format}
    kept, left = [], []
    for item, kind in zip(found, kinds, strict=True):
        if kind in wanted or item.root is None:
            kept.append(item)
        else:
            left.append(item.path)
    if left:
        remedy = "To read them too, list the files and pass format=."
        media = registry.suffixes(FILES) if takes_folder(FILES) else ()
        if any(path.lower().endswith(media) for path in left):
            remedy += ' For a row for each image or audio file, pass format="files".'
        warnings.warn(
            f"Left out {len(left)} file(s) whose names don't say {format}, such as {left[0]!r}. "
            + remedy,
            stacklevel=2,
        )
    return format, without_twins(kept)


def _with_kinds(
    found: list[Found], format: str | None, compression: str | None, suffixes: Suffixes
) -> tuple[list[Found], list[str | None]]:
    """With zip archives opened. Names that once said nothing count only if no other says more."""

    def is_newly_known(item: Found, kind: str | None) -> bool:
        if item.root is None or format:
            return False
        return not kind or item.path.lower().endswith(".bgz") or kind in _SIDE_FORMATS

    named = [(item, suffixes.format_of(item.path)) for item in found]
    is_settled = any(kind and not is_newly_known(item, kind) for item, kind in named)
    items: list[Found] = []
    kinds: list[str | None] = []
    for item, kind in named:
        if is_settled and is_newly_known(item, kind):
            items.append(item)
            kinds.append(None)
        elif is_zip(item, compression, suffixes) and not (format and kind not in (None, format)):
            members = unzipped(item)
            items += members
            kinds += [suffixes.format_of(member.path) or kind for member in members]
        else:
            items.append(item)
            kinds.append(kind)
    return items, kinds


def _only_format(found: list[Found], kinds: list[str | None]) -> str:
    examples: dict[str, str] = {}
    for item, kind in zip(found, kinds, strict=True):
        if kind:
            examples.setdefault(kind, item.path)
        elif item.root is None:
            raise _unsettled(item.path)
    if not examples and found[0].member:
        cause = f"The archive {found[0].member.archive.path!r} holds no table, text or records"
        raise ValueError(f"{cause}. Unpack a folder of images or audio, or pass format=.")
    if not examples:
        raise _unsettled(found[0].path)
    if len(examples) > 1:
        listing = ", ".join(f"{kind} ({path!r})" for kind, path in examples.items())
        raise ValueError(f"The files are of several formats: {listing}. Pass format=.")
    return next(iter(examples))


def _unsettled(path: str) -> ValueError:
    known = ", ".join(registry.names())
    return ValueError(f"The name {path!r} doesn't tell its format. Pass format=, one of: {known}.")


# The pointers that Git leaves in the place of large files that it hasn't fetched.

_POINTER = b"version https://git-lfs"
_POINTER_BYTES = range(50, 200)
_REMOTE_CHECKS = 2  # each takes a request
_FOLDER_CHECKS = 16


def refuse_lfs_pointers(found: list[Found]) -> None:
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


def sample_of(folder: Folder) -> list[Found]:
    """A few of a local folder's files, spread over it."""
    step = max(1, folder.count // _FOLDER_CHECKS)
    found = []
    for name in [] if folder.is_remote else folder.names(range(0, folder.count, step)):
        with suppress(OSError):  # whoever reads the file reports this
            found.append(Found(folder.path_of(name), os.path.getsize(folder.path_of(name)), None))
    return found


# What one search of a folder or a pattern may have found that the user doesn't mean.

_SPLIT = re.compile(
    r"(?<![^-_. /])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![^-_. /\d])", re.IGNORECASE
)


def without_underscored(found: list[Found], format: str | None) -> list[Found]:
    """Names such as `_DSC1.txt` may be a writer's own, so they count only if no others do."""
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
    examples: dict[str | None, dict[str, Found]] = {}
    suffixes = None
    for item in found:
        named = {word.lower() for word in _SPLIT.findall("/".join(item.parts))}
        if item.root is not None and len(named) == 1:
            suffixes = suffixes or Suffixes()
            examples.setdefault(suffixes.format_of(item.path), {}).setdefault(named.pop(), item)
    for format, splits in examples.items():
        if format and "train" in splits and len(splits) > 1:
            names = [_split_in(item)[0] for item in splits.values()]
            warnings.warn(
                f"{splits['train'].root!r} holds the splits {', '.join(sorted(names))}, and all "
                f"are read as one. To train on one, pass {_pattern_for(splits['train'])!r}.",
                stacklevel=2,
            )


def _split_in(item: Found) -> re.Match[str]:
    split = _SPLIT.search("/".join(item.parts))
    assert split
    return split


def _pattern_for(item: Found) -> str:
    split = _split_in(item)
    is_folder = split.string[split.end() :].startswith("/")
    start = item.path[: len(item.path) - len(split.string) + split.end()]
    return start if is_folder else f"{start}*"


# Delta, Iceberg and Hudi tables. Their folders keep files whose rows were deleted or replaced.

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
    from .listing import Listing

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
