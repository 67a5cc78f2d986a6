"""Exact evaluation on two ranks. The scenarios are in jobs/evaluation_job.py."""

import json

import numpy as np
import pytest

from frameworks.scenarios import ROWS, launch
from helpers.sequences import length_of

IN_ORDER = {
    "files": range(ROWS),
    "sequential": range(301),
    "dataset": range(101),
    "filtered": [*range(60), 100, 150],
    "one row": [7],
    "copies": range(ROWS),
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return launch(tmp_path_factory, "evaluation_job.py", "transformers", "accelerate")


@pytest.mark.parametrize("name", IN_ORDER)
def test_the_trainer_sees_each_row_once_and_in_order(found, name):
    due = list(IN_ORDER[name])
    for predictions, tested, evaluated in found[name]:
        assert predictions == due
        assert json.loads(tested["test_seen"]) == json.loads(evaluated["eval_seen"])
        assert json.loads(tested["test_seen"]) == [due, len(due)]
        assert tested["test_loss"] == evaluated["eval_loss"] == pytest.approx(np.mean(due))


@pytest.mark.parametrize("name", ["shuffled", "shared by hand"])
def test_rows_that_have_no_common_order_come_once(found, name):
    for predictions, tested, _ in found[name]:
        assert sorted(predictions) == list(range(ROWS))
        assert tested["test_loss"] == pytest.approx((ROWS - 1) / 2)


def test_the_trainer_is_left_as_it_was(found):
    assert found["restored"] == [True, True]


def test_metrics_by_batch_see_each_row_once_and_learn_of_the_last(found):
    assert [json.loads(seen) for seen in found["by batch"]] == [list(range(ROWS))] * 2


def test_a_language_models_loss_is_the_mean_over_all_tokens_whatever_the_buckets(found):
    assert all(loss == pytest.approx(due, rel=1e-5) for loss, due in found["token loss"])
    assert found["token rows"] == [[[row] * (length_of(row) - 1) for row in range(61)]] * 2


def test_accelerate_gathers_each_valid_row_once(found):
    assert found["accelerate"] == [list(range(ROWS))] * 2
