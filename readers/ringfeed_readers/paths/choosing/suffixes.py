"""The format that a file's name tells."""

import os
import re

from ...files.compression import SUFFIXES
from ...registry import registry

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


def takes_folder(format: str) -> bool:
    return all(getattr(creator, "takes_folder", False) for creator in registry[format])


def formats_by_suffix() -> dict[str, str]:
    """Images and audio say nothing here: beside another format's files, they are left out."""
    names = [name for name in reversed(registry.names()) if not takes_folder(name)]
    names.sort(key=registry.is_newly_built_in, reverse=True)  # the last to claim a suffix has it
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
