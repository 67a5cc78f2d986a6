"""Arrow values, types and quantities as short, printable text."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import printable
from ringfeed_readers.memory import TEXT_TYPES

_IMAGE_SIGNATURE = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<GIF>GIF8[79]a)"
    rb"|(?P<WEBP>RIFF....WEBP)|(?P<BMP>BM....\0\0\0\0)|(?P<TIFF>II\*\0|MM\0\*)",
    re.DOTALL,
)


class ImageBytes(NamedTuple):
    """Bytes that begin as an image file does."""

    format: str
    data: pa.Buffer

    def __str__(self) -> str:
        return f"<{self.format}, {size_text(len(self.data))}>"


CellPart: TypeAlias = str | ImageBytes


def cell(value: pa.Scalar, limit: int) -> list[CellPart]:
    """Show a value in at most `limit` terminal columns. Each image in it is a part of its own.

    Only what is shown gets converted, so a huge value costs no more than a small one.

    >>> "".join(cell(pa.scalar(list(range(1000))), 30))
    '[0, 1, 2, 3, 4,… (1,000 items)'
    """
    parts: list[CellPart] = []
    used = 0
    for part in _parts(value, limit):
        parts.append(part)
        used += width_of(str(part))
        if used > limit:
            break
    else:
        return parts
    extent = _extent(plain(value))
    ending = f"… ({extent})" if extent and len(extent) + 12 <= limit else "…"
    kept, room = list[CellPart](), limit - len(ending)
    for part in parts:
        if width_of(str(part)) > room:
            if isinstance(part, str):
                kept.append(_start(part, room))
            break
        kept.append(part)
        room -= width_of(str(part))
    return [*kept, ending]


def plain(value: pa.Scalar) -> pa.Scalar:
    """Unwrap a dictionary, extension, union or run-end value to the value that it stands for."""
    wrappers = pa.DictionaryScalar | pa.ExtensionScalar | pa.UnionScalar | pa.RunEndEncodedScalar
    while isinstance(value, wrappers) and value.is_valid and value.type != pa.uuid():
        value = value.value
    return value


def leaf_text(value: pa.Scalar) -> str:
    """The text of a value that is neither nested, a string nor bytes.

    Arrow formats the times, because Python's own types can't hold every time that Arrow can.
    """
    kind = value.type
    if pa.types.is_floating(kind):
        return str(np.dtype(f"float{kind.bit_width}").type(value.as_py()))
    if pa.types.is_boolean(kind):
        return "true" if value.as_py() else "false"
    if pa.types.is_duration(kind):
        return f"{value.value} {kind.unit}"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind):
        try:
            return re.sub(r"\.0+(?!\d)", "", value.cast(pa.string()).as_py())
        except pa.ArrowException:  # such as a time zone that this machine doesn't know
            return str(value.value)
    return str(value.as_py())


def type_text(kind: pa.DataType) -> str:
    """Arrow's name for a type, without noise such as the name of a list's items.

    >>> type_text(pa.list_(pa.float32(), 4)), type_text(pa.fixed_shape_tensor(pa.uint8(), [2, 3]))
    ('list<float32>[4]', 'tensor<uint8>[2, 3]')
    """
    if pa.types.is_floating(kind):
        return f"float{kind.bit_width}"
    if isinstance(kind, pa.FixedShapeTensorType):
        return f"tensor<{type_text(kind.value_type)}>{kind.shape}"
    if pa.types.is_fixed_size_list(kind):
        return f"list<{type_text(kind.value_type)}>[{kind.list_size}]"
    if pa.types.is_dictionary(kind):
        return f"dictionary<{type_text(kind.value_type)}>"
    if pa.types.is_map(kind):
        return f"map<{type_text(kind.key_type)}, {type_text(kind.item_type)}>"
    if pa.types.is_struct(kind):
        return f"struct<{', '.join(f'{printable(f.name)}: {type_text(f.type)}' for f in kind)}>"
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return f"{str(kind).partition('<')[0]}<{type_text(kind.value_type)}>"
    return printable(str(kind))


def size_text(size: float) -> str:
    """A number of bytes in decimal units.

    >>> size_text(999), size_text(1500), size_text(999_999), size_text(3 * 10**12)
    ('999 B', '1.5 kB', '1.0 MB', '3.0 TB')
    """
    if size < 1000:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB", "TB", "PB"):  # noqa: B007
        size /= 1000
        if size < 999.95:
            break
    return f"{size:.1f} {unit}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def width_of(text: str) -> int:
    """The number of columns that printable text takes in a terminal."""
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth  # its tables are slow to import

    return wcswidth(text)


def cut(text: str, limit: int) -> str:
    """Shorten text to `limit` terminal columns, and mark the cut with an ellipsis."""
    return text if width_of(text[: 4 * limit + 1]) <= limit else f"{_start(text, limit - 1)}…"


def _start(text: str, room: int) -> str:
    """The longest start of `text` that fits in `room` terminal columns."""
    lengths = range(1, len(text) + 1)
    return text[: bisect_right(lengths, room, key=lambda length: width_of(text[:length]))]


def _parts(value: pa.Scalar, limit: int) -> Iterator[CellPart]:
    value = plain(value)
    if not value.is_valid:
        yield "null"
    elif isinstance(value, pa.BinaryScalar):
        yield _bytes_part(value, limit)
    elif isinstance(value, pa.StructScalar):
        yield "{"
        for index, field in enumerate(value.type):
            separator = ", " if index else ""
            yield f"{separator}{printable(field.name)}: "
            yield from _parts(value[index], limit)
        yield "}"
    elif isinstance(value, pa.ListScalar):
        is_map = pa.types.is_map(value.type)
        yield "{" if is_map else "["
        for index, item in enumerate(value.values):
            yield ", " if index else ""
            if is_map:
                yield from _parts(item[0], limit)
                yield ": "
                yield from _parts(item[1], limit)
            else:
                yield from _parts(item, limit)
        yield "}" if is_map else "]"
    else:
        yield printable(leaf_text(value))


def _bytes_part(value: pa.BinaryScalar, limit: int) -> CellPart:
    data = value.as_buffer()
    start = data[: min(len(data), 4 * limit + 16)].to_pybytes()  # a character has up to 4 bytes
    if value.type in TEXT_TYPES:
        # The padding makes `cell` cut an incomplete string, however narrow its characters are.
        more = "…" * limit if len(start) < len(data) else ""
        text = start.decode(errors="replace").replace("\\", "\\\\").replace('"', '\\"')
        return f'"{printable(text)}{more}"'
    if image := _IMAGE_SIGNATURE.match(start):
        return ImageBytes(str(image.lastgroup), data)
    return repr(start)


def _extent(value: pa.Scalar) -> str:
    """The size of a string or the length of a list, to be shown where the value is cut."""
    if isinstance(value, pa.BinaryScalar):
        return size_text(len(value.as_buffer()))
    return counted(len(value.values), "item") if isinstance(value, pa.ListScalar) else ""
