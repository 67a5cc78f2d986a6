"""TFRecord files: their records as bytes, or decoded as Examples or SequenceExamples."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from ... import _tfrecord
from ...errors import ReadError, damaged
from ...framing.bookmarks import ResumableReader, marked_frames
from ...framing.frames import LostFraming, too_long
from ...framing.located import LocatingReader
from ...framing.record_reader import RecordReader
from ...indexed import Indices
from ...memory import Bytes, allocate
from ...reader import Bookmark, Frame, Source, Split
from ..common import DecoderCache
from .errors import bad_crc
from .example import Decoder, infer_schema

_PAYLOADS = ("example", "sequence_example", "bytes")
_RECORDS = pa.schema({"record": pa.large_binary()})


def cut_records(limit: int, data: Bytes, target: int, final: bool) -> int:
    """With a limit on a payload's size, a `frames.Cut`. It checks each header's CRC."""
    end, bad_header, over_limit = _tfrecord.cut(data, target, min(limit, 2**63))
    if bad_header:
        remedy = "The file is damaged or isn't a TFRecord: check format= and compression=."
        raise LostFraming(end, "a record's length doesn't match its CRC", remedy)
    if over_limit:
        raise too_long(end, limit)
    return end


class TFRecordReader(RecordReader):
    """The records of a TFRecord file or FIFO, untouched, with both CRCs checked.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "a.tfrecord")
    ...     _ = path.write_bytes(bytes(8) + bytes.fromhex("29039807 d8ea82a2"))
    ...     with TFRecordReader(path) as reader:
    ...         reader.read_record(), reader.read_record()
    (b'', None)

    The first read opens the file, and waits up to `file_creation_timeout` seconds for it.
    """

    def _cut(self, data: Bytes, target: int, final: bool) -> int:
        return cut_records(self.max_record_bytes, data, target, final)

    def _unpack(self, frame: Frame) -> list[bytes | ReadError]:
        found = _tfrecord.records(frame.data)
        return [item if isinstance(item, bytes) else bad_crc(frame, item) for item in found]


class TFRecordFormat(ResumableReader, LocatingReader):
    """The `tfrecord` format. `payload` is "example", "sequence_example" or "bytes".

    >>> TFRecordFormat(Source(()), payload="bytes").schema()
    record: large_binary
    """

    suffixes = (".tfrecord", ".tfrecords", ".tfrec")

    def __init__(self, source: Source, *, payload: str = "example") -> None:
        super().__init__(source)
        if payload not in _PAYLOADS:
            known = ", ".join(map(repr, _PAYLOADS))
            raise ValueError(f"Unknown payload {payload!r}. Known: {known}.")
        self.payload = payload
        self._decoders: DecoderCache[Decoder] = DecoderCache()

    def frames(self, split: Split) -> Iterator[Frame]:
        return self.chunks_after(split, None, ())

    def chunks_after(
        self, split: Split, schema: pa.Schema | None, bookmark: Bookmark
    ) -> Iterator[Frame]:
        limit = self.source.max_record_bytes
        return marked_frames(split, partial(cut_records, limit), limit, bookmark)

    def infer(self, frames: Iterable[Frame]) -> pa.Schema:
        if self.payload == "bytes":
            return _RECORDS
        return infer_schema(frames, self.source, self.payload == "sequence_example")

    def starts(self, frame: Frame) -> Indices:
        return np.frombuffer(_tfrecord.starts(frame.data), np.int64)

    def decode(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        if self.payload == "bytes":
            return _payloads(frame)
        sequences = self.payload == "sequence_example"
        warn = self.source.columns is None
        decoder = self._decoders.get(schema, lambda: Decoder(schema, sequences, warn=warn))
        return decoder.decode(frame)


def _payloads(frame: Frame) -> pa.RecordBatch:
    offsets = allocate(8 * (_tfrecord.count(frame.data) + 1)).view(np.int64)
    values = allocate(len(frame.data))
    rows, bad = _tfrecord.copy_payloads(frame.data, offsets, values)
    for offset in bad:
        damaged(bad_crc(frame, offset))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values[: offsets[rows]])]
    column = pa.Array.from_buffers(pa.large_binary(), rows, buffers)
    return pa.RecordBatch.from_arrays([column], schema=_RECORDS)
