"""The index of errors quotes words that the source's messages hold."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def texts_of(path):
    """A module's strings, with adjacent literals joined. Docstrings are left out."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node for node in nodes if isinstance(node, ast.Constant))
    return [node.value for node in constants if node not in docstrings and type(node.value) is str]


def test_each_quoted_message_occurs_in_the_source():
    paths = [*ROOT.glob("loader/ringfeed/**/*.py"), *ROOT.glob("readers/ringfeed_readers/**/*.py")]
    source = "\n".join(text for path in paths for text in texts_of(path))
    page = (ROOT / "docs/reference/errors.md").read_text()
    first_cells = re.findall(r"^\| (`.+?) \|", page, re.MULTILINE)
    quoted = re.findall(r"`(.+?)`", " ".join(first_cells))
    assert quoted
    assert [words for words in quoted if words not in source] == []
