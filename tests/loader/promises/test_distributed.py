"""Ranks in processes of their own, with a real gloo group."""

import json
import signal
from contextlib import ExitStack, contextmanager

import pytest
import torch

from helpers.launch import free_port, torchrun
from helpers.sequences import write_sequences
from helpers.writers import flat, write_lines

SCENARIOS = """
    import datetime, json, os, threading, warnings
    import torch, torch.distributed as dist
    import ringfeed, ringfeed.engine.peers, ringfeed.feeder
    from helpers.writers import ids_of

    dist.init_process_group("gloo")
    rank, found = dist.get_rank(), {}
    records = ringfeed.read("data")

    def train(records=records, epoch=0, size=7, **options):
        loader = ringfeed.Loader(records, size, **{"num_workers": 0, **options})
        loader.set_epoch(epoch)
        batches = []
        for batch in loader:
            if options.get("uneven") != "allow":
                dist.all_reduce(torch.ones(1))  # hangs unless the steps are equal
            batches.append(ids_of(batch))
        return batches

    def error_of(**options):
        try:
            train(**options)
        except (RuntimeError, ValueError) as error:
            return str(error)
        finally:
            dist.barrier()

    ringfeed.order.rules._COUNTED_BYTES = 0  # as for large data, which nothing may scan first
    from ringfeed.feeder import count_chunks, count_here
    del ringfeed.feeder.count_chunks, ringfeed.feeder.count_here
    for uneven in ("pad", "drop", "allow"):
        found[uneven] = train(uneven=uneven)
        workers = int(uneven == "pad" and rank in (0, 3))
        small = {"shuffle_buffer_bytes": 2000, "num_workers": workers}
        found[f"{uneven} shuffled"] = train(uneven=uneven, shuffle=True, **small)
    found["spread"] = train(size=32, num_workers=int(rank == 1))
    found["peers"] = train(size=32, rank=rank // 2, world_size=2)

    def pipe_of(rows):
        os.mkfifo(path := f"pipe{rank}-{len(found)}")
        def produce():
            with open(path, "w") as pipe:
                pipe.writelines(f"{1000 * rank + i} x\\n" for i in range(rows[rank]))
        threading.Thread(target=produce).start()
        return ringfeed.read(path, "lines")
    found["pipe"] = train(pipe_of([10, 30, 50, 70]), uneven="pad")
    found["pipe spread"] = train(pipe_of([50, 140, 299, 300]), num_workers=int(rank == 2))
    numbers = pipe_of([10, 30, 50, 70]).map_batches(lambda batch: {"n": ids_of(batch)})
    edited = ringfeed.Loader(numbers, 2, tensors=["n"], uneven="pad", num_workers=0)
    found["pipe edited"] = [batch["n"].add_(500).tolist() for batch in edited]

    vars(ringfeed.feeder).update(count_chunks=count_chunks, count_here=count_here)
    found["lopsided"] = train()
    found["too few"] = error_of(size=1)
    counted = ringfeed.read("data")
    if rank == 0:
        counted.count()
    found["one counts"] = train(counted, shuffle=True)
    found["seed"] = error_of(shuffle=True, seed=rank)
    found["epoch"] = error_of(shuffle=True, epoch=rank)
    found["files"] = error_of(records=ringfeed.read("data/z.txt") if rank else records)
    found["seed allowed"] = error_of(shuffle=True, seed=rank, uneven="allow")

    if rank == 0:
        ringfeed.engine.peers.WARN_SECONDS = 0.1
        store = dist.distributed_c10d._get_default_store()
        store.set_timeout(datetime.timedelta(seconds=1))
        with warnings.catch_warnings(record=True) as caught:
            try:
                train()
            except TimeoutError as error:
                found["alone"] = [str(error), *(str(warning.message) for warning in caught)]
        found["alone allowed"] = train(uneven="allow")
    dist.barrier()
    with open(f"found{rank}.json", "w") as file:
        json.dump(found, file)
"""


@contextmanager
def launched(scripts, folder, source, *arguments, world, per_node):
    """A script for each rank, with the variables that a launcher sets."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": world, "LOCAL_WORLD_SIZE": per_node, "CUDA_VISIBLE_DEVICES": ""}
    with ExitStack() as stack:
        ranks = []
        for rank in range(world):
            given = shared | {"RANK": rank, "LOCAL_RANK": rank % per_node}
            variables = {name: str(value) for name, value in given.items()}
            script = scripts.start(folder, source, *arguments, variables=variables)
            ranks.append(stack.enter_context(script))
        yield ranks


@pytest.fixture(scope="module")
def found(scripts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    write_lines(folder / "data", [900])
    (folder / "data/z.txt").write_text("".join(f"{i} {'x' * 200}\n" for i in range(900, 950)))
    with launched(scripts, folder, SCENARIOS, world=4, per_node=4) as running:
        assert [rank.wait() for rank in running] == [0] * 4
    ranks = [json.loads((folder / f"found{rank}.json").read_text()) for rank in range(4)]
    return {name: [rank.get(name) for rank in ranks] for name in ranks[0]}


@pytest.mark.parametrize("suffix", ["", " shuffled"])
def test_ranks_agree_on_their_steps_with_no_scan(found, suffix):
    own = [flat(batches) for batches in found["allow" + suffix]]
    assert sorted(flat(own)) == list(range(950)) and len(set(map(len, own))) > 1
    for rows, padded, dropped in zip(
        own, found["pad" + suffix], found["drop" + suffix], strict=True
    ):
        assert flat(dropped) == rows[: min(map(len, own))]
        assert flat(padded)[: len(rows)] == rows and set(flat(padded)) == set(rows)
        assert len(flat(padded)) == max(map(len, own))
        assert {len(batch) for batch in padded[:-1]} == {7}


def test_tensor_parallel_peers_get_the_same_batches(found):
    a, b, c, d = found["peers"]
    assert a == b and c == d and len(a) == len(c)
    assert flat(a) + flat(c) == list(range(950))


def test_unshuffled_ranks_take_equal_steps_and_repeat_nothing(found):
    assert len(set(map(len, found["spread"]))) == 1
    assert list(map(flat, found["spread"])) == list(map(flat, found["allow"]))
    assert all("237 rows for 238 steps" in error for error in found["too few"])


@pytest.mark.parametrize(("name", "rows"), [("lopsided", 950), ("one counts", 952)])
def test_all_ranks_count_the_rows_if_one_is_too_short_or_has_counted_them(found, name, rows):
    assert list(map(len, found[name])) == [34] * 4
    delivered = flat(flat(found[name]))
    assert len(delivered) == rows and set(delivered) == set(range(950))


def test_unshuffled_pipes_take_equal_steps_and_repeat_nothing(found):
    for rank, rows in enumerate([50, 140, 299, 300]):
        batches = found["pipe spread"][rank]
        assert len(batches) == 43 and all(0 < len(batch) <= 7 for batch in batches)
        assert flat(batches) == list(range(1000 * rank, 1000 * rank + rows))
    assert set(map(len, batches[:-1])) == {7}


def test_ranks_with_a_pipe_each_pad_from_memory(found):
    for rank, batches in enumerate(found["pipe"]):
        assert len(flat(batches)) == 70
        assert set(flat(batches)) == set(range(1000 * rank, 1020 * rank + 10))


def test_a_pipes_padding_has_none_of_the_loops_edits(found):
    for plain, edited in zip(found["pipe"], found["pipe edited"], strict=True):
        assert [number - 500 for number in flat(edited)] == flat(plain)


@pytest.mark.parametrize("name", ["seed", "epoch", "files"])
def test_ranks_that_disagree_all_get_an_error(found, name):
    assert all(f"{name} is" in error for error in found[name])


def test_ranks_that_never_wait_are_checked_too(found):
    assert sum("seed is" in (error or "") for error in found["seed allowed"]) == 3


def test_a_rank_that_iterates_alone_is_warned_and_then_stopped(found):
    error, warning = found["alone"][0]
    assert all("[1, 2, 3]" in text and "rank=0, world_size=1" in text for text in (error, warning))
    assert found["alone allowed"][0] == found["allow"][0]


TRAINING = """
    import os, signal, sys
    import pyarrow.compute as pc
    import torch, torch.distributed as dist
    import ringfeed

    name, kill_at = sys.argv[1], int(sys.argv[2])
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    records = ringfeed.read("data").filter((pc.field("id") < 200) | (pc.field("id") > 600))
    loader = ringfeed.Loader(
        records, 32, shuffle=True, shuffle_buffer_bytes=40_000, num_workers=dist.get_rank(),
        tensors=["id"], bucket_by="tokens", max_tokens=1200,
    )
    step = first_epoch = 0
    if os.path.exists(name):
        saved = torch.load(name)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loaders"])
        step, first_epoch = saved["step"], saved["epoch"]
    for epoch in range(first_epoch, 3):
        loader.set_epoch(epoch)
        for batch in loader:
            x = batch["id"].float()[:, None] / 1000
            model.zero_grad()
            (model(x) - torch.sin(9 * x)).square().mean().backward()
            for weight in model.parameters():  # DDP and SGD would take seconds to import
                dist.all_reduce(weight.grad)
                weight.data -= 0.05 * weight.grad
            step += 1
            if step == kill_at and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if step % 5 == 0:
                states = [None] * dist.get_world_size()
                dist.all_gather_object(states, loader.state_dict())
                if dist.get_rank() == 0:
                    saved = {"model": model.state_dict(), "loaders": states}
                    torch.save({**saved, "step": step, "epoch": epoch}, name)
    if dist.get_rank() == 0:
        torch.save([step, *(p.tolist() for p in model.parameters())], name + ".final")
    dist.destroy_process_group()
"""


def test_a_killed_job_restarts_under_torchrun_to_the_weights_of_an_unbroken_one(scripts, tmp_path):
    """Its filter and its token budget give the ranks different numbers of batches."""
    write_sequences(tmp_path / "data", [1000, 37, 463])
    with launched(scripts, tmp_path, TRAINING, "unbroken", -1, world=2, per_node=1) as ranks:
        assert [rank.wait() for rank in ranks] == [0, 0]
    with launched(scripts, tmp_path, TRAINING, "broken", 53, world=2, per_node=2) as ranks:
        assert ranks[1].wait() == -signal.SIGKILL
    saved = torch.load(tmp_path / "broken")
    assert (saved["step"], saved["epoch"]) == (50, 1) and saved["loaders"][0]["batches"] > 0
    assert torchrun(tmp_path, TRAINING, "broken", -1) == [0]
    assert torch.load(tmp_path / "broken.final") == torch.load(tmp_path / "unbroken.final")
