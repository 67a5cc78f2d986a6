"""What a loader does where a state is missing, or was saved under other settings."""

import numpy as np
import pyarrow as pa
import pytest

from ringfeed import Loader, read


def ids_of(batches):
    return [n for batch in batches for n in batch["id"].to_pylist()]


def test_an_endless_stream_needs_a_state_to_begin_at_a_later_epoch():
    def loader():
        records = read(pa.table({"id": range(100)}))
        return Loader(records, 10, shuffle=True, steps_per_epoch=5, num_workers=0)

    (first := loader()).set_epoch(0)
    seen, later = ids_of(first), loader()
    with pytest.raises(ValueError, match="load_state_dict"):
        later.set_epoch(1)
    later.load_state_dict(first.state_dict())
    later.set_epoch(1)
    assert sorted(seen + ids_of(later)) == list(range(100))
    (anew := loader()).load_state_dict(anew.state_dict())
    anew.set_epoch(3)
    assert ids_of(anew) == seen


def test_another_batch_size_under_max_tokens_keeps_ranks_in_step_with_no_group():
    records = read(pa.table({"id": range(300), "ids": [[1] * (1 + i % 20) for i in range(300)]}))
    options = {"bucket_by": "ids", "max_tokens": 200, "shuffle": True, "num_workers": 0}
    old, new = (
        [Loader(records, size, rank=rank, world_size=2, **options) for rank in range(2)]
        for size in (16, 32)
    )
    seen = ids_of(next(iter(loader)) for loader in old)
    for loader in new:
        loader.load_state_dict([one.state_dict() for one in old], strict=False)
    first, second = map(list, new)
    assert len(first) == len(second)
    seen += ids_of(first + second)
    assert set(seen) == set(range(300))
    assert len(seen) == 300 + sum(loader.stats().padded for loader in new)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_length_is_true_after_a_filter_that_draws_from_a_global_generator(monkeypatch, workers):
    monkeypatch.setattr("ringfeed.workers.processes.default_workers", lambda: workers)
    records = read(pa.table({"id": range(2000)}))
    records = records.filter(lambda batch: np.random.random(len(batch)) < 0.5)
    records.count()
    loader = Loader(records, 4, shuffle=True, num_workers=0)
    told, steps = zip(*((len(loader), sum(1 for _ in loader)) for _ in range(3)), strict=True)
    assert told == steps
    assert len(set(steps)) > 1
