"""The `ringfeed` command.

Each command is a module whose `run` takes the parsed options and returns an exit status. Only the
chosen command's module is imported, so that no command waits for what another needs, such as torch.
"""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from .arguments import parse
from .output import complain, spelling_hint


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, as in `ringfeed peek data.csv`, and return the exit status."""
    try:
        options = parse(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", str(message))
            status: int = import_module(f".{options.command}", __name__).run(options)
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
    """Print an error in one line, and return its exit status."""
    from ringfeed_readers import ReadError

    misuse = type(error) in (ValueError, TypeError, LookupError)
    worded = misuse or isinstance(error, ReadError)
    complain("error", str(error) if worded else f"{type(error).__name__}: {error}")
    if hint := spelling_hint(error.remedy or "" if isinstance(error, ReadError) else str(error)):
        complain("hint", hint)
    return 2 if misuse else 1
