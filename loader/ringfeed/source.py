"""`Source`: where rows come from, what it can do, and the steps that its rows go through.

A source gives its rows either chunk by chunk, or by their numbers (`IndexedSource`). Only this
module asks which kind of reader a source has. Everything else goes by `Source.traits`.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import ReadError, printable
from ringfeed_readers.find.folders import Folder
from ringfeed_readers.forks import cached_property
from ringfeed_readers.indexing import IndexedSplit
from ringfeed_readers.io.file import File
from ringfeed_readers.memory import Indices
from ringfeed_readers.places import Choice
from ringfeed_readers.reader import (
    SAMPLE_FILES,
    FramedReader,
    IndexedReader,
    Split,
    Splitting,
    overrides,
)
from ringfeed_readers.scan import Scan

from .batch.specs import Provenance
from .order.rules import RowSizes, SourceTraits, StepFacts, derive
from .order.samplers import AllRows, First, Sampler, Sampling, Subset
from .runtime.bad_rows import Reread, Trail
from .runtime.blocks import known_width
from .runtime.functions import UserFunction
from .runtime.ranks import Scope

_LISTED_SPLITS = 4096  # the most whose metadata is read to tell a source's length
_JOINED_CHUNKS, _LEAST_JOINED_BYTES = 16, 2 << 20  # the fewest that are left, and the smallest
_CHOSEN_AT_ONCE = 1 << 16
_NAMED_ROWS = 256  # the most files, or runs of rows, that an error's note lists


class StepContext(NamedTuple):
    """What a step needs to name a bad row, and to leave it out if the source skips damage."""

    provenance: Provenance
    skipped: list[ReadError]  # the step adds the error of each row that it leaves out
    trail: Trail  # or it tells this of the row, if it doesn't know the row's file


step_context: ContextVar[StepContext] = ContextVar("step_context")  # of the step that is given rows


class Step(Protocol):
    """Something done to each chunk before the shuffle. It may change the number of rows."""

    @property
    def name(self) -> str:
        """The text by which a saved state remembers the step."""

    @property
    def rowwise(self) -> bool:
        """Whether the step gives the same rows wherever chunks are cut."""

    @property
    def random(self) -> bool:
        """Whether the step asks for `rng`."""

    @property
    def facts(self) -> StepFacts:
        """What the step asks of a chunk's size, and how it bears on the order."""

    @property
    def values(self) -> Sequence[Any]:
        """The constants that decide the step's rows, and that its name may leave out."""

    @property
    def contents(self) -> Any:
        """Whatever else decides its output, such as a user's function. A cache's key covers it."""

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch: ...


@dataclass(frozen=True, kw_only=True)
class Source:
    """Files that are read split by split, and the steps that their rows go through."""

    scan: Scan
    splits: Sequence[Split] = ()
    steps: tuple[Step, ...] = ()
    hidden: frozenset[str] = frozenset()  # the ^control columns
    max_errors: int = 0  # it is 0 unless the rows were read with on_error="skip"
    scope: Scope = "world"
    row_sizes: RowSizes | None = None  # sampled where steps need them
    narrowed_by: tuple[str, ...] = ()  # the names of the takes and splits that chose its rows

    @property
    def files(self) -> tuple[File, ...]:
        return self.scan.source.files

    @property
    def name(self) -> str:
        """What messages call the source."""
        return self.files[0].path

    @cached_property
    def traits(self) -> SourceTraits:
        return self._find_traits()

    def _find_traits(self) -> SourceTraits:
        reader, files = self.scan.reader, self.files
        is_remote = any(file.is_remote for file in files)
        return SourceTraits(
            files=len(files),
            splitting=self.scan.source.splitting,
            is_replayable=not any(file.is_pipe for file in files),
            is_remote=is_remote,
            is_seekable=all(file.is_seekable for file in files),
            is_framed=isinstance(reader, FramedReader),
            is_zero_copy=not self.steps and any(split.mapped for split in self.splits),
            # A step might keep its rows, and a store's splits are read on many threads at once.
            uses_room="uses_room" in vars(type(reader)) and not (self.steps or is_remote),
            skips_damage=self.scan.source.skip_errors,
            max_open=reader.max_open() if overrides(reader, "max_open") else None,
        )

    def open_bytes(self, *, fetching: bool) -> int:
        """About the memory that an open split holds. Finding it may read metadata."""
        return self.scan.reader.open_bytes(fetching=fetching)

    @cached_property
    def size(self) -> int:
        """About how many bytes its rows take, as they are read."""
        return sum(split.size for split in self.splits)

    @cached_property
    def descriptors(self) -> list[int]:
        """The open pipes of this process that it reads, such as standard input."""
        return [file.descriptor for file in self.files if file.descriptor is not None]

    @property
    def identity(self) -> str | None:
        """What a saved state knows the rows by, if the files' names and sizes don't tell."""
        return None

    @property
    def rowwise(self) -> bool:
        return all(step.rowwise for step in self.steps)

    @property
    def step_facts(self) -> list[StepFacts]:
        return [step.facts for step in self.steps]

    @property
    def step_names(self) -> list[str]:
        return [*self.narrowed_by, *(step.name for step in self.steps)]

    @property
    def keeps_rows(self) -> bool:
        """Whether every row that is read is also delivered, whatever it holds."""
        return not self.traits.skips_damage and all(f.keeps_rows for f in self.step_facts)

    def counts_vary(self, *, permuted: bool) -> bool:
        """Whether the number of rows that a chunk gives may differ by seed and epoch."""
        return any(step.random for step in self.steps) or (permuted and not self.keeps_rows)

    @property
    def functions(self) -> list[UserFunction]:
        """The users' functions among its steps."""
        held = (getattr(step, "function", None) for step in self.steps)
        return [function for function in held if isinstance(function, UserFunction)]

    def count(self, split: Split) -> list[int] | None:
        """The rows that each of a split's chunks delivers, if metadata tells."""
        return self.scan.count(split) if self.keeps_rows else None

    def listed_rows(self) -> int | None:
        """The number of rows, if the metadata that settled the schema tells it."""
        traits = self.traits
        if not (self.keeps_rows and traits.is_replayable):
            return None
        if traits.files > SAMPLE_FILES or len(self.splits) > _LISTED_SPLITS:
            return None
        if traits.is_remote and any(split.divisible for split in self.splits):
            return None  # each of a file's own batches could take a request
        total = 0
        with suppress(Exception):  # damage shows when the rows are read
            for split in self.splits:
                if (counts := self.count(split)) is None:
                    return None
                total += sum(counts)
            return total
        return None

    def read(self, split: Split, sampling: Sampling) -> Iterator[pa.RecordBatch]:
        """All the rows of a split, before the steps."""
        return self.scan.read(split)

    def apply_steps(
        self,
        batch: pa.RecordBatch,
        seed: int,
        path: str,
        skipped: list[ReadError],
        reread: Reread,
        *,
        shuffle: bool,
        seconds: dict[str, float] | None = None,
    ) -> pa.RecordBatch:
        """Put rows of the split with this path through the steps, which may add to `skipped`.

        Each step's time is added to `seconds`, under its number and name.
        """
        facts, trail = self.step_facts, Trail()
        context = StepContext(self.provenance(path), skipped, trail)
        for number, step in enumerate(self.steps):
            # A later step could make the number of rows depend on how this one shuffled.
            may_shuffle = shuffle and all(later.keeps_rows for later in facts[number + 1 :])
            is_seeded = may_shuffle or not facts[number].shuffles
            if len(batch):
                step_context.set(context)
                began = time.monotonic()
                batch = trail.apply(step, batch, derive(seed, number) if is_seeded else 0)
                if seconds is not None:
                    name = f"step {number + 1}, {step.name}"
                    seconds[name] = seconds.get(name, 0) + time.monotonic() - began
        step_context.set(context._replace(skipped=[], trail=Trail()))  # tracing runs steps again
        for error in trail.errors(self.scan, path, reread, skips=self.max_errors > 0):
            if not self.max_errors:
                raise error
            skipped.append(error)
        return batch

    def provenance(self, path: str) -> Provenance:
        """What an error may say of rows that came from the split with this path."""
        folder = self.files[0]
        return Provenance(
            folder.prefix if isinstance(folder, Folder) else path, self.traits.skips_damage
        )

    def describe(self, split: Split, chunk: int, offset: int | None, sampling: Sampling) -> str:
        """Words for one chunk's rows, for an error's note."""
        path = printable(split.file.path)
        if isinstance(split, IndexedSplit):
            offset, chunk, split = split.offset, split.start, split.within
        if offset is not None:
            return f"the rows of {path} from offset {offset} on"
        if split.divisible or self.traits.is_framed:
            return f"the rows of {path} from about offset {split.start} on"
        return f"the rows of {path} in chunk {chunk} from row group or offset {split.start}"

    def describe_all(self) -> str:
        """Words for the whole source that single out none of its files."""
        if len(self.files) == 1:
            return printable(self.name)
        shared = os.path.commonprefix([file.path for file in self.files])  # noqa: RUF071
        return f"the {len(self.files):,} files {printable(shared)}*"

    def with_scan(self, scan: Scan) -> "Source":
        """The same source over a changed scan, with its splits listed again."""
        return self if scan is self.scan else replace(self, scan=scan, splits=scan.splits())

    def narrowed(self, *, drops_others: bool = False) -> "Source":
        """The same rows, from a reader that knows if a new column or member would go nowhere.

        With `drops_others`, only named values of the last step's rows are delivered.
        """
        used: set[str] = set()
        for facts in (*self.step_facts, StepFacts(uses=(), drops_others=drops_others)):
            if facts.uses is None:
                break
            used.update(facts.uses)
            if facts.drops_others:
                return replace(self, scan=self.scan.with_used(frozenset(used)))
        return self

    def reading_only(
        self, needed_of: Callable[[pa.Schema], Collection[str | None] | None], *, is_weighed: bool
    ) -> "Source":
        """The same chunks, without the columns that neither a step nor a batch needs.

        Windows are cut by the weight of rows after their steps, whichever tensors are asked for.
        So if the rows are weighed as they are read, only columns of a known weight can go.
        """
        schema = self.scan.schema
        if not self.scan.reader.can_leave_unread or self.traits.skips_damage or schema is None:
            return self
        needed = self.step_facts[0].needs if self.steps else needed_of(schema)
        if needed is None:
            return self
        unread = set(schema.names).difference(needed)
        if is_weighed and not self.steps:
            unread -= {field.name for field in schema if not known_width(field.type)}
        return replace(self, scan=self.scan.leaving_unread(unread)) if unread else self

    @cached_property
    def unread_row_bytes(self) -> int:
        """What the columns that `reading_only` left out would add to a delivered row's weight."""
        unread = self.scan.source.unread
        if self.steps or not unread:
            return 0
        fields = [field for field in self.scan.schema or () if field.name in unread]
        return sum(known_width(field.type) for field in fields)

    def with_splitting(self, splitting: Splitting) -> "Source":
        return self.with_scan(self.scan.with_splitting(splitting))

    def for_batches_in_order(self, batch_rows: int) -> "Source":
        """The same rows, in larger chunks if the format gains by that."""
        if self.steps or self.traits.skips_damage:  # damage would take more rows with it
            return self
        size = self.scan.reader.bytes_in_order(batch_rows, self.size // _JOINED_CHUNKS)
        if size <= _LEAST_JOINED_BYTES:
            return self
        return self.with_splitting(replace(self.traits.splitting, joined_bytes=size))

    def first_rows(self, rows: int) -> "Source | None":
        """A source of only the first rows, or None if it takes reading to find them."""
        return None

    def only(self, choice: Choice, *, keeps_few: bool) -> "Source":
        """A source of only the rows that a choice keeps, as they are before any step."""
        return self.with_scan(self.scan.with_choice(choice))

    def settings(self) -> dict[str, Any]:
        """The fields that a source over other files, or of another kind, may take over."""
        names = (field.name for field in fields(Source) if field.name not in ("scan", "splits"))
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True, kw_only=True)
class IndexedSource(Source):
    """A source that gives any rows by their numbers. Its one split is a range of positions."""

    reader: IndexedReader
    sampler: Sampler

    def _find_traits(self) -> SourceTraits:
        reader, splits = self.reader, [(split.start, split.stop) for split in self.splits]
        return replace(
            super()._find_traits(),
            is_indexed=True,
            views_runs=reader.views_runs,
            is_one_range=splits == [(0, len(self.sampler))] and self.splits[0].divisible,
            fills_blocks=overrides(reader, "fill_rows") and self.scan.schema == reader.schema(),
        )

    @property
    def identity(self) -> str | None:
        return self.reader.identity()

    def counts_vary(self, *, permuted: bool) -> bool:
        return super().counts_vary(permuted=permuted or self.sampler.is_random)

    def listed_rows(self) -> int | None:
        return len(self.sampler) if self.keeps_rows and self.traits.is_replayable else None

    def read(self, split: Split, sampling: Sampling) -> Iterator[pa.RecordBatch]:
        if isinstance(self.sampler, AllRows) and not sampling.permutes:
            return self.scan.read(split)  # a run of rows may be a view
        return self.take(np.arange(split.start, split.stop), sampling)

    def take(self, positions: Indices, sampling: Sampling) -> Iterator[pa.RecordBatch]:
        """The rows at any positions of an epoch, before the steps."""
        return self.scan.take(sampling.rows_at(self.sampler, positions))

    def describe(self, split: Split, chunk: int, offset: int | None, sampling: Sampling) -> str:
        positions = np.arange(split.start, split.stop)
        return self.describe_rows(sampling.rows_at(self.sampler, positions))

    def describe_rows(self, indices: Indices) -> str:
        """Words that name all of some rows or none of them, as any one may be at fault."""
        paths, owners, offsets = self.reader.row_places(indices)
        runs: dict[str, list[list[int]]] = defaultdict(list)
        for owner, row in sorted(set(zip(owners.tolist(), offsets.tolist(), strict=True))):
            own = runs[printable(paths[owner] or self.name)]
            if own and own[-1][1] == row - 1:
                own[-1][1] = row
            else:
                own.append([row, row])
        if sum(map(len, runs.values())) > _NAMED_ROWS:
            return f"{len(indices):,} rows of {self.describe_all()}"
        if isinstance(self.files[0], Folder):
            prefix = printable(self.files[0].prefix)
            names = ", ".join(sorted(path.removeprefix(prefix) for path in runs))
            return f"these files of {prefix}: {names}"
        return "; ".join(
            f"rows {', '.join(str(a) if a == b else f'{a} to {b}' for a, b in own)} of {path}"
            for path, own in runs.items()
        )

    def with_scan(self, scan: Scan) -> Source:
        if scan is self.scan:
            return self
        assert isinstance(scan.reader, IndexedReader)
        return replace(self, scan=scan, reader=scan.reader).with_sampler(self.sampler)

    def with_sampler(self, sampler: Sampler) -> "IndexedSource":
        """The same source, whose epochs hold the rows that a sampler gives."""
        splits = self.scan.splits()
        if splits and not isinstance(sampler, AllRows):
            (whole,), rows = splits, len(sampler)
            size = whole.size * rows // whole.stop
            splits = [Split(whole.file, 0, rows, size, divisible=True)] if rows else []
        return replace(self, sampler=sampler, splits=splits)

    def first_rows(self, rows: int) -> Source | None:
        return self.with_sampler(First(self.sampler, rows)) if self.keeps_rows else None

    def only(self, choice: Choice, *, keeps_few: bool) -> Source:
        length, listed = len(self.sampler), [np.zeros(0, np.int64)]
        for start in range(0, length, _CHOSEN_AT_ONCE):
            rows = self.sampler.rows_at(np.arange(start, min(start + _CHOSEN_AT_ONCE, length)), 0)
            is_kept = choice.keeps(self.reader.row_places(rows))
            listed.append(start + np.flatnonzero(is_kept == keeps_few))
        return self.with_sampler(Subset(self.sampler, np.concatenate(listed), lists_kept=keeps_few))


def source_of(scan: Scan, **settings: Any) -> Source:
    """The kind of source that a scan's reader makes, with its splits listed."""
    reader, splits = scan.reader, scan.splits()
    if not isinstance(reader, IndexedReader):
        return Source(scan=scan, splits=splits, **settings)
    sampler = AllRows(len(reader))
    return IndexedSource(scan=scan, splits=splits, reader=reader, sampler=sampler, **settings)
