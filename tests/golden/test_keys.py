"""A cache that any release built is found by the same program, and is not built again."""

import json
import shutil

import pyarrow as pa
import pytest

from golden import keys
from golden.inputs import HERE

FIXTURES = {path.stem: json.loads(path.read_text()) for path in sorted(HERE.glob("keys_v*.json"))}
PINS = [
    pytest.param(fixture, name, id=f"{stem}: {name}")
    for stem, fixture in FIXTURES.items()
    for name in fixture["keys"]
]


@pytest.fixture(scope="module")
def root(golden_inputs):
    keys.set_times(golden_inputs.root)
    return golden_inputs.root


def test_every_recipe_is_pinned():
    assert {pin.values[1] for pin in PINS} == keys.RECIPES.keys()


@pytest.mark.skipif(not keys.ROOT.exists(), reason="Only /proc gives a folder a fixed path.")
@pytest.mark.parametrize(("then", "name"), PINS)
def test_a_stored_cache_is_found(root, tmp_path, then, name):
    """Other rows are stored under the pinned key, so they come out only if that key is used."""
    if name in keys.WITH_CODE and then["python"] != keys.PYTHON:
        pytest.skip(f"The key holds the bytecode of {then['python']}.")
    (stored,) = (root / "stored-cache").iterdir()
    shutil.copytree(stored, tmp_path / then["keys"][name])
    with keys.same_everywhere(root, then["versions"]):
        found = pa.table(keys.cached(name, tmp_path))
    assert [path.name for path in tmp_path.glob("ringfeed-*")] == [then["keys"][name]]
    assert found["id"].to_pylist() == list(range(301))
