"""A local Arrow file or stream as views of its whole record batches, for random access."""

import pyarrow as pa

from ....io.file import File
from ....memory import view_file
from ...common import FileCache, reading
from ..checks import check_layout, selected
from ..layout import Damage, Layout, Layouts
from .walk import walk_stream

_OPEN_FILES = 4096


class Pieces:
    def __init__(self, layouts: Layouts) -> None:
        self._layouts = layouts
        self._files: FileCache[tuple[Layout, pa.Buffer]] = FileCache(_OPEN_FILES, _OPEN_FILES)

    def rows(self, file: File) -> list[int] | None:
        """Of each record batch. None if any is compressed."""
        layout = self._layout(file)
        indices = range(len(layout.extents))
        layout.read_headers(indices)
        for header in (layout.damage, *layout.headers.values()):
            if isinstance(header, Damage):
                raise header.again()
            if header and header.compressed:
                return None
        return [layout.rows(index) for index in indices]

    def view(self, file: File, index: int, names: tuple[str, ...] | None) -> pa.RecordBatch:
        layout, pages = self._files.get(file, self._open, lambda _: 1)
        extent = layout.extents[index]
        with reading(file, f"record batch {index}", extent.offset):
            if layout.schema is not None:
                batch = pa.ipc.open_file(pages).get_batch(index)
            else:
                extents = (*layout.preludes[index], extent)
                batch = _last_batch([pages[part.offset : part.end] for part in extents])
            batch.validate()
            if (columns := selected(batch.schema, names)) is not None:
                batch = batch.select(columns)
            check_layout(batch)
        return batch

    def _layout(self, file: File) -> Layout:
        layout = self._layouts.sound(file)
        return walk_stream(file) if layout.schema is None else layout

    def _open(self, file: File) -> tuple[Layout, pa.Buffer]:
        with reading(file, "its bytes"), file.open_random() as stream:
            return self._layout(file), view_file(stream)


def _last_batch(messages: list[pa.Buffer]) -> pa.RecordBatch:
    """After a schema and dictionaries. pyarrow views whatever buffers a file object gives it."""
    return pa.ipc.open_stream(_Messages(messages)).read_next_batch()


class _Messages:
    closed = False

    def __init__(self, messages: list[pa.Buffer]) -> None:
        self._left = messages

    def read(self, size: int) -> pa.Buffer:
        if not self._left:
            return pa.py_buffer(b"")
        first = self._left.pop(0)
        if size < len(first):
            self._left.insert(0, first[size:])
        return first[:size]
