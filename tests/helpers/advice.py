"""Following the advice in an error, as a user who pastes it would."""

import ast
import json
import re

import pyarrow as pa
import pytest

from ringfeed_readers.errors import Doubt


def doubt(words, read, *arguments, **options):
    """The remedy of the doubt that a read raises, even when it is told to skip damage."""
    with pytest.raises(Doubt, match=words) as caught:
        read(*arguments, on_error="skip", **options)
    return caught.value.remedy


def options_in(remedy, number=0):
    """One of the runs of `name=value` that a remedy holds."""
    option = r"""\w+=(?:\[[^\]]*\]|"[^"]*"|True|False)"""
    call = ast.parse("f(" + re.findall(f"{option}(?:, {option})*", remedy)[number] + ")")
    return {word.arg: ast.literal_eval(word.value) for word in call.body[0].value.keywords}


def paths_in(remedy, number=0):
    """The argument of one of the calls of `read` that a remedy holds."""
    return ast.literal_eval(re.findall(r"read\((.*?['\]}])\)", remedy)[number])


def column(records, name):
    return pa.table(records)[name].to_pylist()


def classes(records):
    return json.loads(records.schema.field("label").metadata[b"names"])
