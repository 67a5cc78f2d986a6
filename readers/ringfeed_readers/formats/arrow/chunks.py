"""Whole record batches, cut and joined into the chunks of a split that isn't divisible."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from ...errors import ReadError
from ...reader import Split
from ..common import chunk_rows, join


def resized(
    batches: Iterable[pa.RecordBatch], split: Split, multiple: int
) -> Iterator[pa.RecordBatch]:
    """The chunks of a split that isn't divisible. All but the last have a `multiple` of rows."""
    chunks = _by_size(batches, split)
    return chunks if multiple == 1 else _in_multiples(chunks, multiple)


def _in_multiples(chunks: Iterable[pa.RecordBatch], multiple: int) -> Iterator[pa.RecordBatch]:
    pending: list[pa.RecordBatch] = []
    held = 0
    try:
        for chunk in chunks:
            if pending and chunk.schema != pending[0].schema:
                yield from _joined(pending)
                pending, held = [], 0
            held += len(chunk)
            if held < multiple:
                pending.append(chunk)
                continue
            held %= multiple
            yield from _joined([*pending, chunk.slice(0, len(chunk) - held)])
            pending = [chunk.slice(len(chunk) - held)] if held else []
    except ReadError:
        yield from _joined(pending)
        raise
    yield from _joined(pending)


def _by_size(batches: Iterable[pa.RecordBatch], split: Split) -> Iterator[pa.RecordBatch]:
    """Small record batches joined and large ones sliced, to about `split.chunk_bytes`."""
    pending: list[pa.RecordBatch] = []
    held = 0
    try:
        for batch in filter(len, batches):
            size = _size(batch)
            if pending and (held + size > split.chunk_bytes or batch.schema != pending[0].schema):
                yield from _joined(pending)
                pending, held = [], 0
            if 2 * size > split.chunk_bytes or split.eager:
                yield from _joined(pending)
                pending, held, start = [], 0, 0
                for rows in chunk_rows(len(batch), size, split.chunk_bytes):
                    yield batch.slice(start, rows)
                    start += rows
            else:
                pending.append(batch)
                held += size
    except ReadError:
        yield from _joined(pending)  # the rows before the damage are still delivered
        raise
    yield from _joined(pending)


def _joined(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    try:
        return [join(batches)] if batches else []
    except pa.ArrowException:  # their dictionaries can't be merged under the index type
        return batches


def _size(batch: pa.RecordBatch) -> int:
    """A dictionary is shared by many record batches, and no slice makes it smaller."""
    columns = (c.indices if pa.types.is_dictionary(c.type) else c for c in batch.columns)
    return max(len(batch), sum(column.get_total_buffer_size() for column in columns))
