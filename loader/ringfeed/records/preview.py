"""Reading what is shown of some records."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

import pyarrow as pa

from ringfeed_readers.errors import printable
from ringfeed_readers.folder import count_files, is_size_estimated
from ringfeed_readers.reader import SAMPLE_FILES

from ..display.cells import counted, cut, size_text
from ..display.preview import Preview
from ..job import Feed
from ..order.cursors import apportion
from ..tasks.sequential import chunks_in_order
from .plan import Plan

_SEARCH_SECONDS = 1.0  # for rows, as a filter may let few through
_COUNTED_SPLITS = 4096
_NAME_WIDTH = 60


def preview_of(plan: Plan, rows: int = 5, *, use_pipes: bool = False) -> Preview:
    """It reads in this process. An error from the data or a user's function is only kept."""
    feeds, weights = plan.feeds, plan.weights
    if not plan.mix:
        (feed,) = feeds
        total = _listed_rows(feed) if plan.counts.total is None else plan.counts.total
        length = "" if total is None else f", {counted(total, 'row')}"
        preview = Preview(_source(feed) + length, _details(feed), total)
    else:
        details = [
            f"{weight / sum(weights):.0%} {_source(feed)}: {'; '.join(_details(feed))}"
            for feed, weight in zip(feeds, weights, strict=True)
        ]
        preview = Preview(f"an endless mix of {counted(len(feeds), 'source')}", details)
    try:
        preview.schema = plan.delivered_schema
        if plan.has_pipe and not use_pipes:
            preview.notes.append("No rows are shown, as reading a pipe would use them up.")
        else:
            for feed, share in zip(plan.ready, apportion(rows, weights), strict=True):
                _add_rows(preview, feed, share)
    except Exception as error:
        preview.error = error
    return preview


def _add_rows(preview: Preview, feed: Feed, wanted: int) -> None:
    if not wanted:
        return
    deadline, skipped = time.monotonic() + _SEARCH_SECONDS, False
    with closing(chunks_in_order(feed)) as chunks:
        for batches, errors in chunks:
            if errors and not skipped:
                skipped = True
                preview.notes.append(f"Skipped {errors[0]}")
            for batch in batches:
                if feed.scan.schema is None:
                    preview.schema = batch.schema
                preview.rows += _rows(batch[:wanted])
                wanted -= min(wanted, len(batch))
            if not wanted:
                return
            if feed.steps and time.monotonic() > deadline:
                preview.notes.append("No more rows came within a second. head() searches on.")
                return
    if not preview.rows:
        preview.notes.append("There are no rows.")


def _rows(batch: pa.RecordBatch) -> Iterator[list[pa.Scalar]]:
    columns = batch.columns
    return ([column[row] for column in columns] for row in range(len(batch)))


def _listed_rows(feed: Feed) -> int | None:
    """The rows, where the metadata that settled the schema tells them."""
    source = feed.scan.source
    few = len(source.files) <= SAMPLE_FILES and len(feed.splits) <= _COUNTED_SPLITS
    if few and not (feed.steps or source.skip_errors or feed.has_pipe or feed.is_remote):
        with suppress(Exception):  # damage shows when the rows are read
            total = 0
            for split in feed.splits:
                if (counts := feed.scan.reader.count(split)) is None:
                    return None
                total += sum(counts)
            return total
    return None


def _source(feed: Feed) -> str:
    files = feed.scan.source.files
    sizes = [file.size for file in files if file.size is not None]
    codecs = sorted({file.compression for file in files if file.compression})
    facts = [feed.scan.format + (f" ({', '.join(codecs)})" if codecs else "")]
    pipes = len(files) - len(sizes)
    if sizes:
        about = "about " if is_size_estimated(files) else ""
        facts += [counted(count_files(files) - pipes, "file"), about + size_text(sum(sizes))]
    if pipes:
        facts.append(counted(pipes, "pipe"))
    return printable(", ".join(facts))


def _details(feed: Feed) -> list[str]:
    files = feed.scan.source.files
    many = len(files) > 3
    names = _short_names(file.path for file in ((files[0], files[-1]) if many else files))
    steps = [cut(printable(" ".join(step.name.split())), _NAME_WIDTH) for step in feed.steps]
    details = [(" … " if many else ", ").join(names)]
    if steps:
        details.append(f"then {' → '.join(steps)}")
    return details


def _short_names(paths: Iterable[str]) -> list[str]:
    """Without the folders that they share."""
    paths = list(paths)
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071  (they may be URIs)
    return [cut(printable(path[start:]), _NAME_WIDTH) for path in paths]
