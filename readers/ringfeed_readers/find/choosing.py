"""Choosing the format, and which of the files that were found are read.

A file that the user named is never left out. A search of a folder or a pattern passes over what is
known to be no data. It refuses any other file that the user may not mean.
"""

import os
import re
from collections import defaultdict
from fnmatch import fnmatchcase
from itertools import groupby

from ..errors import Doubt, ReadError, ignoring_damage
from ..io.compression import SUFFIXES, codec_of
from ..io.file import members_of
from ..registry import registry
from .listing import Found, is_data, split_pattern
from .parts import refuse_held_out

FILES = "files"  # the format that reads a `Folder`, with a row for each file

# These formats give their suffixes up to any other that claims them. So .json means jsonl.
_YIELDING_FORMATS = ("json", "npz")
_COMPRESSED = tuple(SUFFIXES)
_SHARD_NUMBER = re.compile(r"[-_.]\d+(-of-\d+)?$")
_LAST_WORD = re.compile(r"[-_]([a-z]+)$")
_ENDING = re.compile(r"\.[A-Za-z]\w*$")
_PACKED_ENDING = re.compile(r"(\.[A-Za-z]\w*){1,2}$")
_NOTICE = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|makefile|(md5|sha\d+|check)sums?)(\.txt)?"
    r"|authors|citation|contributors|dockerfile|licen[cs]e[-_]\w+",
    re.IGNORECASE,
)
# Code and documents, which are passed over beside data, unless the user asks for their lines.
PAPERS = (
    *(".py", ".ipynb", ".sh", ".r", ".sql", ".cfg", ".toml", ".yaml", ".yml"),
    *(".bib", ".cff", ".docx", ".html", ".names", ".pdf", ".rst", ".svg"),
)
_PATHS_SHOWN = 3

_POINTER = b"version https://git-lfs"
_POINTER_BYTES = range(50, 200)  # the sizes that a Git LFS pointer can have
_REMOTE_CHECKS = 2  # how many objects are checked for a pointer, as each takes a request

_Named = tuple[Found, str | None]  # a file, and the format that its name tells


class Suffixes:
    """Tells a format from a file's name. The suffixes of a `wanted` format win over any other's."""

    def __init__(self, wanted: str | None = None) -> None:
        names = [name for name in reversed(registry.names()) if name != FILES]
        names.sort(key=lambda name: name not in _YIELDING_FORMATS)
        if wanted:
            names.append(wanted)  # the last format to claim a suffix has it
        self._formats = {suffix: name for name in names for suffix in registry.suffixes(name)}
        self.endings = tuple(self._formats)
        self._longest_ending = re.compile(f"({'|'.join(map(re.escape, self.endings))})$").search
        self._media = registry.suffixes(FILES)

    def is_media(self, path: str) -> bool:
        """Whether a name says image, audio or video, and no other format claims it."""
        name = path.lower()
        return name.endswith(self._media) and not name.endswith(self.endings)

    def format_of(self, path: str) -> str | None:
        """The format of the longest known ending, looking past compression and a shard's number."""
        name, endings = path.rpartition("/")[2].lower(), self.endings
        if name.endswith(_COMPRESSED) and not name.endswith(endings):
            name = name.rpartition(".")[0]
        if not name.endswith(endings):
            name, numbered = _SHARD_NUMBER.subn("", name)
            if numbered and not name.endswith(endings):
                name = _LAST_WORD.sub(r".\1", name)
        ending = self._longest_ending(name)
        return self._formats[ending[0]] if ending else None


def settle_format(
    found: list[Found], format: str | None, compression: str | None
) -> tuple[str, list[Found]]:
    """Settle the one format, and the files that hold the data. A zip gives its members."""
    suffixes, named = Suffixes(format), list[_Named]()
    for _, search in groupby(found, lambda item: item.pattern):
        own: list[_Named] = []
        for item in search:
            kind = suffixes.format_of(item.path)
            if _is_zip(item, compression, suffixes):
                own += [(each, suffixes.format_of(each.path) or kind) for each in unzipped(item)]
            else:
                own.append((item, kind))
        if (root := own[0][0].root) is not None:
            own = _without_papers(own, format, suffixes)
            _refuse_twins(root, [item for item, _ in own])
            refuse_held_out(root, [item.path[len(root) :].lstrip("/") for item, _ in own])
            # This comes last, as its advice may have braces, whose searches are checked apart.
            _refuse_other_formats(root, own, format)
        named += own
    return format or _only_format(named), [item for item, _ in named]


def _without_papers(named: list[_Named], wanted: str | None, suffixes: Suffixes) -> list[_Named]:
    """Pass over notices, markers, pictures and code, unless a search found nothing else."""
    has_arrow = any(kind == "arrow" for _, kind in named)

    def is_paper(item: Found, kind: str | None) -> bool:
        name = item.path.rpartition("/")[2].lower()
        if _NOTICE.fullmatch(name) or (has_arrow and name == "state.json"):  # Hugging Face's
            return True
        is_code = kind is None and wanted != "lines" and name.endswith(PAPERS)
        return is_code or (kind is None and (item.size == 0 or suffixes.is_media(name)))

    return [pair for pair in named if not is_paper(*pair)] or named


def _refuse_other_formats(root: str, named: list[_Named], wanted: str | None) -> None:
    """Raise if the names tell several formats. One that tells none is of the format asked for."""
    groups: dict[str | None, list[Found]] = defaultdict(list)
    for item, kind in named:
        groups[kind or wanted].append(item)
    if len(groups) > 1:
        kinds = sorted(groups, key=lambda kind: (kind is None, kind != wanted, -len(groups[kind])))
        listing = ", ".join(f"{kind or 'unknown'} ({groups[kind][0].path!r})" for kind in kinds)
        found = [item for item, _ in named]
        remedy = (
            f"Choose some, as {_call(root, groups[kinds[0]], found)}. If all are of one format, "
            f"write {_call(root, found, found)} with format=."
        )
        raise Doubt(root, f"holds files of several formats: {listing}", remedy=remedy)


def _refuse_twins(root: str, found: list[Found]) -> None:
    """Raise if a search found a file both packed and unpacked, or packed in two ways."""
    if not any(item.member or item.path.lower().endswith(_COMPRESSED) for item in found):
        return
    firsts = {_without_codec(item.path): item for item in reversed(found)}
    for item in found:
        places = [_without_codec(item.path)]
        if item.member:  # an archive is unpacked beside itself, or into a folder of its name
            archive = item.member.archive.path
            folders = (archive.rpartition("/")[0], archive.rpartition(".")[0])
            places += [folder + places[0].removeprefix(archive) for folder in folders]
        if twins := [firsts[p] for p in places if p in firsts and firsts[p].path != item.path]:
            forms = (_name_pattern(root, twins[0]), _name_pattern(root, item))
            alike = ([f for f in found if _name_pattern(root, f) == form] for form in forms)
            calls = " or ".join(_call(root, chosen, found) for chosen in alike)
            cause = f"is another form of {twins[0].path!r}, and may or may not hold the same rows"
            raise Doubt(item.path, cause, remedy=f"Choose one form, as {calls}, or list both.")


def _without_codec(path: str) -> str:
    return path.rpartition(".")[0] if path.lower().endswith(_COMPRESSED) else path


def _call(root: str, chosen: list[Found], found: list[Found]) -> str:
    """The call that reads only some of a search's files: with a glob if one fits, or a list."""
    _, rest = split_pattern(chosen[0].pattern or "", root.endswith)
    if all(_outer_path(item)[len(root) + 1 :].count("/") == rest.count("/") for item in chosen):
        start = os.path.join(root, rest.removesuffix("*"))
    else:
        start = os.path.join(root, rest if rest.strip("*/") else "", "**/")
    names = sorted({_name_pattern(root, item) for item in chosen})
    globs = [start[len(root) :].replace("**/", "") + name for name in names]
    paths = [item.path for item in chosen]
    if paths == [f.path for f in found for glob in globs if fnmatchcase(f.path[len(root) :], glob)]:
        return f"read({start + ('{' + ','.join(names) + '}' if names[1:] else names[0])!r})"
    shown = ", ".join(map(repr, paths[:_PATHS_SHOWN]))
    return f"read([{shown}{', ...' if paths[_PATHS_SHOWN:] else ''}])"


def _name_pattern(root: str, item: Found) -> str:
    """A pattern for a file's name: its suffix, or else the name with any numbers."""
    name = item.path.rpartition("/")[2]
    ending = (_ENDING if _without_codec(name) == name else _PACKED_ENDING).search(name)
    archive = "*.zip/" if item.member and _outer_path(item) != root else ""
    return archive + (f"*{ending[0]}" if ending else re.sub(r"\d+", "*", name))


def _outer_path(item: Found) -> str:
    return item.member.archive.path if item.member else item.path


def _only_format(named: list[_Named]) -> str:
    """The format that the names agree on."""
    examples: dict[str, str] = {}
    for item, kind in named:
        if kind:
            examples.setdefault(kind, item.path)
        elif not item.member:
            cause, known = f"The name {item.path!r} doesn't tell its format", registry.names()
            raise ValueError(f"{cause}. Pass format=, one of: {', '.join(known)}.")
        else:
            cause = f"The archive {item.member.archive.path!r} holds no table, text or records"
            raise ValueError(f"{cause}. Unpack a folder of images or audio, or pass format=.")
    if len(examples) > 1:
        listing = ", ".join(f"{kind} ({path!r})" for kind, path in examples.items())
        raise ValueError(f"The files are of several formats: {listing}. Pass format=.")
    return next(iter(examples))


def _is_zip(item: Found, compression: str | None, suffixes: Suffixes) -> bool:
    """Whether a file is an archive to look into, and not one that a format claims by its name."""
    if item.size is None or item.member or codec_of(item.path, compression) != "zip":
        return False
    return compression != "infer" or not item.path.lower().endswith(suffixes.endings)


def unzipped(archive: Found, pattern: str = "*") -> list[Found]:
    """An archive's data files that match a pattern, or lie in a folder that does."""
    root = archive.path if archive.root is None else archive.root
    # A member that was written again is read as last written, as by any unzip.
    members = {member.entry.filename: member for member in members_of(archive.stored())}
    found = [
        Found(member.path, member.size, root, member.filesystem, member.version, member)
        for name, member in members.items()
        if is_data(part for part in name.split("/") if part != ".")
        if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")
    ]
    if not found:
        cause = "holds no data files" if pattern == "*" else f"holds no data file at {pattern!r}"
        raise ReadError(archive.path, cause, remedy="Check the archive.")
    return found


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
