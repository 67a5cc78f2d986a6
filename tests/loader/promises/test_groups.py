"""`group=`, meshes and `torch.distributed.checkpoint`, on four real gloo ranks and then on two."""

import json

import pytest

from helpers.launch import run_ranks
from helpers.writers import flat, write_lines

ROWS = list(range(480))

SCENARIOS = """
    import datetime, itertools, json, os
    import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    import ringfeed, ringfeed.loader, ringfeed.seeds, ringfeed.engine.peers
    from helpers.writers import ids_of

    timeout = datetime.timedelta(seconds=100)
    dist.init_process_group("gloo", timeout=timeout)
    rank, found = dist.get_rank(), {}
    torch.manual_seed(rank)
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    odd = dist.new_group([1, 3])
    ringfeed.seeds._FIRST_PROCESS_SECONDS = 0.2

    def noisy(batch, rng):
        return {"id": torch.tensor(ids_of(batch)), "noise": rng.random()}

    def make(size=8, **options):
        usual = {"shuffle": True, "shuffle_buffer_bytes": 700, "transform": noisy}
        return ringfeed.Loader(ringfeed.read("data"), size, num_workers=0, **usual | options)

    def train(batches, steps=None):
        return [[b["id"].tolist(), float(b["noise"])] for b in itertools.islice(batches, steps)]

    def error_of(action):
        try:
            action()
        except (ValueError, TypeError, RuntimeError) as error:
            return str(error)

    def save(name, loader, how=dcp.save):
        batches = iter(loader)
        before = train(batches, 5)
        saving = how({"loader": loader, "weight": torch.ones(1)}, checkpoint_id=name)
        found[name] = before, train(batches), train(loader)
        if how is dcp.async_save:
            saving.result()

    def load(name, loader):
        dcp.load({"loader": loader, "weight": torch.ones(1)}, checkpoint_id=name)
        return train(loader), train(loader)

    saves = {"world": {}, "mesh": {"group": mesh["dp"]}, "in order": {"shuffle": False}}
    for name, options in saves.items():
        save(name, make(**options))
    save("async", make(), dcp.async_save)
    saves["async"] = {}
    for name, options in saves.items():
        found[f"{name} on 4"] = load(name, make(**options))
    found["lengths"] = len(ringfeed.Loader(range(100), 8, shuffle=True, group=mesh["dp"]))

    step = {"every": 2}
    some = ringfeed.read("data").filter(lambda b: [n % step["every"] == 0 for n in ids_of(b)])
    loader = ringfeed.Loader(some, 16, num_workers=0, transform=noisy)
    found["filtered"] = [train(loader), train(loader)]
    step["every"] = 3
    found["filtered"].append(train(loader))

    if rank % 2:
        save("some", make(group=odd))
        found["some on 4"] = load("some", make(group=odd))
    else:
        dcp.save({"weight": torch.ones(1)}, checkpoint_id="some")
        dcp.load({"weight": torch.ones(1)}, checkpoint_id="some")
        found["outsider"] = error_of(lambda: make(group=odd))

    found["whole mesh"] = error_of(lambda: make(group=mesh))
    found["with a rank"] = error_of(lambda: make(group=mesh["dp"], rank=0, world_size=2))
    found["no group"] = error_of(lambda: make(group="dp"))
    found["other loader"] = error_of(lambda: load("world", make(size=9)))
    by_hand = {"loader": make(rank=rank % 3, world_size=3)}
    found["by hand"] = error_of(lambda: dcp.save(by_hand, checkpoint_id="by hand"))
    loader = make()
    train(loader, 2)
    state, loader = loader.state_dict(), make(seed=0)
    if rank == 0:
        loader.load_state_dict(state)
    found["one resumes"] = error_of(lambda: train(loader))

    ringfeed.engine.peers._LOOK_SECONDS = 0.05
    if rank % 2 == 0:
        found["crossed"] = error_of(lambda: train(make(group=mesh["dp"] if rank else None, seed=1)))

    dist.barrier()
    dist.destroy_process_group()
    if rank < 2:
        meeting = f"file://{os.getcwd()}/two"
        dist.init_process_group("gloo", meeting, timeout, world_size=2, rank=rank)
        saves["mesh"] = saves["some"] = {}
        for name, options in saves.items():
            found[f"{name} on 2"] = load(name, make(**options))
        dist.barrier()
    with open(f"found{rank}.json", "w") as file:
        json.dump(found, file)
"""
SAVES = ["world", "async", "in order", "mesh", "some"]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    write_lines(folder / "data", [300, 180])
    run_ranks(folder, SCENARIOS, world=4)
    ranks = [json.loads((folder / f"found{rank}.json").read_text()) for rank in range(4)]
    return {name: [one[name] for one in ranks if name in one] for name in ranks[0] | ranks[1]}


def rows_in(*runs):
    return [row for run in runs for ids, _ in run for row in ids]


@pytest.mark.parametrize("name", SAVES)
def test_a_distributed_checkpoint_loads_on_the_same_ranks_to_the_same_batches(found, name):
    assert found[f"{name} on 4"] == [[rest, following] for _, rest, following in found[name]]


@pytest.mark.parametrize("name", SAVES)
def test_a_distributed_checkpoint_loads_on_two_ranks_with_every_row_once(found, name):
    saved = found[name][::2] if name == "mesh" else found[name]
    rests, followings = zip(*found[f"{name} on 2"], strict=True)
    assert len(rests[0]) == len(rests[1])
    assert sorted(rows_in(*(before for before, _, _ in saved), *rests)) == ROWS
    assert sorted(rows_in(*followings)) == ROWS


def test_tensor_parallel_peers_get_equal_batches_and_the_others_disjoint_ones(found):
    a, b, c, d = found["mesh"]
    assert a == b and c == d
    assert sorted(rows_in(*a[:2], *c[:2])) == sorted(rows_in(a[2], c[2])) == ROWS
    assert found["lengths"] == [7] * 4


def test_unshuffled_ranks_count_again_when_what_their_filter_refers_to_changes(found):
    for every, runs in zip((2, 2, 3), zip(*found["filtered"], strict=True), strict=True):
        assert rows_in(*runs) == ROWS[::every] and len(set(map(len, runs))) == 1


def test_only_a_groups_members_need_to_load(found):
    assert sorted(rows_in(*flat(run[:2] for run in found["some"]))) == ROWS


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("outsider", "isn't in the group"),
        ("whole mesh", "2 dimensions, ('dp', 'tp')"),
        ("with a rank", "pass neither"),
        ("no group", "not 'dp'"),
        ("other loader", "batch_size is 9 now, but 8 in the state"),
        ("by hand", "Pass group="),
        ("one resumes", "step is"),
        ("crossed", "wait for each other"),
    ],
)
def test_what_does_not_fit_is_an_error_on_each_rank(found, name, message):
    assert all(message in error for error in found[name])


def test_a_second_rank_may_not_read_the_same_standard_input(scripts, tmp_path):
    source = """
        import os, ringfeed

        def first_row(rank):
            options = {"rank": rank, "world_size": 2, "uneven": "allow", "num_workers": 0}
            batches = iter(ringfeed.Loader(ringfeed.read("-", "lines"), 1, **options))
            try:
                print(next(batches)["text"][0], flush=True)
            except RuntimeError as error:
                print(error, flush=True)
            return batches

        (waiting, begun) = os.pipe()
        if os.fork():
            reading = first_row(0)
            os.write(begun, b"!")
            os.wait()
        else:
            os.read(waiting, 1)
            first_row(1)
    """
    with scripts.start(tmp_path, source) as script:
        print("a\nb", file=script.stdin, flush=True)
        assert script.stdout.readline() == "a\n"
        assert "Another rank reads the same standard input" in script.stdout.readline()
