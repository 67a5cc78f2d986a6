"""What the user said about a CSV file, checked once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ... import _csv
from ...files.transcoding import needs_transcoding

NULL_WORDS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N")


class Dialect(NamedTuple):
    """How one file's records and cells are marked."""

    delimiter: str  # "" is any run of spaces and tabs
    quote: int
    stray_quotes: bool  # every LF ends a record, and a quote that encloses no whole cell is text
    escape: int = _csv.NO_ESCAPE
    skip_spaces: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether the fast parser takes it."""
        is_one_byte = len(self.delimiter.encode()) == 1
        return is_one_byte and self.escape == _csv.NO_ESCAPE and not self.skip_spaces


COMMAS = Dialect(",", ord('"'), False)


@dataclass(frozen=True)
class Options:
    """The options of `CsvFormat`. None leaves a choice to the file."""

    delimiter: str | None
    quote: str | None
    header: bool | None
    column_names: Sequence[str] | None
    skip_rows: int | None
    encoding: str
    decimal: str | None
    null_values: Sequence[str] | None
    escape: str | None = None
    skip_spaces: bool | None = None
    skip_empty_rows: bool | None = None
    thousands: str | None = None
    short_rows: str = "error"

    def __post_init__(self) -> None:
        self._check_marks()
        self._check_numbers()
        if self.short_rows not in ("error", "null"):
            raise ValueError(f'short_rows must be "error" or "null", not {self.short_rows!r}.')
        if self.header is not None and not isinstance(self.header, bool):
            raise ValueError(
                f"header must be True or False, not {self.header!r}. "
                "skip_rows= passes over lines above it."
            )
        rows = self.skip_rows
        if rows is not None and (not isinstance(rows, int) or rows < 0):
            raise ValueError(f"skip_rows must be a number of lines, 0 or more, not {rows!r}.")
        for name in ("column_names", "null_values"):
            if (words := getattr(self, name)) is not None:
                if isinstance(words, str) or not all(isinstance(word, str) for word in words):
                    raise ValueError(f"{name} must be a list of strings, not {words!r}.")
                object.__setattr__(self, name, tuple(words))
        if self.column_names == ():
            raise ValueError("column_names is empty. Pass header=False to number the columns.")
        needs_transcoding(self.encoding)

    def _check_marks(self) -> None:
        quote, delimiter = '"' if self.quote == "auto" else self.quote, self.delimiter
        for name, mark in {"quote": quote, "escape": self.escape}.items():
            single = isinstance(mark, str) and len(mark) == 1 and mark.isascii()
            if mark is not None and (not single or mark in "\r\n"):
                raise ValueError(f"{name} must be one ASCII character, not CR or LF: {mark!r}.")
            if mark and isinstance(delimiter, str) and mark in delimiter:
                raise ValueError(f"delimiter and {name} must differ, but both have {mark!r}.")
        is_text = isinstance(delimiter, str) and delimiter and not {"\r", "\n"} & set(delimiter)
        if delimiter is not None and (not is_text or delimiter in (r"\t", r"\s+")):
            raise ValueError(
                "delimiter must be the characters between two cells, not CR or LF or a pattern, "
                f'or "whitespace": {delimiter!r}.'
            )
        if self.escape == quote:  # quotes that are doubled are always read
            object.__setattr__(self, "escape", None)

    def _check_numbers(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", not {self.decimal!r}.')
        mark = self.thousands
        if mark is not None and (not isinstance(mark, str) or len(mark) != 1 or mark.isalnum()):
            raise ValueError(f'thousands must be one mark, such as "," or " ", not {mark!r}.')
        if mark == "." and self.decimal is None:
            object.__setattr__(self, "decimal", ",")
        if mark is not None and mark == self.decimal:
            raise ValueError(f"decimal and thousands must differ, but both are {mark!r}.")

    @property
    def transcodes(self) -> bool:
        return needs_transcoding(self.encoding)

    @property
    def spelling(self) -> tuple[int, Sequence[str], str]:
        """The decimal mark, the null values and the thousands mark, as kernels take them."""
        words = NULL_WORDS if self.null_values is None else self.null_values
        return ord(self.decimal or "."), [*words, *self._absent], self.thousands or ""

    @property
    def text_nulls(self) -> Sequence[str]:
        return [*(self.null_values or ()), *self._absent]

    @property
    def _absent(self) -> Sequence[str]:
        return [_csv.ABSENT] if self.short_rows == "null" else []

    def dialect(self, delimiter: str) -> Dialect:
        # Most tab-separated files are written with no quoting at all.
        stray_quotes = self.quote == "auto" and delimiter == "\t"
        quote = '"' if self.quote == "auto" else self.quote
        return Dialect(
            "" if delimiter == "whitespace" else delimiter,
            ord(quote) if quote else _csv.NO_QUOTE,
            stray_quotes,
            ord(self.escape) if self.escape else _csv.NO_ESCAPE,
            bool(self.skip_spaces),
        )
