"""`weights=` and `balance=`: a plan whose epochs are drawn from another's rows."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ringfeed_readers.memory import Indices, int64_array
from ringfeed_readers.scan import scan_source

from ..engine.counting import RowCounts
from ..order.cursors import SplitTable
from ..order.samplers import Balanced, Sampler, Weighted
from ..source import IndexedSource, Source
from .plan import Origin, Plan

_READ_BYTES = 32 << 20
_CACHE_IT = 'Put .cache("some/folder") after the last step.'


class _Drawn(Origin):
    def __init__(self, source: Source) -> None:
        self._source = source

    def sources(self) -> tuple[Source, ...]:
        return (self._source,)

    def recipe(self) -> Any:
        raise TypeError("Draws differ from epoch to epoch, so they can't be cached.")


def drawn(plan: Plan, weights: Any, balance: str | None) -> Plan:
    """The plan of as many rows as this one has, drawn with replacement by one of the arguments."""
    argument = "balance=" if weights is None else "weights="
    if weights is not None and balance is not None:
        raise ValueError("Give weights= or balance=, and not both.")
    if plan.mix:
        raise ValueError(f"A mix takes no {argument}, as mix() has the weights of its sources.")
    (source,) = plan.with_random_access().ready
    assert isinstance(source, IndexedSource)
    sampler: Sampler
    values: npt.NDArray[Any]
    if weights is None:
        values = _groups(_column(source, balance, argument))
        sizes = np.bincount(values)
        members = np.argsort(values, kind="stable")
        sampler = Balanced(source.sampler, members, np.cumsum(sizes) - sizes, sizes)
    else:
        if isinstance(weights, str):
            weights = _column(source, weights, argument)
        values = _shares(weights, len(source.sampler))
        sampler = Weighted(source.sampler, values)
    name = argument + hashlib.sha256(values.data).hexdigest()[:12]  # by which a state knows them
    source = replace(source.with_sampler(sampler), narrowed_by=(*source.narrowed_by, name))
    return replace(plan, origin=_Drawn(source), operations=(), parent=None, counts=RowCounts())


def _column(source: IndexedSource, name: Any, argument: str) -> pa.Array:
    """A column's value at each of the source's positions. The steps are not run."""
    scan = source.scan
    if not isinstance(name, str):
        raise TypeError(f"{argument} must be a column's name, not {name!r}.")
    if scan.format == "dataset":
        raise ValueError(
            "A Dataset has no columns. Pass weights= with a number for each sample. To balance "
            "its classes, that is 1 / np.bincount(labels)[labels]."
        )
    assert scan.schema is not None
    if not all(facts.keeps_rows for facts in source.step_facts):
        raise ValueError(
            f"{argument} reads {name!r} before the steps, which may change it or leave rows out. "
            f"{_CACHE_IT} Or move a map's work to transform=."
        )
    if name not in scan.schema.names:
        advice = f" If a step makes it: {_CACHE_IT}" if source.steps else ""
        raise ValueError(f"{argument} names {name!r}, which is not in {scan.schema.names}.{advice}")
    kind = scan.schema.field(name).type
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if not source.traits.views_runs:  # so that a folder's files aren't opened for their labels
        types = {key: value for key, value in scan.source.types.items() if key == name}
        narrowed = replace(scan.source, columns=(name,), types=types)
        scan = scan_source(scan.format, narrowed, scan.options)
    table = SplitTable(scan.splits(), _READ_BYTES)
    batches = (batch for number in range(len(table)) for batch in scan.read(table[number]))
    column = pa.chunked_array([batch[name].cast(kind) for batch in batches], kind)
    rows = source.sampler.rows_at(np.arange(len(source.sampler)), 0)
    return column.take(int64_array(rows)).combine_chunks()


def _groups(column: pa.Array) -> Indices:
    """Number a column's values as they first appear. A null is a value too."""
    if pa.types.is_nested(column.type):
        raise TypeError(f"balance= needs a column of single values, and not of {column.type}.")
    numbers: Indices = column.dictionary_encode("encode").indices.to_numpy().astype(np.int64)
    return numbers


def _shares(weights: Any, rows: int) -> npt.NDArray[np.float64]:
    """For each row, the share of all the weight that it and the rows before it have."""
    given = np.asarray(weights)
    if given.dtype.kind not in "biuf":
        raise TypeError("weights= must be numbers with no nulls, or name a column of them.")
    if given.shape != (rows,):
        raise ValueError(
            f"weights= has the shape {given.shape}, but there are {rows:,} rows before any step. "
            "Give one number for each."
        )
    if len(wrong := np.flatnonzero(~np.isfinite(given) | (given < 0))):
        raise ValueError(
            f"weights= has {given[wrong[0]]} for row {wrong[0]:,}. Each must be a finite number, "
            "and 0 or more."
        )
    if not given.any():
        raise ValueError("weights= has no number above 0, so no row can be drawn.")
    ends = np.cumsum(given.astype(np.float64) / given.max())
    shares: npt.NDArray[np.float64] = ends / ends[-1]
    return shares
