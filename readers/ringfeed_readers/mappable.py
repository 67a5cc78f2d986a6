"""What a format offers where a local file's rows can be picked from its map."""

from abc import abstractmethod

import pyarrow as pa

from .files.file import File
from .reader import Reader


class MappableReader(Reader):
    """A file is some *pieces*, each a record batch that views its pages."""

    @abstractmethod
    def piece_rows(self, file: File) -> list[int] | None:
        """The rows in each piece. None if the file can't be viewed."""

    @abstractmethod
    def piece(self, file: File, number: int) -> pa.RecordBatch:
        """Its buffers are large enough, but no value has been looked at."""

    @abstractmethod
    def checked(self, file: File, rows: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        """Rows copied from pieces that have the schema of this file's, as `read` gives them."""
