"""RecordIO files: their records as bytes, as MXNet's image records, or as SageMaker's tensors."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ... import _recordio
from ...errors import ReadError
from ...framing.bookmarks import Place, ResumableReader, marked_frames
from ...framing.frames import LostFraming, too_long
from ...framing.located import LocatingReader
from ...framing.record_reader import RecordReader
from ...indexed import Indices
from ...memory import Bytes
from ...reader import MAX_RECORD_BYTES, Bookmark, Frame, Source, Split
from ..common import DecoderCache
from .sagemaker import Decoder, infer_schema
from .table import TYPES, Column, Kind, fault_error, shape_and_value, to_batch

_DIALECTS = (None, "dmlc", "sagemaker")  # in the order of Dialect, in recordio.h
_DIALECT_OF_PAYLOAD = {"bytes": None, "mxnet": "dmlc", "sagemaker": "sagemaker"}
_BAD_MAGIC, _BAD_FLAG, _TOO_LONG = 1, 2, 3
_MIN_EXPANDED_CELLS = 1 << 16
_MXNET = pa.schema(
    {
        "label": pa.large_list(pa.float32()),
        "id": pa.uint64(),
        "id2": pa.uint64(),
        "image": pa.large_binary(),
    }
)


def cut_rows(limit: int, group: int, data: Bytes, target: int, final: bool) -> int:
    """With a limit on a row's size, and the number of records in a row, a `frames.Cut`."""
    end, stop = _recordio.cut(data, target, min(limit, 2**63), group)
    if stop == _TOO_LONG:
        raise too_long(end, limit)
    if stop == _BAD_MAGIC:
        remedy = "The file is damaged or isn't RecordIO: check format= and compression=."
        raise LostFraming(end, "a record doesn't start with RecordIO's magic number", remedy)
    if stop == _BAD_FLAG:
        cause = "a record's parts are not marked first, middle and last, in that order"
        raise LostFraming(end, cause, "The file is damaged: copy it again.")
    if final and group > 1 and not end:
        cause = f"the data ends inside a row of {group} records"
        raise LostFraming(0, cause, "Check attribute_names= against the job's AttributeNames.")
    return end


class RecordIOReader(RecordReader):
    """The records of a RecordIO file or FIFO, with their parts joined and otherwise untouched.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "a.rec")
    ...     _ = path.write_bytes(bytes.fromhex("0a23d7ce 03000000") + b"one ")
    ...     with RecordIOReader(path) as reader:
    ...         reader.read_record(), reader.read_record()
    (b'one', None)

    `dialect` is "dmlc" or "sagemaker". Without it, a record of several parts that either could
    have written is an error. The first read opens the file, and waits up to
    `file_creation_timeout` seconds for it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        dialect: str | None = None,
        file_creation_timeout: float = 120,
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> None:
        super().__init__(
            path, file_creation_timeout=file_creation_timeout, max_record_bytes=max_record_bytes
        )
        self._dialect = _dialect_number(dialect)

    def _cut(self, data: Bytes, target: int, final: bool) -> int:
        return cut_rows(self.max_record_bytes, 1, data, target, final)

    def _unpack(self, frame: Frame) -> list[bytes | ReadError]:
        found = _recordio.records(frame.data, self._dialect)
        return [item if isinstance(item, bytes) else fault_error(frame, item) for item in found]


class RecordIOFormat(ResumableReader, LocatingReader):
    """The `recordio` format. `payload` is "bytes", "mxnet" or "sagemaker".

    >>> RecordIOFormat(Source(()), payload="mxnet").schema().names
    ['label', 'id', 'id2', 'image']

    `sparse=True` keeps SageMaker's sparse features as values, keys and shape. `attribute_names`
    makes a row of each run of that many records, as an augmented manifest needs.
    """

    suffixes = (".rec", ".recordio", ".pbr")

    def __init__(
        self,
        source: Source,
        *,
        payload: str = "bytes",
        dialect: str | None = None,
        sparse: bool = False,
        attribute_names: Sequence[str] | None = None,
    ) -> None:
        super().__init__(source)
        if payload not in _DIALECT_OF_PAYLOAD:
            known = ", ".join(map(repr, _DIALECT_OF_PAYLOAD))
            raise ValueError(f"Unknown payload {payload!r}. Known: {known}.")
        if sparse and payload != "sagemaker":
            raise ValueError(f"sparse=True needs payload='sagemaker', not {payload!r}.")
        if attribute_names is not None and payload != "bytes":
            raise ValueError(f"attribute_names needs payload='bytes', not {payload!r}.")
        self.payload, self.sparse = payload, bool(sparse)
        self._dialect = _dialect_number(dialect or _DIALECT_OF_PAYLOAD[payload])
        self._records = _record_columns(attribute_names, source)
        self._decoders: DecoderCache[Decoder] = DecoderCache()

    def frames(self, split: Split) -> Iterator[Frame]:
        return self.chunks_after(split, None, ())

    def chunks_after(
        self, split: Split, schema: pa.Schema | None, bookmark: Bookmark
    ) -> Iterator[Frame]:
        if self.payload == "sagemaker":
            return self._divided_frames(split, bookmark)
        return self._whole_frames(split, bookmark)

    def infer(self, frames: Iterable[Frame]) -> pa.Schema:
        if self.payload == "sagemaker":
            return infer_schema(frames, self.source, self._dialect, self.sparse)
        if self.payload == "mxnet":
            return _MXNET
        return pa.schema({column.name: TYPES[column.kind] for column in self._records})

    def starts(self, frame: Frame) -> Indices:
        return np.frombuffer(_recordio.starts(frame.data, len(self._records)), np.int64)

    def decode(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        if self.payload == "bytes":
            is_text = [column.kind == Kind.TEXT for column in self._records]
            table = _recordio.decode_bytes(frame.data, self._dialect, is_text)
            return to_batch(frame, table, self._records)
        if self.payload == "mxnet":
            return self._decode_mxnet(frame, schema)
        decoder = self._decoders.get(
            schema, lambda: Decoder(schema, self.source, self._dialect, self.sparse)
        )
        return decoder.decode(frame)

    def _whole_frames(self, split: Split, after: Bookmark) -> Generator[Frame, None, None]:
        limit = self.source.max_record_bytes
        return marked_frames(split, partial(cut_rows, limit, len(self._records)), limit, after)

    def _divided_frames(self, split: Split, bookmark: Bookmark) -> Iterator[Frame]:
        """Parts of frames. A part's bookmark ends with the bytes that its frame has left."""
        # A few stored bytes can expand to a wide row, so a chunk is bounded by that size too.
        cells = max(split.chunk_bytes, _MIN_EXPANDED_CELLS)
        place, left = bookmark[:-1], bookmark[-1] if bookmark else 0
        if left:
            with closing(self._whole_frames(replace(split, chunk_bytes=left), place)) as frames:
                rest = next(frames)
            place, parts = rest.bookmark, self._parts(cells, rest)
            del rest
            yield from parts
        with closing(self._whole_frames(split, place)) as frames:
            for parts in map(partial(self._parts, cells), frames):
                yield from parts

    def _parts(self, cells: int, frame: Frame) -> Iterator[Frame]:
        """Each is let go of as it is given, so a reader that has given all pins no frame."""
        ends = _recordio.divide(frame.data, self._dialect, self.sparse, cells)
        parts: deque[Frame] = deque()
        for start, stop in pairwise([0, *ends]):
            offset, data = frame.offset + start, frame.data[start:stop]
            left = len(frame.data) - stop
            bookmark = (*Place.after(offset, data), left) if frame.bookmark else ()
            parts.append(Frame(frame.file, offset, data, bookmark=bookmark))
        return (parts.popleft() for _ in ends)

    def _decode_mxnet(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        names = schema.names
        shape = None
        if "label" in names:
            shape, _ = shape_and_value(schema.field("label").type)
        label = Column("label", Kind.FLOAT32, shape)
        table = _recordio.decode_mxnet(frame.data, self._dialect, label.count, "image" in names)
        rest = Column("id", Kind.UINT64), Column("id2", Kind.UINT64), Column("image", Kind.BYTES)
        return to_batch(frame, table, [label, *rest])


def _dialect_number(dialect: str | None) -> int:
    if dialect not in _DIALECTS:
        raise ValueError(f"Unknown dialect {dialect!r}. Known: 'dmlc', 'sagemaker'.")
    return _DIALECTS.index(dialect)


def _record_columns(names: Sequence[str] | None, source: Source) -> list[Column]:
    """A column for each record of a row. An attribute named `-ref` is an object's bytes."""
    if names is None:
        return [Column("record", Kind.BYTES)]
    if isinstance(names, str) or not names or len(set(names)) < len(names):
        raise ValueError(f"attribute_names must be a list of distinct names, not {names!r}.")

    def is_text(name: str) -> bool:
        unread = source.columns is not None and name not in source.columns
        binary = source.types.get(name) in (pa.binary(), pa.large_binary())
        return not (name.endswith("-ref") or unread or binary)

    return [Column(name, Kind.TEXT if is_text(name) else Kind.BYTES) for name in names]
