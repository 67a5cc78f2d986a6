"""All that the loader needs to resume a state of format 1. Nothing here may change.

Such a state saved neither its rules nor its windows' digests, so this module works them out again.
Readers learn of it through `Splitting.first_release`. New code can skip this file.
"""

from collections.abc import Sequence

from ringfeed_readers.reader import Splitting

from .cursors import Cursor, Position
from .rules import OrderSettings, Rules, SourceFacts, SourceRules, digest

SPLITTING = Splitting(listed_files=128, run_bytes=16 << 20, runs=128, first_release=True)


def rules_of(sources: Sequence[SourceFacts], settings: OrderSettings) -> Rules:
    """The rules of a format 1 run, for sources whose splits were listed by `SPLITTING`."""
    made = []
    for number, (source, weight) in enumerate(zip(sources, settings.weights, strict=True)):
        window_bytes = 0
        if settings.shuffle:
            window_bytes = max(1, settings.buffer_bytes * weight // sum(settings.weights))
        chunk_bytes = _chunk_bytes(source, window_bytes)
        made.append(
            SourceRules(
                number=number,
                splitting=SPLITTING,
                chunk_bytes=chunk_bytes,
                window_bytes=window_bytes,
                shuffles_splits=settings.shuffle,
                open_splits=_open_splits(source) if settings.shuffle else 1,
                small_split_bytes=max(8 * chunk_bytes, 64 << 10),
                eager_alone=source.rowwise and not settings.shuffle,
            )
        )
    return Rules(
        settings,
        tuple(made),
        window_splits=2048,
        padding_divisor=8,
        slack_divisor=400,
        weighed_splits=1 << 21,
    )


def _chunk_bytes(source: SourceFacts, window_bytes: int) -> int:
    size = min(2 << 20, source.size // 256)
    if window_bytes and source.rowwise:
        size = min(size, window_bytes // 128)
    if not window_bytes and not source.step_facts and all(s.mapped for s in source.splits):
        size = max(size, min(32 << 20, source.size // 16))
    packed = (min(128 * step.packed_row_bytes, 32 << 20) for step in source.step_facts)
    return max(size, 1 << 10, *packed)


def _open_splits(source: SourceFacts) -> int:
    traits = source.traits
    if traits.max_open is not None:
        return traits.max_open
    if traits.is_framed:
        return 128 if traits.is_seekable and not traits.is_remote else 16
    each = source.open_bytes(fetching=traits.is_remote)
    return max(2, min(128, (128 << 20) // each), min(8, (1 << 30) // each))


def upgraded(position: Position, *, eager: bool, resized: bool) -> Position:
    """Fill in what format 1 left out of a position: how its chunks ended, and its digests.

    After a resize the windows are only parts of themselves, so they get no digest.
    """
    cursors = tuple(cursor._replace(eager=eager) for cursor in position.cursors)
    windows = []
    for window in position.windows:
        known = "" if resized else _window_digest(window.stop, cursors[0] if cursors else None)
        windows.append(window._replace(cursor=window.cursor._replace(eager=eager), digest=known))
    return position._replace(windows=tuple(windows), cursors=cursors)


def describes_window(saved: str, rows: int, after: Cursor) -> bool:
    """Whether a digest that `upgraded` made fits a window that has been rebuilt."""
    return saved in ("", _window_digest(rows, None), _window_digest(rows, after))


def _window_digest(rows: int, after: Cursor | None) -> str:
    """Format 1 tells only a window's rows and, unless it is the last, the cursor after it."""
    return f"{rows}/{digest(after.key)}" if after else f"{rows}/"
