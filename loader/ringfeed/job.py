"""What a loader's tasks work on: the sources, the rules and the stages. Each worker gets a copy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from ringfeed_readers.folder import Folder
from ringfeed_readers.reader import IndexedReader, Reader, Split, Splitting, overrides
from ringfeed_readers.scan import Scan

from .batch.encoded import Provenance
from .batch.plan import TensorPlan
from .batch.samples import Collator
from .order.cursors import SplitTable
from .order.rules import OrderSettings, RowSizes, Rules, StepFacts, derive, make_rules
from .runtime.functions import UserFunction
from .runtime.ranks import Scope
from .source import Step

ROW_NUMBERS = pa.schema({"row": pa.int64()})  # what chunks hold, where a job has a `filler`


@dataclass(frozen=True)
class Feed:
    """A source: one set of files, and the steps that their rows go through."""

    scan: Scan
    splits: Sequence[Split]
    steps: tuple[Step, ...] = ()
    hidden: frozenset[str] = frozenset()  # the ^control columns
    max_errors: int = 0
    scope: Scope = "world"
    row_sizes: RowSizes | None = None  # sampled where steps need them
    narrowed_by: tuple[str, ...] = ()  # what has made the scan's rows fewer, or others, in words

    @property
    def reader(self) -> Reader:
        return self.scan.reader

    @cached_property
    def size(self) -> int:
        """About how many bytes its rows take, as read."""
        return sum(split.size for split in self.splits)

    @cached_property
    def has_pipe(self) -> bool:
        return any(file.is_pipe for file in self.scan.source.files)

    @cached_property
    def descriptors(self) -> list[int]:
        """The open pipes of this process that it reads, such as standard input."""
        files = self.scan.source.files
        return [file.descriptor for file in files if file.descriptor is not None]

    @cached_property
    def is_remote(self) -> bool:
        return any(file.is_remote for file in self.scan.source.files)

    @cached_property
    def is_mapped(self) -> bool:
        return not self.steps and any(split.mapped for split in self.splits)

    @property
    def rowwise(self) -> bool:
        return all(step.rowwise for step in self.steps)

    @property
    def is_random(self) -> bool:
        """Whether its rows may differ by seed and epoch."""
        return any(step.random for step in self.steps)

    @property
    def step_facts(self) -> list[StepFacts]:
        return [step.facts for step in self.steps]

    @property
    def step_names(self) -> list[str]:
        return [*self.narrowed_by, *(step.name for step in self.steps)]

    @property
    def keeps_rows(self) -> bool:
        """Whether it gives a row for each that its files hold, whatever that holds."""
        return not self.scan.source.skip_errors and all(f.keeps_rows for f in self.step_facts)

    def reading(self, scan: Scan) -> "Feed":
        return self if scan is self.scan else replace(self, scan=scan, splits=scan.splits())

    def split_by(self, splitting: Splitting) -> "Feed":
        return self.reading(self.scan.with_splitting(splitting))

    def apply_steps(self, batch: pa.RecordBatch, seed: int, *, shuffle: bool) -> pa.RecordBatch:
        facts = self.step_facts
        for number, step in enumerate(self.steps):
            # A later step could make the number of rows depend on how this one shuffled.
            may_shuffle = shuffle and all(later.keeps_rows for later in facts[number + 1 :])
            is_seeded = may_shuffle or not facts[number].shuffles
            if len(batch):
                batch = step(batch, derive(seed, number) if is_seeded else 0)
        return batch


@dataclass(frozen=True, kw_only=True)
class Job:
    feeds: tuple[Feed, ...]
    rules: Rules
    transform: UserFunction | None = None
    collator: Collator | None = None  # in place of a transform and tensors
    tensors: TensorPlan | None = None
    tensors_unless_dict: bool = False  # `tensors` is only what `device` implies
    one_block_per_batch: bool = False
    hidden: frozenset[str] = frozenset()

    @classmethod
    def in_file_order(cls, feed: Feed, chunk_bytes: int | None = None) -> "Job":
        """The job of reading one source as it is."""
        rules = make_rules([feed], OrderSettings())
        if chunk_bytes is not None:
            rules = replace(rules, sources=(replace(rules.sources[0], chunk_bytes=chunk_bytes),))
        return cls(feeds=(feed,), rules=rules, hidden=feed.hidden)

    @property
    def feed(self) -> Feed:
        """The source of a job that isn't a mix."""
        (feed,) = self.feeds
        return feed

    @property
    def table(self) -> SplitTable:
        """That source's splits."""
        (table,) = self.tables
        return table

    @cached_property
    def tables(self) -> tuple[SplitTable, ...]:
        sources = zip(self.feeds, self.rules.sources, strict=True)
        return tuple(SplitTable(feed.splits, rules.chunk_bytes) for feed, rules in sources)

    @cached_property
    def scopes(self) -> tuple[Scope, ...]:
        return tuple(feed.scope for feed in self.feeds)

    @property
    def can_read_again(self) -> bool:
        """False if reading uses rows up, as it does a pipe's."""
        return not any(feed.has_pipe for feed in self.feeds)

    @property
    def counts_vary(self) -> bool:
        """Whether the rows that each chunk gives may differ by seed and epoch."""
        for feed, rules in zip(self.feeds, self.rules.sources, strict=True):
            if feed.is_random or (rules.permutes_rows and not feed.keeps_rows):
                return True
        return False

    @property
    def calls_user(self) -> bool:
        has_steps = any(feed.steps for feed in self.feeds)
        return has_steps or self.transform is not None or self.collator is not None

    @property
    def delivers_rows(self) -> bool:
        """Whether a batch is its rows as they are stored."""
        return self.transform is None and self.collator is None and self.tensors is None

    @cached_property
    def filler(self) -> IndexedReader | None:
        """The reader, if nothing needs its rows before they are tensors.

        Chunks then hold only the rows' numbers, and each row is written once, into its batch.
        """
        feed, tensors = self.feeds[0], self.tensors
        if len(self.feeds) > 1 or feed.steps or self.rules.settings.bucket_by is not None:
            return None
        if tensors is None or tensors.images or self.transform is not None:
            return None
        if not isinstance(feed.reader, IndexedReader):
            return None
        if not overrides(feed.reader, "fill_rows") or feed.scan.source.skip_errors:
            return None
        return feed.reader if feed.scan.schema == feed.reader.schema() else None

    def visible(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """A batch without its control columns."""
        if not self.hidden:
            return batch
        names = batch.schema.names
        return batch.select([i for i, name in enumerate(names) if name not in self.hidden])

    def as_stored(self, batch: pa.RecordBatch, feed: int = 0, file: str = "") -> pa.RecordBatch:
        """A chunk as the ring holds it. Stacking before the shuffle moves few wide columns."""
        if self.transform is not None or self.filler is not None:
            return batch
        if self.tensors is None:
            return self.visible(batch)
        source = self.feeds[feed].scan.source
        if isinstance(folder := source.files[0], Folder):
            file = folder.prefix
        return self.tensors.prepare(batch, Provenance(file, source.skip_errors))
