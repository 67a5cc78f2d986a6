"""Writing results to standard output, and everything else to standard error."""

import json
import sys
from typing import Any


def show(text: str) -> None:
    """Print lines in which users' text is already escaped, whatever the terminal's encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def show_json(document: Any) -> None:
    """Strict JSON, all in ASCII, so it holds no control character either."""
    print(json.dumps(document, indent=2, allow_nan=False))


def complain(kind: str, message: str) -> None:
    """One line on standard error, such as `ringfeed: error: ...`."""
    from ringfeed_readers.errors import printable

    print(f"ringfeed: {kind}: {printable(message)}", file=sys.stderr)
