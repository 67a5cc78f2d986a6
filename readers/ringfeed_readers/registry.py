"""Format names, and the ordered creators of a reader for each."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, TypeAlias, TypeVar

from .reader import Reader, Source

ENTRY_POINT_GROUP = "ringfeed.readers"
COMMON_OPTIONS = (
    "on_error, max_errors, compression, filesystem, cache_dir, cache_bytes, "
    "file_creation_timeout and max_record_bytes"
)

Creator: TypeAlias = Callable[..., Reader]
_C = TypeVar("_C", bound=Creator)


class Registry:
    """Maps a format's name to its creators, each called as `creator(source, **options)`.

    A creator declines options by lacking their keywords, or by raising `NotImplementedError`.

    >>> "parquet" in registry.names()
    True
    """

    def __init__(self, built_in: dict[str, list[str]] | None = None) -> None:
        self._built_in = built_in or {}
        self._loaded: dict[str, list[Creator]] | None = None

    def register(self, name: str, *, first: bool = False) -> Callable[[_C], _C]:
        """A decorator that appends a creator to a format's list, or puts it `first`.

        Running a definition again, as a notebook cell does, replaces it in its place.
        """

        def add(creator: _C) -> _C:
            creators = self._creators().setdefault(name.lower(), [])
            is_top_level = "<" not in getattr(creator, "__qualname__", "<")
            for index, other in enumerate(creators):
                if other is creator or (is_top_level and _title(other) == _title(creator)):
                    creators[index] = creator
                    return creator
            creators.insert(0 if first else len(creators), creator)
            return creator

        return add

    def names(self) -> list[str]:
        """The known formats, sorted."""
        return sorted(self._creators())

    def suffixes(self, name: str) -> tuple[str, ...]:
        """The file name endings that mean this format."""
        found = (s for creator in self[name] for s in getattr(creator, "suffixes", ()))
        return tuple(dict.fromkeys(suffix.lower() for suffix in found))

    def create(self, name: str, source: Source, **options: Any) -> Reader:
        """A reader from the first creator that accepts the options."""
        return next(self._readers(name, source, options))

    def create_all(self, name: str, source: Source, **options: Any) -> list[Reader]:
        """A reader from every creator that accepts the options, in order."""
        return list(self._readers(name, source, options))

    def __getitem__(self, name: str) -> list[Creator]:
        creators = self._creators().get(name.lower())
        if not creators:
            raise ValueError(f"Unknown format {name!r}. Known: {', '.join(self.names())}.")
        return list(creators)

    def __repr__(self) -> str:
        lines = []
        for name in self.names():
            lines.append(f"{name}  {' '.join(self.suffixes(name))}".rstrip())
            lines += [f"    {_title(c)}({', '.join(_options_of(c))})" for c in self[name]]
        return "\n".join(lines)

    def _readers(self, name: str, source: Source, options: dict[str, Any]) -> Iterator[Reader]:
        accepted, refusal = False, None
        for creator in self[name]:
            try:
                inspect.signature(creator).bind(source, **options)
            except TypeError as error:
                refusal = refusal or str(error)
                continue
            try:
                reader = creator(source, **options)
            except NotImplementedError as error:
                refusal = str(error)
                continue
            accepted = True
            yield reader
        if not accepted:
            own = dict.fromkeys(option for c in self[name] for option in _options_of(c))
            raise TypeError(
                f"Format {name!r} can't take these options: {refusal}. Its own are: "
                f"{', '.join(own) or 'none'}. Every format takes columns, schema, {COMMON_OPTIONS}."
            )

    def _creators(self) -> dict[str, list[Creator]]:
        """Built-in formats come first, then installed packages', then those of this process."""
        if self._loaded is None:
            self._loaded = {
                name: [_load(path) for path in paths] for name, paths in self._built_in.items()
            }
            for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda e: e.value):
                try:
                    self.register(entry.name)(entry.load())
                except Exception as error:  # one broken package must not take every format along
                    warnings.warn(f"The reader {entry.value} can't load: {error!r}", stacklevel=2)
        return self._loaded


def _options_of(creator: Creator) -> list[str]:
    return list(inspect.signature(creator).parameters)[1:]


def _title(creator: Creator) -> str:
    return f"{creator.__module__}.{getattr(creator, '__qualname__', type(creator).__name__)}"


def _load(path: str) -> Creator:
    module, _, name = path.partition(":")
    creator: Creator = getattr(import_module(f".formats.{module}", __package__), name)
    return creator


registry = Registry(
    {
        "arrow": ["arrow.reader:ArrowFormat"],
        "csv": ["csv.reader:CsvFormat"],
        "files": ["files:FilesFormat"],
        "json": ["json:JsonFormat"],
        "jsonl": ["json:JsonlFormat"],
        "lines": ["lines:LinesFormat"],
        "npy": ["npy:NpyFormat"],
        "npz": ["npy:NpzFormat"],
        "parquet": ["parquet.reader:ParquetFormat"],
        "recordio": ["recordio:RecordIOFormat"],
        "tar": ["tar:TarFormat"],
        "tfrecord": ["tfrecord:TFRecordFormat"],
        "tokens": ["tokens:TokensFormat"],
    }
)
