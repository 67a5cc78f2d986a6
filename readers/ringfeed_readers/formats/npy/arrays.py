"""What `.npy` and `.npz` files share: an array's rows from a stream, and as an Arrow column."""

from collections.abc import Iterator
from typing import Any

import numpy.typing as npt
import pyarrow as pa

from ...errors import ReadError
from ...files.file import File
from ...files.streams import Stream
from ...memory import allocate
from ...reader import Split
from ..common import reading
from ..npy_header import Header, Refusal, shaped, to_arrow
from .values import view_values


def streamed_rows(
    split: Split, header: Header, stream: Stream, step: int, limit: int
) -> Iterator[npt.NDArray[Any]]:
    """The rows that follow a header, `step` at a time, and then nothing else."""
    if header.fortran and header.end - header.start > limit:
        raise ReadError(
            split.file.path,
            "a streamed array in Fortran order must be held whole, and this one is "
            f"longer than max_record_bytes ({limit:,})",
            remedy="Save it with np.ascontiguousarray, or raise max_record_bytes=.",
        )
    for values in _runs(split, header, stream, header.rows if header.fortran else step):
        for first in range(0, len(values), step):
            yield values[first : first + step]
    if stream.readinto(bytearray(1)):
        raise wrong_size(split.file, header, header.end + 1)


def _runs(split: Split, header: Header, stream: Stream, step: int) -> Iterator[npt.NDArray[Any]]:
    """A stream's rows, `step` at a time, or as they come if the split is eager."""
    size = header.row_bytes
    for first in range(0, header.rows, step):
        data = allocate(min(step, header.rows - first) * size)
        held, given, failure = 0, 0, None
        while held < len(data) and not failure:
            try:
                count = stream.readinto(data[held:])
                if not count:
                    raise wrong_size(split.file, header, header.start + first * size + held)
                held += count
            except ReadError as error:  # raised after the whole rows before it
                failure = error
            if held == len(data) or ((split.eager or failure) and not header.fortran):
                whole = held - held % size
                if whole > given:
                    yield view_values(header, data[given:whole])
                given = whole
        if failure:
            raise failure


def column_of(
    file: File, header: Header, values: npt.NDArray[Any], wanted: pa.DataType | None
) -> pa.Array:
    with reading(file, "its values"):
        column = to_arrow(values, header.type)
    retyped = isinstance(wanted, pa.FixedShapeTensorType) and wanted != header.type
    if wanted is not None and retyped and wanted == shaped(wanted.value_type, header.row_shape):
        return column.storage  # only the values' type differs, and the caller casts that
    return column


def common_shape(value_type: pa.DataType, headers: dict[str, Header]) -> pa.DataType:
    """Rows of one axis may differ in length. Any other difference would change their meaning."""
    first, *_ = headers
    shape = headers[first].row_shape
    others = {path: h.row_shape for path, h in headers.items() if h.row_shape != shape}
    for path, other in others.items():
        if len(shape) != 1 or len(other) != 1:
            cause = f"a row has shape {other} here, and {shape} in {first}"
            raise ReadError(path, cause, remedy="Read files of each shape separately.")
    return pa.large_list(value_type) if others else shaped(value_type, shape)


def refused(file: File, refusal: Refusal) -> ReadError:
    cause, remedy = refusal.args
    return ReadError(file.path, cause, remedy=remedy)


def wrong_size(file: File, header: Header, size: int) -> ReadError:
    if size > header.end:
        remedy = "Save each array to a file of its own."
        return ReadError(file.path, "data follows the array's last row", header.end, remedy=remedy)
    cause = f"the file ends early: its {header.rows:,} rows need {header.end:,} bytes"
    return ReadError(file.path, cause, size, remedy="Copy it again.")
