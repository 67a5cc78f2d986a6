"""The one format of the files that were found, and those of them that are read."""

import warnings

from ...registry import registry
from ..names import Found
from .archives import is_zip, unzipped, without_twins
from .suffixes import FILES, Suffixes, takes_folder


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
        return not kind or item.path.lower().endswith(".bgz") or registry.is_newly_built_in(kind)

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
