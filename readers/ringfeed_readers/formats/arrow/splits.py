"""Listing the splits of Arrow files.

A split counts stored bytes. A divisible one has the rows that those stand for, and any other the
record batches that start in them. The exception is `counts_rows`.
"""

from itertools import pairwise
from typing import NamedTuple

from ...errors import ReadError
from ...io.file import File
from ...memory import ceil_div
from ...reader import Source, Split
from ..common import for_each, reading
from .checks import selected
from .footer import Message
from .layout import Damage, Layout, Layouts, fetch, header_span
from .ranges.mapped import MappedFile
from .stream import stream_schema

_ASSUMED_RATIO = 3


class _Survey(NamedTuple):
    """What a file's footer and its largest record batch suggest of all of it."""

    viewable: bool
    size: int  # of its rows' selected columns
    largest: int  # record batch, as stored


def counts_rows(source: Source, files: int) -> bool:
    """Whether divisible splits count rows. That takes every header, so it needs a disk."""
    return files <= source.splitting.listed_files and not source.splitting.same_everywhere


def list_splits(source: Source, layouts: Layouts) -> list[Split]:
    files = [file for file in source.files if file.size != 0]
    splitting = source.splitting
    target = splitting.run_bytes
    if splitting.row_multiple == 1:  # otherwise each split's last chunk falls short
        target = min(target, sum(file.size or 0 for file in files) // splitting.runs)
    if len(files) > splitting.listed_files:
        if splitting.cuts_unlisted:
            return _cut_unlisted(files, source, layouts, target)
        return [Split.whole(file) for file in files]

    def cut(file: File) -> list[Split]:
        layout = layouts.sound(file) if file.is_seekable else None
        if layout is None or not layout.extents:
            return [Split.whole(file)]
        if not splitting.same_everywhere:
            return _cut_by_place(layout, source, target)
        survey = _survey(layout, source)
        if survey.viewable:
            return [_ranged(file, survey.size)]
        return _runs(layout, target, _ASSUMED_RATIO)

    splits = []
    for file, own in zip(files, for_each(files, cut), strict=True):
        # Damage is raised, or skipped, when its turn comes.
        splits += [Split.whole(file)] if isinstance(own, ReadError) else own
    return splits


def _cut_by_place(layout: Layout, source: Source, target: int) -> list[Split]:
    """On a disk, by all of a file's headers. On a store, by none."""
    file = layout.file
    if file.is_remote:
        return _runs(layout, source.splitting.run_bytes, 1)
    rows, compressed = layout.starts[-1], False
    for header in layout.headers.values():
        if isinstance(header, Damage):
            raise header.again()
        compressed |= header.compressed
    if not rows:
        return []
    if compressed or file.keys or not layout.native:  # keys aren't views
        return _runs(layout, target, _ASSUMED_RATIO if compressed else 1)
    size = sum(extent.body for extent in layout.extents)
    if source.columns is not None:  # they are taken to have their share of the largest batch
        share = MappedFile(layout, source).size_of(layout.largest)
        size = size * share // max(1, layout.extents[layout.largest].body)
    return [Split(file, 0, rows, max(size, rows), divisible=True, mapped=True, viewable=True)]


def _cut_unlisted(files: list[File], source: Source, layouts: Layouts, target: int) -> list[Split]:
    """The files are taken to be like the sound ones of the sample. Any that isn't still reads."""

    def survey_of(file: File) -> _Survey | None:
        layout = layouts.sound(file)
        if layout.schema is None:
            stream_schema(file)  # which refuses what isn't Arrow data
            return _Survey(False, file.size or 0, file.size or 0)
        return _survey(layout, source) if layout.extents else None

    sample = [file for file in source.sample_files() if file.is_seekable]
    found = zip(sample, for_each(sample, survey_of), strict=True)
    surveys = {file: survey for file, survey in found if isinstance(survey, _Survey)}
    if not surveys:
        return [Split.whole(file) for file in files]
    stored = sum(file.size or 0 for file in surveys)
    size = sum(survey.size for survey in surveys.values())
    viewable = all(survey.viewable for survey in surveys.values())
    step = max(target, *(survey.largest for survey in surveys.values()))
    splits = []
    for file in files:
        if not file.is_seekable:
            splits.append(Split.whole(file))
        elif viewable:
            splits.append(_ranged(file, ceil_div((file.size or 0) * size, stored)))
        else:
            splits += _even_runs(file, step)
    return splits


def _survey(layout: Layout, source: Source) -> _Survey:
    """It takes one request of a store, however many record batches there are."""
    largest = layout.extents[layout.largest]
    (data,) = fetch(layout.file, [header_span(largest)])
    size = sum(extent.body for extent in layout.extents)
    with reading(layout.file, "a record batch's header", largest.offset):
        message = Message.framed(data.to_pybytes())
        rows, compressed = message.header()
        columns = selected(layout.schema, source.columns)
        places = None if columns is None else message.buffers(layout.schema, columns)
    if places is not None:
        size = min(size, size * sum(place.size for place in places) // max(1, largest.body))
    size = max(size, rows * len(layout.extents), 1)
    return _Survey(layout.native and not compressed, size, largest.header + largest.body)


def _ranged(file: File, size: int) -> Split:
    viewable = not file.keys  # keys aren't views
    mapped = viewable and not file.is_remote
    return Split(file, 0, file.size or 0, size, divisible=True, mapped=mapped, viewable=viewable)


def _runs(layout: Layout, target: int, ratio: int) -> list[Split]:
    """Splits of whole record batches, of about `target` stored bytes."""
    splits, start = [], 0
    for extent in layout.extents:
        stop = extent.end
        if stop - start >= target or extent is layout.extents[-1]:
            splits.append(Split(layout.file, start, stop, (stop - start) * ratio))
            start = stop
    return splits


def _even_runs(file: File, step: int) -> list[Split]:
    """Splits of at least `step` stored bytes, of a file that hasn't been opened."""
    size = file.size or 0
    parts = max(1, size // step)
    ends = [size * part // parts for part in range(parts + 1)]
    return [Split(file, a, b, (b - a) * _ASSUMED_RATIO) for a, b in pairwise(ends)]
