"""The step behind `Records.probe`: the size and duration of media, from their headers."""

from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import ReadError

from ..batch.audio import open_sound
from ..batch.columns import SchemaColumns
from ..batch.encoded import EncodedColumn, EncodedRows
from ..batch.pictures import WithPlugins, upright_shape
from ..batch.signatures import OF_IMAGES, OF_VIDEO, format_of
from ..batch.specs import Provenance
from ..batch.tracks import NoTrack, open_track
from ..batch.video import upright_frame
from ..order.rules import StepFacts
from ..runtime.blocks import rows_at
from ..source import Source, step_context
from .first_rows import first_rows
from .plan import AddStep
from .steps import merged

_TYPES = {"width": "int64", "height": "int64", "aspect": "float64", "seconds": "float64"}
_SAMPLE_CHUNKS = 4
_SAMPLE_ROWS = 16


@dataclass(frozen=True)
class Probe(WithPlugins):
    """Adds the columns that `added` names. One is null in a row that it doesn't apply to."""

    column: str
    root: str | None
    added: tuple[str, ...] = tuple(_TYPES)

    rowwise, random = True, False
    facts = StepFacts(keeps_rows=True)
    values = ()

    @property
    def name(self) -> str:
        return f"probe({self.column})"

    @property
    def contents(self) -> Any:
        return self.root

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        provenance, skipped = step_context.get()[:2] if len(batch) else (Provenance(), [])
        found, bad = self.measure(batch, provenance)
        if bad:
            skipped += bad.values()
            batch = rows_at(batch, np.delete(np.arange(len(batch)), list(bad)))
        columns = [_column([row.get(name) for row in found], _TYPES[name]) for name in self.added]
        return merged(batch, pa.RecordBatch.from_arrays(columns, self.added))

    def measure(
        self, batch: pa.RecordBatch, provenance: Provenance
    ) -> tuple[list[dict[str, float]], dict[int, ReadError]]:
        """What each sound row's header says, and the errors of the rows that are skipped."""
        columns = SchemaColumns(batch.schema, frozenset())
        column = EncodedColumn("probe", self.column, self.root, columns)
        rows = EncodedRows(column, column.prepare(batch, provenance))
        found, bad = [], dict[int, ReadError]()
        for row in range(len(rows)):
            with rows.blaming(row, bad), rows.open(row) as file:
                found.append(_header_of(file))
        return found, bad


@dataclass(frozen=True)
class AddProbe(AddStep):
    """Adds a `Probe` of the columns that apply to the first rows, or of all if those can't tell."""

    step: Probe

    def __call__(self, source: Source) -> Source:
        found: list[dict[str, float]] = []
        if source.traits.is_replayable:
            with closing(first_rows(source, _SAMPLE_ROWS)) as chunks:
                for batch, _ in islice(chunks, _SAMPLE_CHUNKS):
                    if batch is not None:
                        found += self.step.measure(batch, Provenance(skips=True))[0]
        added = tuple(name for name in _TYPES if not found or any(name in row for row in found))
        return AddStep(replace(self.step, added=added), self.hidden)(source)


def _header_of(file: BinaryIO) -> dict[str, float]:
    if (format := format_of(file)) in (*OF_IMAGES, None):
        return _of_shape(*upright_shape(file))
    if format in OF_VIDEO:
        with suppress(NoTrack), open_track(file, "video", f"probe of {format}") as track:
            seconds = (track.end() - track.start) / track.second
            return _of_shape(*upright_frame(track).shape[:2]) | {"seconds": seconds}
        file.seek(0)
    with open_sound(file, "probe") as sound:
        return {"seconds": sound.length / sound.rate}


def _of_shape(height: int, width: int) -> dict[str, float]:
    return {"width": width, "height": height, "aspect": width / height}


def _column(values: list[float | None], kind: str) -> pa.Array:
    """`pa.array` would make each worker import pandas."""
    numbers = np.array([value or 0 for value in values], kind)
    valid = np.packbits(np.array([value is not None for value in values], bool), bitorder="little")
    buffers = [pa.py_buffer(valid), pa.py_buffer(numbers)]
    return pa.Array.from_buffers(pa.type_for_alias(kind), len(values), buffers)
