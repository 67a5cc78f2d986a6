"""A released state goes on with its rows, even where a search would choose others by default."""

import json
import shutil

import pytest

import ringfeed
from golden import cases, indexed
from golden.digests import digests
from golden.inputs import HERE


def resumes(fixture, name, records):
    states = json.loads((HERE / f"{fixture}.json").read_text())["states"]
    pin = next(pin for key, pin in states.items() if key.startswith(f"{name}, "))
    with (cases.CASES | indexed.CASES)[name].loader(records, 0, 1) as loader:
        loader.load_state_dict(pin["saved"][0])
        return digests(loader) == pin["batches"][0][0]


def test_a_state_keeps_the_labels_that_a_sibling_would_shift(golden_inputs, tmp_path):
    val = shutil.copytree(golden_inputs.root / "images", tmp_path / "val")
    train = shutil.copytree(golden_inputs.root / "images", tmp_path / "train")
    names = sorted(folder.name for folder in val.iterdir() if folder.is_dir())
    shutil.copytree(train / names[0], train / "0 first")
    columns = ["path", "label"]
    with pytest.raises(ValueError, match="classes= with the sorted names"):
        resumes("states_v2_indexed", "images labels", ringfeed.read(val, columns=columns))
    records = ringfeed.read(val, columns=columns, classes=names)
    assert resumes("states_v2_indexed", "images labels", records)


def test_a_state_keeps_the_files_that_a_search_found(golden_inputs, tmp_path):
    files = sorted(shutil.copytree(golden_inputs.root / "jsonl", tmp_path / "jsonl").iterdir())
    shutil.copy(files[0], files[0].with_stem("license"))
    with pytest.raises(ValueError, match="a list of the earlier ones"):
        resumes("states_v2", "jsonl", ringfeed.read(tmp_path))
    assert resumes("states_v2", "jsonl", ringfeed.read(files))
