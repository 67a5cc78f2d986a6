"""The contract of `state_dict`, which holds for every kind of source, step and batch.

A resumed loader gives the batches that the unbroken one would have, whatever its workers. On
another number of ranks, it loses and repeats no row. `helpers/resume_kinds.py` lists the kinds.
"""

from collections import Counter
from functools import cache
from itertools import islice

import pyarrow as pa
import pytest

from helpers.fake_pool import faked
from helpers.resume_kinds import FORMATS, KINDS
from helpers.resuming import stored
from helpers.writers import flat

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")

# File order has one path for streams, one for views and one for indices, so few kinds repeat in it.
IN_ORDER = [
    *FORMATS,
    *("skipped lines", "Dataset", "folder", "skipped files", "table", "map", "part"),
    *("max_tokens", "endless", "mix"),
]
# A real worker takes half a second to start. These send it each reader, step and batch builder.
ON_A_REAL_WORKER = [
    *FORMATS,
    *("Dataset", "token files", "cache", "pack whole", "part of a take", "mix"),
    *("tensors of a table", "transform of files", "audio in duration buckets", "video"),
    "images in aspect buckets",
]


def orders(in_order):
    shuffled = [pytest.param(name, True, id=f"{name}, shuffled") for name in KINDS]
    plain = [pytest.param(name, False, id=name) for name in in_order]
    return pytest.mark.parametrize(("name", "shuffled"), shuffled + plain)


@pytest.fixture(scope="module")
def records_of(tmp_path_factory):
    return cache(lambda name: KINDS[name].write(tmp_path_factory.mktemp("kind")))


def values_of(batch):
    if isinstance(batch, pa.RecordBatch):
        return batch.to_pydict()
    return {name: column.tolist() for name, column in batch.items()}


def steps_of(loader, most=None):
    """Each batch of a pass, with the state after it."""
    return [(values_of(batch), stored(loader)) for batch in islice(loader, most)]


def expected_numbers(kind, records):
    if kind.draws:  # `test_weights.py` checks an unbroken epoch's draws
        return sorted(flat(map(kind.numbers_in, kind.loader(records, True))))
    return sorted(kind.numbers or kind.numbers_in(pa.table(records)))


@orders(IN_ORDER)
def test_a_resume_at_any_step_equals_the_unbroken_run(records_of, monkeypatch, name, shuffled):
    """The unbroken run has three workers, which finish in any order and sometimes die."""
    kind, records = KINDS[name], records_of(name)
    with faked(monkeypatch, seed=len(name), deaths=0.1):
        loader = kind.loader(records, shuffled, num_workers=3)
        start, steps, numbers = stored(loader), [], []
        for batch in loader:
            steps.append((values_of(batch), stored(loader)))
            numbers += kind.numbers_in(batch)
        between, following = stored(loader), steps_of(loader, 2)
    assert len(steps) >= 5
    assert kind.is_endless or sorted(numbers) == expected_numbers(kind, records)

    for step, state in enumerate([start, *(state for _, state in steps)]):
        loader = kind.loader(records, shuffled)
        loader.load_state_dict(state)
        assert stored(loader) == state
        assert steps_of(loader) == steps[step:], f"after step {step}"
    assert steps_of(loader, 2) == following
    loader.load_state_dict(between)
    assert steps_of(loader, 2) == following


@pytest.mark.parametrize("name", ON_A_REAL_WORKER)
def test_a_state_moves_to_a_real_worker_and_back(records_of, name):
    kind, records = KINDS[name], records_of(name)
    here = kind.loader(records, True)
    first, second = steps_of(here), steps_of(here)
    with kind.loader(records, True, num_workers=1) as loader:
        loader.load_state_dict(first[2][1])
        assert steps_of(loader) == first[3:]
        assert steps_of(loader, 2) == second[:2]
        here.load_state_dict(stored(loader))
    assert steps_of(here) == second[2:]


@orders(["lines", "parquet", "gzip", "Dataset", "table", "max_tokens", "mix"])
def test_resizing_loses_and_repeats_no_row(records_of, name, shuffled):
    kind, records = KINDS[name], records_of(name)
    options = {"steps_per_epoch": 1000} if kind.is_endless else {"uneven": "allow"}
    options["batch_size"] = kind.options.get("batch_size", 40)
    batches, states = [], None
    for world_size, steps in [(2, 1), (3, 1), (1, 60 if kind.is_endless else None)]:
        before, states = states, []
        for rank in range(world_size):
            loader = kind.loader(records, shuffled, rank=rank, world_size=world_size, **options)
            if before:
                loader.load_state_dict(before)
            batches += map(kind.numbers_in, islice(loader, steps))
            states.append(stored(loader))
    if kind.is_endless:
        for numbers in (range(200), range(200, 300)) if "mix" in name else (kind.numbers,):
            assert ends_a_later_pass(batches, numbers)
    else:
        assert len(batches) > 5
        assert sorted(flat(batches)) == expected_numbers(kind, records)


def ends_a_later_pass(batches, numbers):
    """Whether some batch brings all of a source's rows to the same count, of two or more."""
    counts = Counter(dict.fromkeys(numbers, 0))
    for batch in batches:
        most_before = max(counts.values())
        counts.update(number for number in batch if number in counts)
        if min(counts.values()) >= max(most_before, 2):
            return True
    return False


@pytest.mark.parametrize("uneven", ["pad", "drop"])
@pytest.mark.parametrize("name", ["filter", "indexed filter", "max_tokens", "table", "folder"])
def test_ranks_resume_with_equal_steps_and_mark_the_same_repeats(records_of, name, uneven):
    kind, records = KINDS[name], records_of(name)

    def loader_of(rank):
        size = 4 if name == "folder" else 40
        options = {"batch_size": size, "uneven": uneven, "valid_column": "valid"}
        return kind.loader(records, False, rank=rank, world_size=3, **options)

    runs = [steps_of(loader_of(rank)) for rank in range(3)]
    assert len({len(steps) for steps in runs}) == 1
    for rank, steps in enumerate(runs):
        for step in (1, len(steps) - 1):
            loader = loader_of(rank)
            loader.load_state_dict([run[step - 1][1] for run in runs])
            assert [batch for batch, _ in steps_of(loader)] == [batch for batch, _ in steps[step:]]
