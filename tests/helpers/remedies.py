"""Following the advice of an error, as a user would."""

import ast
import re
from contextlib import suppress

import pyarrow as pa
import pytest

from ringfeed_readers.errors import Doubt, skipping

from .ordinary import quietly


def options_in(remedy):
    """Each `name=value` that a remedy writes out, as keyword arguments."""
    found = []
    for match in re.finditer(r"\b(\w+)=(?=[\w\"'\[{])", remedy):
        for end in re.finditer(r"[ ,.]|$", remedy[match.end() :]):
            with suppress(SyntaxError):
                code = remedy[match.end() : match.end() + end.start()]
                found.append({match[1]: eval(ast.unparse(ast.parse(code)), {"pa": pa})})
                break
    return found


def advised(path, words, **options):
    """The rows that each option of a doubt's remedy gives. Skipping damage must not hide it."""
    for skips in (True, False):
        with pytest.raises(Doubt, match=words) as caught, skipping(skips):
            quietly(path, skip_errors=skips, **options)
    return [quietly(path, **options | advice) for advice in options_in(caught.value.remedy)]
