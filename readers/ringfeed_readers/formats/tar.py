"""The `tar` format: WebDataset shards, with a row for each run of members that share a key."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import dropwhile, islice, takewhile

import numpy as np
import pyarrow as pa

from .. import _tar
from .._tar import Stop
from ..errors import Doubt, ReadError, damaged, ignoring_damage
from ..framing import LostFraming, error_in, marked_frames, too_long
from ..memory import Bytes, Indices, allocate, ceil_div
from ..reader import CHUNK_BYTES, Bookmark, Frame, FramedReader, Source, Split
from .common import no_columns, refused_rows
from .json_types import is_json, parse_cells

_KEY = "__key__"
_MAX_FIELDS = 1024
_LOOK_AHEAD_BYTES = 32 << 20  # as stored: searching a larger file would delay the first batch

_STOPS = {
    Stop.CUT: ("the file ends inside a member", "Copy it again."),
    Stop.NO_END: (
        "the archive has no end marker, so members may be missing",
        "Copy it again, or close the archive when writing it.",
    ),
    Stop.BAD_HEADER: (
        "a member's header is malformed or doesn't match its checksum",
        "The file is damaged or isn't a tar: check format= and compression=.",
    ),
    Stop.LONG_HEADER: (
        f"a member's headers are longer than {_tar.MAX_HEADER_BYTES >> 20} MiB",
        "Write the archive again without extended attributes.",
    ),
    Stop.AFTER_END: (
        "data follows the archive's end marker",
        "If the file is several archives joined, pass concatenated=True.",
    ),
}
_FAULTS = {
    "repeated": ("has field {!r} twice", "Give each member a name of its own."),
    "utf8": ("has a member whose name isn't UTF-8", "Rename the member."),
    "sparse": ("has field {!r} as a sparse file", "Write the archive again without --sparse."),
}


class TarFormat(FramedReader):
    """WebDataset samples: `__key__`, and a binary column for each extension.

    >>> import tarfile, ringfeed
    >>> with tarfile.open(tmp_path / "shard.tar", "w") as archive:
    ...     for name in ["a.jpg", "a.cls", "b.jpg"]:
    ...         archive.addfile(tarfile.TarInfo(name))
    >>> ringfeed.read(tmp_path / "shard.tar").head(2).to_pydict()
    {'__key__': ['a', 'b'], 'cls': [b'', None], 'jpg': [b'', b'']}

    With `concatenated`, another archive may follow an end marker, as from `cat *.tar`. A key is a
    name's "prefix", up to its first dot, or its "stem", up to its last. With `skip_links`, members
    that are links are left out.
    """

    suffixes = (".tar", ".tgz")

    def __init__(
        self,
        source: Source,
        *,
        concatenated: bool = False,
        key: str | None = None,
        skip_links: bool = False,
    ) -> None:
        super().__init__(source)
        if key not in (None, "prefix", "stem"):
            raise ValueError(f'key must be "prefix" or "stem", not {key!r}.')
        self.key, self._by_stem = key, key == "stem"
        self.concatenated, self._skips_links = bool(concatenated), skip_links

    def frames(self, split: Split, after: Bookmark = ()) -> Generator[Frame, None, None]:
        limit = self.source.max_record_bytes
        rules = min(limit, 2**62), self.concatenated, self._by_stem

        def cut(data: Bytes, target: int, final: bool) -> int:
            end, stop = _tar.cut(data, target, final, *rules)
            if stop is Stop.TOO_LONG:
                raise too_long(end, limit)
            if stop is not Stop.FINE:
                raise LostFraming(end, *_STOPS[stop])
            return end

        # A sample is held with its own headers and the next one's, so `cut` refuses first.
        return marked_frames(split, cut, limit + 2 * _tar.MAX_HEADER_BYTES, after)

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        return (self.decode(frame, schema) for frame in self._whole_samples(split, schema))

    def chunks(self, split: Split, schema: pa.Schema | None, first: int) -> Iterator[Frame]:
        return islice(self._whole_samples(split, schema), first, None)

    def chunks_after(
        self, split: Split, schema: pa.Schema | None, bookmark: Bookmark
    ) -> Iterator[Frame]:
        """Go on from a bookmark, which ends with 1 if a search found no key that comes again.

        The keys before the bookmark are unknown. So an archive that wasn't searched is read from
        its start after all, at the first sign of a sample whose members aren't adjacent.
        """
        end, searched = bookmark[:-1], bookmark[-1]
        keys = self._keys(schema)
        doubtful: list[int] = []  # the offset of the first frame that may hold a part of a sample

        def is_sure(frame: Frame) -> bool:
            offset, _, lacking = keys.add(frame.data)
            if offset >= 0 or lacking:
                doubtful.append(frame.offset)
            return not doubtful

        def marked(frame: Frame) -> Frame:
            return replace(frame, bookmark=(*frame.bookmark, searched))

        with closing(self.frames(split, end)) as frames:
            yield from map(marked, frames if searched else takewhile(is_sure, frames))
        if doubtful:
            again = self._whole_samples(split, schema)
            yield from dropwhile(lambda frame: frame.offset < doubtful[0], again)

    def infer(self, frames: Iterable[Frame]) -> pa.Schema:
        names, keys = {*self.source.types}, self._keys(None)
        for frame in frames:
            if frame.offset == 0:  # another file starts
                keys = self._keys(None)
            offset, key, _ = keys.add(frame.data)
            if offset >= 0:
                damaged(_scattered(frame, offset, key))
            columns = self._columns(frame)
            if self.key is None:
                _refuse_dotted_keys(frame, columns)
            names.update(columns.sizes())
            if self.source.columns is None and len(names) > _MAX_FIELDS + 1:
                cause = f"the members have over {_MAX_FIELDS:,} different extensions"
                remedy = 'A field\'s name starts at the first dot. Pass key="stem", or columns=.'
                raise error_in(frame, 0, cause, remedy)
        fields = dict.fromkeys(sorted(names - {_KEY}), pa.large_binary())
        return pa.schema({_KEY: pa.large_string()} | fields)

    def record_starts(self, frame: Frame) -> Indices:
        return np.frombuffer(_tar.starts(frame.data, self._by_stem), np.int64)

    def decode(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        columns = self._columns(frame)
        sizes = columns.sizes()
        arrays = {f.name: _array(columns, f, sizes.get(f.name, 0)) for f in schema}
        if self.source.columns is None:  # the caller refuses unknown fields
            unknown = (name for name in sizes if name not in arrays)
            arrays |= {
                name: pa.nulls(columns.rows, pa.large_binary()) for name in islice(unknown, 16)
            }
        if not arrays:
            return no_columns(columns.rows)
        batch = pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays))
        if nested := [field for field in schema if is_json(field.type)]:
            keys = _array(columns, pa.field(_KEY, pa.large_string()), sizes.get(_KEY, 0))
            batch = _with_json_parsed(frame, batch, keys, nested)
        return batch

    def _columns(self, frame: Frame) -> _tar.Columns:
        """Find where the values of a frame's samples lie, and report the damaged samples."""
        columns = _tar.Columns(frame.data, self._by_stem)
        for fault, offset, key, field in columns.faults():
            cause, remedy = _FAULTS[fault]
            cause = f"sample {_shown(key)!r} {cause.format(_shown(field))}"
            damaged(error_in(frame, offset, cause, remedy))
        # A link's bytes are elsewhere: gigabytes back, perhaps, or outside the archive.
        for kind, offset, key, field in () if self._skips_links else columns.links():
            if self.source.columns is None or _shown(field) in self.source.columns:
                cause = f"the member {_shown(key + b'.' + field)!r} is a {kind} link, with no bytes"
                remedy = (
                    "Write the archive again with tar --dereference --hard-dereference, or pass "
                    "skip_links=True to leave such members out."
                )
                raise Doubt(frame.file.path, cause, frame.offset + offset, remedy=remedy)
        return columns

    def _keys(self, schema: pa.Schema | None) -> _tar.Keys:
        names = [] if schema is None else [name for name in schema.names if name != _KEY]
        return _tar.Keys(names, self._by_stem)

    def _whole_samples(self, split: Split, schema: pa.Schema | None) -> Iterator[Frame]:
        """Yield the frames, up to the first that is known to hold only a part of a sample.

        A sample that lacks a column may have it further on. Before one is given out, the file is
        searched if that is cheap, or if errors are skipped and so a late one would stop nothing.

        A bookmark can't hold the keys so far. So unless the file was searched, a frame has one only
        where forgetting them can change no row: all samples were whole, and errors are raised.
        """
        size, skips = split.file.size, self.source.skip_errors
        may_search = size is not None and (size <= _LOOK_AHEAD_BYTES or skips)
        keys, searched, all_whole = self._keys(schema), False, True

        def checked(frame: Frame) -> Frame:
            nonlocal searched, all_whole
            offset, key, lacking = keys.add(frame.data)
            if offset >= 0:
                raise _scattered(frame, offset, key)
            all_whole = all_whole and not lacking
            if lacking and may_search and not searched:
                if error := self._find_scattered(split):
                    raise error
                searched = True
            if frame.bookmark and (searched or (all_whole and not skips)):
                return replace(frame, bookmark=(*frame.bookmark, int(searched)))
            return replace(frame, bookmark=())

        with closing(self.frames(split)) as frames:
            yield from map(checked, frames)

    def _find_scattered(self, split: Split) -> ReadError | None:
        """Search the whole file for a sample whose members aren't adjacent."""
        keys, frames = self._keys(None), self.frames(replace(split, chunk_bytes=CHUNK_BYTES))
        with closing(frames), ignoring_damage():  # other damage is raised when its turn comes
            for frame in frames:
                offset, key, _ = keys.add(frame.data)
                if offset >= 0:
                    return _scattered(frame, offset, key)
        return None


def _array(columns: _tar.Columns, field: pa.Field, size: int) -> pa.Array:
    rows = columns.rows
    validity, values = allocate(ceil_div(rows, 8)), allocate(size)
    offsets = allocate(8 * (rows + 1)).view(np.int64)
    nulls = columns.fill(field.name, validity, offsets, values)
    buffers = [pa.py_buffer(validity) if nulls else None, *map(pa.py_buffer, (offsets, values))]
    type = pa.large_string() if field.name == _KEY else pa.large_binary()
    array = pa.Array.from_buffers(type, rows, buffers, nulls)
    if pa.types.is_integer(field.type) or pa.types.is_floating(field.type):
        with suppress(pa.ArrowInvalid):  # numbers are cast from text; the caller refuses the rest
            return array.cast(pa.large_string())
    return array


def _with_json_parsed(
    frame: Frame, batch: pa.RecordBatch, keys: pa.Array, fields: list[pa.Field]
) -> pa.RecordBatch:
    """Parse the fields that have a nested type as JSON. Samples that fail are `damaged`."""
    for field in fields:
        index, type = batch.schema.get_field_index(field.name), field.type
        if (parsed := parse_cells(batch[index], type)) is None:
            refused = list(refused_rows(batch[index], partial(parse_cells, type=type)))
            for row in refused:
                cause = f"field {field.name!r} of sample {keys[row].as_py()!r} is no JSON {type}"
                remedy = "Mend it, or change its type in schema=."
                damaged(error_in(frame, 0, cause, remedy))
            kept = np.delete(np.arange(len(batch)), refused)
            batch, keys = batch.take(kept), keys.take(kept)
            parsed = parse_cells(batch[index], type)
        batch = batch.set_column(index, field.name, parsed)
    return batch


def _refuse_dotted_keys(frame: Frame, columns: _tar.Columns) -> None:
    """Raise if a dot in a number seems to have ended the keys too early, which merges samples.

    A field such as `0.jpg` is no sign of that if every sample has it.
    """
    for name, size in columns.sizes().items():
        start, dot, _ = name.partition(".")
        if not dot or not start[:1].isdigit():
            continue
        if not start.isdigit() or _array(columns, pa.field(name, pa.binary()), size).null_count:
            cause = f"a key ends at its name's first dot, which gives the field {name!r}"
            remedy = 'Pass key="stem" to end it at the last dot, or key="prefix" to keep it.'
            raise Doubt(frame.file.path, cause, remedy=remedy)


def _scattered(frame: Frame, offset: int, key: bytes) -> ReadError:
    cause = f"the members of sample {_shown(key)!r} aren't adjacent"
    remedy = "Write the archive again in order of name, as with tar --sort=name."
    return error_in(frame, offset, cause, remedy)


def _shown(name: bytes) -> str:
    return name[:300].decode(errors="backslashreplace")
