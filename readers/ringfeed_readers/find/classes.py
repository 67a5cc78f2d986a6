"""Which folders are the classes of a folder of media, and so what each file's label is."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ..errors import Doubt, Unavailable
from .folders import AT_THE_TOP, Folder, Listing, entries_of
from .parts import part_of, refuse_held_out

_INPUTS = re.compile(r".*(images?|imgs?|img8bit|photos?|inputs?|rgb)", re.IGNORECASE)
_TARGETS = re.compile(
    r"(.*[-_ ])?(masks?|labels?|annotations?|targets?|trimaps|depth|gt|ground.?truth)"
    r"|segmentation.*|gt(fine|coarse)",
    re.IGNORECASE,
)
_NAMES_SHOWN = 20
_LEVELS_TO_A_PART = 2  # how far above the classes a part's folder may be, as in val/images/cat


class Tree:
    """The folders that a listing's rows lie in. Its paths are relative to the listing's."""

    def __init__(self, listing: Listing, rows: Folder) -> None:
        import pyarrow.compute as pc

        self._listing, self._rows = listing, rows
        names = rows.entries.column("name")
        folders = pc.replace_substring_regex(names, "/?[^/]+$", "").dictionary_encode()
        self._owners = folders.indices.to_numpy()  # of each row, among the folders
        self._folders = list(map(os.fsdecode, folders.dictionary.to_pylist()))
        self._direct = set(self._folders)
        self._filled, self._walked = _children(self._folders), _children(listing.walked)

    def refuse_held_out(self, classes: Iterable[str]) -> None:
        """Raise if one search found both training and held-out parts that aren't `classes`."""
        below: dict[str, list[str]] = defaultdict(list)
        searches, known = Counter(self._listing.roots), set(classes)
        for path in self._names_of_parts() or self._folders:
            steps = path.split("/")
            for depth in range(len(steps)):
                if searches[root := "/".join(steps[:depth])] == 1:
                    below[root].append("/".join(s for s in steps[depth:] if s not in known))
        for root, folders in below.items():
            refuse_held_out(self._path(root), folders)

    def labelled_as(self, classes: Sequence[str]) -> Folder:
        """The rows, each labelled by the first of these names on its path, if there is one."""
        numbers = {name: number for number, name in enumerate(classes)}
        own = self._listing.path.rpartition("/")[2]
        paths = ([*folder.split("/"), own] for folder in self._folders)
        labels = [next((numbers[s] for s in path if s in numbers), AT_THE_TOP) for path in paths]
        return self._with_labels(classes, labels)

    def labelled(self) -> Folder | None:
        """The rows, labelled by the classes that the layout tells. A flat folder tells none."""
        if self._folders == [""]:
            return None
        parents = self._parents()
        filled = set().union(*(self._filled[parent] for parent in parents))
        walked = filled.union(*(self._walked[parent] for parent in parents))
        self._refuse_pairs(min(parents), [*sorted(filled), *sorted(walked - filled)])
        if loose := parents & self._direct:
            raise self._loose_files(min(loose))
        elsewhere = set().union(*map(self._classes_of_siblings, sorted(parents)))
        if empty := sorted(walked - filled - elsewhere):
            cause = f"the subfolder {empty[0]!r} gives no row, so it may be no class"
            remedy = f"Pass {_option(filled)}, or {_option(walked)} to keep a label for it."
            raise Doubt(self._path(min(parents)), cause, remedy=remedy)
        classes = sorted(filled | elsewhere)
        numbers = {name: number for number, name in enumerate(classes)}
        return self._with_labels(classes, [numbers[_class_of(f, parents)] for f in self._folders])

    def _names_of_parts(self) -> list[str]:
        """The rows' paths, if most files' own names may tell parts, as `Test_0.jpg` does."""
        rows = self._rows
        train = 0 if self._listing.is_list else rows.matching("train[^/]*$").true_count
        held_out = rows.matching("(test|val|dev)[^/]*$").true_count if train else 0
        are_parts = held_out and 2 * (train + held_out) > rows.count
        return list(map(os.fsdecode, rows.names(range(rows.count)))) if are_parts else []

    def _parents(self) -> set[str]:
        """The folders whose subfolders are the classes: one, or one for each folder of a list."""
        parents = set(map(self._unwrapped, self._listing.roots))
        shares = Counter(name for parent in parents for name in self._filled[parent])
        are_below = all(f in parents or _class_of(f, parents) for f in self._folders)
        if len(parents) > 1 and len(shares) > 1 and are_below:
            if max(shares.values()) > 1:
                return parents
            if self._direct.isdisjoint(parents):
                cause = "the classes may be the listed folders, or their subfolders"
                remedy = f"Pass {_option(self._filled[''])}, or {_option(shares)}."
                raise Doubt(self._listing.path, cause, remedy=remedy)
        parent = self._unwrapped("")
        if parent and self._classes_of_siblings("") - self._walked[""] - self._filled[""]:
            parent = ""  # the lone subfolder is a class, as the other parts show
        kinds = {part.kind for name in self._filled[parent] if (part := part_of(name))}
        if "train" in kinds and len(kinds) == len(self._filled[parent]) > 1:
            cause = "the labels would tell the parts of a data set, and not its classes"
            remedy = 'Pass classes= with their names, or for no label, columns=["path", "bytes"].'
            raise Doubt(self._path(parent), cause, remedy=remedy)
        return {parent}

    def _unwrapped(self, root: str) -> str:
        """The first folder, from this one down, that holds more than a lone subfolder."""
        parent = root
        while len(self._filled[parent]) == 1 and parent not in self._direct:
            (only,) = self._filled[parent]
            parent = os.path.join(parent, only)
        return parent if self._filled[parent] else root

    def _classes_of_siblings(self, parent: str) -> set[str]:
        """The subfolders of the other parts of the data set, if the folder is a part."""
        path, store = self._path(parent), self._listing.filesystem
        own = self._filled[parent]

        def classes_in(folder: str) -> set[str]:
            names = entries_of(folder, store)[1]
            return {n for n in names if n in own or any(entries_of(f"{folder}/{n}", store))}

        try:
            siblings = {each: set(entries_of(each, store)[1]) for each in _siblings(path, store)}
            if siblings and parent not in self._listing.walked and classes_in(path) - own:
                return set()  # the user has chosen some of the classes
            # A part that shares no class has none, as test/unlabelled/, or is meant to have others.
            known = own.union(*(names for names in siblings.values() if names & own))
            return set().union(*(classes_in(each) for each in siblings if siblings[each] & known))
        except Unavailable as error:
            cause = (
                f"may have more classes in the folders beside it, but {error.file} {error.cause}"
            )
            raise Doubt(path, cause, remedy="Pass classes= with the names of them all.") from error

    def _refuse_pairs(self, parent: str, names: list[str]) -> None:
        inputs, targets = ([*filter(kind.fullmatch, names)] for kind in (_INPUTS, _TARGETS))
        if inputs and targets and inputs[0] != targets[0]:
            folders = {
                n.lower(): self._path(os.path.join(parent, n)) for n in (inputs[0], targets[0])
            }
            cause = f"{inputs[0]!r} and {targets[0]!r} look like pairs of files, and not classes"
            remedy = f"Write read({folders}). If they are classes, pass {_option(names)}."
            raise Doubt(self._path(parent), cause, remedy=remedy)

    def _loose_files(self, parent: str) -> Doubt:
        rows, loose = self._rows, np.flatnonzero(self._owners == self._folders.index(parent))
        pattern = rows.prefix + os.path.join(parent, "*/*")
        cause = (
            f"{len(loose):,} of the {rows.count:,} files lie beside the subfolders and so have "
            f"no label, such as {rows.path_of(*rows.names(loose[:1]))!r}"
        )
        remedy = (
            f"To leave them out, as ImageFolder does, read {pattern!r}. "
            'For all files, pass columns=["path", "bytes"].'
        )
        return Doubt(rows.path, cause, remedy=remedy)

    def _with_labels(self, classes: Sequence[str], of_folders: list[int]) -> Folder:
        labels = pa.array(np.array(of_folders, np.int32)[self._owners])
        entries = self._rows.entries.set_column(1, "subfolder", labels)
        return replace(self._rows, entries=entries, subfolders=tuple(classes))

    def _path(self, folder: str) -> str:
        return self._listing.prefix + folder if folder else self._listing.path


def _children(folders: Iterable[str]) -> dict[str, set[str]]:
    """The names of the subfolders of each folder that is on the way to any of these."""
    children = defaultdict(set)
    for folder in folders:
        while folder:
            folder, _, name = folder.rpartition("/")
            children[folder].add(name)
    return children


def _class_of(folder: str, parents: set[str]) -> str:
    """The name that follows the nearest of the parents on a folder's path, or an empty one."""
    while folder:
        folder, _, name = folder.rpartition("/")
        if folder in parents:
            return name
    return ""


def _siblings(path: str, store: object) -> list[str]:
    """The same place in the data set's other parts, such as `val/images` for `train/images`."""
    steps = path.split("/")
    for depth in reversed(range(len(steps))[-_LEVELS_TO_A_PART:]):
        above, own = "/".join(steps[:depth]), steps[depth]
        if (part := part_of(own)) is None or above.endswith(":/"):  # a bucket has no siblings
            continue
        names = entries_of(above, store)[1]
        names = [n for n in names if n != own and (other := part_of(n)) and other.goes_with(part)]
        if names:
            below = steps[depth:]
            return [
                "/".join([*steps[:depth], *(n if s == own else s for s in below)]) for n in names
            ]
    return []


def _option(classes: Iterable[str]) -> str:
    names = sorted(classes)
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    return f"classes=[{shown}{', ...' if names[_NAMES_SHOWN:] else ''}]"
