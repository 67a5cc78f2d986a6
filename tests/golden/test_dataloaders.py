"""A DataLoader's state that any release saved goes on with the same batches."""

import json

import pytest

from golden import dataloaders
from golden.inputs import HERE

FIXTURES = [json.loads(path.read_text()) for path in sorted(HERE.glob("dataloader_v*.json"))]


@pytest.mark.parametrize("name", dataloaders.CASES)
def test_a_state_resumes_to_the_same_batches(name):
    pins = [fixture["pins"][name] for fixture in FIXTURES if name in fixture["pins"]]
    assert pins
    for pin in pins:
        assert pin["batches"]
        assert dataloaders.resumed(name, pin["state"]) == pin["batches"]
