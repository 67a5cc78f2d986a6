"""From what a user loads to the states in it, and the job that goes on by their rules."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from .feeder import Engine
from .fingerprint import source_facts, suffix_of
from .job import Job
from .order import format1
from .order.cursors import FINISHED, SplitTable
from .order.progress import Saved, check_complete
from .order.rules import Rules, SourceRules
from .order.shares import Shares
from .order.state import (
    check_facts,
    decode,
    differences,
    encode_position,
    saved_rules,
    version_of,
    well_formed,
)
from .records.mix import Align
from .runtime.ranks import RankInfo
from .source import Source

# Going on from the states of a loader that had other weights, sources or sizes of batch or epoch.
#
# A source that remains keeps its rules and its position. It is known by its facts, and not by its
# place in the mix.

_MUST_STAY = (
    *("shuffle", "seed", "shuffle_buffer_bytes", "drop_last", "uneven"),
    *("bucket_by", "max_tokens"),
)


class _Match(NamedTuple):
    number: int  # of the source in the state
    source: Source  # split as it was then
    rules: SourceRules


class Change:
    """From the run that saved a state to an engine's. It raises if that can't be exact."""

    def __init__(self, state: Mapping[str, Any], engine: Engine) -> None:
        self._then, self._version = state["fingerprint"], version_of(state)
        now, job = engine.facts, engine.job
        self._settings = job.rules.settings
        check_facts(
            {"fingerprint": {name: self._then.get(name) for name in _MUST_STAY}},
            {name: now[name] for name in _MUST_STAY},
        )
        self._was_endless = self._then["steps_per_epoch"] is not None
        if self._was_endless and not self._settings.endless:
            raise ValueError(
                "The state is of an endless stream, whose ranks may be in different passes. "
                "Keep a steps_per_epoch=."
            )
        self._old = self._settings._replace(weights=tuple(self._then.get("weights", (1,))))
        self._rules = saved_rules(state, self._old)
        self._matches: list[_Match | None] = []
        for source, settled in zip(job.sources, engine.plan.settled, strict=True):
            self._matches.append(self._match(source, settled.schema))
        self._check_matches(job)
        self.job = self._changed(job)

    def reordered(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """A rank's state, with a position for each of today's sources."""
        positions, unbegun = state["sources"], encode_position(FINISHED)
        if positions:
            positions = [positions[match.number] if match else unbegun for match in self._matches]
        return {**state, "sources": positions, "drawn": ()}

    def applied(self, saved: Saved) -> Saved:
        """What such a state means now."""
        progress = saved.progress
        if self._settings.endless and not self._was_endless:
            progress = replace(progress, epoch_start=progress.batches, limit=None)
            positions = []
            for number, match in enumerate(self._matches):
                position, next_pass = FINISHED, progress.epoch
                if progress.positions:
                    next_pass += 1
                    if not progress.positions[number].padding:
                        position = progress.positions[number]
                positions.append(position._replace(next_pass=next_pass if match else 0))
            progress = replace(progress, positions=tuple(positions))
        elif progress.limit is not None and self._settings.max_tokens is not None:
            progress = replace(progress, limit=None, resized=True)  # it counted other batches
        return replace(saved, progress=progress)

    def _match(self, source: Source, schema: pa.Schema | None) -> _Match | None:
        count, taken = len(self._old.weights), {match.number for match in self._matches if match}
        files = source_facts(source, SplitTable([], 1), schema, self._version)["files"]
        for number in range(count):
            suffix = suffix_of(number, count)
            if number in taken or self._then["files" + suffix] != files:
                continue
            match = self._as_it_was(source, number)
            steps = self._then["steps" + suffix]
            table = SplitTable(match.source.splits, match.rules.chunk_bytes)
            facts = source_facts(_aligned_as(match.source, steps), table, schema, self._version)
            if Align.name in (*steps, *(step.name for step in source.steps)):
                facts.pop("types", None)  # the other sources have a say in those
            if all(self._then.get(name + suffix) == fact for name, fact in facts.items()):
                return match
        return None

    def _as_it_was(self, source: Source, number: int) -> _Match:
        if self._rules is None:
            source = source.with_splitting(format1.SPLITTING)
            rules = format1.rules_of([source] * len(self._old.weights), self._old)
            return _Match(number, source, rules.sources[number])
        saved = self._rules.sources[number]
        return _Match(number, source.with_splitting(saved.splitting), saved)

    def _check_matches(self, job: Job) -> None:
        pairs = zip(job.sources, self._matches, strict=True)
        new = [source.name for source, match in pairs if match is None]
        gone = len(self._old.weights) - len(job.sources) + len(new)
        if new and not self._settings.endless:
            raise ValueError(
                f"The state is of other data than {new[0]}, or of other options or steps, so it "
                "has no place to go on from. Begin a new epoch with set_epoch."
            )
        if new and gone:
            warnings.warn(
                f"{gone} of the state's sources are gone, and these begin at their start: {new}. "
                "A source whose files, options or steps have changed counts as a new one.",
                stacklevel=5,
            )

    def _changed(self, job: Job) -> Job:
        """A source's share of the buffer follows its weight. A new one gets seeds of its own."""
        saved = self._rules or format1.rules_of([], self._old._replace(weights=()))
        unused = 1 + max([len(self._old.weights), *(source.number for source in saved.sources)])
        sources, source_rules = [], []
        for place, (match, new) in enumerate(zip(self._matches, job.rules.sources, strict=True)):
            sources.append(match.source if match else job.sources[place])
            if match is None:
                source_rules.append(replace(new, number=unused + place))
                continue
            window_bytes = match.rules.window_bytes and (
                new.window_bytes or match.rules.window_bytes
            )
            equal_rows = match.rules.equal_rows and not self._settings.endless
            source_rules.append(
                replace(match.rules, window_bytes=window_bytes, equal_rows=equal_rows)
            )
        rules: Rules = replace(saved, settings=self._settings, sources=tuple(source_rules))
        return replace(job, sources=tuple(sources), rules=rules)


def _aligned_as(source: Source, names: Sequence[str]) -> Source:
    """With the steps that a mix adds where some saved names have them, and nowhere else."""
    steps = [step for step in source.steps if not isinstance(step, Align)]
    for place, name in enumerate(names):
        if name == Align.name:
            steps.insert(place, Align(pa.schema([])))
    return replace(source, steps=tuple(steps))


_NOT_ONE_RUN = "A list of states must hold one from each rank of one run."


def read_states(loaded: Any, engine: Engine, *, strict: bool = True) -> tuple[list[Saved], Job]:
    """Of one rank's state, or of a list of every rank's. Raises if they are another loader's."""
    is_list = isinstance(loaded, list | tuple)
    states = list(loaded) if is_list else [loaded]
    if not states:
        raise ValueError(_NOT_ONE_RUN)
    first = states[0]
    version, job = version_of(first), _job_of(first, engine.job)
    facts, change = engine.facts_of(job, version), None
    with well_formed():
        is_changed = bool(differences(facts, first["fingerprint"], "", ""))
    if is_changed and not strict:
        change = Change(first, engine)
        job, facts = change.job, first["fingerprint"]
    for state in states:
        if version_of(state) == version:
            check_facts(state, facts)
        if (state["version"], state.get("rules")) != (version, first.get("rules")):
            raise ValueError(_NOT_ONE_RUN)
    shares = Shares(job, RankInfo(0, 1))
    saved = [decode(change.reordered(state) if change else state, shares) for state in states]
    if is_list:
        saved = check_complete(saved)
    return list(map(change.applied, saved)) if change else saved, job


def _job_of(state: Mapping[str, Any], job: Job) -> Job:
    settings = job.rules.settings
    if (rules := saved_rules(state, settings)) is None:
        sources = tuple(source.with_splitting(format1.SPLITTING) for source in job.sources)
        rules = format1.rules_of(sources, settings)
    elif len(rules.sources) != len(job.sources):
        return job  # its fingerprint will say what differs
    else:
        pairs = zip(job.sources, rules.sources, strict=True)
        sources = tuple(source.with_splitting(saved.splitting) for source, saved in pairs)
    return job if rules == job.rules else replace(job, sources=sources, rules=rules)
