"""`ringfeed check`: read everything, and list the damage."""

import argparse
from bisect import insort
from collections.abc import Iterator, Sequence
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
from ..report.cells import counted, size_text
from ..report.progress import progress_bar
from ..source import Source
from ..workers.processes import open_pool
from .arguments import records_from
from .output import complain, show, show_json, spelling_hint


def run(options: argparse.Namespace) -> int:
    options.option = [*options.option, ("on_error", "skip")]  # overrides the user's own
    findings = _Findings(options.max_places)
    if opened := _open(options, findings):
        _read(opened, options.workers, findings)
    if options.json:
        show_json(findings.document())
    else:
        show(findings.text())
        if hint := spelling_hint(findings.remedies().replace("on_error=", "")):
            complain("hint", hint)
    return 1 if findings.damaged else 0


@dataclass
class _DamagedFile:
    """How many errors a file has, and the earliest ones, each with its split and chunk."""

    count: int = 0
    first: list[tuple[tuple[int, int], ReadError]] = field(default_factory=list)


class _Findings:
    """What has been found. It is listed in file order, whichever worker found it first."""

    def __init__(self, max_places: int) -> None:
        self.rows = 0
        self._max_places = max_places
        self._format = ""
        self._files: Sequence[File] = ()
        self._damage: dict[str, _DamagedFile] = {}

    @property
    def damaged(self) -> int:
        """The number of damaged files."""
        return len(self._damage)

    def name_files(self, format: str, files: Sequence[File]) -> None:
        self._format, self._files = format, files

    def add(self, path: str, position: tuple[int, int], error: ReadError) -> None:
        """Note an error at a split and a chunk. A chunk's errors must be added in order."""
        damage = self._damage.setdefault(path, _DamagedFile())
        if any(error.args == known.args for _, known in damage.first):
            return  # workers that share a file can each meet the same fault
        damage.count += 1
        insort(damage.first, (position, error), key=lambda entry: entry[0])
        del damage.first[self._max_places :]

    def remedies(self) -> str:
        errors = (error for _, damage in self._in_order() for _, error in damage.first)
        return " ".join(dict.fromkeys(error.remedy or "" for error in errors))

    def text(self) -> str:
        lines = []
        for path, damage in self._in_order():
            lines += [str(error) for _, error in damage.first]
            if more := damage.count - len(damage.first):
                lines.append(f"{printable(path)}: and {counted(more, 'more place')}.")
        lines += [f"{printable(path)}: is empty, which is not damage." for path in self._empty()]
        size = size_text(self._bytes()) + ", " if self._bytes() else ""
        if is_size_estimated(self._files):
            size = f"about {size}"
        read = f"{counted(count_files(self._files), 'file')} ({printable(self._format)}), {size}"
        places = counted(sum(damage.count for damage in self._damage.values()), "place")
        verdict = f"{self.damaged:,} damaged, in {places}" if self.damaged else "no damage"
        return "\n".join([*lines, f"Checked {read}{counted(self.rows, 'good row')}: {verdict}."])

    def document(self) -> dict[str, Any]:
        return {
            "ok": not self.damaged,
            "format": self._format,
            "files": count_files(self._files),
            "bytes": self._bytes(),
            "rows": self.rows,
            "empty": self._empty(),
            "damaged": [
                {
                    "file": path,
                    "count": damage.count,
                    "places": [
                        {"line": e.line, "offset": e.offset, "cause": e.cause, "remedy": e.remedy}
                        for _, e in damage.first
                    ],
                }
                for path, damage in self._in_order()
            ],
        }

    def _in_order(self) -> Iterator[tuple[str, _DamagedFile]]:
        by_place = sorted(self._damage, key=lambda path: self._damage[path].first[0][0])
        # The files inside a `Folder` aren't listed in `_files`, so they go by their place.
        paths = dict.fromkeys([*(file.path for file in self._files), *by_place])
        return ((path, self._damage[path]) for path in paths if path in self._damage)

    def _empty(self) -> list[str]:
        return [file.path for file in self._files if file.size == 0]

    def _bytes(self) -> int:
        return sum(file.size or 0 for file in self._files)


def _open(options: argparse.Namespace, findings: _Findings) -> Source | None:
    """Open the files. Each one that `read` refuses at once is noted as damaged and left out."""
    left: list[File] | None = None
    while left != []:
        try:
            (opened,) = plan_of(records_from(options)).sources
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
                findings.name_files(opened.scan.format, opened.files)
            return opened
    return None


def _read(source: Source, workers: int | None, findings: _Findings) -> None:
    job = Job.in_file_order(source)
    scheduler = Scheduler(open_pool(job, workers if job.is_replayable else 0))
    with closing(scheduler), progress_bar("Checking") as report:

        def report_damage(share: float, words: str) -> None:
            report(share, f"{words}, {findings.damaged:,} of the files damaged")

        for surveyed in survey(scheduler, 0, report_damage, checking=True):
            findings.rows += sum(surveyed.rows.values())
            for chunk, error in surveyed.skipped:
                file = job.table[surveyed.part.split].file
                path = error.file if isinstance(file, Folder) else file.path
                findings.add(path, (surveyed.part.split, chunk), error)
