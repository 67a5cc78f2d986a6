"""The arguments that commands share: PATHS with the options of `read`, and `--json`."""

import argparse
import ast
import json
import re
import sys
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

if TYPE_CHECKING:
    from ..records.records import Records


# Writing results to standard output, and everything else to standard error.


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


Commands: TypeAlias = "argparse._SubParsersAction[Any]"

_FLAGS = {
    "format": "--format NAME",
    "columns": "--columns A,B",
    "schema": "--schema COLUMN=TYPE",
}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|[tnr0\\])")


class Parser(argparse.ArgumentParser):
    """Its errors are short and escaped: a shell's `*` puts any file's name among the arguments."""

    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        complain("error", message)
        raise SystemExit(2)


def add_command(commands: Commands, name: str, summary: str) -> argparse.ArgumentParser:
    """A command's own parser."""
    description = f"{summary[0].upper()}{summary[1:]}."
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=description
    )
    return parser


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document instead")


def add_read_arguments(parser: argparse.ArgumentParser) -> None:
    """PATHS and the options of `read`. `records_from` takes what they parse to."""
    parser.add_argument(
        "paths",
        metavar="PATHS",
        nargs="+",
        help="files, folders, globs, brace patterns, URIs or FIFOs; - is standard input",
    )
    group = parser.add_argument_group("how to read")
    group.add_argument("-f", "--format", metavar="NAME", help="default: from the suffix")
    group.add_argument(
        "-c",
        "--columns",
        metavar="A,B",
        type=lambda text: text.split(","),
        action="extend",
        help="read just these columns",
    )
    group.add_argument(
        "-s",
        "--schema",
        metavar="COLUMN=TYPE",
        type=_typed_column,
        action="append",
        default=[],
        help="a column's type, such as label=int64 or 'box=list_(float32, 4)'; repeatable",
    )
    group.add_argument(
        "-o",
        "--option",
        metavar="NAME=VALUE",
        type=_option,
        action="append",
        default=[],
        help="any other option of read(), such as 'delimiter=;' or skip_rows=2; repeatable",
    )


def records_from(options: argparse.Namespace, **defaults: Any) -> "Records":
    """The data that the arguments name. `defaults` are options of `read` that `-o` may override."""
    from ..records.records import read

    return read(
        options.paths,
        options.format,
        columns=options.columns,
        schema=dict(options.schema) or None,
        **defaults | dict(options.option),
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, not {text!r}")
    return int(text)


def spelling_hint(advice: str) -> str | None:
    """How to type the keyword arguments that an error's advice names.

    >>> spelling_hint("For a/day=1/b, pass format=, or check delimiter= and quote=.")
    'On the command line, format= is --format NAME, and delimiter= is -o delimiter=VALUE.'
    """
    names = dict.fromkeys(re.findall(r"(?<= )([a-z_]+)=", advice))
    others = [name for name in names if name not in _FLAGS]
    spelled = [f"{name}= is {_FLAGS[name]}" for name in names if name in _FLAGS]
    if others:  # one example serves for them all
        spelled.append(f"{others[0]}= is -o {others[0]}=VALUE")
    return f"On the command line, {', and '.join(spelled)}." if spelled else None


def _typed_column(text: str) -> tuple[str, Any]:
    from .types import parse_type

    name, equals, spelled = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected COLUMN=TYPE, such as id=int64, not {text!r}")
    return name, parse_type(spelled)


def _option(text: str) -> tuple[str, Any]:
    r"""A Python literal is itself, and anything else is text.

    >>> [_option(text)[1] for text in ("a=2", "a=None", "a=latin-1", r"a=\t", "a='2'")]
    [2, None, 'latin-1', '\t', '2']
    """
    name, equals, value = text.partition("=")
    name = name.replace("-", "_")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as skip_rows=2, not {text!r}")
    if name in _FLAGS:
        raise argparse.ArgumentTypeError(f"for {name}, use {_FLAGS[name]}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, TypeError, SyntaxError):
        return name, _ESCAPE.sub(lambda found: found[0].encode().decode("unicode_escape"), value)
