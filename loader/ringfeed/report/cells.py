"""Values and types as short, printable text. Only what is shown of a value is converted."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import printable

_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_IMAGE = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<GIF>GIF8[79]a)"
    rb"|(?P<WEBP>RIFF....WEBP)|(?P<BMP>BM....\0\0\0\0)|(?P<TIFF>II\*\0|MM\0\*)",
    re.DOTALL,
)


class Image(NamedTuple):
    """Bytes that begin as an image file does."""

    format: str
    data: pa.Buffer

    def __str__(self) -> str:
        return f"<{self.format}, {size_text(len(self.data))}>"


Part: TypeAlias = str | Image


def cell(value: pa.Scalar, limit: int) -> list[Part]:
    """A value in at most `limit` columns of text, with its images apart.

    >>> "".join(cell(pa.scalar(list(range(1000))), 30))
    '[0, 1, 2, 3, 4,… (1,000 items)'
    """
    parts: list[Part] = []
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
    kept, room = list[Part](), limit - len(ending)
    for part in parts:
        if width_of(str(part)) > room:
            if isinstance(part, str):
                kept.append(_start(part, room))
            break
        kept.append(part)
        room -= width_of(str(part))
    return [*kept, ending]


def plain(value: pa.Scalar) -> pa.Scalar:
    """What a dictionary, extension, union or run-end value stands for."""
    wrappers = pa.DictionaryScalar | pa.ExtensionScalar | pa.UnionScalar | pa.RunEndEncodedScalar
    while isinstance(value, wrappers) and value.is_valid and value.type != pa.uuid():
        value = value.value
    return value


def is_string(value: pa.Scalar) -> bool:
    return value.type in _STRINGS


def leaf_text(value: pa.Scalar) -> str:
    """A number, time or the like. Python's own types can't hold every time that Arrow can."""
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
    """Arrow's name for a type, less what says nothing.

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


def is_number(kind: pa.DataType) -> bool:
    return any(f(kind) for f in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def size_text(size: float) -> str:
    """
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
    """The columns that text takes in a terminal."""
    return len(text) if text.isascii() else sum(map(_columns, text))


def cut(text: str, limit: int) -> str:
    return text if width_of(text[: 4 * limit + 1]) <= limit else f"{_start(text, limit - 1)}…"


def _columns(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _start(text: str, room: int) -> str:
    for index, character in enumerate(text):
        room -= _columns(character)
        if room < 0:
            return text[:index]
    return text


def _parts(value: pa.Scalar, limit: int) -> Iterator[Part]:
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
                key, member = item[0], item[1]
                yield from _parts(key, limit)
                yield ": "
                yield from _parts(member, limit)
            else:
                yield from _parts(item, limit)
        yield "}" if is_map else "]"
    else:
        yield printable(leaf_text(value))


def _bytes_part(value: Any, limit: int) -> Part:
    data = value.as_buffer()
    start = data[: min(len(data), 4 * limit + 16)].to_pybytes()  # a character has up to 4 bytes
    more = ""
    if len(start) < len(data):
        more = "…" * limit  # so that it is cut, however narrow the characters are
    if is_string(value):
        text = start.decode(errors="replace").replace("\\", "\\\\").replace('"', '\\"')
        return f'"{printable(text)}{more}"'
    if image := _IMAGE.match(start):
        return Image(str(image.lastgroup), data)
    return repr(start)


def _extent(value: pa.Scalar) -> str:
    if isinstance(value, pa.BinaryScalar):
        return size_text(len(value.as_buffer()))
    return counted(len(value.values), "item") if isinstance(value, pa.ListScalar) else ""
