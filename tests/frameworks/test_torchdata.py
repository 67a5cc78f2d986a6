"""torchdata's StatefulDataLoader on two ranks. The scenarios are in jobs/torchdata_job.py."""

import pytest

from frameworks.scenarios import assert_resumed, audit, launch


@pytest.fixture(scope="module")
def torchdata(tmp_path_factory):
    return launch(tmp_path_factory, "torchdata_job.py", "torchdata")


@pytest.mark.parametrize("kind", ["plain", "endless"])
def test_a_stateful_dataloader_runs_whole_epochs_and_resumes(torchdata, kind):
    audit(torchdata, kind, kind)
    for point in ("unstarted", "middle", "last", "finished"):
        assert_resumed(torchdata, f"{kind} {point}", kind)
