"""A stored cache is found and read as it is, and a split holds out the rows that it always did."""

import base64
import json

import pyarrow as pa
import pytest

import ringfeed
from golden import caches, indexed
from golden.caches import cached, files_in, held_out, loader_of, table
from golden.digests import digests
from golden.inputs import HERE


def fixtures(kind):
    paths = sorted(HERE.glob(f"{kind}_v*.json"))
    loaded = [pytest.param(json.loads(path.read_text()), id=path.stem) for path in paths]
    return pytest.mark.parametrize("then", loaded)


def check_stored(then, records_in, folder):
    for name, text in then["files"].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(base64.b64decode(text))
    with loader_of(records_in(folder)) as loader:
        loader.load_state_dict(then["state"])
        assert digests(loader) == then["batches"]
    assert files_in(folder) == then["files"]
    assert not list(folder.glob(".*.lock")), "It was built again."


@fixtures("cache")
def test_a_stored_cache_opens_whole_and_a_state_on_it_resumes(then, tmp_path, monkeypatch):
    monkeypatch.setattr("ringfeed.records.cache_build.all_workers", lambda: 0)
    check_stored(then, cached, tmp_path)
    expected = [row for row in table().select(["id", "text"]).to_pylist() if row["id"] != 7]
    assert pa.table(cached(tmp_path)).to_pylist() == expected
    if then.get("python") == caches.PYTHON:
        with caches.inputs_in(tmp_path):
            check_stored(then["part"], caches.part_with_inputs, tmp_path / "part")
        with caches.inputs_in(tmp_path, "other "):
            changed = caches.part_with_inputs(tmp_path / "part").head(1)
        assert changed["text"].to_pylist() == ["other b"]


def test_a_state_on_format_1_names_the_option_that_builds_its_cache_again(golden_inputs, tmp_path):
    states = json.loads((HERE / "states_v2_indexed.json").read_text())["states"]
    pin = states["part of cache, middle"]
    case, (stored,) = indexed.CASES["part of cache"], golden_inputs.root.glob("stored-cache/r*")
    rows = ringfeed.read(pa.table(ringfeed.read(stored)))

    def resumed(**options):
        loader = case.loader(indexed.larger(rows.cache(tmp_path, **options)), 0, 1)
        loader.load_state_dict(pin["saved"])
        return loader

    with pytest.raises(ValueError, match="pass version=1"):
        resumed()
    assert digests(resumed(version=1)) == pin["batches"][0][0]


@fixtures("splits")
def test_a_split_holds_out_the_same_rows(then, golden_inputs):
    assert then["parts"].items() <= held_out(golden_inputs.root).items()
