"""Write a fixture with the ringfeed that is installed. From `tests/`:

python -m golden.write states_v3.json [the commit that is installed, if not HEAD]
"""

import json
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from importlib import import_module
from itertools import islice
from pathlib import Path

import ringfeed
from golden import cases, format3, indexed
from golden.digests import columns_of, digests, through_json
from golden.inputs import HERE, unpack


def states():
    """The cases that no fixture pins in the format that the installed release saves."""
    done = pinned_in_this_format()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped")
        inputs, pinned = unpack(Path(folder)), {}
        for name, case in (cases.CASES | indexed.CASES | format3.CASES).items():
            if name in done:
                continue
            records = case.records(Path(folder))
            for moment in case.moments:
                print(f"{name}, {moment}", file=sys.stderr)
                pinned[f"{name}, {moment}"] = pin(case, records, moment)
    return {"inputs": inputs, "states": pinned}


def pinned_in_this_format():
    with ringfeed.Loader([0], 1, num_workers=0) as loader:
        version = loader.state_dict()["version"]
    return {
        name.rpartition(", ")[0]
        for path in HERE.glob("states_v*.json")
        for name, pin in json.loads(path.read_text())["states"].items()
        if pin["saved"][0]["version"] == version
    }


def pin(case, records, moment):
    """All ranks' states at a moment, and each rank's batches in the two passes that follow."""
    saved, delivered = None, []
    for world_size in case.ranks[:-1]:
        steps = steps_until(moment, loaders(case, records, world_size, saved))
        running = loaders(case, records, world_size, saved)
        passes = [advance(loader, moment, steps, delivered) for loader in running]
        saved = through_json([loader.state_dict() for loader in running])
    resumed = loaders(case, records, case.ranks[-1], saved)
    following = [[list(loader), list(loader)] for loader in resumed]
    batches = [[digests(one) for one in rank] for rank in following]
    if case.ranks[-1] == case.ranks[-2]:
        unbroken = [[digests(r), digests(one)] for r, one in zip(passes, running, strict=True)]
        assert batches == unbroken, "The resumed run differs from the unbroken one."
    if len(set(case.ranks)) > 1:
        rest = [batch for rank in following for batch in rank[0]]
        check_each_row_once(case, records, delivered + rest, resumed)
    return {"saved": saved, "batches": batches}


def loaders(case, records, world_size, saved):
    made = [case.loader(records, rank, world_size) for rank in range(world_size)]
    if saved:
        for loader in made:
            loader.load_state_dict(saved)
    return made


def steps_until(moment, trial):
    if moment == cases.LATER:
        for loader in trial:
            list(loader)
    length = min(len(list(iter(loader))) for loader in trial)
    steps = {cases.START: 0, cases.FIRST: 1, cases.PADDING: length - 1, cases.LAST: length}
    return steps.get(moment, length // 2)


def advance(loader, moment, steps, delivered):
    """Run a loader up to a moment. The result is the pass that it is then in."""
    if moment in (cases.BETWEEN, cases.LATER):
        list(loader)
    running = iter(loader)
    if moment != cases.BETWEEN:
        delivered += islice(running, steps)
    return running


def check_each_row_once(case, records, batches, resumed):
    """A resize that loses or repeats rows must not be pinned."""

    def rows(batches):
        each = (row for batch in batches for row in zip(*columns_of(batch).values(), strict=True))
        return Counter(map(repr, each))

    found, expected = rows(batches), rows(case.loader(records, 0, 1))
    assert set(expected.values()) == {1}, "Rows must be unique, to tell them apart."
    assert not expected - found, "Rows were lost."
    repeated = (found - expected).total()
    assert repeated <= sum(loader.stats().padded for loader in resumed), "Rows were repeated."


def dump(value, levels):
    """JSON with a line for each entry of the outer levels, so that it can be searched."""
    if not levels or not isinstance(value, dict) or not value:
        return json.dumps(value, separators=(",", ":"))
    entries = (f"{json.dumps(key)}: {dump(item, levels - 1)}" for key, item in value.items())
    return "{\n" + ",\n".join(entries) + "\n}"


WRITERS = {
    "states": states,
    "cache": lambda: import_module("golden.caches").describe_cache(),
    "keys": lambda: import_module("golden.keys").describe(),
    "splits": lambda: import_module("golden.caches").describe_splits(),
    "former": lambda: import_module("golden.former").describe(),
    "dataloader": lambda: import_module("golden.dataloaders").describe(),
    "pipe": lambda: import_module("golden.pipes").describe(),
    "checkpoints": lambda: import_module("golden.checkpoints").describe(),
}


def main(name, revision="HEAD"):
    path, kind = HERE / name, name.partition("_")[0]
    if kind not in WRITERS or not path.match("*_v*.json"):
        sys.exit(f"Name the file KIND_vN.json, where KIND is one of {', '.join(WRITERS)}.")
    if path.exists():
        sys.exit(f"{path} exists, and a fixture is never written again. Pick a new name.")
    commit = subprocess.check_output(["git", "rev-parse", revision], cwd=HERE, text=True).strip()
    path.write_text(dump({"commit": commit, **WRITERS[kind]()}, 2) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
