"""What only a real GPU can show of `Loader(device="cuda")`."""

import gc
import os
import signal
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from helpers import jpegs
from helpers.processes import children, ring_bytes, start_script
from helpers.torch_datasets import Noisy
from helpers.writers import write_parquet
from ringfeed import Image, Loader, Stack, read

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:The rings")]


def widened(batch):
    ids = batch["id"].to_numpy()
    return {"wide": np.repeat(ids, 1 << 13), "odd": ids % 2 == 1, "name": batch["name"]}


SMALL = {"tensors": {"id": "id", "both": Stack(["id", "x"], dtype="float32"), "name": "name"}}
LARGE = {"transform": widened}
either_size = pytest.mark.parametrize("job", [SMALL, LARGE], ids=["small", "large"])


@pytest.fixture
def records(tmp_path):
    return read(write_parquet(tmp_path, [3000]))


def shuffled(records, job, **options):
    return Loader(records, 30, shuffle=True, seed=0, **job, **options)


def on_cpu(records, job, epochs=1):
    with shuffled(records, job, num_workers=0) as loader:
        return [batch for _ in range(epochs) for batch in loader]


def assert_same(ours, theirs):
    """`ours` must be on the GPU."""
    if isinstance(theirs, torch.Tensor):
        assert ours.is_cuda and ours.dtype == theirs.dtype and torch.equal(ours.cpu(), theirs)
    elif isinstance(theirs, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    else:
        assert ours == theirs


@pytest.mark.parametrize("workers", [0, 2])
@either_size
def test_values_hold_while_rings_are_reused_and_the_stream_is_busy(records, job, workers):
    batches = []
    with shuffled(records, job, num_workers=workers, device="cuda") as loader:
        with torch.cuda.stream(torch.cuda.Stream()):
            for batch in (batch for _ in range(3) for batch in loader):
                torch.cuda._sleep(5_000_000)  # the clones run after the batch has been dropped
                batches.append(
                    {k: v if isinstance(v, list) else v.clone() for k, v in batch.items()}
                )
        torch.cuda.synchronize()
    assert_same(batches, on_cpu(records, job, epochs=3))


@either_size
def test_the_loop_does_not_wait_for_the_gpus_work(records, job):
    with shuffled(records, job, num_workers=2, device="cuda") as loader:
        list(loader)  # CUDA may wait for the GPU as it pins memory or allocates it
        batches = iter(loader)
        torch.cuda._sleep(6_000_000_000)  # seconds
        done = torch.cuda.current_stream().record_event()
        assert len(list(islice(batches, 20))) == 20 and not done.query()


@pytest.mark.filterwarnings("ignore:Worker")
@either_size
def test_a_killed_worker_changes_no_batch(records, job):
    batches = []
    with shuffled(records, job, num_workers=2, device="cuda") as loader:
        for batch in (batch for _ in range(3) for batch in loader):
            batches.append(batch)
            if len(batches) in (20, 150):
                os.kill(children()[0], signal.SIGKILL)
    assert_same(batches, on_cpu(records, job, epochs=3))


@either_size
def test_a_state_resumes_at_the_next_batch(records, job):
    with shuffled(records, job, num_workers=2, device="cuda") as loader:
        running = iter(loader)
        batches, state = list(islice(running, 37)), loader.state_dict()
    with shuffled(records, job, num_workers=1, device="cuda") as loader:
        loader.load_state_dict(state)
        batches += loader
    assert_same(batches, on_cpu(records, job))


@pytest.mark.parametrize("form", ["dict", "named", "large"])
def test_a_datasets_workers_are_forked_beside_pinned_rings(form):
    def epochs(**options):
        training = Loader(Noisy(96, form), 8, shuffle=True, seed=0, num_workers=2, **options)
        validation = Loader(Noisy(24, form), 8, seed=1, num_workers=2, **options)
        with training, validation:
            for _ in range(2):
                for step, batch in enumerate(training):
                    yield batch
                    if step == 5:
                        yield from validation

    assert_same(list(epochs(device="cuda")), list(epochs()))


def test_every_type_and_shape_arrives():
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"

    def collate(rows):
        values = torch.tensor(rows)
        batch = {name: values.to(getattr(torch, name)) for name in names.split()}
        photos = torch.rand(3, 3, 4, 4).contiguous(memory_format=torch.channels_last)
        return batch | {"empty": torch.ones(0, 3), "scalar": values.sum(), "photos": photos}

    def batches(collate_fn, **options):
        with Loader(list(range(9)), 3, seed=0, collate_fn=collate_fn, **options) as loader:
            return list(loader)

    for function in (collate, lambda rows: torch.ones(0), lambda rows: {"name": str(rows)}):
        for workers in (0, 1):
            ours = batches(function, num_workers=workers, device="cuda")
            assert_same(ours, batches(function, num_workers=workers))


def test_a_batch_larger_than_a_segment_arrives(tmp_path):
    def huge(batch):
        return {"x": np.repeat(batch["id"].to_numpy(), 3 << 20)}

    records = read(write_parquet(tmp_path, [24]))
    with Loader(records, 2, num_workers=2, transform=huge, device="cuda") as loader:
        found = [batch["x"].unique().tolist() for batch in loader]
    assert found == np.arange(24).reshape(-1, 2).tolist()


def test_an_image_is_normalised_on_the_gpu(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
    table = pa.table({"png": [jpegs.saved(one, "PNG") for one in pixels]})
    pq.write_table(table, tmp_path / "a.parquet")
    tensors = {"x": Image("png", 16, mean=(0.4, 0.5, 0.6), std=(0.2, 0.25, 0.3))}

    def first(**options):
        with Loader(read(tmp_path), 4, num_workers=1, tensors=tensors, **options) as loader:
            return next(iter(loader))["x"]

    torch.testing.assert_close(first(device="cuda"), first().cuda(), check_stride=True)


def test_a_compiled_step_may_change_a_batch_in_place(records):
    def step(both, ids):
        return both.mul_(2).sum(1) + ids

    compiled = torch.compile(step)
    with shuffled(records, SMALL, num_workers=1, device="cuda") as loader:
        ours = [compiled(batch["both"], batch["id"]) for batch in loader]
    assert_same(ours, [step(batch["both"], batch["id"]) for batch in on_cpu(records, SMALL)])


def test_closed_and_dropped_loaders_leave_no_memory_behind(records):
    gc.collect()
    before = torch.cuda.memory_allocated(), ring_bytes()
    for closes in (True, False) * 3:
        loader = shuffled(records, LARGE, num_workers=2, device="cuda")
        assert len(list(islice(loader, 10))) == 10
        if closes:
            loader.close()
        del loader
    gc.collect()
    assert (torch.cuda.memory_allocated(), ring_bytes()) == before and not children()


def test_a_program_may_end_in_the_middle_of_an_epoch(tmp_path, capfd):
    source = """
        import torch, ringfeed
        rows = torch.utils.data.TensorDataset(torch.ones(512, 1 << 14))
        kinds = ringfeed.Loader, ringfeed.DataLoader
        running = [iter(kind(rows, 32, num_workers=2, device="cuda")) for kind in kinds]
        print(sum(next(batches)[0].mean().item() for batches in running))
    """
    with start_script(tmp_path, source) as program:
        assert program.stdout.read() == "2.0\n"
    assert program.returncode == 0 and not capfd.readouterr().err
