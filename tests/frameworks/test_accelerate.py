"""Accelerate on two ranks. The scenarios are in jobs/accelerate_job.py."""

import pytest

from frameworks.scenarios import ROWS, assert_refused_to_share_twice, assert_resumed, audit, launch
from helpers.writers import flat


@pytest.fixture(scope="module")
def accelerate(tmp_path_factory):
    return launch(tmp_path_factory, "accelerate_job.py", "accelerate")


@pytest.mark.parametrize("kind", ["plain", "endless"])
def test_accelerate_runs_whole_epochs_and_resumes_every_rank(accelerate, kind):
    audit(accelerate, f"accelerate {kind}", kind)
    assert_resumed(accelerate, f"accelerate {kind} resumed", kind)


@pytest.mark.parametrize("way", ["dispatched", "sharded", "wrapped"])
def test_sharing_the_rows_out_twice_is_an_error_on_every_rank(accelerate, way):
    assert_refused_to_share_twice(accelerate[way])


def test_accelerate_may_share_out_a_loader_that_does_not(accelerate):
    assert sorted(flat(flat(accelerate["unsharded"]))) == list(range(ROWS))


def test_saving_on_one_rank_is_an_error(accelerate):
    assert "ranks [1]" in accelerate["saved alone"][0]
