import copy
import multiprocessing
import pickle

import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader

from helpers.writers import batches_of, flat, write_lines, write_parquet
from ringfeed import Loader, read

pytestmark = pytest.mark.filterwarnings("ignore:.*(DataLoader|fork)")


@pytest.fixture
def records(tmp_path):
    return read(write_parquet(tmp_path / "data", [500, 301]))


@pytest.mark.parametrize("tensors", [None, ["id"]])
def test_without_workers_it_passes_batches_through_uncopied(records, tensors):
    def address(batch):
        return batch["id"].data_ptr() if tensors else batch["id"].buffers()[1].address

    with Loader(records, 64, shuffle=True, tensors=tensors, num_workers=1) as loader:
        batches = list(DataLoader(loader, batch_size=None))
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "memfd:ringfeed" in line]
    assert sorted(flat(batches_of(batches))) == list(range(801))
    assert all(any(int(a, 16) <= address(x) < int(b, 16) for a, b in spans) for x in batches)


@pytest.mark.parametrize(
    ("context", "persistent"), [("fork", False), ("fork", True), ("spawn", True)]
)
def test_its_workers_share_the_rows_and_follow_set_epoch(records, context, persistent):
    loader = Loader(records, 64, shuffle=True, num_workers=1)
    next(iter(loader))  # its own workers are running when the copies are made
    workers = 1 if context == "spawn" else 2  # each spawned one imports torch
    outer = DataLoader(
        loader,
        None,
        num_workers=workers,
        persistent_workers=persistent,
        multiprocessing_context=context,
    )
    epochs = []
    for epoch in (0, 1, 0):
        loader.set_epoch(epoch)
        epochs.append(flat(batches_of(outer)))
        assert sorted(epochs[-1]) == list(range(801))
    assert epochs[0] == epochs[2] != epochs[1] == flat(batches_of(outer))
    assert sorted(flat(batches_of(loader))) == list(range(801))
    with pytest.raises(RuntimeError, match="num_workers=0"):
        loader.state_dict()


@pytest.mark.parametrize("persistent", [False, True])
def test_each_pass_of_its_workers_is_the_next_epoch(records, persistent):
    def outer():
        loader = Loader(records, 64, shuffle=True)
        return DataLoader(loader, None, num_workers=2, persistent_workers=persistent)

    def named(epoch):
        reference.dataset.set_epoch(epoch)
        return flat(batches_of(reference))

    reference, unnamed = outer(), outer()
    first = flat(batches_of(unnamed))
    next(iter(unnamed))
    third = flat(batches_of(unnamed))
    assert named(2) == third != first == named(0)
    assert sorted(first) == sorted(third) == list(range(801))


def test_processes_that_are_forked_with_a_loader_count_their_own_passes(records):
    def first_pass(seed):
        torch.manual_seed(seed)
        found.put(flat(batches_of(DataLoader(loader, None, num_workers=1))))

    context, loader = multiprocessing.get_context("fork"), Loader(records, 64, shuffle=True)
    found = context.SimpleQueue()
    for seed in (1, 2):
        (rank := context.Process(target=first_pass, args=(seed,))).start()
        rank.join()
        assert rank.exitcode == 0
    assert found.get() == found.get()


def test_loaders_that_its_workers_make_share_out_one_order():
    class Making(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(Loader(records, 64, shuffle="global"))

    records = read(pa.table({"id": range(801)}))
    assert sorted(flat(batches_of(DataLoader(Making(), None, num_workers=2)))) == list(range(801))


def test_it_warns_once_of_speed(scripts, tmp_path):
    source = """
        import sys, ringfeed
        from torch.utils.data import DataLoader
        sys.stderr = sys.stdout
        loader = ringfeed.Loader(ringfeed.read(sys.argv[1]), 4, shuffle=True)
        for epoch in (0, 1, None):
            if epoch is not None:
                loader.set_epoch(epoch)
            assert sum(map(len, DataLoader(loader, None, num_workers=2))) == 30
    """
    output = scripts.output_of(tmp_path, source, write_lines(tmp_path / "data", [30]))
    assert output.count("workers are faster") == output.count("Warning:") == 1


@pytest.mark.parametrize("options", [{"steps_per_epoch": 3}, {"rank": 0, "world_size": 2}])
def test_what_cannot_work_in_its_workers_is_refused(records, options):
    with pytest.raises(RuntimeError, match="num_workers=0"):
        list(DataLoader(Loader(records, 64, **options), None, num_workers=1))


def test_a_copy_of_a_running_loader_is_independent(records):
    with Loader(records, 64, shuffle=True, num_workers=1) as loader:
        next(iter(loader))
        with copy.deepcopy(loader) as copied, pickle.loads(pickle.dumps(loader)) as unpickled:
            assert batches_of(copied) == batches_of(unpickled) == batches_of(loader)
