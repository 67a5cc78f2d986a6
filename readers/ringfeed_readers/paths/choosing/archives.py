"""Zip archives as folders, and files that lie beside their own compressed copies."""

import warnings

from ...errors import ReadError
from ...files.compression import codec_of
from ...files.zips import members_of
from ..names import Found, may_be_data
from .suffixes import Suffixes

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
