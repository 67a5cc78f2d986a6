"""`cache`: a plan whose source is built from another's rows at its first use.

Nothing tells which record a map's or a pack's row came from, and it may be several. So a split
goes below the cache: each part is a cache of its own, of the rows that it has with no cache.
"""

import os
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from ringfeed_readers.forks import cached_property
from ringfeed_readers.scan import scan_of

from ..source import Source
from .cache_build import build
from .cache_files import VERSION, CacheFolder, CacheReader
from .cache_inputs import Input, changes
from .cache_key import digest_of
from .plan import Arranged, KeepPart, Operation, Origin, Plan, Take


def cached(plan: Plan, folder: str | os.PathLike[str], key: Any, version: int) -> Plan:
    if plan.mix:
        raise TypeError("A mix is endless. Cache its sources.")
    if plan.random_step:
        raise ValueError(
            f"{plan.random_step} takes rng, so a cache would repeat one draw in every epoch. "
            "Put that step after cache()."
        )
    if "://" in os.fspath(folder):
        raise ValueError("A cache is mapped into memory, so it needs a local or mounted folder.")
    if version not in (1, VERSION):
        raise ValueError(f"version must be 1 or {VERSION}, not {version!r}.")
    origin = _Cached(plan, Path(folder).expanduser().absolute(), key, version)
    return Plan(
        origin, plan.hidden, scope=plan.scope, max_errors=plan.max_errors, splits=plan.splits
    )


@dataclass(frozen=True)
class _Cached(Origin):
    parent: Plan
    folder: Path
    key: Any
    version: int  # 1 asks for the parts and the splits that states on format 1 were saved for
    is_part: bool = False  # of a split that came after it, which format 1 made in another way

    def sources(self) -> tuple[Source, ...]:
        scan = scan_of("cache", CacheReader(self._built))
        (source,) = Plan.of(scan, self.parent.hidden, scope=self.parent.scope).sources
        return (replace(source, max_errors=self.parent.max_errors),)

    def recipe(self) -> str:
        return self._key

    def inputs(self) -> list[Input]:
        return self._built.manifest.inputs

    def unbuilt_cache(self) -> str | None:
        return None if "_built" in vars(self) or self._current().is_whole else str(self.folder)

    def split(self, earlier: tuple[Operation, ...], keep: KeepPart) -> Arranged:
        if self.version == 1 or _is_of_format_1(self._first):
            # Such a cache's rows are known by their numbers, whatever splits came before it.
            depth = keep.part.depth - self.parent.splits.count((keep.part.seed, False))
            return super().split(earlier, KeepPart(replace(keep.part, depth=depth)))
        # A split divides the rows that a take has chosen, so any take goes below the cache too.
        moved = max((n + 1 for n, one in enumerate(earlier) if isinstance(one, Take)), default=0)
        part = reduce(Plan.after, (*earlier[:moved], keep), self.parent)
        return Arranged(replace(self, parent=part, is_part=True), earlier[moved:])

    def former(self) -> Origin:
        if self.is_part or _is_of_format_1(self._first):
            return self
        return replace(self, parent=self.parent.former, version=1)

    @cached_property
    def _key(self) -> str:
        """It is made when the steps would run, as what they capture may change until then."""
        own = CacheFolder(self.folder, digest_of((self.parent.recipe(), self.key)))
        if own.is_whole or self.parent.former is self.parent:
            return own.key
        former = CacheFolder(self.folder, digest_of((self.parent.former.recipe(), self.key)))
        return former.key if _is_of_format_1(former) else own.key

    @cached_property
    def _first(self) -> CacheFolder:
        store = CacheFolder(self.folder, self._key)
        if self.version == 1 and not _is_of_format_1(store):
            return CacheFolder(self.folder, digest_of((store.key, self.version)))
        return store

    def _current(self) -> CacheFolder:
        """The store for the inputs as they are now. Each stale one's changes name the next."""
        store = self._first
        while store.is_whole and (changed := changes(store.manifest.inputs)):
            store = CacheFolder(self.folder, digest_of((store.key, changed)))
        return store

    @cached_property
    def _built(self) -> CacheFolder:
        while not (store := self._current()).is_whole:
            if build(store, self.parent, self.version):
                break
        return store


def _is_of_format_1(store: CacheFolder) -> bool:
    return store.is_whole and store.manifest.version == 1
