"""Real distributed jobs, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _environment(**more):
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    own = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    return {**os.environ, **own, "CUDA_VISIBLE_DEVICES": "", **more}


def _script(folder, source):
    """`source` is a script's text, or its `Path`."""
    if isinstance(source, Path):
        return str(source)
    (folder / "job.py").write_text(textwrap.dedent(source))
    return str(folder / "job.py")


def run_ranks(folder, source, *arguments, world=2, variables=None):
    """Run a script once per rank, with a launcher's variables, and require that all succeed.

    The ranks are forks of one process, which has made the imports that the script begins with.
    """
    command = [sys.executable, "-m", "helpers.forked_ranks", _script(folder, source)]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": str(world), "LOCAL_WORLD_SIZE": str(world)}
    launcher = subprocess.Popen(
        [*command, *map(str, arguments)],
        cwd=folder,
        env=_environment(**shared | (variables or {})),
        start_new_session=True,
    )
    try:
        assert launcher.wait() == 0
    finally:
        if launcher.returncode is None:
            os.killpg(launcher.pid, signal.SIGKILL)
            launcher.wait()


def torchrun(folder, source, *arguments, nodes=1, per_node=2, restarts=0):
    """Run a script under torchrun, as one node or several. Gives each node's exit code."""
    common = [sys.executable, "-m", "torch.distributed.run", f"--max-restarts={restarts}"]
    common += [f"--nnodes={nodes}", f"--nproc-per-node={per_node}", "--local-addr=127.0.0.1"]
    common += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job = [_script(folder, source), *map(str, arguments)]
    agents = [
        subprocess.Popen([*common, f"--node-rank={n}", *job], cwd=folder, env=_environment())
        for n in range(nodes)
    ]
    try:
        return [agent.wait() for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()


def run_alone(folder, source, *arguments, launcher=()):
    """Run a script that starts its own ranks, or whose `launcher` does."""
    command = [*launcher, sys.executable, _script(folder, source), *map(str, arguments)]
    variables = _environment(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    subprocess.run(command, cwd=folder, env=variables, check=True)


def mpirun(folder, source, *arguments):
    """Run a script as two tasks of Open MPI."""
    command = ["mpirun", "-n", "2", "--allow-run-as-root", "--oversubscribe", "--host", "localhost"]
    on_loopback = ["--mca", "oob_tcp_if_include", "lo", "--mca", "plm", "isolated"]
    run_alone(folder, source, *arguments, launcher=command + on_loopback)
