"""A loader with no seed follows torch's, rank 0's, or a loaded state's."""

import json

import pyarrow as pa
import pytest
import torch

from helpers.launch import free_port
from helpers.resuming import stored
from ringfeed import Loader, read

RANKS = """
    import datetime, json, os, warnings
    import pyarrow as pa, torch, torch.distributed as dist
    import ringfeed, ringfeed.engine.peers

    rank, found = int(os.environ["RANK"]), {}
    records = ringfeed.read(pa.table({"id": range(40)}))

    def make(data=records, size=4, **options):
        return ringfeed.Loader(data, size, **{"shuffle": True, "num_workers": 0, **options})

    def seed_of(loader):
        return loader.state_dict()["fingerprint"]["seed"]

    torch.manual_seed(10 + rank)
    early = make()
    next(iter(early))
    found["no group"] = seed_of(early)
    early = make()
    del os.environ["WORLD_SIZE"]  # as under a launcher that sets no variables
    peeked = make()
    next(iter(peeked))
    dist.init_process_group("gloo", rank=rank, world_size=2)
    found["early"], found["peeked"] = seed_of(early), seed_of(peeked)

    unrelated = make(range(5 + rank), 2)
    for name in ("dataset", "another"):
        loader = make(range(40))
        if rank:
            len(loader)  # while rank 0 is at the barrier
        dist.barrier()
        found[name] = torch.cat(list(loader)).tolist()
    torch.manual_seed(20 + rank)
    found["transform"] = seed_of(make(shuffle=False, transform=len))
    try:
        list(make(size=4 + rank, steps_per_epoch=1))
    except RuntimeError as error:
        found["differing"] = str(error)

    dist.barrier()
    if rank:
        ringfeed.engine.peers.WARN_SECONDS = 0.05
        dist.distributed_c10d._get_default_store().set_timeout(datetime.timedelta(seconds=0.5))
        found["plain"] = len(list(make(size=5, shuffle=False, uneven="allow")))
        with warnings.catch_warnings(record=True) as caught:
            try:
                len(make(size=5))
            except TimeoutError as error:
                found["alone"] = [str(error), *(str(warning.message) for warning in caught)]
    print(json.dumps(found))
    dist.distributed_c10d._get_default_store().set_timeout(datetime.timedelta(seconds=60))
    dist.barrier()
"""


@pytest.fixture(params=["records", "dataset"])
def make(request):
    table = read(pa.table({"id": range(50)}))
    data = table if request.param == "records" else [{"id": index} for index in range(50)]
    return lambda **options: Loader(data, 10, **{"shuffle": True, "num_workers": 0, **options})


def order(batches):
    return [index for batch in batches for index in batch["id"].tolist()]


def test_the_order_follows_manual_seed(make):
    def order_after(seed):
        torch.manual_seed(seed)
        return order(make())

    assert order_after(1) == order_after(1) != order_after(2)


def test_loaders_of_records_agree_and_those_of_datasets_differ(make):
    torch.manual_seed(7)
    first, second = make(), make()
    if hasattr(first, "dataset"):
        assert order(first) != order(second)
    else:
        assert order(first) == order(second) == order(make(seed=7))


def test_it_is_0_where_ranks_cannot_confer(make, monkeypatch):
    torch.manual_seed(7)
    assert order(make(rank=0, world_size=1)) == order(make(seed=0))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert order(make()) == order(make(seed=0))


@pytest.mark.parametrize("options", [{}, {"rank": 0, "world_size": 1}])
@pytest.mark.parametrize("strict", [True, False])
def test_a_state_brings_its_own_seed_unless_another_is_given(make, options, strict):
    torch.manual_seed(2**64 - 1)
    loader = make()
    next(batches := iter(loader))
    state, rest, following = stored(loader), order(batches), order(loader)
    torch.manual_seed(2)
    (resumed := make(**options)).load_state_dict([state], strict=strict)
    assert (order(resumed), order(resumed)) == (rest, following)
    with pytest.raises(ValueError, match="seed is 2 now"):
        make(seed=2).load_state_dict(state, strict=strict)


@pytest.fixture(scope="module")
def ranks(scripts, tmp_path_factory):
    def started(rank):
        return scripts.start(folder, RANKS, variables=variables | {"RANK": str(rank)})

    folder = tmp_path_factory.mktemp("ranks")
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": "2"}
    with started(0) as first, started(1) as second:
        assert (first.wait(), second.wait()) == (0, 0)
        return [json.loads(script.stdout.read()) for script in (first, second)]


def test_rank_0s_seed_holds_once_there_is_a_group(ranks):
    names = ("no group", "early", "peeked", "transform")
    assert [[found[name] for name in names] for found in ranks] == [[0, 10, 10, 20]] * 2


def test_ranks_share_out_each_datasets_own_order(ranks):
    first, second = (ranks[0][name] + ranks[1][name] for name in ("dataset", "another"))
    assert sorted(first) == sorted(second) == list(range(40)) and first != second


def test_ranks_with_other_settings_are_told_what_differs(ranks):
    (error,) = [found["differing"] for found in ranks if "differing" in found]
    assert "batch_size is" in error and "seed is" not in error


def test_only_a_loader_that_needs_the_seed_waits_for_rank_0_and_not_forever(ranks):
    error, warning = ranks[1]["alone"]
    assert ranks[1]["plain"] == 4 and all("for ranks [0]" in text for text in (error, warning))
