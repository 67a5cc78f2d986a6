"""Telling by arithmetic that a shuffle will be poor, and what would mend it."""

from collections.abc import Sequence

from ringfeed_readers.memory import ceil_div
from ringfeed_readers.reader import Split

from .rules import SourceRules

_LARGE_DATA = 64 << 20
_FEW_PLACES = 8
_HIGH_CORRELATION = 0.5
_SPLITS_PER_SLOT = 4  # which bring the correlation to about a quarter


def poor_shuffle(
    splits: Sequence[Split], rules: SourceRules, ranks: int, window_chunks: int, window_weight: int
) -> str | None:
    """A warning, judged from a window that is full. None if the shuffle is good enough."""
    total, window = sum(split.size for split in splits), window_chunks * rules.chunk_bytes
    long = [split for split in splits if not split.divisible and split.size > 2 * rules.chunk_bytes]
    if total <= _LARGE_DATA or not long:
        return None
    windows, own = total / ranks / window, max(1, len(long) / ranks)
    if _correlation(long, total, rules.open_splits / own, windows) > _HIGH_CORRELATION:
        finding = (
            "Every epoch reads its files from start to end side by side, so rows that are early in "
            "a file come early in the epoch."
        )
    elif (places := _places(splits, total, rules, ranks, window)) < _FEW_PLACES and windows > 2:
        finding = f"A shuffle window draws from only {places} place(s) in the data."
    else:
        return None
    mebibytes = ceil_div(int(windows * window_weight), 1 << 20)
    count = _SPLITS_PER_SLOT * max(rules.open_splits, _FEW_PLACES) * ranks
    count = max(count, ceil_div(_FEW_PLACES * total, window))
    return (
        f"{finding} Files of this kind can be read only from their start. That is harmless if "
        "their rows are in random order already. Otherwise add .cache(folder) and pass "
        'shuffle="global", or write the data as uncompressed Arrow or JSON Lines, or as '
        f"{count:,} or more files or Parquet row groups, or raise "
        f"shuffle_buffer_bytes until this source has {mebibytes:,} MiB of it."
    )


def _correlation(long: Sequence[Split], total: int, open_share: float, windows: float) -> float:
    """About that of a row's step in the epoch with its place in its file."""
    by_file: dict[str, list[int]] = {}
    for split in long:
        by_file.setdefault(split.file.path, []).append(split.size)
    # A split that is a tenth of its file spreads its rows over a tenth of the file's places.
    walked = sum(sum(size**2 for size in sizes) / sum(sizes) for sizes in by_file.values()) / total
    lifetime = min(1, open_share)  # of a split, as a part of the epoch
    return walked * lifetime * max(0, 1 - 1 / (windows * lifetime) ** 2)


def _places(
    splits: Sequence[Split], total: int, rules: SourceRules, ranks: int, window: int
) -> int:
    """The splits that are open, and those that are opened while a window fills."""
    opened = window * len(splits) // total
    return min(ceil_div(len(splits), ranks), rules.open_splits + opened)
