"""The `ringfeed` command: its arguments, and the input and output that all its commands share.

Each command is a module whose `run` takes the parsed options and returns an exit status. Only the
chosen command's module is imported, so that no command waits for what another needs, such as torch.
This module imports pyarrow only inside functions, so that `--help` is quick.

Results go to standard output, and everything else to standard error.
"""

import argparse
import ast
import json
import math
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from .. import __version__

if TYPE_CHECKING:
    from ..records.records import Records

# The arguments of `read` that have flags of their own. Every other one is passed with -o.
_FLAGS = {
    "format": "--format NAME",
    "columns": "--columns A,B",
    "schema": "--schema COLUMN=TYPE",
}
_STATUSES = (
    "Exit status: 0 on success, 1 if data is damaged or can't be read, 2 for a wrong argument. "
    "For a command's options, run: ringfeed COMMAND --help"
)
_TYPE_FACTORIES = (
    *("binary", "bool_", "decimal128", "decimal256", "dictionary", "duration"),
    *("fixed_shape_tensor", "large_list", "list_", "map_", "struct", "time32", "time64"),
    "timestamp",
)
_DEFAULT = "default: %(default)s"
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|[tnr0\\])")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, as in `ringfeed peek data.csv`, and return the exit status."""
    try:
        options = _parse(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", str(message))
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


def show(text: str) -> None:
    """Print lines in which users' text is already escaped, whatever the terminal's encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def show_json(document: Any) -> None:
    """Print strict JSON. It is all printable ASCII, so it can't steer a terminal either."""
    print(json.dumps(document, indent=2, allow_nan=False))


def _complain(kind: str, message: str) -> None:
    """Write one escaped line to standard error, such as `ringfeed: error: ...`."""
    from ringfeed_readers.errors import printable

    print(f"ringfeed: {kind}: {printable(message)}", file=sys.stderr)


def hint_at_spelling(advice: str) -> None:
    """Say how to type the keyword arguments that an error's advice names, if it names any."""
    names = dict.fromkeys(re.findall(r"(?<= )([a-z_]+)=", advice))
    others = [name for name in names if name not in _FLAGS]
    spelled = [f"{name}= is {_FLAGS[name]}" for name in names if name in _FLAGS]
    if others:  # one example serves for them all
        spelled.append(f"{others[0]}= is -o {others[0]}=VALUE")
    if spelled:
        _complain("hint", f"On the command line, {', and '.join(spelled)}.")


def _report(error: Exception) -> int:
    """Print an error in one line, and return its exit status."""
    from ringfeed_readers import ReadError

    misuse = type(error) in (ValueError, TypeError, LookupError)
    worded = misuse or isinstance(error, ReadError)
    _complain("error", str(error) if worded else f"{type(error).__name__}: {error}")
    hint_at_spelling((error.remedy or "") if isinstance(error, ReadError) else str(error))
    return 2 if misuse else 1


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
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

    run = command("run", "run a Python program with ringfeed's workers in every DataLoader")
    run.usage = "%(prog)s [-h] (SCRIPT | -m MODULE) [ARGS ...]"
    _add_peek_arguments(command("peek", "show the schema and the first rows"))
    _add_check_arguments(command("check", "read everything, and list each damaged file and place"))
    _add_bench_arguments(command("bench", "time the loader for several numbers of workers"))
    _add_json_argument(command("formats", "list the formats, with their suffixes and options"))
    demo = command("demo", "train a small click model on generated Parquet files")
    demo.add_argument("--rows", type=_positive, default=400_000, help=_DEFAULT)
    demo.add_argument("--epochs", type=_positive, default=4, help=_DEFAULT)
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] != ["run"] or words[1:2] in (["-h"], ["--help"]):
        return parser.parse_args(words)
    program = words[1:]  # argparse would take some of the program's arguments for its own
    if program in ([], ["-m"]) or (program[0].startswith("-") and program[0] != "-m"):
        run.error("expected SCRIPT or -m MODULE")
    return argparse.Namespace(command="run", program=program)


class _EscapingParser(argparse.ArgumentParser):
    """Its errors are short and escaped: a shell's `*` puts any file's name among the arguments."""

    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        _complain("error", message)
        raise SystemExit(2)


def _add_peek_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--rows", metavar="N", type=_natural, default=5, help=_DEFAULT)
    text = "settle types from as much data as read() does, which takes longer"
    parser.add_argument("--full-sample", action="store_true", help=text)
    _add_data_arguments(parser)


def _add_check_arguments(parser: argparse.ArgumentParser) -> None:
    text = "default: to fit the cores; 0 reads in this process"
    parser.add_argument("-w", "--workers", metavar="N", type=_natural, help=text)
    text = f"how many to list for one file; the rest are counted ({_DEFAULT})"
    parser.add_argument("--max-places", metavar="N", type=_positive, default=100, help=text)
    _add_data_arguments(parser)


def _add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-w",
        "--workers",
        metavar="N,M",
        type=lambda text: sorted({_natural(count.strip()) for count in text.split(",")}),
        help="the numbers of workers to try; default: 0, 1, 2, 4, ... up to the loader's default",
    )
    add("-b", "--batch-size", metavar="N", type=_positive, default=1024, help=_DEFAULT)
    add("--shuffle", action="store_true", help="default: file order")
    add("--tensors", action="store_true", help="default: Arrow batches")
    text = f"how long to time each number of workers; {_DEFAULT}"
    add("--seconds", metavar="S", type=_seconds, default=3, help=text)
    add("--plot", metavar="FILE", type=Path, help="draw the results in a .png, .svg or .pdf file")
    _add_data_arguments(parser)


def _add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document instead")


def _add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --json, and PATHS with the options of `read`, which `records_from` makes records of."""
    _add_json_argument(parser)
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
    with suppress(ValueError):
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")


def _option(text: str) -> tuple[str, Any]:
    r"""Parse NAME=VALUE. The value is a Python literal if it can be, and otherwise text.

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


def _typed_column(text: str) -> tuple[str, Any]:
    """Parse COLUMN=TYPE. The type is a name, or a pyarrow call as error messages spell it.

    >>> [str(_typed_column(text)[1]) for text in ("a=json", "a=pa.int8()", "a=list_(bool, 2)")]
    ['json', 'int8', 'fixed_size_list<item: bool>[2]']
    """
    import pyarrow as pa

    name, equals, spelled = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected COLUMN=TYPE, such as id=int64, not {text!r}")
    if spelled.strip('"') == "json":
        return name, "json"
    with suppress(SyntaxError, ValueError, TypeError, OverflowError):
        kind = _evaluate(ast.parse(spelled.strip(), mode="eval").body)
        if isinstance(kind, pa.DataType):
            return name, kind
    raise argparse.ArgumentTypeError(
        f"{spelled!r} is not a type. Try int64, float32, bool, string, binary, timestamp[ms], "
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
