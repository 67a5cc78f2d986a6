"""JSON Lines: an object on each line, and a column for each key."""

import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ... import _json, _lines
from ...errors import ReadError, damaged
from ...framing.lines import LF, line_frames, without_bom
from ...framing.located import LocatingReader, line_starts
from ...indexed import Indices
from ...reader import Frame, Source, Split
from ..common import DecoderCache, refused_rows
from .errors import Fault, bad_cast, bad_line, bad_value, locate
from .plan import Plan
from .types import infer_field


class JsonlFormat(LocatingReader):
    r"""A row for each line that isn't blank, with the values that Python's `json` gives.

    >>> from ringfeed_readers import File
    >>> text = b'{"x": 1, "tags": ["a"]}\n\n{"x": 2.5}\n'
    >>> frame = Frame(File("a.jsonl", len(text)), 0, np.frombuffer(text, np.uint8))
    >>> reader = JsonlFormat(Source(()))
    >>> reader.decode(frame, reader.infer([frame])).to_pydict()
    {'x': [1.0, 2.5], 'tags': [['a'], None]}
    """

    suffixes = (".jsonl", ".ndjson", ".json")

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        # A field's metadata says whether it holds JSON text.
        self._plans: DecoderCache[Plan] = DecoderCache(check_metadata=True)

    def splits(self) -> list[Split]:
        return [Split.whole(file, divisible=True) for file in self.source.files]

    def frames(self, split: Split) -> Iterator[Frame]:
        return line_frames(split, LF, self.source.max_record_bytes)

    def infer(self, frames: Iterable[Frame]) -> pa.Schema:
        source = self.source
        survey = _json.Survey(source.columns)
        path = ""
        for frame in map(without_bom, frames):
            path = frame.file.path
            for fault in map(Fault._make, survey.add(frame.data, source.skip_errors)):
                self._refuse(frame, fault, bad_line(frame, fault))
        seen, _, members = survey.shape()
        if seen & _json.Seen.UNWIELDY:
            cause = f"the rows have over {_json.MAX_COLUMNS:,} different keys, which is the limit"
            raise ReadError(path, cause, remedy="Pass columns=.")
        fields = {name: infer_field(name, shape) for name, shape in members.items()}
        # A declared key may be too rare for the sample to hold it.
        fields |= {name: pa.field(name, type) for name, type in source.types.items()}
        Plan(pa.schema(source.types), source.types, False)  # refuses types that JSON can't fill
        return pa.schema(fields.values())

    def starts(self, frame: Frame) -> Indices:
        first = without_bom(frame).offset - frame.offset
        return line_starts(frame.data, LF, first, with_empty=False)

    def decode(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        frame, plan = without_bom(frame), self._plan_for(schema)
        try:
            batch, faults, unknown, starts = plan.native.decode(
                frame.data, self.source.skip_errors, plan.import_batch
            )
        except _json.TooLarge:
            cause = "these lines are too long, or have too many absent values, for one batch"
            raise ReadError(frame.file.path, cause, frame.offset, remedy="Pass columns=.") from None
        if plan.casts:  # first, because its rows lie before a fault that stopped the parser
            batch = self._cast(batch, plan, frame, np.frombuffer(starts, np.uint32))
        for fault in map(Fault._make, faults):
            if fault.node < 0:
                self._refuse(frame, fault, bad_line(frame, fault))
            else:
                place = plan.places[fault.node]
                self._refuse(frame, fault, bad_value(frame, fault, place, schema[place.path[0]]))
        for node, key in unknown:
            name = f"{plan.places[node].name}.{key}" if node else key
            warnings.warn(  # the text names no file, so that it can be shown once
                f"Key {name!r} is left out: the schema was settled without it. "
                "Name it in schema= to read it.",
                stacklevel=1,
            )
        return batch

    def _plan_for(self, schema: pa.Schema) -> Plan:
        selective = self.source.columns is not None
        return self._plans.get(schema, lambda: Plan(schema, self.source.types, selective))

    def _refuse(self, frame: Frame, fault: Fault, words: tuple[str, str]) -> None:
        if not self.source.skip_errors:  # then the parser stopped at this line
            raise locate(frame, fault, words, recount=True)
        damaged(locate(frame, fault, words, recount=False))

    def _cast(self, batch: pa.RecordBatch, plan: Plan, frame: Frame, starts: Any) -> pa.RecordBatch:
        """The batch in the declared types that JSON lacks, less the rows that can't take them."""
        try:
            return _in_schema(batch, plan)
        except pa.ArrowInvalid:
            refused: dict[int, int] = {}
            for index, type in plan.casts.items():
                for row in refused_rows(batch.column(index), partial(_casts_to, type)):
                    refused.setdefault(row, index)
                    if not self.source.skip_errors:
                        break
        for row, index in sorted(refused.items()):
            at = int(starts[row])
            fault = Fault(_json.Cause.MISFIT, _lines.count(frame.data[:at], LF), at, at, at, -1)
            self._refuse(frame, fault, bad_cast(plan.schema[index], batch[index][row : row + 1]))
        return _in_schema(batch.take(np.delete(np.arange(len(batch)), list(refused))), plan)


def _in_schema(batch: pa.RecordBatch, plan: Plan) -> pa.RecordBatch:
    columns = batch.columns
    for index, type in plan.casts.items():
        columns[index] = columns[index].cast(type)
    fields = [field.with_type(c.type) for field, c in zip(plan.parsed, columns, strict=True)]
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))


def _casts_to(type: pa.DataType, array: pa.Array) -> bool:
    try:
        pa.concat_arrays([array]).cast(type)  # a copy, or a slice's cast could see its neighbours
    except pa.ArrowInvalid:
        return False
    return True
