"""The `ringfeed` command.

Each command is a module with `add_parser(commands)`, which sets `run` to a function from the
parsed options to an exit status. These modules import pyarrow and torch only inside `run`, so
that no command waits for what another needs.
"""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from .. import __version__
from .arguments import Parser, complain, spelling_hint

_COMMANDS = ("peek", "check", "bench", "formats", "demo")
_STATUSES = (
    "Exit status: 0 on success, 1 if data is damaged or can't be read, 2 for a wrong argument. "
    "For a command's options, run: ringfeed COMMAND --help"
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, as in `ringfeed peek data.csv`, and return the exit status."""
    try:
        options = _parser().parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", str(message))
            status: int = options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`; Python would fail again, flushing as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        return _report(error)
    return status


def _report(error: Exception) -> int:
    from ringfeed_readers import ReadError

    misuse = type(error) in (ValueError, TypeError, LookupError)
    worded = misuse or isinstance(error, ReadError)
    complain("error", str(error) if worded else f"{type(error).__name__}: {error}")
    if hint := spelling_hint(error.remedy or "" if isinstance(error, ReadError) else str(error)):
        complain("hint", hint)
    return 2 if misuse else 1


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="ringfeed", description="Feed PyTorch from files as they are.", epilog=_STATUSES
    )
    parser.add_argument("--version", action="version", version=f"ringfeed {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        import_module(f".{name}", __name__).add_parser(commands)
    return parser
