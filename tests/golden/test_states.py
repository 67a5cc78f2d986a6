"""A state that any release saved goes on as that release would have, in later epochs too."""

import json
from functools import cache
from itertools import islice

import pytest

from golden import cases, format3, indexed
from golden.digests import digests, through_json
from golden.inputs import HERE

CASES = cases.CASES | indexed.CASES | format3.CASES
FIXTURES = {path.stem: json.loads(path.read_text()) for path in sorted(HERE.glob("states_v*.json"))}
PINS = [
    pytest.param(name.rpartition(", ")[0], pin, id=f"{stem}: {name}")
    for stem, fixture in FIXTURES.items()
    for name, pin in fixture["states"].items()
]
SLOW = {"lines-2060 shuffled"}  # each new loader opens all the files of its one large window
# Later formats have the cases of `states_v1` again, whose states need more work to be saved again.
SAVED_AGAIN = [
    pin
    for pin in PINS
    if pin.values[0] not in SLOW
    and (not pin.id.startswith("states_v2:") or len(set(CASES[pin.values[0]].ranks)) > 1)
    and (not pin.id.startswith("states_v3:") or pin.values[0] in format3.CASES)
]

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")


@cache
def records_of(name, root):
    return CASES[name].records(root)


@pytest.mark.parametrize("stem", FIXTURES)
def test_the_inputs_are_the_bytes_that_the_states_were_taken_on(golden_inputs, stem):
    assert FIXTURES[stem]["inputs"].items() <= golden_inputs.digests.items()


def test_every_case_of_a_released_format_is_pinned():
    assert len(CASES) == len(cases.CASES) + len(indexed.CASES) + len(format3.CASES)
    pinned = {name for fixture in FIXTURES.values() for name in fixture["states"]}
    assert pinned == {f"{name}, {when}" for name in CASES for when in CASES[name].moments}


def test_every_format_has_a_state_that_was_saved_while_padding():
    states = [state for pin in PINS for state in pin.values[1]["saved"]]
    padding = [one for one in states if any(source["padding"] for source in one["sources"] or ())]
    assert {state["version"] for state in padding} == {state["version"] for state in states}


@pytest.mark.parametrize(("name", "pin"), PINS)
def test_a_state_resumes_to_the_same_batches(golden_inputs, name, pin):
    case, world_size = CASES[name], len(pin["batches"])
    records = records_of(name, golden_inputs.root)
    workers = 1 if name == "dataset workers" else case.workers  # each of these imports torch
    for rank, expected in enumerate(pin["batches"]):
        with case.loader(records, rank, world_size, workers) as loader:
            resized = len(pin["saved"]) != world_size
            loader.load_state_dict(pin["saved"] if resized else pin["saved"][rank])
            assert [digests(loader), digests(loader)] == expected, f"rank {rank}"


@pytest.mark.parametrize(("name", "pin"), SAVED_AGAIN)
def test_a_state_saved_again_resumes_to_the_same_batches(golden_inputs, name, pin):
    """On the last rank, new loaders take over before each pass and after the first batch."""
    case, world_size = CASES[name], len(pin["batches"])
    records = records_of(name, golden_inputs.root)
    (rest, following), epoch = pin["batches"][-1], pin["saved"][0]["epoch"]

    def resumed(state):
        loader = case.loader(records, world_size - 1, world_size)
        loader.load_state_dict(through_json(state))
        return loader

    loader = resumed(resumed(pin["saved"]).state_dict())
    loader.set_epoch(epoch)
    batches = list(islice(loader, 1))
    if batches:
        loader = resumed(loader.state_dict())
        batches += iter(loader)
    assert digests(batches) == rest
    loader = resumed(loader.state_dict())
    loader.set_epoch(epoch + 1)
    assert digests(islice(loader, 1)).split() == following.split()[:1]
