"""The `npz` format: several NumPy arrays with the same number of rows."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice

import pyarrow as pa

from ..errors import ReadError
from ..io.file import File, ZipMember, members_of
from ..io.streams import Stream
from ..reader import Reader, Split
from .common import no_columns, sampled_schema
from .npy import column_of, common_shape, rows_per_chunk, streamed_rows
from .npy_header import NpyHeader, NpyRefusal, read_header

_PICK = "Pass columns= with the arrays that belong together."


class NpzFormat(Reader):
    """Arrays as `np.savez` and `np.savez_compressed` write them, each a column.

    >>> import numpy as np
    >>> import ringfeed
    >>> np.savez(tmp_path / "a.npz", x=np.eye(2), y=[7, 8])
    >>> ringfeed.read(tmp_path / "a.npz").head().to_pydict()
    {'x': [[1.0, 0.0], [0.0, 1.0]], 'y': [7, 8]}
    """

    suffixes = (".npz",)

    def schema(self) -> pa.Schema:
        headers: dict[str, dict[str, NpyHeader]] = {}  # by column, then by file

        def value_schema(file: File) -> pa.Schema:
            types = dict.fromkeys(_arrays_in(file), pa.null())
            for name, header in self._headers(file).items():
                headers.setdefault(name, {})[file.path] = header
                types[name] = header.value_type
            return pa.schema(types)

        fields = []
        for field in sampled_schema(self.source, value_schema):
            if field.name not in self.source.types:
                by_file = dict(sorted(headers[field.name].items()))
                field = field.with_type(common_shape(field.type, by_file))
            fields.append(field)
        return pa.schema(fields)

    def read(self, split: Split, schema: pa.Schema | None) -> Iterator[pa.RecordBatch]:
        arrays, limit = self._selected(split.file), self.source.max_record_bytes
        if not arrays:
            yield from map(no_columns, self._unselected_rows(split.file))
            return
        with ExitStack() as stack:
            streams = {name: stack.enter_context(closing(m.open())) for name, m in arrays.items()}
            headers = {name: self._header(name, arrays[name], streams[name]) for name in arrays}
            self._check(split.file, headers)
            step = rows_per_chunk(sum(h.row_bytes for h in headers.values()), split, self.source)
            splits = {name: replace(split, file=m, eager=False) for name, m in arrays.items()}
            runs = [streamed_rows(splits[n], headers[n], streams[n], step, limit) for n in arrays]
            wanted = {field.name: field.type for field in schema or ()}
            for values in zip(*runs, strict=True):
                rows = min(map(len, values))  # An array that is cut short raises on the next turn.
                columns = [
                    column_of(arrays[name], headers[name], own[:rows], wanted.get(name))
                    for name, own in zip(arrays, values, strict=True)
                ]
                yield pa.RecordBatch.from_arrays(columns, list(arrays))

    def chunks(
        self, split: Split, schema: pa.Schema | None, first: int
    ) -> Iterator[pa.RecordBatch]:
        return islice(self.read(split, schema), first, None)

    def _selected(self, file: File) -> dict[str, ZipMember]:
        columns = self.source.columns
        return {n: m for n, m in _arrays_in(file).items() if columns is None or n in columns}

    def _unselected_rows(self, file: File) -> Iterator[int]:
        """The first array's number of rows, for a file that has none of the selected arrays."""
        for name, member in islice(_arrays_in(file).items(), 1):
            with closing(member.open()) as stream:
                yield self._header(name, member, stream).rows

    def _headers(self, file: File) -> dict[str, NpyHeader]:
        headers = {}
        for name, member in self._selected(file).items():
            with closing(member.open()) as stream:
                headers[name] = self._header(name, member, stream)
        self._check(file, headers)
        return headers

    def _header(self, name: str, member: ZipMember, stream: Stream) -> NpyHeader:
        source = self.source
        try:
            header = read_header(stream, source.max_record_bytes, name, source.types.get(name))
        except NpyRefusal as refusal:
            raise refusal.error(member, _PICK) from None
        if header is None:
            raise ReadError(member.path, "is empty", remedy=_PICK)
        return header

    def _check(self, file: File, headers: dict[str, NpyHeader]) -> None:
        if len({header.rows for header in headers.values()}) > 1:
            counts = [f"{name} has {header.rows:,}" for name, header in headers.items()]
            cause = f"its arrays differ in their numbers of rows: {', '.join(counts[:16])}"
            raise ReadError(file.path, cause, remedy=_PICK)
        limit = self.source.max_record_bytes
        held = (h.end - h.start if h.fortran else h.row_bytes for h in headers.values())
        if sum(held) > limit:
            cause = (
                "a row, with any arrays in Fortran order, is longer than max_record_bytes "
                f"({limit:,})"
            )
            raise ReadError(file.path, cause, remedy="Pass columns=, or raise max_record_bytes=.")


def _arrays_in(file: File) -> dict[str, ZipMember]:
    """A file's arrays by name, in the order in which they were saved."""
    members = sorted(members_of(file), key=lambda member: member.entry.header_offset)
    names = [member.entry.filename for member in members]
    return {
        name.removesuffix(".npy"): member
        for name, member in zip(names, members, strict=True)
        if name.endswith(".npy")
    }
