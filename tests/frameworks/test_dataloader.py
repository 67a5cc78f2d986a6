"""`DataLoader` and `patch_torch` on two ranks. The scenarios are in jobs/dataloader_job.py."""

import pytest

from frameworks.scenarios import launch
from helpers.writers import flat


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return launch(tmp_path_factory, "dataloader_job.py", "lightning", "transformers", "accelerate")


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "trainer"])
def test_a_patched_program_has_the_same_loss_at_every_step(found, framework):
    ranks = zip(found[f"plain on_{framework}"], found[f"patched on_{framework}"], strict=True)
    for (expected, ours_before), (losses, ours) in ranks:
        assert losses == expected
        assert (ours_before, ours, len(losses)) == (0, 8, 8)


@pytest.mark.parametrize("workers", [0, 1])
def test_lightning_rebuilds_the_loader_to_share_out_each_epoch(found, workers):
    assert all("ringfeed" in kind for kind in found[f"rebuilt {workers}"])
    first, second = found[f"whole {workers}"]
    epochs = [tuple(flat(first[at : at + 4] + second[at : at + 4])) for at in (0, 4, 8)]
    assert [sorted(epoch) for epoch in set(epochs)] == [list(range(24))] * 3


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("point", ["middle", "last", "end"])
@pytest.mark.parametrize("workers", [0, 1])
def test_lightning_resumes_with_the_samples_that_were_left(found, workers, point, estimates):
    ranks = zip(found[f"{point} {workers} {estimates}"], found[f"whole {workers}"], strict=True)
    for (step, rest), whole in ranks:
        assert rest == whole[step:]
