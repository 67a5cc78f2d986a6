"""A host's own files are shared out among its ranks, whoever started them."""

import json
import shutil
from importlib.util import find_spec

import pytest

from helpers.launch import mpirun, run_alone, run_ranks
from helpers.sagemaker_agent import Agent
from helpers.writers import batches_of, flat, write_lines
from ringfeed import Loader, read

ROWS = list(range(1000))


def open_mpi(rank):
    own = {"SIZE": 5, "RANK": rank, "LOCAL_RANK": rank % 3, "LOCAL_SIZE": 3 if rank < 3 else 2}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in own.items()}


def mpich(rank):
    return {"PMI_SIZE": 5, "MPI_LOCALRANKID": rank % 3, "MPI_LOCALNRANKS": 3 if rank < 3 else 2}


def srun(rank):
    own = {"STEP_NUM_TASKS": 5, "PROCID": rank, "LOCALID": rank % 3, "NODEID": rank // 3}
    own["STEP_TASKS_PER_NODE"] = "3(x1),2"
    return {f"SLURM_{name}": value for name, value in own.items()}


@pytest.fixture
def channel(tmp_path):
    agent = Agent(tmp_path)
    agent.declare(mode="File", sharded=True)
    write_lines(agent.data / "train", [300, 500, 200])
    return agent


@pytest.fixture
def environment(monkeypatch):
    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


def rows_of(records, **place):
    return flat(batches_of(Loader(records, 64, num_workers=0, uneven="allow", **place)))


@pytest.mark.parametrize("launcher", [open_mpi, mpich, srun])
def test_a_launchers_variables_tell_the_ranks_of_unequal_hosts(channel, environment, launcher):
    found = []
    for rank in range(5):
        environment(launcher(rank))
        found.append(rows_of(channel.read(), rank=rank, world_size=5))
    assert sorted(flat(found[:3])) == sorted(flat(found[3:])) == ROWS


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_sagemaker_job_of_one_host_or_one_rank_a_host_needs_no_more(channel, environment, hosts):
    environment({"SM_HOSTS": json.dumps(["algo-1", "algo-2"][:hosts])})
    found = [rows_of(channel.read(), rank=rank, world_size=2) for rank in range(2)]
    assert sorted(flat(found)) == sorted(ROWS * hosts)


@pytest.mark.parametrize("variables", [{}, srun(0)], ids=["none", "of another number of tasks"])
def test_a_hosts_ranks_are_never_guessed(channel, environment, variables):
    environment(variables)
    with pytest.raises(RuntimeError, match="Set LOCAL_RANK and LOCAL_WORLD_SIZE"):
        rows_of(channel.read(), rank=0, world_size=10)


@pytest.mark.parametrize("launcher", [open_mpi, mpich, srun])
def test_several_tasks_with_no_rank_are_refused(channel, environment, launcher):
    environment(launcher(0))
    with pytest.raises(RuntimeError, match="is 5, but no rank is set"):
        rows_of(read(channel.data / "train"))


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (srun(1), {"rank": 0, "world_size": 1}),
        (srun(0) | {"RANK": 0, "WORLD_SIZE": 1}, {}),
        ({"SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_TASKS_PER_NODE": 8}, {}),
        ({"SLURM_NTASKS": 8, "SLURM_STEP_NUM_TASKS": 1}, {}),
    ],
    ids=["separate jobs", "ranked by variables", "a batch script", "a step of one task"],
)
def test_one_task_or_a_stated_rank_reads_all(channel, environment, variables, place):
    environment(variables)
    assert rows_of(read(channel.data / "train"), **place) == ROWS


JOB = """
    import json, os, socket, sys
    import torch.distributed as dist
    import ringfeed
    from helpers.writers import batches_of, flat
    from ringfeed.frameworks.detect import gather
    from ringfeed.runtime.ranks import _ranks_on_host

    how, pipe_dir, config_dir = sys.argv[1:]
    if how == "lightning":
        from lightning.fabric import Fabric
        Fabric(accelerator="cpu", devices=2, strategy="ddp").launch()
    elif how == "mpirun":
        rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
        dist.init_process_group("gloo", rank=rank, world_size=2)
        dist.get_backend = lambda group=None: "mpi"  # this torch lacks it
        dist.distributed_c10d._get_default_store = dist.Store
    else:
        del os.environ["LOCAL_WORLD_SIZE"], os.environ["LOCAL_RANK"]
        dist.init_process_group("gloo")
        socket.gethostname = lambda: f"host-{dist.get_rank() % 2}"
    records = ringfeed.read_channel("train", "lines", pipe_dir=pipe_dir, config_dir=config_dir)
    found = {
        "rows": flat(batches_of(ringfeed.Loader(records, 64, num_workers=0, uneven="allow"))),
        "ranks on host": _ranks_on_host(0),
    }
    loader = ringfeed.Loader(ringfeed.read(pipe_dir + "/train"), 7, num_workers=0)
    found["padded"] = flat(batches_of(loader))
    found["saved"] = gather(loader.state_dict())
    with open(f"found{dist.get_rank()}.json", "w") as file:
        json.dump(found, file)
    dist.barrier()
"""


def found_by(folder, ranks):
    return [json.loads((folder / f"found{rank}.json").read_text()) for rank in range(ranks)]


def check_one_host_of_two(folder):
    first, second = found_by(folder, 2)
    assert sorted(first["rows"] + second["rows"]) == ROWS and first["rows"] and second["rows"]
    assert first["ranks on host"] == second["ranks on host"] == 2
    assert sorted(first["padded"] + second["padded"]) == ROWS
    assert [state["rank"] for state in first["saved"]] == [0, 1]


@pytest.mark.skipif(find_spec("lightning") is None, reason="lightning is not installed")
def test_under_lightnings_launcher(tmp_path, channel):
    run_alone(tmp_path, JOB, "lightning", channel.data, channel.config)
    check_one_host_of_two(tmp_path)


@pytest.mark.skipif(shutil.which("ompi_info") is None, reason="Open MPI is not installed")
def test_under_mpirun_with_a_group_that_has_no_store(tmp_path, channel):
    mpirun(tmp_path, JOB, "mpirun", channel.data, channel.config)
    check_one_host_of_two(tmp_path)


def test_the_process_group_tells_hosts_whose_ranks_are_not_in_a_row(tmp_path, channel):
    run_ranks(tmp_path, JOB, "group", channel.data, channel.config, world=3)
    first, alone, last = found_by(tmp_path, 3)
    assert sorted(first["rows"] + last["rows"]) == alone["rows"] == ROWS
    assert [found["ranks on host"] for found in (first, alone, last)] == [2, 1, 2]
