"""What commands write: results to standard output, and everything else to standard error."""

import json
import re
import sys
from typing import Any

# The arguments of `read` that have flags of their own. Every other one is passed with -o.
FLAGS = {
    "format": "--format NAME",
    "columns": "--columns A,B",
    "schema": "--schema COLUMN=TYPE",
}


def show(text: str) -> None:
    """Print lines in which users' text is already escaped, whatever the terminal's encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def show_json(document: Any) -> None:
    """Print strict JSON. It is all printable ASCII, so it can't steer a terminal either."""
    print(json.dumps(document, indent=2, allow_nan=False))


def complain(kind: str, message: str) -> None:
    """Write one escaped line to standard error, such as `ringfeed: error: ...`."""
    from ringfeed_readers.errors import printable

    print(f"ringfeed: {kind}: {printable(message)}", file=sys.stderr)


def spelling_hint(advice: str) -> str | None:
    """How to type the keyword arguments that an error's advice names.

    >>> spelling_hint("For a/day=1/b, pass format=, or check delimiter= and quote=.")
    'On the command line, format= is --format NAME, and delimiter= is -o delimiter=VALUE.'
    """
    names = dict.fromkeys(re.findall(r"(?<= )([a-z_]+)=", advice))
    others = [name for name in names if name not in FLAGS]
    spelled = [f"{name}= is {FLAGS[name]}" for name in names if name in FLAGS]
    if others:  # one example serves for them all
        spelled.append(f"{others[0]}= is -o {others[0]}=VALUE")
    return f"On the command line, {', and '.join(spelled)}." if spelled else None
