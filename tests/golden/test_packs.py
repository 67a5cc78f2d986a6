"""A state over `pack` names the options that give the columns which it was saved with."""

import json

import pytest

from golden import indexed
from golden.digests import digests
from golden.inputs import HERE


def test_a_state_with_a_mask_names_the_options_that_resume_it(golden_inputs):
    states = json.loads((HERE / "states_v2_indexed.json").read_text())["states"]
    pin, case = states["table pack, middle"], indexed.CASES["table pack"]

    def resumed(**options):
        records = indexed.table()(golden_inputs.root).pack("tokens", 16, eos=1, **options)
        loader = case.loader(records, 0, 1)
        loader.load_state_dict(pin["saved"])
        return loader

    with pytest.raises(ValueError, match="pass attention_mask=True, labels=None to pack"):
        resumed()
    assert digests(resumed(attention_mask=True, labels=None)) == pin["batches"][0][0]
