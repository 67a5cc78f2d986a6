"""Where the ids lie in each file, and the files that can't be arrays of ids."""

import os
import struct
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from ...errors import ReadError
from ...files.file import File
from ...files.streams import read_fully
from ..npy_header import Refusal, read_header

_HEAD_BYTES = 12
_NPY_HEADER_BYTES = 4096
_MEGATRON_INDEX = b"MMIDIDX\0"
_LLM_C_TYPES = {20240520: "uint16", 20240801: "uint32"}  # by the header's first number
_LLM_C_HEADER_BYTES = 1024


class IdArray(NamedTuple):
    file: File
    dtype: np.dtype[Any]
    start: int  # in bytes
    ids: int


def array_in(file: File, dtype: np.dtype[Any] | None, offset: int) -> IdArray:
    """A file's first bytes tell whether it is a `.npy`, as headerless files bear that name too."""
    if file.size is None or file.compression:
        cause = "is compressed" if file.compression else "is a pipe"
        remedy = "Windows are read at random, so save the ids as a plain file."
        raise ReadError(file.path, cause, remedy=remedy)
    if not file.size:
        return IdArray(file, np.dtype(np.uint8), 0, 0)
    head = bytearray(_HEAD_BYTES)
    with closing(file.open(0, _HEAD_BYTES)) as stream:
        read_fully(stream, head)
    if head.startswith(MAGIC_PREFIX):
        return _npy_array(file, dtype)
    _refuse_known_headers(file, head, offset)
    if dtype is None:
        remedy = 'Pass the type that it was written with, such as dtype="uint16".'
        raise ReadError(file.path, "has no header that tells the type of its ids", remedy=remedy)
    ids, rest = divmod(file.size - offset, dtype.itemsize)
    if ids < 0 or rest:
        cause = f"its {file.size:,} bytes, less offset={offset}, are no whole number of {dtype} ids"
        raise ReadError(file.path, cause, remedy="Check dtype= and offset=, or copy it again.")
    return IdArray(file, dtype, offset, ids)


def _npy_array(file: File, dtype: np.dtype[Any] | None) -> IdArray:
    try:
        with closing(file.open(0, _NPY_HEADER_BYTES)) as stream:
            header = read_header(stream, file.size or 0)
    except Refusal as refusal:
        cause, remedy = refusal.args
        raise ReadError(file.path, cause, remedy=remedy) from None
    assert header is not None
    if header.row_shape or header.dtype.kind not in "iu":
        cause = f"holds {header.dtype} of shape {(header.rows, *header.row_shape)}, not flat ids"
        raise ReadError(file.path, cause, remedy='To read its rows, pass format="npy".')
    if dtype is not None and dtype != header.dtype:
        cause = f"holds {header.dtype}, but dtype= says {dtype}"
        raise ReadError(file.path, cause, remedy="Leave dtype= out for .npy files.")
    if header.end != file.size:
        cause = f"has {file.size:,} bytes, but its {header.rows:,} ids need {header.end:,}"
        raise ReadError(file.path, cause, remedy="Copy it again.")
    return IdArray(file, header.dtype, header.start, header.rows)


def _refuse_known_headers(file: File, head: bytearray, offset: int) -> None:
    """Any bytes pass for ids, so these would be trained on in silence."""
    if head.startswith(_MEGATRON_INDEX):
        remedy = "Read the .bin files alone, with a pattern such as 'data/*.bin'."
        raise ReadError(file.path, "is a Megatron index, and holds no ids", remedy=remedy)
    magic, _, ids = struct.unpack("<iiI", head)
    name = _LLM_C_TYPES.get(magic)
    if name is None or offset >= _LLM_C_HEADER_BYTES:
        return
    if file.size == _LLM_C_HEADER_BYTES + ids * np.dtype(name).itemsize:
        remedy = f'Pass offset={_LLM_C_HEADER_BYTES} and dtype="{name}".'
        raise ReadError(file.path, "starts with llm.c's header", remedy=remedy)


def refuse_strangers(files: Sequence[File]) -> None:
    """A folder of ids often holds a script or a vocabulary too, which only names give away."""
    examples: dict[str, str] = {}
    for file in files:
        _, suffix = os.path.splitext(file.path.lower())
        examples.setdefault(suffix.rstrip("0123456789-_."), file.path)
    if len(examples) > 1:
        one, other, *_ = examples.values()
        raise ValueError(
            f"{one!r} and {other!r} end differently, so one of them may hold no ids. Name the "
            "files of ids alone, with a pattern such as 'data/*.bin'."
        )
