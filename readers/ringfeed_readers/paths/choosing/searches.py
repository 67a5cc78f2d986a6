"""What one search of a folder or a pattern may have found that the user doesn't mean."""

import re
import warnings

from ..names import Found, is_data
from .suffixes import Suffixes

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
