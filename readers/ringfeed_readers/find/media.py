"""The samples in a folder of media: each one's file, sidecars or partners, metadata and label."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..errors import Doubt
from ..io.file import File
from ..memory import Indices
from ..reader import Source
from . import metadata
from .choosing import PAPERS, Suffixes
from .classes import Tree
from .folders import AT_THE_TOP, Folder, Listing
from .listing import is_data

IMAGES = (
    *(".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),  # ImageFolder's
    *(".avif", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jxl"),
)
AUDIO = (".aac", ".aif", ".aiff", ".au", ".flac", ".m4a", ".mp3", ".ogg", ".opus", ".sph", ".wav")
VIDEO = (
    *(".3gp", ".avi", ".flv", ".m4v", ".mkv", ".mov"),
    *(".mp4", ".mpeg", ".mpg", ".ogv", ".webm", ".wmv"),
)
MEDIA = (*IMAGES, *AUDIO, *VIDEO)
ABSENT = -1  # in place of a file's number, for a sample that lacks the file

_KINDS = {"images": IMAGES, "audio": AUDIO, "videos": VIDEO}
_PAPERWORK = (
    r"(^|/)((readme|licen[cs]e)(\.\w+)?|_SUCCESS|_metadata|_common_metadata)$"
    r"|\.(crc|md5|sha256)$"
)
_MOST_FIGURES, _README_BYTES = 64, 1 << 20
_MOST_DOTS = 3  # in a sidecar's suffix, as 1.normalized.txt has two
_SIDECAR_FORMATS = (None, "lines", "jsonl", "npy", "npz")  # data.csv beside data.png is a table


class Choices(NamedTuple):
    """The options that decide which files make a sample."""

    suffixes: tuple[str, ...] | None
    classes: Sequence[str] | None
    skip_unmatched: bool

    def check_matched(self, prefix: str, unmatched: pa.Array, lack: str) -> None:
        """Raise for names that can't make a sample, unless the user has them left out."""
        if len(unmatched) and not self.skip_unmatched:
            more = f". The same goes for {len(unmatched) - 1:,} more" if unmatched[1:] else ""
            remedy = "To leave such files out, pass skip_unmatched=True."
            raise Doubt(prefix + os.fsdecode(unmatched[0].as_py()), lack + more, remedy=remedy)


class Column(NamedTuple):
    """The files whose bytes make a column."""

    files: Folder
    numbers: Indices | None = None  # of each sample's file, unless the files are in that order


@dataclass(frozen=True)
class Samples:
    rows: Folder  # each sample's own file, which gives its place and its label
    has_labels: bool
    columns: dict[str, Column]  # the samples' own files, or the files of each key
    sidecars: dict[str, Column] = field(default_factory=dict)
    stems: pa.Array | None = None  # the `path` of paired files
    entries: dict[str, pa.Array] = field(default_factory=dict)  # the metadata's columns
    tables: tuple[File, ...] = ()  # which hold those entries


def find_samples(source: Source, choices: Choices) -> Samples:
    """Make samples of the one listing of a source, or pair the files of several."""
    listings = [file for file in source.files if isinstance(file, Listing)]
    if not listings:
        raise ValueError("The files format needs a folder that holds files, and not a pipe.")
    if listings[0].column is not None:
        return _paired(listings, choices)
    (listing,) = listings
    rows, others = _chosen(listing, choices.suffixes)
    sidecars, others = _sidecars(rows, others, source, listing.is_guessed)
    found = [others.file(n) for n in np.flatnonzero(others.matching(metadata.NAMES)).tolist()]
    table = metadata.read_metadata(found, listing.prefix, source.types)
    if choices.suffixes is None:
        _refuse_other_data(listing, rows, others, table.files if table else ())
    if table and source.columns and table.entries.keys().isdisjoint(source.columns):
        table = None
    is_given = "label" in [*sidecars, *(table.entries if table else ())]
    wants_labels = not is_given and "label" in (source.columns or ["label"])
    # Beside metadata, folders are often no classes. So they give labels only where that is plain.
    must_label = table is None or source.columns is not None
    labelled = _labelled(listing, rows, choices, wants_labels, must_label)
    rows, entries = labelled or rows, dict[str, pa.Array]()
    if table:
        rows, entries = _with_entries(rows, table, choices)
    stems = _stems(rows) if sidecars else None
    columns = {
        name: Column(files, _places(stems, _stems(files, [f".{name}"])))
        for name, files in sorted(sidecars.items())
    }
    tables = table.files if table else ()
    return Samples(rows, bool(labelled), {"bytes": Column(rows)}, columns, None, entries, tables)


def has_only_figures(listing: Listing) -> bool:
    """Whether all the media are shown in a README, as on the Hub, and the data is a table."""
    readme = listing.only(listing.matching(r"^readme\.md$"))
    media = listing.only(ends_with(listing, MEDIA)) if readme.count else listing
    if not readme.count or media.count > _MOST_FIGURES:
        return False
    with readme.file(0).open_binary() as file:
        text = file.read(_README_BYTES)
    suffixes, names = Suffixes(), map(os.fsdecode, listing.names(range(listing.count)))
    tables = (n for n in names if is_data(n.split("/")) and not re.search(metadata.NAMES, n))
    are_shown = all(os.path.basename(name) in text for name in media.names(range(media.count)))
    return are_shown and any(suffixes.format_of(name) not in (None, "lines") for name in tables)


def ends_with(folder: Folder, endings: Sequence[str]) -> pa.Array:
    return folder.matching(f"({'|'.join(map(re.escape, endings))})$")


def _chosen(listing: Listing, suffixes: tuple[str, ...] | None) -> tuple[Folder, Folder]:
    """The files that are rows, and the others. By default the media are, or else all the data."""
    import pyarrow.compute as pc  # workers are sent the result, and needn't load this

    # Workers needn't hold how the files were found, either.
    found = replace(listing, roots=(), walked=())
    if suffixes is None and not listing.roots:
        return found, found.only(np.zeros(found.count, bool))
    kept = ends_with(found, suffixes or MEDIA)
    if suffixes is None and not kept.true_count:
        kept = pc.invert(found.matching(_PAPERWORK))
    if not kept.true_count:
        wanted = f"whose name ends with {' or '.join(suffixes)}" if suffixes else "with data"
        raise ValueError(
            f"{found.path!r} holds no file {wanted}, but {found.count:,} such as "
            f"{os.fsdecode(*found.names([0]))!r}. Check the path, and suffixes=."
        )
    others = found.only(pc.invert(kept))
    return found.only(kept), others.only(pc.invert(others.matching(_PAPERWORK)))


def _refuse_other_data(
    listing: Listing, rows: Folder, others: Folder, tables: tuple[File, ...]
) -> None:
    """Raise if it isn't plain that the rows are the data, and that the other files are strays."""
    import pyarrow.compute as pc

    ends = pc.unique(pc.binary_slice(rows.entries.column("name"), -max(map(len, MEDIA)), 1 << 30))
    present = {"." + os.fsdecode(end).rpartition(".")[2].lower() for end in ends.to_pylist()}
    kinds = {
        kind: own for kind, known in _KINDS.items() if (own := [s for s in known if s in present])
    }
    if len(kinds) > 1 and listing.roots:
        options = ", or ".join(f"suffixes={own} for the {kind}" for kind, own in kinds.items())
        raise Doubt(rows.path, f"holds {' and '.join(kinds)}", remedy=f"Pass {options}.")
    if not others.count or not kinds:
        return
    (kind, own), *_ = kinds.items()
    suffixes, names = Suffixes(), list(map(os.fsdecode, others.names(range(others.count))))
    used = {file.path.removeprefix(listing.prefix) for file in tables}
    formats = {n: suffixes.format_of(n) for n in names if n not in used and is_data(n.split("/"))}
    option = 'format="files"' + (", load=False" if kind == "videos" else "")
    if sum(not name.endswith(PAPERS) for name in formats) >= rows.count:
        doubtful, option = list(formats), f"{option}, suffixes={own}"
    elif listing.is_guessed:
        doubtful = [name for name, format in formats.items() if format not in (None, "lines")]
        texts = others.only([formats.get(name) == "lines" for name in names])
        if not doubtful and texts.count and texts.measured().size > rows.measured().size:  # type: ignore[operator]
            doubtful = [os.fsdecode(*texts.names([0]))]
    else:
        return
    if doubtful:
        name = next(filter(formats.get, doubtful), doubtful[0])
        theirs = f'format="{formats[name]}"' if formats[name] else "format= or suffixes="
        remedy = f"For the {kind}, pass {option}. For the other data, pass {theirs}."
        raise Doubt(rows.path, f"holds {kind}, and other data such as {name!r}", remedy=remedy)


def _sidecars(
    rows: Folder, others: Folder, source: Source, is_guessed: bool
) -> tuple[dict[str, Folder], Folder]:
    """The files that go on from a row's name with another suffix, by suffix, and the rest."""
    import pyarrow.compute as pc

    sidecars: dict[str, Folder] = {}
    suffixes, asked = Suffixes(), [*(source.columns or ()), *source.types]
    stems = _stems(rows) if others.count else None
    for dots in range(1, _MOST_DOTS + 1):
        if not others.count:
            break
        pattern = rf"(?s)^(?P<stem>.*)(?P<suffix>(?:\.[A-Za-z]\w*){{{dots}}})$"
        stem, suffix = pc.extract_regex(others.entries.column("name"), pattern).flatten()
        suffix = pc.if_else(pc.is_in(stem, stems), pc.ascii_lower(suffix.cast(pa.string())), "")
        taken = [
            ending
            for ending in filter(None, pc.unique(suffix).to_pylist())
            if ending[1:] in asked
            or not (ending.endswith(MEDIA) or (is_guessed and _is_table(suffixes, ending)))
        ]
        sidecars |= {ending[1:]: others.only(pc.equal(suffix, ending)) for ending in taken}
        others = others.only(pc.invert(pc.is_in(suffix, pa.array(taken, pa.string()))))
    return sidecars, others


def _is_table(suffixes: Suffixes, ending: str) -> bool:
    return suffixes.format_of(ending) not in _SIDECAR_FORMATS or ending.endswith(".jsonl")


def _labelled(
    listing: Listing, rows: Folder, choices: Choices, is_wanted: bool, must_label: bool
) -> Folder | None:
    """The rows with their labels, unless they have none or none is wanted."""
    tree = Tree(listing, rows)
    tree.refuse_held_out(choices.classes or ())
    if choices.classes is not None:
        rows = tree.labelled_as(choices.classes)
        has_label = rows.subfolder_numbers() != AT_THE_TOP
        unmatched = rows.only(~has_label).entries.column("name")
        choices.check_matched(rows.prefix, unmatched, "lies in no folder that classes= names")
        return _some(rows.only(has_label))
    try:
        labelled = tree.labelled() if is_wanted else None
    except Doubt:
        if must_label:
            raise
        return None
    return labelled if labelled and (must_label or len(labelled.subfolders) > 1) else None


def _with_entries(
    rows: Folder, table: metadata.Metadata, choices: Choices
) -> tuple[Folder, dict[str, pa.Array]]:
    """A row for each entry, in the order of the files. A file may have several entries."""
    names, shown = rows.entries.column("name"), os.path.basename(table.files[0].path)
    places = _places(table.names, names)
    lack = f"has an entry in {shown}, but is not among the files"
    choices.check_matched(rows.prefix, table.names.filter(places == ABSENT), lack)
    lacks_entry = _places(names, table.names) == ABSENT
    choices.check_matched(rows.prefix, names.filter(lacks_entry), f"has no entry in {shown}")
    order = np.argsort(places, kind="stable")[np.count_nonzero(places == ABSENT) :]
    entries = {name: values.take(order) for name, values in table.entries.items()}
    return _some(rows.only(places[order])), entries


def _paired(listings: list[Listing], choices: Choices) -> Samples:
    """A sample for each path, less its suffix, that every listing has."""
    if not all(isinstance(each.column, str) and each.column != "path" for each in listings):
        raise ValueError('The keys name columns, so each must be a string other than "path".')
    sides = [_chosen(listing, choices.suffixes)[0] for listing in listings]
    sides[0] = _labelled(listings[0], sides[0], choices, False, False) or sides[0]
    stems = [_stems(side, choices.suffixes) for side in sides]
    is_whole = []
    for side, own in zip(sides, stems, strict=True):
        names = side.entries.column("name")
        if twins := names.filter(_places(own, own) != np.arange(len(own))):
            cause = "has a namesake with another suffix, and either could be the one to pair"
            remedy = 'Choose with a pattern, such as "*.jpg".'
            raise Doubt(side.path_of(twins[0].as_py()), cause, remedy=remedy)
        is_whole.append(np.ones(side.count, bool))
        for other, theirs in zip(listings, stems, strict=True):
            if theirs is not own:
                is_paired = _places(own, theirs) != ABSENT
                lack = f"has no partner in {other.path!r}"
                choices.check_matched(side.prefix, names.filter(~is_paired), lack)
                is_whole[-1] &= is_paired
    paths = stems[0].filter(is_whole[0])
    sides = [_some(side.only(_places(paths, own))) for side, own in zip(sides, stems, strict=True)]
    columns = {str(each.column): Column(side) for each, side in zip(listings, sides, strict=True)}
    return Samples(sides[0], choices.classes is not None, columns, stems=paths)


def _some(rows: Folder) -> Folder:
    if not rows.count:
        raise ValueError(
            f"No file of {rows.path!r} is matched. Leave skip_unmatched= out to see why."
        )
    return rows


def _stems(folder: Folder, endings: Sequence[str] | None = None) -> pa.Array:
    """The files' names without one of these endings, or else without their last suffix."""
    import pyarrow.compute as pc

    ending = "|".join([*map(re.escape, filter(None, endings or ())), r"\.[^./]*"])
    return pc.replace_substring_regex(folder.entries.column("name"), f"(?i)({ending})$", "")


def _places(names: pa.Array, among: pa.Array) -> Indices:
    """Where each name first is among some others, or `ABSENT`."""
    import pyarrow.compute as pc

    return np.asarray(pc.index_in(names, among).fill_null(ABSENT), np.int64)
