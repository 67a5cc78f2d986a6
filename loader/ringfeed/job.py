"""`Job`: the sources, the rules and the batch builder of one loader. Each worker gets a copy."""

from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from ringfeed_readers.forks import cached_property

from .batch.builders import ArrowBuilder, BatchBuilder
from .order.batching import Batcher, batcher_of
from .order.cursors import SplitTable
from .order.rules import OrderSettings, Rules, make_rules
from .runtime.ranks import Scope
from .source import Source


@dataclass(frozen=True, kw_only=True)
class Job:
    sources: tuple[Source, ...]
    rules: Rules
    builder: BatchBuilder
    pins_batches: bool = False  # each batch has a block of its own, which a GPU copies whole

    @classmethod
    def in_file_order(cls, source: Source, chunk_bytes: int | None = None) -> "Job":
        """The job of reading one source as it is."""
        rules = make_rules([source], OrderSettings())
        if chunk_bytes is not None:
            rules = replace(rules, sources=(replace(rules.sources[0], chunk_bytes=chunk_bytes),))
        return cls(sources=(source,), rules=rules, builder=ArrowBuilder(source.hidden))

    def narrowed(self) -> "Job":
        """The same batches, from readers that know which columns go nowhere."""
        settings = self.rules.settings

        def needed_of(schema: pa.Schema) -> set[str | None] | None:
            needed = self.builder.needed_of(schema)
            return None if needed is None else {*needed, settings.bucket_by}

        sources = (one.narrowed(drops_others=self.builder.drops_others) for one in self.sources)
        only = tuple(one.reading_only(needed_of, is_weighed=settings.reorders) for one in sources)
        return replace(self, sources=only)

    @property
    def source(self) -> Source:
        """The source of a job that isn't a mix."""
        (source,) = self.sources
        return source

    @property
    def table(self) -> SplitTable:
        """The splits of a job that isn't a mix."""
        (table,) = self.tables
        return table

    @cached_property
    def tables(self) -> tuple[SplitTable, ...]:
        pairs = zip(self.sources, self.rules.sources, strict=True)
        return tuple(SplitTable(source.splits, rules.chunk_bytes) for source, rules in pairs)

    @cached_property
    def scopes(self) -> tuple[Scope, ...]:
        return tuple(source.scope for source in self.sources)

    @cached_property
    def batcher(self) -> Batcher:
        return batcher_of(self.rules.settings)

    @property
    def is_replayable(self) -> bool:
        """False if reading uses rows up, as it does a pipe's."""
        return all(source.traits.is_replayable for source in self.sources)

    @property
    def is_seen_by_all(self) -> bool:
        """Whether any rank can read, and so count, any other's share."""
        return self.is_replayable and all(scope == "world" for scope in self.scopes)

    @cached_property
    def may_slice_chunks(self) -> bool:
        """Whether a batch that lies within one stored chunk may be only a slice of it."""
        if self.rules.settings.reorders or self.pins_batches or len(self.sources) > 1:
            return False
        # A pipe's chunks may come again as padding, and the loop may have written to a tensor.
        return self.is_replayable or self.builder.delivers_rows

    @property
    def counts_vary(self) -> bool:
        """Whether the number of rows that a chunk gives may differ by seed and epoch."""
        pairs = zip(self.sources, self.rules.sources, strict=True)
        return any(source.counts_vary(permuted=rules.permutes_rows) for source, rules in pairs)

    @property
    def calls_user(self) -> bool:
        return self.builder.calls_user or any(source.steps for source in self.sources)

    @property
    def user_code(self) -> list[Any]:
        """The users' functions, among whatever else decides the steps' output."""
        steps = (step for source in self.sources for step in source.steps)
        return [self.builder.function, *(step.contents for step in steps)]

    def needs_read_task(self, number: int) -> bool:
        """Whether a source's chunks must be read before its batches can be cut.

        If not, arithmetic tells each chunk's length, and rows are taken when their batch is built.
        """
        source = self.sources[number]
        traits = source.traits
        if not traits.is_one_range or source.steps or traits.skips_damage:
            return True
        # Read tasks hide a store's latency, as they fetch many chunks at once.
        is_slow = traits.is_remote and not traits.fills_blocks
        return is_slow or self.rules.sources[number].window_bytes > 0
