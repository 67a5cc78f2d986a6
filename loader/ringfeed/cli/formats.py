"""`ringfeed formats`: list the registered formats, with their suffixes and options."""

import argparse
import inspect
import textwrap
from typing import Any

from ringfeed_readers import registry
from ringfeed_readers.errors import printable
from ringfeed_readers.registry import COMMON_OPTIONS

from . import show, show_json

_EVERY_FORMAT = f"Pass an option as -o NAME=VALUE. Every format also takes {COMMON_OPTIONS}."


def run(options: argparse.Namespace) -> int:
    formats: list[dict[str, Any]] = [
        {
            "name": name,
            "suffixes": registry.suffixes(name),
            "readers": [_described(creator) for creator in registry[name]],
        }
        for name in registry.names()
    ]
    if options.json:
        show_json({"formats": formats})
        return 0
    indent = max(len(format["name"]) for format in formats) + 2
    for format in formats:
        suffixes, name = printable(" ".join(format["suffixes"])), printable(format["name"])
        lines = textwrap.wrap(suffixes, 80 - indent) or [""]
        for reader in format["readers"]:
            words = [n if d is None else f"{n}={d}" for n, d in reader["options"].items()]
            if not reader["reader"].startswith("ringfeed_readers."):
                words.insert(0, f"({reader['reader']})")
            lines += textwrap.wrap(printable(" ".join(words)), 80 - indent)
        for index, line in enumerate(lines):
            label = "" if index else name
            show(f"{label:{indent}}{line}".rstrip())
    show(f"\n{textwrap.fill(_EVERY_FORMAT, 80)}")
    return 0


def _described(creator: Any) -> dict[str, Any]:
    """A creator's name, and its options' defaults as Python literals."""
    _, *options = inspect.signature(creator).parameters.values()
    name = getattr(creator, "__qualname__", type(creator).__name__)
    return {
        "reader": f"{creator.__module__}.{name}",
        "options": {o.name: None if o.default is o.empty else repr(o.default) for o in options},
    }
