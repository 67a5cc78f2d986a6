"""Telling a data set's training part from its test and validation parts, by their names."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from ..errors import Doubt

_WORDS = "train|test|val|dev|eval"
_ANY_WORD = re.compile(_WORDS, re.IGNORECASE)
_PART = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"  # a word starts, in snake_case or in camelCase
    rf"(?i:({_WORDS})(?:ing|id|idation|uation)?(?:set|data)?)"
    r"(?![a-z]|(?<=[A-Z])[A-Z])"  # and it ends
    r"(?=[-_ ]?([A-Za-z]*))"  # the word that comes next
)


class Part(NamedTuple):
    """A file's or a folder's name that says which part it holds."""

    kind: str  # such as "train"
    before: str  # the text before the word
    word: str  # as it is written
    after: str  # the next word, if there is one

    def goes_with(self, other: "Part") -> bool:
        """Whether two names are of one data set, unlike `train_station` and `test_tube`."""
        afters = {self.after.lower(), other.after.lower()} - {""}
        return self.before.lower() == other.before.lower() and len(afters) < 2


def part_of(name: str) -> Part | None:
    """The one part that a name tells, if any.

    >>> part_of("seg_test"), part_of("latest.csv"), part_of("train_test.csv")
    (Part(kind='test', before='seg_', word='test', after=''), None, None)
    """
    words = list(_PART.finditer(name))
    if len({word[1].lower() for word in words}) != 1:
        return None
    word = words[0]
    return Part(word[1].lower(), name[: word.start()], word[0], word[2])


def refuse_held_out(root: str, names: Collection[str]) -> None:
    """Raise if some of the paths below a folder are named for training, and some for testing."""
    places: dict[Part, set[tuple[str, str]]] = defaultdict(set)  # each as a folder and a name
    marked = set()
    for path in filter(_ANY_WORD.search, names):
        steps = path.split("/")
        for depth, name in enumerate(steps):
            if part := part_of(name):
                places[part].add(("".join(f"{step}/" for step in steps[:depth]), name))
                marked.add(path)
    families = defaultdict(list)
    for part in places:
        families[part.before.lower()].append(part)
    is_most = 2 * len(marked) > len(names)
    for train in (part for part in places if part.kind == "train"):
        # Among many other names, train and test_tube are only words.
        family = [p for p in families[train.before.lower()] if is_most or p.after == train.after]
        if any(part.kind != "train" for part in family):
            paths = dict.fromkeys(_pattern(part, places[part]) for part in (train, *family))
            raise several_parts(root, list(paths), is_all=len(marked) == len(set(names)))


def several_parts(root: str, names: list[str], *, is_all: bool = True) -> Doubt:
    """The error for a folder in which each of these names is a part of a data set."""
    paths = [root.removesuffix("/") + "/" + name if root else name for name in names]
    every = sorted(paths)  # in the order of the search, on which a state may have been saved
    remedy = f"Read one by itself, as read({paths[0]!r}). For all of them, write read({every})"
    remedy += "." if is_all else ", and add the files that belong to no part if you want those too."
    return Doubt(root, "holds several parts of a data set, some of them held out", remedy=remedy)


def _pattern(part: Part, places: set[tuple[str, str]]) -> str:
    """The path of a part's one file or folder, or a glob for them all."""
    depth = min(folder.count("/") for folder, _ in places)  # train/train/ is a class in a part
    folders = {folder for folder, _ in places if folder.count("/") == depth}
    name, *others = {name for folder, name in places if folder in folders}
    if others:
        end = name.index(part.after, len(part.before + part.word)) + len(part.after)
        name = name[:end] + ("*" if part.after else "[!a-zA-Z]*")
    return (folders.pop() if len(folders) == 1 else "*/" * depth) + name
