"""How much of a batch of chats is padding, and how fast `tokenize` and `tokenize_chat` are."""

import argparse
from pathlib import Path

from .chats import chat_tables
from .padding import padding_table
from .tokenizing import tokenize_table


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sequences", description=__doc__)
    sections = parser.add_subparsers(dest="section", required=True)
    padding = sections.add_parser("padding")
    padding.add_argument("chats", nargs="*", type=int, default=[2000, 200_000])
    tokenize = sections.add_parser("tokenize")
    tokenize.add_argument("tokenizer", type=Path, help="a tokenizer.json")
    tokenize.add_argument("text", type=Path, help="a UTF-8 file, which is repeated")
    tokenize.add_argument("--megabytes", type=float, default=200)
    chats = sections.add_parser("chats")
    chats.add_argument("tokenizer", help="a folder or a name on the Hub, with ChatML's tokens")
    chats.add_argument("--chats", type=int, default=20_000)
    chats.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    if options.section == "padding":
        print(padding_table(options.chats))
    elif options.section == "chats":
        print(chat_tables(options.tokenizer, options.chats, options.rounds))
    else:
        text = options.text.read_text(encoding="utf-8")
        print(tokenize_table(options.tokenizer, text, options.megabytes))


if __name__ == "__main__":
    main()
