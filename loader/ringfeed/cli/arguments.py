"""Every command's arguments. pyarrow is imported only once it is needed, so `--help` is quick."""

import argparse
import ast
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from .. import __version__
from .output import FLAGS, complain

if TYPE_CHECKING:
    from ..records.records import Records


_STATUSES = (
    "Exit status: 0 on success, 1 if data is damaged or can't be read, 2 for a wrong argument. "
    "For a command's options, run: ringfeed COMMAND --help"
)
_TYPE_FACTORIES = (
    *("binary", "bool_", "decimal128", "decimal256", "dictionary", "duration"),
    *("fixed_shape_tensor", "large_list", "list_", "map_", "struct", "time32", "time64"),
    "timestamp",
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|[tnr0\\])")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse a command line. The result's `command` names the module that runs it."""
    parser = _EscapingParser(
        prog="ringfeed", description="Feed PyTorch from files as they are.", epilog=_STATUSES
    )
    parser.add_argument("--version", action="version", version=f"ringfeed {__version__}")
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, help=summary, description=description)

    _add_peek_arguments(command("peek", "show the schema and the first rows"))
    _add_check_arguments(command("check", "read everything, and list each damaged file and place"))
    _add_bench_arguments(command("bench", "time the loader for several numbers of workers"))
    _add_json_argument(command("formats", "list the formats, with their suffixes and options"))
    _add_demo_arguments(command("demo", "train a small click model on generated Parquet files"))
    return parser.parse_args(argv)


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


class _EscapingParser(argparse.ArgumentParser):
    """Its errors are short and escaped: a shell's `*` puts any file's name among the arguments."""

    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        complain("error", message)
        raise SystemExit(2)


def _add_peek_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n", "--rows", metavar="N", type=_natural, default=5, help="default: %(default)s"
    )
    parser.add_argument(
        "--full-sample",
        action="store_true",
        help="settle types from as much data as read() does, which takes longer",
    )
    _add_json_argument(parser)
    _add_read_arguments(parser)


def _add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-w",
        "--workers",
        metavar="N",
        type=_natural,
        help="default: to fit the cores; 0 reads in this process",
    )
    parser.add_argument(
        "--max-places",
        metavar="N",
        type=_positive,
        default=100,
        help="how many to list for one file; the rest are counted (default: %(default)s)",
    )
    _add_json_argument(parser)
    _add_read_arguments(parser)


def _add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    _add_read_arguments(parser)
    parser.add_argument(
        "-w",
        "--workers",
        metavar="N,M",
        type=lambda text: sorted({_natural(count.strip()) for count in text.split(",")}),
        help="the numbers of workers to try; default: 0, 1, 2, 4, ... up to the loader's default",
    )
    parser.add_argument(
        "-b", "--batch-size", metavar="N", type=_positive, default=1024, help="default: %(default)s"
    )
    parser.add_argument("--shuffle", action="store_true", help="default: file order")
    parser.add_argument("--tensors", action="store_true", help="default: Arrow batches")
    parser.add_argument(
        "--seconds",
        metavar="S",
        type=_seconds,
        default=3,
        help="how long to time each number of workers; default: %(default)s",
    )
    parser.add_argument(
        "--plot", metavar="FILE", type=Path, help="draw the results in a .png, .svg or .pdf file"
    )
    _add_json_argument(parser)


def _add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=_positive, default=400_000, help="default: %(default)s")
    parser.add_argument("--epochs", type=_positive, default=4, help="default: %(default)s")


def _add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document instead")


def _add_read_arguments(parser: argparse.ArgumentParser) -> None:
    """Add PATHS and the options of `read`, which `records_from` turns into records."""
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


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")


def _typed_column(text: str) -> tuple[str, Any]:
    name, equals, spelled = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected COLUMN=TYPE, such as id=int64, not {text!r}")
    return name, _arrow_type(spelled)


def _option(text: str) -> tuple[str, Any]:
    r"""Parse NAME=VALUE. The value is a Python literal if it can be, and otherwise text.

    >>> [_option(text)[1] for text in ("a=2", "a=None", "a=latin-1", r"a=\t", "a='2'")]
    [2, None, 'latin-1', '\t', '2']
    """
    name, equals, value = text.partition("=")
    name = name.replace("-", "_")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as skip_rows=2, not {text!r}")
    if name in FLAGS:
        raise argparse.ArgumentTypeError(f"for {name}, use {FLAGS[name]}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, TypeError, SyntaxError):
        return name, _ESCAPE.sub(lambda found: found[0].encode().decode("unicode_escape"), value)


def _arrow_type(text: str) -> Any:
    """Parse a type's name, or the pyarrow call that makes it, as error messages spell it.

    >>> [str(_arrow_type(text)) for text in ("float32", "pa.int8()", "list_(bool, 2)")]
    ['float', 'int8', 'fixed_size_list<item: bool>[2]']
    """
    import pyarrow as pa

    try:
        found = _evaluate(ast.parse(text.strip(), mode="eval").body)
        if isinstance(found, pa.DataType):
            return found
    except (SyntaxError, ValueError, TypeError, OverflowError):
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a type. Try int64, float32, bool, string, binary, timestamp[ms], "
        "list_(int64) or list_(float32, 4)"
    )


def _evaluate(node: ast.expr) -> Any:
    """Evaluate a type's spelling. Nothing is called but pyarrow's type factories."""
    import pyarrow as pa

    match node:
        case ast.Call(function, arguments, []):
            name = ast.unparse(function).removeprefix("pa.")
            if name in _TYPE_FACTORIES:
                return getattr(pa, name)(*map(_evaluate, arguments))
            if not arguments:
                return pa.type_for_alias(name)
        case ast.Name() | ast.Subscript():
            return pa.type_for_alias(ast.unparse(node))
        case ast.List(items) | ast.Tuple(items):
            return tuple(map(_evaluate, items))
        case ast.Dict(keys, values):
            return {
                key and _evaluate(key): _evaluate(v) for key, v in zip(keys, values, strict=True)
            }
    return ast.literal_eval(node)
