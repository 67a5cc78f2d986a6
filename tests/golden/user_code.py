"""A user's formats and steps. A cache's key holds their bytecode, so never edit one."""

import io

import numpy as np
import pyarrow as pa

from ringfeed_readers import Frame, FramedReader, IndexedReader, Reader, ReadError, damaged


class Lengths(Reader):
    def schema(self):
        return pa.schema({"length": pa.int64()})

    def read(self, split, schema):
        with split.file.open_binary() as file:
            yield pa.record_batch({"length": [len(line) for line in file]}, self.schema())


class Numbers(FramedReader):
    """A number on each line, as in "Adding a format"."""

    def frames(self, split):
        offset, line = 0, 1
        with split.file.open_binary() as file:
            while lines := file.readlines(split.chunk_bytes):
                data = np.frombuffer(b"".join(lines), np.uint8)
                yield Frame(split.file, offset, data, line)
                offset += len(data)
                line += len(lines)

    def infer(self, frames):
        return pa.schema({"id": pa.int64()})

    def decode(self, frame, schema):
        numbers = []
        for line, text in enumerate(io.BytesIO(frame.data), frame.line):
            try:
                numbers.append(int(text))
            except ValueError:
                damaged(ReadError(frame.file.path, "not a number", line=line))
        return pa.record_batch({"id": pa.array(numbers, pa.int64())})


class Slots(IndexedReader):
    """One file of lines of 12 bytes, with a number on each."""

    size = 12

    def __init__(self, source):
        super().__init__(source)
        (self.file,) = source.files

    def schema(self):
        return pa.schema({"id": pa.int64()})

    def __len__(self):
        return self.file.size // self.size

    def texts(self, indices):
        with self.file.open_random() as file:
            return [file.read_at(self.size, index * self.size) for index in indices.tolist()]

    def take(self, indices):
        return pa.record_batch({"id": list(map(int, self.texts(indices)))}, self.schema())


class CheckedSlots(Slots):
    def take(self, indices):
        numbers = []
        for index, text in zip(indices.tolist(), self.texts(indices), strict=True):
            try:
                numbers.append(int(text))
            except ValueError:
                damaged(ReadError(self.file.path, "not a number", offset=index * self.size))
        return pa.record_batch({"id": numbers}, self.schema())


class WideSlots(Slots):
    def __init__(self, source, *, width=300):
        super().__init__(source)
        self.width = width

    def row_bytes(self):
        return self.width

    def identity(self):
        return f"{len(self)} slots"


def doubled(batch):
    return {"twice": batch["id"].to_numpy() * 2}


def is_even(batch):
    return batch["id"].to_numpy() % 2 == 0


def capturing(value):
    def step(batch):
        return batch if value is not None else None

    return step
