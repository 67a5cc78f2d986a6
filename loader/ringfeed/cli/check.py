"""`ringfeed check`: read everything, and list the damage."""

import argparse
from typing import TYPE_CHECKING, Any

from .arguments import (
    Commands,
    add_command,
    add_json_argument,
    add_read_arguments,
    complain,
    natural,
    positive,
    records_from,
    show,
    show_json,
    spelling_hint,
)

if TYPE_CHECKING:
    from ..job import Feed
    from .findings import Findings


def add_parser(commands: Commands) -> None:
    parser = add_command(commands, "check", "read everything, and list each damaged file and place")
    parser.add_argument(
        "-w",
        "--workers",
        metavar="N",
        type=natural,
        help="default: to fit the cores; 0 reads in this process",
    )
    parser.add_argument(
        "--max-places",
        metavar="N",
        type=positive,
        default=100,
        help="how many to list for one file; the rest are counted (default: %(default)s)",
    )
    add_json_argument(parser)
    add_read_arguments(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from .findings import Findings

    options.option = [*options.option, ("on_error", "skip")]  # whatever training would pass
    findings = Findings(options.max_places)
    if feed := _open(options, findings):
        _read(feed, options.workers, findings)
    if options.json:
        show_json(findings.document())
    else:
        show(findings.text())
        if hint := spelling_hint(findings.remedies().replace("on_error=", "")):
            complain("hint", hint)
    return 1 if findings.damaged else 0


def _open(options: argparse.Namespace, findings: "Findings") -> "Feed | None":
    """The files, less those that `read` refuses at once. Those are findings too."""
    from ringfeed_readers import File, ReadError
    from ringfeed_readers.find.paths import find_files
    from ringfeed_readers.scan import format_by_content, source_for

    from ..records.records import plan_of

    left: list[File] | None = None
    while left != []:
        try:
            (feed,) = plan_of(records_from(options)).feeds
        except ReadError as error:
            if left is None:
                given: dict[str, Any] = {"compression": "infer", **dict(options.option)}
                format, files = find_files(
                    options.paths, options.format, compression=given["compression"]
                )
                if options.format is None:
                    format = format_by_content(format, source_for(files), given)
                findings.name_files(format, files)
                left = files
            if all(file.path != error.file for file in left):
                raise
            findings.add(error.file, (0, 0), error)
            left = [file for file in left if file.path != error.file]
            options = argparse.Namespace(**vars(options) | {"paths": left, "format": format})
        else:
            if left is None:
                findings.name_files(feed.scan.format, feed.scan.source.files)
            return feed
    return None


def _read(feed: "Feed", workers: int | None, findings: "Findings") -> None:
    from contextlib import closing

    from ringfeed_readers.folder import Folder

    from ..engine.counting import survey
    from ..engine.scheduler import Scheduler
    from ..job import Job
    from ..report.progress import progress_bar
    from ..workers.processes import open_pool

    job = Job.in_file_order(feed)
    scheduler = Scheduler(open_pool(job, workers if job.can_read_again else 0))
    with closing(scheduler), progress_bar("Checking") as report:

        def report_damage(share: float, words: str) -> None:
            report(share, f"{words}, {findings.damaged:,} of the files damaged")

        for surveyed in survey(scheduler, 0, report_damage, checking=True):
            findings.rows += sum(surveyed.rows.values())
            for chunk, error in surveyed.skipped:
                file = job.table[surveyed.part.split].file
                path = error.file if isinstance(file, Folder) else file.path
                findings.add(path, (surveyed.part.split, chunk), error)
