"""Run ringfeed and its peers in turns, and print a Markdown table for each workload."""

import argparse
import json
import math
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .harness import report, trial
from .harness.report import Result
from .harness.trial import CHECK, RINGFEED, TrialError
from .peers import PEERS
from .workloads import WORKLOADS, Workload
from .workloads.common import WORKERS


def main() -> int:
    options = _parse()
    setting = report.machine() | {
        "Method": f"{WORKERS} workers, data at scale {options.scale:g}, "
        f"medians of {options.rounds} rounds of at least {options.seconds:g} s"
    }
    print(*(f"- {key}: {value}" for key, value in setting.items()), "", sep="\n", flush=True)
    results = []
    for name in options.workloads or WORKLOADS:
        results.append(_compare(WORKLOADS[name], options))
        print(report.section(results[-1]), flush=True)
        if options.json:
            document = {"setting": setting, "results": [asdict(result) for result in results]}
            options.json.write_text(json.dumps(document, indent=2) + "\n")
    return 1 if any(result.failed for result in results) else 0


def _compare(workload: Workload, options: argparse.Namespace) -> Result:
    result = Result(workload.name)
    if reason := trial.missing(workload.needs):
        result.skipped["the workload"] = reason
        return result
    obstacles = {RINGFEED: _unreadable(workload)}
    for name in options.peers:
        if workload.name in PEERS[name].workloads:
            obstacles[name] = trial.missing(PEERS[name].workloads[workload.name])
    result.skipped = {name: reason for name, reason in obstacles.items() if reason}
    contenders = [name for name in obstacles if name not in result.skipped]
    if contenders:
        _progress(f"{workload.name}: preparing the data in {options.data}")
        workload.write(options.data, options.scale)

    if RINGFEED in contenders and (outcome := _turn(CHECK, workload, options, result)):
        result.checked_rows = outcome["rows"]
    for number in range(options.rounds):
        if number == 1 and options.prune:
            result.pruned = result.outclassed()
        for name in contenders:
            if name in result.failed or name in result.pruned:
                continue
            if outcome := _turn(name, workload, options, result, is_first=number == 0):
                result.rounds.setdefault(name, []).append(outcome)
    return result


def _turn(
    turn: str,
    workload: Workload,
    options: argparse.Namespace,
    result: Result,
    is_first: bool = False,
) -> dict[str, Any] | None:
    """A failure is noted in the result, and voids the contender's earlier rounds."""
    start = time.perf_counter()
    try:
        check = is_first and turn in PEERS and workload.checks_peers
        outcome = trial.run(
            turn,
            workload,
            options.data,
            options.seconds,
            memory=is_first,
            whole_epochs=_warms_up(turn, workload),
            check=check,
        )
        rows, due = outcome.get("epoch_rows"), result.checked_rows
        if rows and due and rows != due:
            raise TrialError(f"Its epoch has {rows:,} rows, but the files hold {due:,}.")
        return outcome
    except TrialError as error:
        _progress(str(error))
        name = RINGFEED if turn == CHECK else turn
        result.failed[name] = str(error).strip().splitlines()[-1]
        result.rounds.pop(name, None)
        return None
    finally:
        _progress(f"{workload.name}: {turn} took {time.perf_counter() - start:.1f} s")


def _warms_up(turn: str, workload: Workload) -> bool:
    """ringfeed is timed as its closest rivals are."""
    if turn in PEERS:
        return PEERS[turn].warms_up
    return any(peer.warms_up and workload.name in peer.workloads for peer in PEERS.values())


def _unreadable(workload: Workload) -> str | None:
    import ringfeed

    if workload.format is None or workload.format in ringfeed.registry.names():
        return None
    return f"its registry has no format {workload.format!r}"


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {' '.join(WORKLOADS)}")
    add("--scale", type=float, default=1.0, help="size of the data (default: 1, about 14 GB)")
    add("--rounds", type=int, default=3, help="turns for each contender (default: 3)")
    add("--seconds", type=float, default=4.0, help="least time measured in a turn (default: 4)")
    add(
        "--prune",
        action="store_true",
        help="give no later round to a peer under half the best of its kind in the first",
    )
    add(
        "--peers",
        nargs="*",
        choices=list(PEERS),
        default=list(PEERS),
        metavar="PEER",
        help=f"none for ringfeed alone (default: {' '.join(PEERS)})",
    )
    add(
        "--data",
        type=Path,
        default=Path(__file__).parent / "data",
        metavar="DIR",
        help="where the data is kept (default: benchmarks/data)",
    )
    add("--json", type=Path, metavar="FILE", help="also write every round's figures here")
    options = parser.parse_args()
    for name in options.workloads:
        if name not in WORKLOADS:
            parser.error(f"unknown workload {name!r}. Known: {', '.join(WORKLOADS)}")
    for name in ("scale", "rounds", "seconds"):
        if not 0 < getattr(options, name) < math.inf:
            parser.error(f"--{name} must be a positive number")
    return options


if __name__ == "__main__":
    sys.exit(main())
