"""What `check` has found, in file order whichever worker found it first."""

from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ringfeed_readers.errors import ReadError, printable
from ringfeed_readers.folder import count_files, is_size_estimated
from ringfeed_readers.io.file import File

from ..report.cells import counted, size_text


@dataclass
class _Damage:
    count: int = 0
    first: list[tuple[tuple[int, int], ReadError]] = field(default_factory=list)


class Findings:
    def __init__(self, max_places: int) -> None:
        self.rows = 0
        self._max_places = max_places
        self._format = ""
        self._files: Sequence[File] = ()
        self._damage: dict[str, _Damage] = {}

    @property
    def damaged(self) -> int:
        """The number of damaged files."""
        return len(self._damage)

    def name_files(self, format: str, files: Sequence[File]) -> None:
        self._format, self._files = format, files

    def add(self, path: str, position: tuple[int, int], error: ReadError) -> None:
        """`position` is a split and a chunk. One chunk's errors come in their order."""
        damage = self._damage.setdefault(path, _Damage())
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

    def _in_order(self) -> Iterator[tuple[str, _Damage]]:
        by_place = sorted(self._damage, key=lambda path: self._damage[path].first[0][0])
        paths = dict.fromkeys([*(file.path for file in self._files), *by_place])  # a folder's files
        return ((path, self._damage[path]) for path in paths if path in self._damage)

    def _empty(self) -> list[str]:
        return [file.path for file in self._files if file.size == 0]

    def _bytes(self) -> int:
        return sum(file.size or 0 for file in self._files)
