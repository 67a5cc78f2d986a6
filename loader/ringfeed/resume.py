"""Checking loaded states against a loader, and making the job that goes on by their rules.

A state holds a *fingerprint* of the data and of the settings that order it. Data that was moved
keeps its fingerprint. Each fact in it is frozen by the state format that introduced it.

A fact that a state lacks counts as None. So a new setting is a line in `_order_facts`, whose value
is None for a loader that doesn't use it. A new fact that every source has goes under its
format in `_source_facts`, so that older states are not asked for it.
"""

import dataclasses
import enum
import operator
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ringfeed_readers.find.folders import common_folder

from .arguments import Settings
from .job import Job
from .order import format1
from .order.cursors import FINISHED, SplitTable
from .order.rules import OrderSettings, Rules, SourceRules, digest
from .order.shares import Shares
from .order.state import (
    GIVEN_WEIGHTS,
    VERSION,
    RankProgress,
    check_complete,
    check_facts,
    decode,
    differences,
    encode_position,
    saved_rules,
    version_of,
    well_formed,
)
from .records.contents import contents_of
from .records.plan import Plan
from .records.steps import Align
from .runtime.ranks import RankInfo
from .source import Source

_NOT_ONE_RUN = "A list of states must hold one from each rank of one run."
_BUFFER_OPTIONS = ("buffer_capacity", "read_size")  # which change no row

# The options that read each format as the defaults did when formats 1 and 2 were saved, so that a
# loader may have them and its state not. `...` is any value, where other facts prove the rows.
_FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "arrow": {"end_marker": False},
    "csv": {"delimiter": ..., "quote": None, "skip_empty_rows": False, "skip_spaces": False},
    "files": {"classes": ..., "load": True, "skip_unmatched": True, "suffixes": ...},
    "tar": {"key": "prefix", "skip_links": True},
    "tokens": {"drop_short": True},
}
# What gives a fact the value that it had in those formats, if a new default has changed it.
_FORMER_FACTS = {
    "format": "pass its format= to read",
    "files": (
        "pass a list of the earlier ones if a search finds more files, and for media suffixes=, or "
        "classes= with the sorted names of the top subfolders"
    ),
    "columns": "name its columns=, and pass skip_spaces=False for CSV",
    "types": "give its columns' types as schema=",
}
_FORMER_CACHE = "pass version=1 to cache, and the files' folder as root= to any split before it"


def read_states(
    loaded: Any, plan: Plan, job: Job, settings: Settings, *, strict: bool = True
) -> tuple[list[RankProgress], Job]:
    """Read one rank's state, or a list of every rank's. Raises if they are another loader's."""
    is_list = isinstance(loaded, list | tuple)
    states = list(loaded) if is_list else [loaded]
    first = states[0]
    version, new_job, job = version_of(first), job, _job_of(first, job)
    with well_formed():
        then = dict(first["fingerprint"])
    facts, change = fingerprint(plan, job, settings, version, then), None
    if not strict and differences(facts, then, "", ""):
        change = _Change(first, plan, new_job, settings)
        job, facts = change.job, then
    for state in states:
        if version_of(state) == version:
            check_facts(state, facts, _advice(job, facts, then) if version < 3 else "")
        if (state["version"], state.get("rules")) != (version, first.get("rules")):
            raise ValueError(_NOT_ONE_RUN)
    shares = Shares(job, RankInfo(0, 1))
    saved = [decode(change.reordered(state) if change else state, shares) for state in states]
    if is_list:
        saved = check_complete(saved)
    return list(map(change.applied, saved)) if change else saved, job


def _advice(job: Job, facts: Mapping[str, Any], then: Mapping[str, Any]) -> str:
    """The options that give the rows which a state of format 1 or 2 was saved for."""
    remedies = []
    for number, source in enumerate(job.sources):
        suffix = _suffix_of(number, len(job.sources))
        changed = [n for n in _FORMER_FACTS if facts.get(n + suffix) != then.get(n + suffix)]
        if source.scan.format == "cache" and "files" in changed:
            remedies.append(_FORMER_CACHE)
        elif any(", in " in name for name in source.narrowed_by):
            remedies.append(f"pass root={common_folder(source.files)!r} to split")
        else:
            remedies += [_FORMER_FACTS[name] for name in changed]
    remedy = "; ".join(dict.fromkeys(remedies))
    return remedy and f" An earlier ringfeed saved it. If nothing else has changed, {remedy}."


def with_seed(job: Job, seed: int) -> Job:
    settings = job.rules.settings
    if seed == settings.seed:
        return job
    return replace(job, rules=replace(job.rules, settings=settings._replace(seed=seed)))


def saved_run(loaded: Any) -> tuple[int, Any, bool]:
    """The seed, `uneven` and `former_defaults` of a state, or of the first in a list."""
    state = loaded[0] if isinstance(loaded, list | tuple) and loaded else loaded
    rules = saved_rules(state, OrderSettings())
    with well_formed():
        facts = state["fingerprint"]
        return operator.index(facts["seed"]), facts["uneven"], not rules or rules.former_defaults


def _job_of(state: Mapping[str, Any], job: Job) -> Job:
    """The job, with the rules and the splits that it had when the state was saved."""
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


class _Match(NamedTuple):
    number: int  # of the source in the state
    source: Source  # split as it was then
    rules: SourceRules


class _Change:
    """Carries a state over to other weights, sources, or sizes of batch or epoch.

    A source that remains keeps its rules and its position. It is known by its facts, and not by
    its place in the mix. This raises if the rows that follow could not be exact.
    """

    def __init__(self, state: Mapping[str, Any], plan: Plan, job: Job, settings: Settings) -> None:
        self._then, self._version = state["fingerprint"], version_of(state)
        self._settings = job.rules.settings
        now = _order_facts(self._settings, settings)
        check_facts({"fingerprint": {name: self._then.get(name) for name in now}}, now)
        self._was_endless = self._then["steps_per_epoch"] is not None
        if self._was_endless and not self._settings.endless:
            raise ValueError(
                "The state is of an endless stream, whose ranks may be in different passes. "
                "Keep a steps_per_epoch=."
            )
        self._old = self._settings._replace(weights=tuple(self._then.get("weights", (1,))))
        self._rules = saved_rules(state, self._old)
        self._matches: list[_Match | None] = []
        for source, settled in zip(job.sources, plan.settled, strict=True):
            self._matches.append(self._match(source, settled.schema))
        self._check_matches(job)
        self.job = self._changed(job)

    def reordered(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """A rank's state, with a position for each source of the new job."""
        positions, unbegun = state["sources"], encode_position(FINISHED)
        if positions:
            positions = [positions[match.number] if match else unbegun for match in self._matches]
        return {**state, "sources": positions, "drawn": ()}

    def applied(self, saved: RankProgress) -> RankProgress:
        """What a reordered state means under the new settings."""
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
        elif progress.limit is not None and not (
            self.job.batcher.counts_rows and self._then["uneven"]
        ):
            progress = replace(progress, limit=None, resized=True)  # it counted other batches
            return replace(saved, progress=progress, needs_recount=True)
        return replace(saved, progress=progress)

    def _match(self, source: Source, schema: pa.Schema | None) -> _Match | None:
        count, taken = len(self._old.weights), {match.number for match in self._matches if match}
        files = _source_facts(source, SplitTable([], 1), schema, min(self._version, 2))["files"]
        for number in range(count):
            suffix = _suffix_of(number, count)
            if number in taken or self._then["files" + suffix] != files:
                continue
            match = self._as_it_was(source, number)
            steps = self._then["steps" + suffix]
            table = SplitTable(match.source.splits, match.rules.chunk_bytes)
            aligned = _aligned_as(match.source, steps)
            facts = _source_facts(aligned, table, schema, self._version, suffix, self._then)
            if Align.name in (*steps, *(step.name for step in source.steps)):
                facts.pop("types" + suffix, None)  # the other sources have a say in those
            if not differences(facts, {name: self._then.get(name) for name in facts}, "", ""):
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
    """Give a source a mix's own steps where the saved names of its steps have them."""
    steps = [step for step in source.steps if not isinstance(step, Align)]
    for place, name in enumerate(names):
        if name == Align.name:
            steps.insert(place, Align(pa.schema([])))
    return replace(source, steps=tuple(steps))


def fingerprint(
    plan: Plan,
    job: Job,
    settings: Settings,
    version: int = VERSION,
    then: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """All that decides which rows make which batch, as a state of that format has it.

    `then` is a saved fingerprint to compare it with, whose options count if they read the same.
    """
    order = job.rules.settings
    facts: dict[str, Any] = {
        "batch_size": order.batch_size,
        "steps_per_epoch": settings.steps_per_epoch,
        **_order_facts(order, settings),
    }
    if len(job.sources) > 1:
        facts["weights"] = list(order.weights)
        facts[GIVEN_WEIGHTS] = list(plan.given_weights)
    for number, (source, table) in enumerate(zip(job.sources, job.tables, strict=True)):
        suffix = _suffix_of(number, len(job.sources))
        facts |= _source_facts(source, table, plan.settled[number].schema, version, suffix, then)
    return facts


def _order_facts(order: OrderSettings, settings: Settings) -> dict[str, Any]:
    """The settings that must stay as they were, even with `strict=False`."""
    return {
        "shuffle": "global" if order.is_global else order.shuffle,
        "seed": order.seed,
        "shuffle_buffer_bytes": order.buffer_bytes if order.reorders else None,
        "drop_last": settings.drop_last,
        "uneven": settings.uneven,
        "bucket_by": order.bucket_by,
        "max_tokens": order.max_tokens,
        "bounds between image sizes": list(order.aspect_edges) or None,
    }


def _source_facts(
    source: Source,
    table: SplitTable,
    schema: pa.Schema | None,
    version: int,
    suffix: str = "",
    then: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    facts = _format1_facts(source, table)
    if version >= 2:
        facts |= _format2_facts(source, schema)
    if version >= 3:
        facts |= contents_of(source)
    options = _options_digests(source, version)
    saved = then.get("options" + suffix) if then else None
    facts["options"] = saved if saved in options else options[0]
    return {name + suffix: fact for name, fact in facts.items()}


def _suffix_of(number: int, sources: int) -> str:
    """The ending of the names of a source's facts."""
    return f" of source {number}" if sources > 1 else ""


def _format1_facts(source: Source, table: SplitTable) -> dict[str, Any]:
    scan, files = source.scan, source.files
    names = [(os.path.basename(file.path), file.size, *file.keys) for file in files]
    return {
        "format": scan.format,
        "files": f"{len(files)} of {sum(f.size or 0 for f in files)} bytes, {digest(names)}",
        "columns": None if scan.schema is None else digest(scan.schema.names),
        "steps": source.step_names,
        "splits": [len(table), table.chunk_bytes],
    }


def _format2_facts(source: Source, schema: pa.Schema | None) -> dict[str, Any]:
    identity = source.identity
    return {
        **({} if identity is None else {"files": identity}),
        "types": digest(_described([source.scan.schema, schema])),
        "filter values": digest(_described([step.values for step in source.steps])),
        "split sizes": digest([(split.start, split.stop, split.size) for split in source.splits]),
    }


def _options_digests(source: Source, version: int) -> list[str]:
    """The options' digest, and then any that an older state may have for the same rows."""
    describe, options = _outline if version == 1 else _described, source.scan.options
    former = _FORMER_DEFAULTS.get(source.scan.format, {}) if version < 3 else {}
    if source.scan.format == "csv" and former:
        former = former | {"header": options.get("column_names") is None}
    choices = []
    for name in sorted(options.keys() - _BUFFER_OPTIONS):
        given = [(name, describe(options[name]))]
        is_former = name in former and (former[name] is ... or former[name] == options[name])
        choices.append([given, []] if is_former else [given])
    return [digest(list(chain(*chosen))) for chosen in product(*choices)]


def _outline(value: Any) -> Any:
    """Describe a plain option or a list of them. Anything else is known only by its class."""
    if isinstance(value, list | tuple):
        return [_outline(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_outline, value), key=repr)
    is_plain = isinstance(value, str | bytes | int | float | None)
    return repr(value) if is_plain else type(value).__name__


def _described(value: Any) -> Any:
    """Describe a value without what differs by run: addresses, and the order of a set or dict."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return _described(value.to_pylist())
    if isinstance(value, pa.Schema):
        return [(field.name, _type_words(field.type)) for field in value]
    if isinstance(value, pa.DataType):
        return _type_words(value)
    if isinstance(value, enum.Enum):
        return value.name
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return sorted(map(_described, value.items()), key=repr)
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_described, value), key=repr)
    if type(value).__module__ in ("datetime", "decimal", "uuid"):
        return str(value)
    return getattr(value, "__name__", None) or _outline(value)


def _type_words(kind: pa.DataType) -> Any:
    """Describe a type without the names of lists' items, which differ by writer and version."""
    if isinstance(kind, pa.BaseExtensionType):
        return [kind.extension_name, _type_words(kind.storage_type)]
    if not kind.num_fields:
        return str(kind)
    fields = [kind.field(index) for index in range(kind.num_fields)]
    names = [field.name for field in fields] if pa.types.is_struct(kind) else []
    size = getattr(kind, "list_size", None)
    return [kind.id, size, names, [_type_words(field.type) for field in fields]]
