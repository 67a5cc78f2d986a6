"""Hugging Face's Trainer on two ranks. The scenarios are in jobs/trainer_job.py."""

import subprocess
import sys

import pytest

from frameworks.scenarios import (
    KINDS,
    ROWS,
    assert_refused_to_share_twice,
    assert_resumed,
    audit,
    launch,
)
from helpers.writers import flat


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return launch(tmp_path_factory, "trainer_job.py", "transformers", "accelerate")


def test_no_framework_is_imported():
    source = "import ringfeed, sys; ringfeed.Loader; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert "ringfeed.frameworks.trainer" in modules
    assert not {"lightning", "accelerate", "transformers", "torchdata"} & set(modules)


@pytest.mark.parametrize("kind", KINDS)
def test_the_trainer_runs_whole_epochs_and_resumes_every_rank(trainer, kind):
    audit(trainer, f"trainer {kind}", kind)
    for point in ("middle", "end"):
        assert_resumed(trainer, f"trainer {kind} {point}", kind)


def test_the_trainer_finishes_an_epoch_that_one_rank_began(trainer):
    (before, first), (_, second) = trainer["from one rank"]
    assert len(first) == len(second) == 12
    assert sorted(flat(before + first[:4] + second[:4])) == list(range(ROWS))
    assert sorted(flat(first[4:9] + second[4:9])) == list(range(ROWS))


def test_the_trainer_accumulates_gradients_across_epochs(trainer):
    for rank, epochs in enumerate(trainer["loop plain"]):
        assert trainer["accumulated"][rank] == flat(epochs)[:18]
        assert trainer["accumulated rest"][rank] == flat(epochs)[9:18]


def test_other_data_sets_resume_as_the_trainer_would_have_them(trainer):
    for whole, rest in zip(trainer["listed"], trainer["listed rest"], strict=True):
        assert len(whole) == 5 and rest == whole[3:]
    assert trainer["skipper"] == ["accelerate.data_loader"] * 2


def test_the_trainer_refuses_a_checkpoint_with_no_position(trainer):
    assert all("ignore_data_skip" in error for error in trainer["stateless"])


def test_the_trainer_predicts_every_row(trainer):
    assert all(rows == list(range(ROWS)) for rows in trainer["predicted"])
    assert all("uneven='allow'" in error for error in trainer["uneven"])


def test_a_trainer_without_the_mixin_is_an_error_on_every_rank(trainer):
    assert_refused_to_share_twice(trainer["unmixed"])
