"""What the plain readers of binary records share: one record at a time, from a file or FIFO."""

import os
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, TypeVar

from ..errors import ReadError
from ..files.file import File
from ..memory import Bytes
from ..reader import MAX_RECORD_BYTES, Frame
from .frames import cut_frames

_FRAME_BYTES = 256 << 10
_R = TypeVar("_R", bound="RecordReader")


class RecordReader(ABC):
    """An iterable context manager. A subclass says where records end, and unpacks them.

    A damaged record raises in its turn, and the next read goes on after it. Once the framing is
    lost every read raises, so that damage is never taken for the end.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        file_creation_timeout: float = 120,
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> None:
        if max_record_bytes < 1:
            raise ValueError(f"max_record_bytes must be at least 1, not {max_record_bytes!r}.")
        self.max_record_bytes = max_record_bytes
        self._file = File(os.fspath(path), None, creation_timeout=file_creation_timeout)
        self._frames: Generator[Frame, None, None] | None = None
        self._records: Iterator[bytes | ReadError] = iter(())
        self._failure: BaseException | None = None

    @abstractmethod
    def _cut(self, data: Bytes, target: int, final: bool) -> int:
        """The format's `frames.Cut`."""

    @abstractmethod
    def _unpack(self, frame: Frame) -> Sequence[bytes | ReadError]:
        """A frame's records, with an error in the place of each damaged one."""

    def read_record(self) -> bytes | None:
        """The next record, or None at the end."""
        while (record := next(self._records, None)) is None:
            if self._failure:
                raise self._failure
            self._frames = self._frames or self._open()
            try:
                frame = next(self._frames, None)
                if frame is None:
                    return None
                self._records = iter(self._unpack(frame))
            except BaseException as error:  # a generator that has raised looks finished
                self.close()
                self._failure = error
                raise
        if isinstance(record, ReadError):
            raise record
        return record

    def close(self) -> None:
        """Close the file. Reading after this is an error."""
        if self._frames:
            self._frames.close()
        self._records = iter(())
        self._failure = ValueError(f"The reader of {self._file.path} is closed.")

    def _open(self) -> Generator[Frame, None, None]:
        limit = self.max_record_bytes
        frames: Any = cut_frames(self._file, self._cut, _FRAME_BYTES, limit, eager=True)
        with closing(frames):
            yield from frames

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.read_record, None)

    def __enter__(self: _R) -> _R:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
