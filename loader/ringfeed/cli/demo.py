"""`ringfeed demo`."""

import argparse

from .arguments import Commands, add_command, positive


def add_parser(commands: Commands) -> None:
    parser = add_command(commands, "demo", "train a small click model on generated Parquet files")
    parser.add_argument("--rows", type=positive, default=400_000, help="default: %(default)s")
    parser.add_argument("--epochs", type=positive, default=4, help="default: %(default)s")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from . import demo_job as demo

    demo.run(options.rows, options.epochs)
    return 0
