"""File formats for ringfeed. Nothing here knows of processes, shuffling, ranks or torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import ReadError, damaged
from .io.file import File
from .reader import Frame, FramedReader, IndexedReader, Reader, Source, Split
from .registry import registry

if TYPE_CHECKING:
    from .formats.lines import TextLineRecordReader
    from .formats.recordio import RecordIOReader
    from .formats.tfrecord import TFRecordReader

register = registry.register

# A worker loads only the format that it reads.
_HOMES = {
    "RecordIOReader": ".formats.recordio",
    "TFRecordReader": ".formats.tfrecord",
    "TextLineRecordReader": ".formats.lines",
}

__all__ = [
    "File",
    "Frame",
    "FramedReader",
    "IndexedReader",
    "ReadError",
    "Reader",
    "RecordIOReader",
    "Source",
    "Split",
    "TFRecordReader",
    "TextLineRecordReader",
    "damaged",
    "register",
    "registry",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ringfeed_readers' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
