"""What a release stored over `pack` and `cache` goes on in a program that names no option."""

import json

import pyarrow as pa
import pytest

import ringfeed
from golden import indexed
from golden.digests import digests
from golden.inputs import HERE

STATES = json.loads((HERE / "states_v2_indexed.json").read_text())["states"]


def resumes(name, records):
    pin, loader = STATES[f"{name}, middle"], indexed.CASES[name].loader(records, 0, 1)
    loader.load_state_dict(pin["saved"])
    return digests(loader) == pin["batches"][0][0]


def test_a_state_with_a_mask_brings_it_unless_the_program_refuses_it(golden_inputs):
    table = indexed.table()(golden_inputs.root)
    assert resumes("table pack", table.pack("tokens", 16, eos=1))
    with pytest.raises(ValueError, match="from another loader"):
        resumes("table pack", table.pack("tokens", 16, eos=1, attention_mask=False))


def test_a_state_on_a_deleted_cache_builds_it_as_it_was(golden_inputs, tmp_path):
    (stored,) = golden_inputs.root.glob("stored-cache/r*")
    assert resumes("cache", ringfeed.read(pa.table(ringfeed.read(stored))).cache(tmp_path))


@pytest.mark.parametrize("version", [1, 2])
def test_only_a_cache_of_format_1_is_found_by_the_former_defaults(tmp_path, monkeypatch, version):
    def cached(**options):
        return ringfeed.read(pa.table({"ids": [[5]]})).pack("ids", 2, **options).cache(tmp_path)

    monkeypatch.setattr("ringfeed.records.cache_build.all_workers", lambda: 0)
    cached(attention_mask=True).count()
    (manifest,) = tmp_path.glob("ringfeed-*/_manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": version}))
    assert ("attention_mask" in cached().schema.names) == (version == 1)
    assert "attention_mask" not in cached(attention_mask=False).schema.names
    both = ringfeed.mix([cached(), cached(attention_mask=False)], [1, 1])
    assert both.head(2).to_pydict() == {"ids": [[5, 0]] * 2, "position_ids": [[0, 0]] * 2}
