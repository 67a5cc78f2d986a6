"""The rules that ordered a state of format 1, which didn't save them. Nothing here may change."""

from collections.abc import Sequence
from typing import Protocol

from ringfeed_readers.reader import FramedReader, Reader, Splitting

from .rules import OrderSettings, Rules, SourceFacts, SourceRules

SPLITTING = Splitting(listed_files=128, run_bytes=16 << 20, runs=128, first_release=True)


class PlacedSource(SourceFacts, Protocol):
    @property
    def is_remote(self) -> bool: ...


def rules_of(sources: Sequence[PlacedSource], settings: OrderSettings) -> Rules:
    """For sources whose splits were listed by this module's `SPLITTING`."""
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


def _open_splits(source: PlacedSource) -> int:
    reader = source.reader
    if type(reader).max_open is not Reader.max_open:
        return reader.max_open()
    if isinstance(reader, FramedReader):
        is_plain = all(file.is_seekable for file in reader.source.files) and not source.is_remote
        return 128 if is_plain else 16
    each = reader.open_bytes(fetching=source.is_remote)
    return max(2, min(128, (128 << 20) // each), min(8, (1 << 30) // each))
