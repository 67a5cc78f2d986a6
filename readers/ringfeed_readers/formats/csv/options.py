"""What the user said about a CSV file, checked once."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ... import _csv

NULL_WORDS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N")


class Dialect(NamedTuple):
    """How one file's records and cells are marked."""

    delimiter: int
    quote: int
    stray_quotes: bool  # every LF ends a record, and a quote that encloses no whole cell is text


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

    def __post_init__(self) -> None:
        marks = {"delimiter": self.delimiter, "quote": '"' if self.quote == "auto" else self.quote}
        for name, mark in marks.items():
            single = isinstance(mark, str) and len(mark) == 1 and mark.isascii()
            if mark is not None and (not single or mark in "\r\n"):
                raise ValueError(f"{name} must be one ASCII character, not CR or LF: {mark!r}.")
        if self.delimiter is not None and self.delimiter == marks["quote"]:
            raise ValueError(f"delimiter and quote must differ, but both are {self.delimiter!r}.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", not {self.decimal!r}.')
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
        try:
            "".encode(self.encoding)  # refuses codecs that aren't for text, such as "hex"
        except (LookupError, TypeError):
            cause = f"encoding={self.encoding!r} is not a text encoding"
            raise ValueError(f"{cause}. Pass a Python codec's name.") from None

    @property
    def transcodes(self) -> bool:
        return codecs.lookup(self.encoding).name not in ("utf-8", "utf-8-sig")

    @property
    def spelling(self) -> tuple[int, Sequence[str]]:
        """The decimal mark and the null values, as kernels take them."""
        words = NULL_WORDS if self.null_values is None else self.null_values
        return ord(self.decimal or "."), words

    def dialect(self, delimiter: str) -> Dialect:
        if self.quote == "auto":  # most tab-separated files are written with no quoting at all
            return Dialect(ord(delimiter), ord('"'), delimiter == "\t")
        return Dialect(ord(delimiter), ord(self.quote) if self.quote else _csv.NO_QUOTE, False)
