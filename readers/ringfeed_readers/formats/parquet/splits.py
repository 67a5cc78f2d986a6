"""Which row groups make a split. Pure arithmetic on footers and on the sizes of files.

A split of a file that was opened to list it is a range of row groups. A split of an unlisted file
is a range of its bytes, over which its row groups are laid in proportion to their decoded sizes.
No offset in the footer takes part, so whatever a file holds, a row group is in exactly one range.

Saved states rest on the numbers here. To change one, make it a field of `Splitting`.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ...files.file import File
from ...reader import Split
from .footer import Footer, Group

EVERY_GROUP = 2**31  # the `stop` of a split that is a whole file
_ASSUMED_RATIO = 3
_ENOUGH_MULTIPLES = 8  # in a split, so that at most one chunk in that many is short
_MOST_CUTS = 1 << 15  # over all unlisted files, as each split delays the first batch
# Each split of an unlisted file may have to load the footer again. One of up to this size costs
# about what opening a split does, and each further byte is spread over that many decoded ones.
_CHEAP_FOOTER_BYTES = 16 << 10
_BYTES_PER_FOOTER_BYTE = 128


def whole(file: File) -> Split:
    """All of a file of which nothing is known."""
    return Split(file, 0, EVERY_GROUP, (file.size or 0) * _ASSUMED_RATIO)


def listed(file: File, groups: Sequence[Group], row_multiple: int) -> list[Split]:
    """The splits of a file whose row groups are known."""
    runs = _runs(groups, row_multiple)
    return [Split(file, run[0].index, run[-1].index + 1, _size(run)) for run in runs]


class Layout(NamedTuple):
    """What a sampled file tells of others of about its size."""

    stored: int
    decoded: int
    run_bytes: int  # decoded, of the run that an average byte is in
    footer_bytes: int

    @classmethod
    def of(cls, footer: Footer, row_multiple: int) -> "Layout":
        sizes = [_size(run) for run in _runs(footer.groups, row_multiple)]
        decoded = sum(sizes)
        run_bytes = sum(size * size for size in sizes) // max(1, decoded)
        return cls(footer.file.size or 1, decoded, run_bytes, footer.metadata.serialized_size)


def unlisted(files: Sequence[File], sampled: Sequence[Layout]) -> list[Split]:
    """Each file as equal ranges of bytes, about as many as it is likely to have row groups."""
    known = sorted(layout for layout in sampled if layout.decoded)
    layouts = [_likely_layout(file.size or 0, known) for file in files]
    least = sum(layout.decoded for layout in layouts) // _MOST_CUTS + 1
    splits = []
    for file, (stored, decoded, run_bytes, footer_bytes) in zip(files, layouts, strict=True):
        each = max(run_bytes, least, (footer_bytes - _CHEAP_FOOTER_BYTES) * _BYTES_PER_FOOTER_BYTE)
        parts = max(1, min(stored, (decoded + each // 2) // each))
        ends = [stored * part // parts for part in range(parts + 1)]
        splits += [Split(file, start, stop, decoded // parts) for start, stop in pairwise(ends)]
    return splits


def groups_in_range(split: Split, groups: Sequence[Group], row_multiple: int) -> list[Group]:
    """The row groups of an unlisted file's split: the runs whose middles lie in its range."""
    runs = _runs(groups, row_multiple)
    sizes = [_size(run) for run in runs]
    total, before, found = sum(sizes), 0, []
    for run, size in zip(runs, sizes, strict=True):
        middle = (split.file.size or 0) * (before + size // 2) // total
        if split.start <= middle < split.stop:
            found += run
        before += size
    return found


def _likely_layout(stored: int, known: Sequence[Layout]) -> Layout:
    """That of the sampled file that is nearest in size, with more or fewer row groups."""
    if not known:
        return Layout(stored, stored * _ASSUMED_RATIO, stored * _ASSUMED_RATIO, 0)
    place = bisect_left(known, stored, key=lambda layout: layout.stored)
    like = min(known[max(0, place - 1) : place + 1], key=lambda layout: abs(layout.stored - stored))
    decoded = max(1, like.decoded * stored // like.stored)
    return Layout(stored, decoded, like.run_bytes, like.footer_bytes * stored // like.stored)


def _runs(groups: Sequence[Group], row_multiple: int) -> list[list[Group]]:
    """Neighbouring row groups, joined until their rows are a multiple, or many times one.

    A damaged row group stays alone, so that it takes no other with it.
    """
    runs: list[list[Group]] = []
    run: list[Group] = []
    rows = 0
    for group in groups:
        if not group.consistent:
            runs += [run, [group]] if run else [[group]]
            run, rows = [], 0
        elif group.rows:
            run.append(group)
            rows += group.rows
            if rows % row_multiple == 0 or rows >= _ENOUGH_MULTIPLES * row_multiple:
                runs.append(run)
                run, rows = [], 0
    if run and runs and runs[-1][-1].consistent:
        runs[-1] += run
    elif run:
        runs.append(run)
    return runs


def _size(run: Sequence[Group]) -> int:
    return sum(group.size for group in run)
