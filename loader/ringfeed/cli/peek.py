"""`ringfeed peek`: the schema and the first rows."""

import argparse
import shutil
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .arguments import (
    Commands,
    add_command,
    add_json_argument,
    add_read_arguments,
    natural,
    records_from,
    show,
    show_json,
)

if TYPE_CHECKING:
    from ringfeed_readers.scan import Scan

    from ..report.preview import Preview


_SAMPLE_BYTES = 1 << 20


def add_parser(commands: Commands) -> None:
    parser = add_command(commands, "peek", "show the schema and the first rows")
    parser.add_argument(
        "-n", "--rows", metavar="N", type=natural, default=5, help="default: %(default)s"
    )
    parser.add_argument(
        "--full-sample",
        action="store_true",
        help="settle types from as much data as read() does, which takes longer",
    )
    add_json_argument(parser)
    add_read_arguments(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..records.preview import preview_of
    from ..records.records import plan_of
    from ..report.preview import as_text

    sample = {} if options.full_sample else {"sample_bytes": _SAMPLE_BYTES}
    plan = plan_of(records_from(options, **sample))
    (feed,) = plan.feeds
    scan = feed.scan
    # Standard input is this command's own, but a named FIFO's rows are meant for another reader.
    ours = all(file.descriptor is not None for file in scan.source.files if file.is_pipe)
    preview = preview_of(plan, options.rows, use_pipes=ours)
    if not options.full_sample and _is_sampled(scan):
        preview.notes.append(
            f"Types are from a sample of {_SAMPLE_BYTES >> 20} MiB. "
            "For those that read() settles, pass --full-sample."
        )
    if options.json:
        show_json(_document(scan, preview))
    else:
        width = max(40, shutil.get_terminal_size((100, 0)).columns)
        show(as_text(replace(preview, error=None), width))
    if preview.error is not None:
        raise preview.error
    return 0


def _is_sampled(scan: "Scan") -> bool:
    from ringfeed_readers.reader import FramedReader, Split

    inferred = isinstance(scan.reader, FramedReader) and scan.format != "lines"
    files = scan.source.files
    large = sum(Split.whole(file).size for file in files) > _SAMPLE_BYTES
    return inferred and large


def _document(scan: "Scan", preview: "Preview") -> dict[str, Any]:
    from ringfeed_readers.folder import count_files

    from ..report.cells import type_text
    from .json_values import json_object

    files = scan.source.files
    return {
        "format": scan.format,
        "files": count_files(files),
        "bytes": sum(file.size or 0 for file in files),
        "total_rows": preview.total,
        "schema": [
            {"name": field.name, "type": type_text(field.type), "nullable": field.nullable}
            for field in preview.schema
        ],
        "rows": [json_object(preview.schema.names, row) for row in preview.rows],
        "notes": preview.notes,
        "error": None if preview.error is None else str(preview.error),
    }
