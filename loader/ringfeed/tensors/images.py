"""What prepared rows carry for `Image`s: the encoded images, and what names a bad one."""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from ringfeed_readers.errors import ReadError

from ..images.encoded import check
from ..images.spec import Image
from .columns import Columns

_NAMING_COLUMNS = ("__key__", "path")
_FILE, _SKIPS, _NAME = range(-3, 0)  # the last columns


class Provenance(NamedTuple):
    """Where some rows were read, and whether their source skips damage."""

    file: str = ""  # or a folder, ending in "/", below which a row's `path` is its file
    skips: bool = False


class ImageColumns:
    """They come after all other prepared columns."""

    def __init__(self, schema: pa.Schema, columns: Columns, images: Iterable[Image]) -> None:
        self._paths: dict[str, tuple[int, ...]] = {}
        for image in images:
            column, _ = columns.find(image.column)
            self._paths[image.column] = column.path
            check(image, _member(pa.RecordBatch.from_pylist([], schema), column.path).type)
        texts = [field.name for field in schema if _is_text(field.type)]
        self._naming = next((name for name in _NAMING_COLUMNS if name in texts), None)

    def added_to(
        self, others: pa.RecordBatch, batch: pa.RecordBatch, provenance: Provenance
    ) -> pa.RecordBatch:
        rows = len(batch)
        added = [_member(batch, path) for path in self._paths.values()]
        added += [pa.repeat(provenance.file, rows), pa.repeat(provenance.skips, rows)]
        added.append(batch.column(self._naming) if self._naming else pa.nulls(rows, pa.string()))
        names = [*others.schema.names, *self._paths, "file", "skips", "name"]
        return pa.RecordBatch.from_arrays([*others.columns, *added], names)

    def others(self, prepared: pa.RecordBatch) -> pa.RecordBatch:
        return prepared.select(range(self._first(prepared)))

    def encoded(self, prepared: pa.RecordBatch, image: Image) -> pa.Array:
        return prepared.column(self._first(prepared) + list(self._paths).index(image.column))

    def may_skip(self, prepared: pa.RecordBatch, row: int) -> bool:
        return bool(prepared.columns[_SKIPS][row].as_py())

    def error(self, prepared: pa.RecordBatch, image: Image, row: int, cause: str) -> ReadError:
        file, name = (prepared.columns[index][row].as_py() for index in (_FILE, _NAME))
        value = self.encoded(prepared, image)[row].as_py()
        if name is not None and file.endswith("/") and self._naming == "path":
            file, where = file + name, "its row"
        elif name is not None:
            where = f'the row whose {self._naming} is "{name}"'
        elif isinstance(value, dict) and value.get("path"):
            where = f'the row whose path is "{value["path"]}"'
        else:
            where = "a row"
        remedy = "" if self.may_skip(prepared, row) else 'To leave it out, pass on_error="skip".'
        return ReadError(file, f'in column "{image.column}" of {where}, {cause}', remedy=remedy)

    def _first(self, prepared: pa.RecordBatch) -> int:
        return int(prepared.num_columns) - len(self._paths) + _FILE


def _member(batch: pa.RecordBatch, path: tuple[int, ...]) -> pa.Array:
    column = batch.column(path[0])
    for index in path[1:]:
        column = column.flatten()[index]
    return column


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())
