"""Lightning on two ranks. The scenarios are in jobs/lightning_job.py."""

from itertools import product

import pytest

from frameworks.scenarios import KINDS, ROWS, assert_resumed, audit, launch
from helpers.writers import flat


@pytest.fixture(scope="module")
def lightning(tmp_path_factory):
    return launch(tmp_path_factory, "lightning_job.py", "lightning")


@pytest.mark.parametrize("kind", KINDS)
def test_lightning_trains_and_validates_on_whole_epochs(lightning, kind):
    audit(lightning, kind, kind)
    assert sorted(flat(lightning[f"{kind} checked"])) == sorted(list(range(ROWS)) * 3)


@pytest.mark.parametrize(
    ("kind", "point"),
    [
        *product(["counted"], ["middle", "end"]),
        *product(["plain", "endless", "alone"], ["middle", "last", "validated", "end"]),
    ],
)
def test_lightning_resumes_every_rank_from_one_checkpoint(lightning, kind, point):
    assert_resumed(lightning, f"{kind} {point}", kind)


@pytest.mark.parametrize("point", ["middle", "end"])
@pytest.mark.parametrize("kind", ["plain", "endless"])
def test_lightning_resumes_after_estimating_its_steps(lightning, kind, point):
    assert_resumed(lightning, f"estimated {kind} {point}", kind)


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("kind", ["plain", "endless", "alone"])
def test_lightning_resumes_between_epochs_with_max_steps(lightning, kind, validate):
    assert_resumed(lightning, f"by steps {kind} {validate}", kind)


def test_a_new_loader_for_each_epoch_gets_lightnings_epoch(lightning):
    audit(lightning, "reloaded", "plain")


def test_a_checkpoint_after_max_steps_finishes_its_epoch(lightning):
    for rest, epochs in zip(lightning["stopped"], lightning["loop plain"], strict=True):
        assert rest == flat(epochs)[3:10]


def test_a_step_that_failed_is_trained_again(lightning):
    assert_resumed(lightning, "failed", "plain")


def test_a_checkpoint_with_no_position_is_refused_until_the_epoch_is_named(lightning):
    assert all("loader.set_epoch(0)" in error for error in flat(lightning["no position"]))
    audit(lightning, "apart", "plain")


def test_a_loader_inside_a_plain_dataloader_resumes(lightning):
    assert_resumed(lightning, "wrapped", "plain")


def test_lightning_knows_the_steps_of_counted_rows(lightning):
    assert lightning["counted estimate"] == [3 * ROWS // (2 * 20)] * 2


def test_a_loader_that_cannot_resume_does_not_stop_checkpoints(lightning):
    for rest, epochs in zip(lightning["unordered"], lightning["loop plain"], strict=True):
        assert set(flat(rest)) == set(flat(flat(epochs[1:]))) and len(rest) == len(flat(epochs[1:]))


def test_a_metric_of_the_valid_rows_is_exact(lightning):
    means, repeats = zip(*lightning["measured"], strict=True)
    assert means == pytest.approx([(ROWS - 1) / 2] * 2) and sum(repeats) > 0
