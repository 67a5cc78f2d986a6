"""Making `shuffle=True` mix: a source whose windows would replay its files' order is indexed.

Whether it is depends on the data and the settings, and not on the ranks or on where the files are.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ringfeed_readers.errors import Doubt, skipping
from ringfeed_readers.indexing import Indexer, unpacked_size
from ringfeed_readers.io.spool import NoRoom
from ringfeed_readers.reader import REMOTE_THREADS, Frame, Split

from ..order.rules import OrderSettings, Rules, SourceRules, make_rules, mixes_poorly
from ..report import size_text
from ..report.progress import progress_bar
from ..runtime.functions import generators_kept
from ..source import Source
from ..workers.processes import all_workers

# These bounds are in stored bytes.
_INDEXED_BYTES = 32 << 30
_UNPACKED_BYTES = 8 << 30
_INDEXED_SHARDS_BYTES = 8 << 30  # for hundreds of shards, which mix fairly well as they are
_MANY_SPLITS = 64  # so many are never unpacked, and never refused
_HUNDREDS = 200
_MOST_CHUNKS = 1 << 17  # as every worker holds the index
_SAMPLE_BYTES = 64 << 10


def sources_and_rules(
    sources: Sequence[Source], settings: OrderSettings, *, may_index: bool
) -> tuple[tuple[Source, ...], Rules]:
    """The sources as a new run reads them, and its rules. Indexing takes a pass over the files."""
    if not settings.reorders:
        sources = [source.for_batches_in_order(settings.batch_size) for source in sources]
    rules, made, has_indexed = make_rules(sources, settings), [], False
    for source, own in zip(sources, rules.sources, strict=True):
        if own.shuffles_splits and mixes_poorly(source.splits, own, math.inf):
            known, expansion = source.scan.indexed, _expansion(source)
            source = replace(source, scan=replace(source.scan, expansion=expansion))
            if may_index and mixes_poorly(source.splits, own, expansion):
                source, has_indexed = _indexed(source, own, known, len(sources)), True
        made.append(source)
    return tuple(made), make_rules(made, settings) if has_indexed else rules


def _expansion(source: Source) -> float:
    """About the bytes that a window holds for each byte of a split's size, by the largest split."""
    split = max((own for own in source.splits if not own.divisible), key=lambda own: own.size)
    expansion = math.prod(facts.growth or 1 for facts in source.step_facts)
    if not source.traits.is_framed:
        return max(1, expansion)
    scan = replace(source.scan, choice=None)
    try:
        with skipping(True):  # damage is met again when its turn comes
            if split.file.compression:
                expansion *= max(1, unpacked_size(split.file) / split.size)
            frame = next(scan.chunks(replace(split, chunk_bytes=_SAMPLE_BYTES)), None)
            if isinstance(frame, Frame) and len(frame.data):
                expansion *= max(1, scan.decode(frame, split).nbytes / len(frame.data))
    except Doubt:
        pass
    return max(1, expansion)


def _indexed(
    source: Source, rules: SourceRules, known: dict[int, list[Split]], sources: int
) -> Source:
    """Index a source. One of many shards stays as it is if that would take too long."""
    chunk_bytes = rules.chunk_bytes
    if source.rowwise:  # what a map makes depends on its chunks, so those stay as they are
        chunk_bytes = max(chunk_bytes, source.size // _MOST_CHUNKS)
    scan = source.scan.with_splitting(replace(rules.splitting, indexed_bytes=chunk_bytes))
    if chunk_bytes in known:
        return replace(source, scan=scan, splits=known[chunk_bytes])
    indexer = Indexer(scan.reader, scan.chunks, source.splits, chunk_bytes)
    long = list(indexer.long.values())
    stored, copied = _stored_bytes(long), _stored_bytes(list(filter(indexer.must_copy, long)))
    are_few = 0 < len(long) < _MANY_SPLITS
    if not are_few:
        most = _INDEXED_BYTES if len(long) < _HUNDREDS else _INDEXED_SHARDS_BYTES
        if copied or not 0 < stored <= most // sources:
            return source
    elif copied > _UNPACKED_BYTES:
        raise _refusal(source, long, f"{size_text(copied)} is too much to unpack first")
    elif stored > _INDEXED_BYTES:
        raise _refusal(source, long, f"{size_text(stored)} is too much to index first")
    threads = max(all_workers(), REMOTE_THREADS if source.traits.is_remote else 1)
    total = sum(split.size for split in long)
    with progress_bar("Unpacking" if copied else "Indexing") as show, generators_kept():
        try:
            known[chunk_bytes] = indexer.run(
                threads, lambda done: show(min(done / total, 0.99), size_text(done)), are_few
            )
        except NoRoom as error:
            if not are_few:
                return source
            reason = f"{error.file} has no room to unpack them (TMPDIR chooses that folder)"
            raise _refusal(source, long, reason) from None
    return replace(source, scan=scan, splits=known[chunk_bytes])


def _stored_bytes(splits: Sequence[Split]) -> int:
    """Their files' bytes, or the splits' own if they are only some of the columns or rows."""
    files = {split.file.path: split.file.size or 0 for split in splits}
    return min(sum(files.values()), sum(split.size for split in splits))


def _refusal(source: Source, long: Sequence[Split], reason: str) -> Doubt:
    return Doubt(
        source.describe_all(),
        f"shuffle=True would deliver the rows nearly in file order, as they are in {len(long)} "
        f"file(s) or row group(s) that can be read only from the start, and {reason}",
        remedy=(
            'For a shuffle that mixes, add .cache("some/folder"). If the rows are in random order '
            'already, or to resume a run that was shuffled that way, pass shuffle="window".'
        ),
    )
