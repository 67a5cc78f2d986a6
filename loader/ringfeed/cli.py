"""The `ringfeed` command."""

import argparse
from collections.abc import Sequence
from importlib import metadata


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, as in `ringfeed demo --epochs 2`, and return the exit status."""
    options = _parser().parse_args(argv)
    try:
        options.run(options)
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ringfeed", description="Feed PyTorch from files as they are."
    )
    parser.add_argument("--version", action="version", version=f"ringfeed {_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "train a small click model on generated Parquet files"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("--rows", type=_positive, default=400_000, help="default: %(default)s")
    demo.add_argument("--epochs", type=_positive, default=4, help="default: %(default)s")
    demo.set_defaults(run=_demo)
    return parser


def _demo(options: argparse.Namespace) -> None:
    from . import demo  # it imports torch, which --help shouldn't wait for

    demo.run(options.rows, options.epochs)


def _version() -> str:
    try:
        return metadata.version("ringfeed")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


if __name__ == "__main__":
    raise SystemExit(main())
