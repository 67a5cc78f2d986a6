"""A state on data that is read in another way goes on, with the option that its error names."""

import json

import pyarrow as pa
import pytest

import ringfeed
from golden.digests import digests
from golden.former import CASES, loader_of, write
from golden.inputs import HERE

PINS = json.loads((HERE / "former_v2.json").read_text())["pins"]
STEP_OPTIONS = {"root": "root='.*/data/2024/'"}


def resumed(name, records):
    with loader_of(records) as loader:
        loader.load_state_dict(PINS[name]["state"])
        return [digests(loader), digests(loader)]


def test_a_state_over_pack_brings_its_defaults_and_hands_them_on(tmp_path):
    records, pin = CASES["pack"].step(ringfeed.read(write(CASES["pack"], tmp_path))), PINS["pack"]
    records.count()
    first, second = loader_of(records), loader_of(records)
    new_run, new_batches = first.state_dict(), digests(first)
    first.load_state_dict(pin["state"])
    second.load_state_dict(first.state_dict())
    assert len(second) == len(pin["batches"][1].split())
    assert [digests(second), digests(second)] == pin["batches"]
    second.load_state_dict(new_run)
    assert digests(second) == new_batches != pin["batches"][1]


@pytest.mark.parametrize("name", [name for name in CASES if name != "pack"])
def test_the_option_that_the_error_names_resumes_the_same_batches(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = CASES[name]
    data, advice = write(case, tmp_path), STEP_OPTIONS.get(name) or f"{next(iter(case.added))}="
    with pytest.raises((ValueError, ringfeed.ReadError), match=advice):
        resumed(name, case.step(ringfeed.read(data, **case.options)))
    records = (case.step_now or case.step)(ringfeed.read(data, **case.options, **case.added))
    assert resumed(name, records) == PINS[name]["batches"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("no header", {"header": True, "schema": {"a": pa.string()}}),
        ("empty rows", {"skip_empty_rows": True}),
        ("dotted keys", {"key": "stem"}),
        ("suffixes", {"suffixes": ".heic"}),
    ],
)
def test_a_value_that_gives_other_rows_is_refused(name, options, tmp_path):
    records = ringfeed.read(write(CASES[name], tmp_path), **CASES[name].options, **options)
    with pytest.raises(ValueError, match="from another loader"):
        resumed(name, records)
