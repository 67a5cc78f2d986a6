"""Which of a folder's files are rows, and whether its subfolders make sense as labels."""

import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ...folder import AT_THE_TOP, Folder

_OF_IMAGE_FOLDER = (".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_AUDIO = (".aac", ".aif", ".aiff", ".au", ".flac", ".m4a", ".mp3", ".ogg", ".opus", ".sph", ".wav")
MEDIA = (*_OF_IMAGE_FOLDER, ".avif", ".gif", ".jfif", *_AUDIO)

_PAPERWORK = (
    r"(^|/)((readme|licen[cs]e)(\.\w+)?|_SUCCESS|_metadata|_common_metadata)$"
    r"|\.(crc|md5|sha256)$"
)
_HELD_OUT = {"dev", "eval", "test", "testing", "val", "valid", "validation"}
_TRAINED_ON = {"train", "training"}
_NAMES_SHOWN = 3


def checked_suffixes(suffixes: str | Iterable[str]) -> tuple[str, ...]:
    """The option, as endings in lower case.

    >>> checked_suffixes(".JPG"), checked_suffixes(["png", "_mask.tif"])
    (('.jpg',), ('png', '_mask.tif'))
    """
    given = [suffixes] if isinstance(suffixes, str) else suffixes
    endings = list(given) if isinstance(given, Iterable) else []
    if not endings or not all(isinstance(ending, str) for ending in endings):
        raise ValueError(f'suffixes must be like ".jpg" or [".jpg", ".png"], not {suffixes!r}.')
    return tuple(ending.lower() for ending in endings)


def select(folder: Folder, suffixes: tuple[str, ...] | None) -> Folder:
    """The files with those endings. By default the images and audio, or else all of them."""
    import pyarrow.compute as pc  # workers are sent the result, and needn't load this

    if suffixes is None and not folder.searched:
        return folder
    names = folder.entries.column("name")
    endings = "|".join(map(re.escape, suffixes or MEDIA))
    kept = pc.match_substring_regex(names, f"({endings})$", ignore_case=True)
    if suffixes is None and kept.false_count:
        is_data = pc.invert(pc.match_substring_regex(names, _PAPERWORK, ignore_case=True))
        if kept.true_count:
            _warn_of(folder, names.filter(pc.and_not(is_data, kept)))
        else:
            kept = is_data
    if not kept.true_count:
        wanted = f"whose name ends with {' or '.join(suffixes)}" if suffixes else "with data"
        raise ValueError(
            f"{folder.path!r} holds no file {wanted}, but {len(names):,} such as "
            f"{os.fsdecode(names[0].as_py())!r}. Check the path, and suffixes=."
        )
    return replace(folder, entries=folder.entries.filter(kept)) if kept.false_count else folder


def _warn_of(folder: Folder, left: pa.Array) -> None:
    if len(left):
        warnings.warn(
            f"Left out {len(left):,} file(s) whose names don't say image or audio, such as "
            f"{folder.path_of(left[0].as_py())!r}. To choose the files yourself, pass suffixes=.",
            stacklevel=2,
        )


def has_labels(folder: Folder) -> bool:
    return bool(folder.subfolder_numbers().max() != AT_THE_TOP)


def check_labels(folder: Folder) -> None:
    """Refuse a file that has no label, and warn of subfolders that may not be classes."""
    numbers = folder.subfolder_numbers()
    if len(loose := np.flatnonzero(numbers == AT_THE_TOP)):
        (first,) = folder.names(loose[:1])
        raise ValueError(
            f"{len(loose):,} of the {folder.count:,} files lie beside the subfolders and so have "
            f"no label, such as {folder.path_of(first)!r}. To leave them out, as ImageFolder does, "
            f'read {folder.prefix + "*/*"!r}. For all files, pass columns=["path", "bytes"].'
        )
    counts = np.bincount(numbers, minlength=len(folder.subfolders))
    if empty := [folder.subfolders[number] for number in np.flatnonzero(counts == 0)]:
        warnings.warn(
            f"{len(empty):,} subfolder(s) of {folder.path!r} give no row, such as {_some(empty)}. "
            "Each still takes a label's number. If it is no class, move it away.",
            stacklevel=2,
        )
    lower = {name.lower(): name for name in folder.subfolders}
    trained_on = sorted(lower.keys() & _TRAINED_ON)
    if trained_on and (len(lower) == 1 or lower.keys() & _HELD_OUT):
        warnings.warn(
            f"The labels are the top subfolders, {_some(list(folder.subfolders))}, which look "
            f"like parts of a data set. For its classes, read "
            f"{folder.prefix + lower[trained_on[0]]!r}.",
            stacklevel=2,
        )


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (" …" if names[_NAMES_SHOWN:] else "")
