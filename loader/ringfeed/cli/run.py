"""`ringfeed run`: this process becomes Python itself, running the program.

The patch travels in the environment, as a `sitecustomize` on PYTHONPATH. So it also reaches ranks
that the program starts, whether by `multiprocessing` or by running its script again.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

_IGNORING_STARTUP = ("-E", "-I", "-S")


def run(options: argparse.Namespace) -> NoReturn:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags = [flag for flag in flags if flag not in _IGNORING_STARTUP]
    if getattr(sys.stdout, "write_through", False):  # as under torchrun
        flags.append("-u")
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.execv(sys.executable, [sys.executable, *flags, *options.program])
