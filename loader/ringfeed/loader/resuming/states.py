"""From what a user loads to the states in it, and the job that goes on by their rules."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...job import Job
from ...order.ranks import RankInfo
from ...order.shares import Shares
from ...order.state import format1
from ...order.state.encoding import (
    check_facts,
    decode,
    differences,
    saved_rules,
    version_of,
    well_formed,
)
from ...order.state.progress import Saved, check_complete
from ..engine import Engine
from .changes import Change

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
        feeds = tuple(feed.split_by(format1.SPLITTING) for feed in job.feeds)
        rules = format1.rules_of(feeds, settings)
    elif len(rules.sources) != len(job.feeds):
        return job  # its fingerprint will say what differs
    else:
        sources = zip(job.feeds, rules.sources, strict=True)
        feeds = tuple(feed.split_by(source.splitting) for feed, source in sources)
    return job if rules == job.rules else replace(job, feeds=feeds, rules=rules)
