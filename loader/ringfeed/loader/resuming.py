"""From what a user loads to the states in it, and the job that goes on by their rules."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..job import Job
from ..order.ranks import RankInfo
from ..order.shares import Shares
from ..order.state import format1
from ..order.state.encoding import check_facts, decode, saved_rules, version_of
from ..order.state.progress import Saved, check_complete
from .engine import Engine


def read_states(loaded: Any, engine: Engine) -> tuple[list[Saved], Job]:
    """Of one rank's state, or of a list of every rank's. Raises if they are another loader's."""
    states = list(loaded) if isinstance(loaded, list | tuple) else [loaded]
    if not states:
        raise ValueError("A list of states must hold one from each rank of one run.")
    first = states[0]
    version, job = version_of(first), _job_of(first, engine.job)
    facts, shares = engine.facts_of(job, version), Shares(job, RankInfo(0, 1))
    for state in states:
        if version_of(state) == version:
            check_facts(state, facts)
        if (state["version"], state.get("rules")) != (version, first.get("rules")):
            raise ValueError("A list of states must hold one from each rank of one run.")
    saved = [decode(state, shares) for state in states]
    return check_complete(saved) if isinstance(loaded, list | tuple) else saved, job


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
