"""Scripts in processes of their own, forked from a server that has already imported torch.

A script that makes a loader would otherwise spend nearly all of its time on that import. The
server has started no thread and made no loader, so each fork begins as a new program would.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

from helpers.processes import is_alive, wait_until

_MESSAGE_BYTES = 1 << 20


class Scripts:
    """Starts the server, and asks it for forks."""

    def __init__(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    @contextmanager
    def start(self, folder, source, *arguments, variables=None):
        """Run `source` in `folder`. It is killed if it still runs when the block ends."""
        request = {
            "folder": str(folder),
            "argv": [str(_written(folder, source)), *map(str, arguments)],
            "variables": variables or {},
        }
        (its_input, stdin), (stdout, its_output) = os.pipe(), os.pipe()
        with open(stdin, "w") as stdin, open(stdout) as stdout:
            pid = self.ask(request, [its_input, its_output, 2])
            os.close(its_input)
            os.close(its_output)
            script = Script(self, pid, stdin, stdout)
            try:
                yield script
            finally:
                script.kill()

    def output_of(self, folder, source, *arguments, input=""):
        """Run a script, which must succeed."""
        with self.start(folder, source, *arguments) as script:
            script.stdin.write(input)
            script.stdin.close()
            output = script.stdout.read()
            assert script.wait() == 0
        return output.strip()

    def ask(self, request, descriptors=()):
        socket.send_fds(self._socket, [json.dumps(request).encode()], descriptors)
        return json.loads(self._socket.recv(_MESSAGE_BYTES))

    def close(self):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._server.wait()


class Script:
    def __init__(self, scripts, pid, stdin, stdout):
        self._scripts, self._code = scripts, None
        self.pid, self.stdin, self.stdout = pid, stdin, stdout

    def wait(self):
        """Return its exit code, or the negated number of the signal that ended it."""
        if self._code is None:
            wait_until(lambda: not is_alive(self.pid), seconds=170)
            self._code = self._scripts.ask({"reap": self.pid})
        return self._code

    def kill(self):
        if self._code is None:  # until it is reaped, no other process can have its id
            os.kill(self.pid, signal.SIGKILL)
            self.wait()


def _written(folder, source):
    """The ranks of a job share a file, which one of them may be reading."""
    path, text = folder / "script.py", textwrap.dedent(source)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return path


def _serve(connection):
    gc.disable()  # imports make many objects and little garbage
    import torch

    from ringfeed import Loader, read  # noqa: F401

    torch.manual_seed(0)  # which a loader with no seed follows
    gc.freeze()
    gc.enable()
    while True:
        message, descriptors, _, _ = socket.recv_fds(connection, _MESSAGE_BYTES, 3)
        if not message:
            os._exit(0)
        request = json.loads(message)
        if "reap" in request:
            answer = os.waitstatus_to_exitcode(os.waitpid(request["reap"], 0)[1])
        elif not (answer := os.fork()):
            connection.close()
            return _run(request, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        connection.send(json.dumps(answer).encode())


def _run(request, descriptors):
    for standard, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    os.chdir(request["folder"])
    os.environ.update(request["variables"])
    sys.argv, sys.path[0] = request["argv"], request["folder"]
    runpy.run_path(sys.argv[0], run_name="__main__")
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)  # unloading torch takes longer than most scripts run


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
