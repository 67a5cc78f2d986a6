"""`ringfeed check`: read everything, and list the damage."""

import argparse
from bisect import insort
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from ringfeed_readers.errors import ReadError, printable
from ringfeed_readers.find.folders import Folder, count_files, is_size_estimated
from ringfeed_readers.find.paths import find_files
from ringfeed_readers.io.file import File
from ringfeed_readers.scan import format_by_content, source_for

from ..engine.counting import survey
from ..engine.scheduler import Scheduler
from ..job import Job
from ..records.records import plan_of
from ..report import counted, size_text
from ..report.progress import progress_bar
from ..source import Source
from ..workers.processes import open_pool
from . import hint_at_spelling, records_from, show, show_json


def run(options: argparse.Namespace) -> int:
    options.option = [*options.option, ("on_error", "skip")]  # overrides the user's own
    findings = _Findings(options.max_places)
    if opened := _open(options, findings):
        _read(opened, options.workers, findings)
    if options.json:
        show_json(findings.document())
    else:
        show(findings.text())
        remedies = (error.remedy or "" for damage in findings.in_order() for error in damage.errors)
        hint_at_spelling(" ".join(remedies).replace("on_error=", ""))
    return 1 if findings.damaged else 0


@dataclass
class _DamagedFile:
    """How many errors a file has, and the earliest ones, each with its split and chunk."""

    path: str
    count: int = 0
    first: list[tuple[tuple[int, int], ReadError]] = field(default_factory=list)

    @property
    def errors(self) -> list[ReadError]:
        return [error for _, error in self.first]


@dataclass
class _Findings:
    """What has been found. It is listed in file order, whichever worker found it first."""

    max_places: int
    format: str = ""
    files: Sequence[File] = ()
    rows: int = 0
    damaged: dict[str, _DamagedFile] = field(default_factory=dict)  # by path

    def add(self, path: str, position: tuple[int, int], error: ReadError) -> None:
        """Note an error at a split and a chunk. A chunk's errors must be added in order."""
        damage = self.damaged.setdefault(path, _DamagedFile(path))
        if any(error.args == known.args for known in damage.errors):
            return  # workers that share a file can each meet the same fault
        damage.count += 1
        insort(damage.first, (position, error), key=lambda entry: entry[0])
        del damage.first[self.max_places :]

    def in_order(self) -> list[_DamagedFile]:
        by_place = sorted(self.damaged, key=lambda path: self.damaged[path].first[0][0])
        # The files inside a `Folder` aren't listed in `files`, so they go by their place.
        paths = dict.fromkeys([*(file.path for file in self.files), *by_place])
        return [self.damaged[path] for path in paths if path in self.damaged]

    def text(self) -> str:
        lines: list[str] = []
        for damage in self.in_order():
            lines += map(str, damage.errors)
            if more := damage.count - len(damage.errors):
                lines.append(f"{printable(damage.path)}: and {counted(more, 'more place')}.")
        empty = [file.path for file in self.files if file.size == 0]
        lines += [f"{printable(path)}: is empty, which is not damage." for path in empty]
        read = f"{counted(count_files(self.files), 'file')} ({printable(self.format)})"
        if size := sum(file.size or 0 for file in self.files):
            about = "about " if is_size_estimated(self.files) else ""
            read += f", {about}{size_text(size)}"
        places = counted(sum(damage.count for damage in self.damaged.values()), "place")
        verdict = f"{len(self.damaged):,} damaged, in {places}" if self.damaged else "no damage"
        return "\n".join([*lines, f"Checked {read}, {counted(self.rows, 'good row')}: {verdict}."])

    def document(self) -> dict[str, Any]:
        return {
            "ok": not self.damaged,
            "format": self.format,
            "files": count_files(self.files),
            "bytes": sum(file.size or 0 for file in self.files),
            "rows": self.rows,
            "empty": [file.path for file in self.files if file.size == 0],
            "damaged": [
                {
                    "file": damage.path,
                    "count": damage.count,
                    "places": [
                        {"line": e.line, "offset": e.offset, "cause": e.cause, "remedy": e.remedy}
                        for e in damage.errors
                    ],
                }
                for damage in self.in_order()
            ],
        }


def _open(options: argparse.Namespace, findings: _Findings) -> Source | None:
    """Open the files. Each one that `read` refuses at once is noted as damaged and left out."""
    try:
        (source,) = plan_of(records_from(options)).sources
    except ReadError as error:
        refusal = error
    else:
        findings.format, findings.files = source.scan.format, source.files
        return source
    given: dict[str, Any] = {"compression": "infer", **dict(options.option)}
    format, files = find_files(options.paths, options.format, compression=given["compression"])
    if options.format is None:
        format = format_by_content(format, source_for(files), given)
    findings.format, findings.files = format, files
    while any(file.path == refusal.file for file in files):
        findings.add(refusal.file, (0, 0), refusal)
        files = [file for file in files if file.path != refusal.file]
        if not files:
            return None
        options.paths, options.format = files, format
        try:
            return plan_of(records_from(options)).sources[0]
        except ReadError as error:
            refusal = error
    raise refusal


def _read(source: Source, workers: int | None, findings: _Findings) -> None:
    job = Job.in_file_order(source)
    scheduler = Scheduler(open_pool(job, workers if job.is_replayable else 0))
    with closing(scheduler), progress_bar("Checking") as report:

        def report_damage(share: float, words: str) -> None:
            report(share, f"{words}, {len(findings.damaged):,} of the files damaged")

        for surveyed in survey(scheduler, 0, report_damage, checking=True):
            findings.rows += sum(surveyed.rows.values())
            for chunk, error in surveyed.skipped:
                file = job.table[surveyed.part.split].file
                path = error.file if isinstance(file, Folder) else file.path
                findings.add(path, (surveyed.part.split, chunk), error)
