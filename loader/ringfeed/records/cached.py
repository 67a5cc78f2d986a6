"""`cache`: a plan whose source is built from another's rows at its first use."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ringfeed_readers.scan import scan_of

from ..job import Feed
from .caching.key import digest_of
from .caching.reader import CacheReader
from .caching.store import Store
from .plan import Origin, Plan


def cached(plan: Plan, folder: str | os.PathLike[str], key: Any) -> Plan:
    if plan.mix:
        raise TypeError("A mix is endless. Cache its sources.")
    if plan.random_step:
        raise ValueError(
            f"{plan.random_step} takes rng, so a cache would repeat one draw in every epoch. "
            "Put that step after cache()."
        )
    if "://" in os.fspath(folder):
        raise ValueError("A cache is mapped into memory, so it needs a local or mounted folder.")
    by_column = tuple((seed, is_by) for seed, is_by in plan.splits if is_by)
    origin = _Cached(plan, Path(folder).expanduser().absolute(), key)
    return Plan(origin, plan.hidden, scope=plan.scope, splits=by_column)


@dataclass(frozen=True)
class _Cached:
    """An `Origin`."""

    parent: Plan
    folder: Path
    key: Any

    def feeds(self) -> tuple[Feed, ...]:
        if not self._store.is_whole:
            from .caching.build import build

            with self._store.locked():
                if not self._store.is_whole:  # another rank may have built it meanwhile
                    build(self._store, *self.parent.settled[0])
        scan = scan_of("cache", CacheReader(self._store))
        return Plan.of(scan, self.parent.hidden, scope=self.parent.scope).feeds

    def recipe(self) -> str:
        return self._store.key

    def unbuilt_cache(self) -> str | None:
        return None if self._store.is_whole else str(self.folder)

    def with_random_access(self) -> Origin:
        return self

    @cached_property
    def _store(self) -> Store:
        """The key is made when the steps would run, as what they capture may change until then."""
        return Store(self.folder, digest_of((self.parent.origin.recipe(), self.key)))
