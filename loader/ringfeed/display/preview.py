"""What is shown of some records: where they come from, their schema and their first rows."""

from dataclasses import dataclass, field

import pyarrow as pa

from ringfeed_readers.errors import ReadError, printable


@dataclass
class Preview:
    """Its text is printable, but for what is in `schema` and `rows`."""

    title: str
    details: list[str]
    total: int | None = None
    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    rows: list[list[pa.Scalar]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: Exception | None = None  # that stopped the reading

    @property
    def problem(self) -> str | None:
        if self.error is None:
            return None
        kind = "" if isinstance(self.error, ReadError) else f"{type(self.error).__name__}: "
        return printable(f"Can't be read: {kind}{self.error}"[:1000])
