"""Searching a pattern for a `Folder`: because the format was named, or to see whether it fits."""

import os
from collections.abc import Callable

from ...errors import Unavailable
from ..names import WILDCARD, Finder, is_data
from .search import Inspect, Search, search_disk, search_store


class NotMedia(Exception):
    """The paths are for another format to read, or to refuse."""


def match_any(pattern: str, finder: Finder | None) -> list[Search]:
    search = _search(pattern, finder, lambda folder, names: None)
    return [search] if search else []


class MediaMatcher:
    """It searches only until it meets a file that would settle another format.

    `other_suffix` gives a name's ending if that is one of `others`, which win over `media`.
    """

    def __init__(
        self, media: tuple[str, ...], others: tuple[str, ...], other_suffix: Callable[[str], str]
    ) -> None:
        self.has_found_media = False
        self._media, self._other_suffix = media, other_suffix
        self._contested = tuple(other for other in others if other.endswith(media))
        self._contested += tuple(suffix for suffix in media if suffix.endswith(others))

    def match(self, pattern: str, finder: Finder | None) -> list[Search]:
        if self._other_suffix(pattern):
            raise NotMedia
        # A glob that matches nothing else does mean names such as _a.csv.
        last = os.path.basename(pattern)
        means_any_name = bool(WILDCARD.search(pattern) and last.strip("*"))

        def inspect(folder: str, names: list[str]) -> None:
            for name in names:
                lower = name.lower()
                if lower.endswith(self._media) and not lower.endswith(self._contested):
                    self.has_found_media = True
                elif self._other_suffix(name) and (
                    means_any_name or is_data([*folder.split("/"), name])
                ):
                    raise NotMedia

        try:
            search = _search(pattern, finder, inspect)
        except Unavailable as error:
            if isinstance(error.__cause__, PermissionError):
                raise NotMedia from None  # it may be a _folder, which other formats pass over
            raise
        if search is None:
            raise NotMedia
        if search.named:
            if not os.fsdecode(search.groups[0].names).lower().endswith(self._media):
                raise NotMedia
            self.has_found_media = True
        return [search]


def _search(pattern: str, finder: Finder | None, inspect: Inspect) -> Search | None:
    return search_store(pattern, finder, inspect) if finder else search_disk(pattern, inspect)
