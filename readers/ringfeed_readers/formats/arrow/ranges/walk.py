"""The layout of a stream that lies among many files that were taken to have footers.

Its split was cut into ranges before it was opened, so each range must find its record batches.
"""

import pyarrow as pa

from ....io.file import File
from ...common import reading
from ..footer import CONTINUATION, DICTIONARY, RECORD_BATCH, SCHEMA, Extent, Message
from ..layout import Damage, Layout, parsing


def walk_stream(file: File) -> Layout:
    """A stream's layout, found by stepping from each message's metadata to the next."""
    layout, offset = Layout(file), 0
    prelude: list[tuple[int | None, Extent]] = []  # each with its dictionary's id
    with reading(file, "its Arrow messages"), file.open_random() as stream:
        try:
            while offset < (file.size or 0):
                with parsing(file, "an Arrow message", offset):
                    extent, message = _message_at(stream, offset)
                    layout.has_end = message is None
                    prelude = _add_message(layout, prelude, extent, message)
                offset = extent.end
        except Damage as damage:
            layout.damage = damage.again()
    return layout


def _message_at(stream: pa.NativeFile, offset: int) -> tuple[Extent, Message | None]:
    """The message is None for the marker that ends a stream."""
    left = stream.size() - offset
    data = stream.read_at(min(left, 4096), offset)
    prefix = 8 if data.startswith(CONTINUATION) else 4
    header = prefix + int.from_bytes(data[prefix - 4 : prefix], "little")
    if header > left:
        raise pa.ArrowInvalid("the file is cut short, or is not Arrow IPC data")
    if header == prefix:
        return Extent(offset, header, 0), None
    message = Message.framed(
        data[:header] if header <= len(data) else stream.read_at(header, offset)
    )
    if not 0 <= message.body_bytes() <= left - header:
        raise pa.ArrowInvalid("the file is cut short")
    return Extent(offset, header, message.body_bytes()), message


def _add_message(
    layout: Layout,
    prelude: list[tuple[int | None, Extent]],
    extent: Extent,
    message: Message | None,
) -> list[tuple[int | None, Extent]]:
    """Note a record batch in the layout. The result is the prelude of the messages after this."""
    if message is None:
        return []
    if message.kind == SCHEMA and not prelude:
        return [(None, extent)]
    if message.kind == DICTIONARY and prelude:
        id, adds = message.dictionary()
        return [entry for entry in prelude if adds or entry[0] != id] + [(id, extent)]
    if message.kind == RECORD_BATCH and prelude:
        layout.headers[len(layout.extents)] = message.header()
        layout.extents.append(extent)
        layout.preludes.append(tuple(needed for _, needed in prelude))
        return prelude
    raise pa.ArrowInvalid("it is of a kind that doesn't belong there")
