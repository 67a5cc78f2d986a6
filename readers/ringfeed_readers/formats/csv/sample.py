"""What a sample of CSV holds: its columns' types, and the signs that an option is missing."""

import warnings
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ... import _csv
from ...errors import ReadError, printable
from ...reader import Frame, Source
from ...schemas.unify import check_names
from .decoder import Parser, header_keys
from .header import Header
from .options import Dialect, Options
from .types import is_comma_numbers, type_of

_GLANCE_BYTES = 64 << 10
_GLANCES = 4
_NUMBERS_TO_A_WORD = 3
_NUMBER = _csv.INTEGER | _csv.REAL


class Sample:
    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._options = source, options
        self._tallies: dict[tuple[str, int], _csv.Tally] = {}
        self._commas: dict[tuple[str, int], str] = {}  # the first file with such a number
        self._tops: dict[str, Frame] = {}  # the first frames of a few files
        self._with_empty_rows: str | None = None

    def add(self, frame: Frame) -> None:
        header: Header = frame.context
        declared, selected = self._source.types, self._source.columns
        open_cells = {}  # whose type more rows could still change
        for cell, key in enumerate(header_keys(header)):
            name, _ = key
            tally = self._tallies.setdefault(key, _csv.Tally())
            if (selected is None or name in selected) and name not in declared:
                open_cells[cell] = key, tally
        parser = Parser(header, self._options, [(c, _csv.Kind.BINARY, False) for c in open_cells])
        tallies = [tally for _, tally in open_cells.values()]
        if parser.plan.survey(parser.text_of(frame), tallies):
            self._with_empty_rows = self._with_empty_rows or frame.file.path
        for key, tally in open_cells.values():
            if tally.seen & _csv.COMMA_NUMBER:
                self._commas.setdefault(key, frame.file.path)
        if len(self._tops) < _GLANCES:
            self._tops.setdefault(frame.file.path, frame)

    def schema(self) -> pa.Schema:
        tallies = self._tallies
        for key, path in self._commas.items():
            if self._options.decimal is None and is_comma_numbers(tallies[key].seen):
                name, _ = key
                cause = f'column "{name}" holds numbers that are written with commas'
                remedy = (
                    'Pass decimal="," if they are decimal marks, thousands="," if they part '
                    'groups of digits, or decimal="." to get text.'
                )
                error = ReadError(path, cause, remedy=remedy)
                raise ValueError(str(error)) if self._source.skip_errors else error  # not damage
        if tallies:
            check_names(self._source.types, [name for name, _ in tallies])
        for text in self._doubts():
            warnings.warn(printable(text), stacklevel=2)
        return pa.schema([(name, type_of(tally.seen)) for (name, _), tally in tallies.items()])

    def _doubts(self) -> Iterator[str]:
        """One of each kind."""
        for sign in (self._missing_header, self._spaces, self._one_column, self._quoted_breaks):
            found = ((path, sign(frame)) for path, frame in self._tops.items())
            yield from [f"{path}: {text}" for path, text in found if text][:1]
        if self._with_empty_rows and self._options.skip_empty_rows is None:
            yield (
                f"{self._with_empty_rows}: some rows are delimiters alone, and are read as rows of "
                "empty cells. Pass skip_empty_rows=True to leave them out, or False to keep them."
            )
        yield from [
            f'Column "{name}" is text, as spaces part digits. Pass thousands={tally.grouping!a} '
            'for numbers, with decimal="," if they have one, or give it pa.string() in schema=.'
            for (name, _), tally in self._tallies.items()
            if tally.grouping and not tally.others
        ][:1]
        nearly_numbers = [
            (name, [word.decode(errors="replace") for word in tally.words()])
            for (name, _), tally in self._tallies.items()
            if not tally.is_text and 0 < _NUMBERS_TO_A_WORD * tally.others <= tally.numbers
        ]
        if nearly_numbers:
            (name, words), *others = nearly_numbers
            every_word = list(dict.fromkeys(word for _, own in nearly_numbers for word in own))
            more = f" The same goes for {len(others)} more column(s)." if others else ""
            yield (
                f'Column "{name}" is nearly all numbers, but "{words[0]}" makes it text.{more} '
                f"Pass null_values={every_word[:16]!r} if such cells are missing values, or give "
                "the column pa.string() in schema=."
            )

    def _missing_header(self, frame: Frame) -> str | None:
        """A word above a column of numbers is surely a name."""
        header: Header = frame.context
        types = {type_of(self._tallies[key].seen) for key in header_keys(header)}
        if not header.is_assumed or types != {pa.string()}:
            return None
        names = [name.encode() for name in header.names]
        for row in _first_rows(frame, header.dialect):
            for name, cell in zip(names, row, strict=False):
                if name and name == cell:
                    return (
                        f'the name "{name.decode()}" is also a value of its column, so the first '
                        "row may be data. Pass header=False or column_names= if it is, or "
                        "header=True if not."
                    )
        return None

    def _spaces(self, frame: Frame) -> str | None:
        header: Header = frame.context
        is_spaced = {name[:1] for name in header.names[1:]} == {" "}
        if not is_spaced or self._options.skip_spaces is not None or self._options.column_names:
            return None
        return (
            "a space follows each delimiter, and stays in the names and the text. Pass "
            "skip_spaces=True to drop it, or False to keep it."
        )

    def _one_column(self, frame: Frame) -> str | None:
        """Plain text has spaces too, so those count only if they line up or set off numbers."""
        header: Header = frame.context
        if len(header.names) > 1 or self._options.delimiter or self._options.column_names:
            return None
        lines = [cells[0] for cells in _first_rows(frame, header.dialect)]
        if header.is_assumed or self._options.header:
            lines.insert(0, header.names[0].encode())
        for delimiter, mark in {"::": b"::", "whitespace": None}.items():
            rows = [line.split(mark) for line in lines]
            if len(rows) < 2 or len(rows[0]) < 2 or any(len(row) != len(rows[0]) for row in rows):
                continue
            has_numbers = any(map(self._are_numbers, zip(*rows[1:], strict=True)))
            if mark or has_numbers or all(b"  " in line for line in lines[1:]):
                return (
                    f"it is read as one column, though each line has {len(rows[0])} parts. Pass "
                    f'delimiter="{delimiter}" if those are cells, or delimiter="," if not.'
                )
        return None

    def _are_numbers(self, cells: tuple[bytes, ...]) -> bool:
        return all(_csv.classify(cell, self._options.spelling) & _NUMBER for cell in cells)

    def _quoted_breaks(self, frame: Frame) -> str | None:
        """Whether lines that are taken for rows would make fewer, sound rows if quotes counted."""
        header: Header = frame.context
        if not header.dialect.stray_quotes:
            return None
        rows = _first_rows(frame, header.dialect._replace(stray_quotes=False))
        has_breaks = any(b"\n" in cell for row in rows for cell in row)
        if not has_breaks or any(len(row) != len(header.names) for row in rows):
            return None
        return (
            "each line is read as a row, though quotes enclose line breaks. Pass quote='\"' if "
            "they are in cells, or quote=None if quotes are plain text."
        )


def _first_rows(frame: Frame, dialect: Dialect) -> list[list[bytes]]:
    """The cells of its first records, less any after lost framing."""
    end, _ = _csv.cut(frame.data, _GLANCE_BYTES, True, _csv.MAX_FRAME_BYTES, dialect)
    data = frame.data[:end]
    starts = np.frombuffer(_csv.starts(data, dialect), np.int64).tolist()
    text = data.tobytes()
    return [
        _csv.cells(text[a:b], dialect) for a, b in zip(starts, [*starts[1:], end], strict=False)
    ]
