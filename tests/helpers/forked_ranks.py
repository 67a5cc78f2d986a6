"""A launcher that makes a script's imports once, and then forks a process for each rank.

    WORLD_SIZE=2 python -m helpers.forked_ranks SCRIPT [ARGUMENT ...]

Importing torch and a framework takes longer than most jobs run. The ranks share the imports that
the script begins with, so a script should also name there what a library loads at its first use.
Forked ranks share a hash seed too. For ranks that share nothing, use `launch.torchrun`.
"""

import ast
import gc
import os
import runpy
import signal
import sys
from itertools import takewhile
from pathlib import Path


def main():
    del sys.argv[0]
    script = Path(sys.argv[0])
    sys.path[0] = str(script.parent)
    _import_ahead(script)
    ranks = set()
    for rank in range(int(os.environ["WORLD_SIZE"])):
        if pid := os.fork():
            ranks.add(pid)
        else:
            return _run_rank(script, rank)
    os._exit(_wait_for(ranks))  # an orderly exit takes a second to unload torch


def _import_ahead(script):
    module = ast.parse(script.read_text())
    statements = module.body[1:] if ast.get_docstring(module) else module.body
    imports = takewhile(lambda node: isinstance(node, ast.Import | ast.ImportFrom), statements)
    gc.disable()  # imports make many objects and little garbage
    exec(compile(ast.Module(list(imports), []), script, "exec"), {})
    gc.freeze()
    gc.enable()


def _run_rank(script, rank):
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    # Ranks must not agree merely because they inherited the same random state.
    if "torch" in sys.modules:
        sys.modules["torch"].seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    runpy.run_path(str(script), run_name="__main__")


def _wait_for(ranks):
    """Return an exit code. The first rank to fail ends the others, which would wait for it."""
    while ranks:
        pid, status = os.wait()
        ranks.discard(pid)
        if code := os.waitstatus_to_exitcode(status):
            print(f"A rank ended with exit code {code}.", file=sys.stderr, flush=True)
            for other in ranks:
                os.kill(other, signal.SIGKILL)
            return 1
    return 0


if __name__ == "__main__":
    main()
