"""What a method of `Records` does to each of its sources, once their rows are first needed."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from ringfeed_readers.indexed import IndexedReader
from ringfeed_readers.places import common_folder
from ringfeed_readers.scan import Scan

from ...job import Feed
from ...steps import Step
from ...steps.parts import ByIdentity, Part
from ..schema import settle
from .subsets import First, chosen
from .taken import TakenReader


class Operation(Protocol):
    @property
    def recipe(self) -> Any:
        """All that decides what it does. Caches are found by it, so its form never changes."""

    def __call__(self, feed: Feed) -> Feed: ...


@dataclass(frozen=True)
class AddStep:
    step: Step
    hidden: frozenset[str]  # after it

    @property
    def recipe(self) -> Any:
        return self.step.name, self.step.contents

    def __call__(self, feed: Feed) -> Feed:
        return replace(feed, steps=(*feed.steps, self.step), hidden=self.hidden)


@dataclass(frozen=True)
class Take:
    rows: int

    @property
    def recipe(self) -> str:
        return f"take({self.rows})"

    def __call__(self, feed: Feed) -> Feed:
        scan = feed.scan
        if isinstance(feed.reader, IndexedReader) and feed.keeps_rows:
            subset = First(min(self.rows, scan.length), scan.subset)
            return _narrowed(feed, replace(scan, subset=subset), self.recipe)
        feed, schema = settle(feed)
        reader = TakenReader(feed, schema, self.rows)
        taken = replace(feed, steps=(), row_sizes=None, narrowed_by=tuple(feed.step_names))
        return _narrowed(taken, Scan(scan.format, reader, scan.options, schema), self.recipe)


@dataclass(frozen=True)
class KeepPart:
    """Of the rows as they are read, whatever steps there are."""

    part: Part

    @property
    def recipe(self) -> str:
        return f"split({self.part})"

    def __call__(self, feed: Feed) -> Feed:
        scan, reader = feed.scan, feed.reader
        choice = ByIdentity(self.part, common_folder(scan.source.files))
        if isinstance(reader, IndexedReader):
            scan = replace(scan, subset=chosen(scan, choice, keeps_few=self.part.share < 0.5))
        elif not isinstance(reader, TakenReader):
            scan = scan.with_choice(replace(choice, earlier=scan.choice))
        elif isinstance(reader.feed.reader, TakenReader):
            raise ValueError("split can't follow two takes. Pass by=, or put a cache before it.")
        else:
            inner = reader.feed.reading(reader.feed.scan.telling_places())
            later = replace(choice, earlier=reader.later)
            scan = replace(scan, reader=TakenReader(inner, reader.schema(), reader.wanted, later))
        return _narrowed(feed, scan, self.recipe)


def _narrowed(feed: Feed, scan: Scan, name: str) -> Feed:
    return replace(feed.reading(scan), narrowed_by=(*feed.narrowed_by, name))
