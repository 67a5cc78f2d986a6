"""Reading what is shown of some records."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import closing

import pyarrow as pa

from ringfeed_readers.errors import printable
from ringfeed_readers.folder import count_files, is_size_estimated

from ..engine.chunks import chunks_in_order
from ..order.interleave import apportion
from ..report.cells import counted, cut, size_text
from ..report.preview import Preview
from ..source import Source
from .plan import Plan

_SEARCH_SECONDS = 1.0  # for rows, as a filter may let few through
_NAME_WIDTH = 60


def preview_of(plan: Plan, rows: int = 5, *, use_pipes: bool = False) -> Preview:
    """It reads in this process. An error from the data or a user's function is only kept."""
    if folder := plan.origin.unbuilt_cache():
        return Preview(printable(f"a cache in {folder}, which is built at its first use"), [])
    try:
        sources, weights = plan.sources, plan.weights
    except Exception as error:  # a take has read some rows
        return Preview("rows that can't be found", [], error=error)
    if not plan.mix:
        (source,) = sources
        total = plan.total
        length = "" if total is None else f", {counted(total, 'row')}"
        preview = Preview(_title(source) + length, _details(source), total)
    else:
        details = [
            f"{weight / sum(weights):.0%} {_title(source)}: {'; '.join(_details(source))}"
            for source, weight in zip(sources, weights, strict=True)
        ]
        preview = Preview(f"an endless mix of {counted(len(sources), 'source')}", details)
    try:
        preview.schema = plan.delivered_schema
        if plan.has_pipe and not use_pipes:
            preview.notes.append("No rows are shown, as reading a pipe would use them up.")
        else:
            for source, share in zip(plan.ready, apportion(rows, weights), strict=True):
                _add_rows(preview, source, share)
    except Exception as error:
        preview.error = error
    return preview


def _add_rows(preview: Preview, source: Source, wanted: int) -> None:
    if not wanted:
        return
    deadline, skipped = time.monotonic() + _SEARCH_SECONDS, False
    with closing(chunks_in_order(source)) as chunks:
        for batches, errors in chunks:
            if errors and not skipped:
                skipped = True
                preview.notes.append(f"Skipped {errors[0]}")
            for batch in batches:
                if source.scan.schema is None:
                    preview.schema = batch.schema
                preview.rows += _rows(batch[:wanted])
                wanted -= min(wanted, len(batch))
            if not wanted:
                return
            if source.steps and time.monotonic() > deadline:
                preview.notes.append("No more rows came within a second. head() searches on.")
                return
    if not preview.rows:
        preview.notes.append("There are no rows.")


def _rows(batch: pa.RecordBatch) -> Iterator[list[pa.Scalar]]:
    columns = batch.columns
    return ([column[row] for column in columns] for row in range(len(batch)))


def _title(source: Source) -> str:
    files = source.files
    sizes = [file.size for file in files if file.size is not None]
    codecs = sorted({file.compression for file in files if file.compression})
    facts = [source.scan.format + (f" ({', '.join(codecs)})" if codecs else "")]
    pipes = len(files) - len(sizes)
    if source.scan.format == "table":
        facts.append(size_text(sum(sizes)))
    elif sizes:
        about = "about " if is_size_estimated(files) else ""
        facts += [counted(count_files(files) - pipes, "file"), about + size_text(sum(sizes))]
    if pipes:
        facts.append(counted(pipes, "pipe"))
    return printable(", ".join(facts))


def _details(source: Source) -> list[str]:
    files = source.files
    many = len(files) > 3
    names = _short_names(file.path for file in ((files[0], files[-1]) if many else files))
    steps = [cut(printable(" ".join(name.split())), _NAME_WIDTH) for name in source.step_names]
    details = [(" … " if many else ", ").join(names)]
    if steps:
        details.append(f"then {' → '.join(steps)}")
    return details


def _short_names(paths: Iterable[str]) -> list[str]:
    """Without the folders that they share."""
    paths = list(paths)
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071  (they may be URIs)
    return [cut(printable(path[start:]), _NAME_WIDTH) for path in paths]
