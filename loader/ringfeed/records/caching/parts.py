"""The task that writes some chunks as one part of a cache."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from ..._gather import Gather
from ...memory import arrow_blocks
from ...memory.ring import Block
from ...tasks.context import TaskContext
from ...tasks.failure import Failure
from .store import PartFile, written


@dataclass
class WriteTask:
    path: Path
    blocks: list[Block]
    schema: bytes

    def run(self, context: TaskContext) -> PartFile | Failure:
        try:
            wire = arrow_blocks.schema_from_key(self.schema)
            sources = [arrow_blocks.source_in(context.chunks.view(block)) for block in self.blocks]
            gather = Gather(wire.layout, sources, arrow_blocks.all_rows(sources))
            return write_part(self.path, arrow_blocks.copied(gather, wire.schema))
        except Exception as error:
            return Failure(error)


def write_part(path: Path, batch: pa.RecordBatch) -> PartFile:
    with written(path) as file:
        summing = _Summing(file)
        with pa.ipc.new_file(summing, batch.schema) as writer:
            writer.write_batch(batch)
    return PartFile(len(batch), summing.size, summing.crc)


class _Summing:
    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size, self.crc = file, 0, 0

    def write(self, data: bytes) -> None:
        self.size += self._file.write(data)
        self.crc = zlib.crc32(data, self.crc)
