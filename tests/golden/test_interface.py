"""A program written for any release keeps working. Additions pass, and nothing else does."""

import json

import pytest

from golden.digests import through_json
from golden.inputs import HERE
from golden.interface import breaks, describe


@pytest.fixture(scope="module")
def now():
    return through_json(describe())


@pytest.fixture(params=sorted(HERE.glob("interface_v*.json")), ids=lambda path: path.stem)
def then(request):
    return json.loads(request.param.read_text())


def test_no_name_is_gone(then, now):
    gone = {key: set(old) - set(now["names"].get(key, ())) for key, old in then["names"].items()}
    assert {key: names for key, names in gone.items() if names} == {}


def test_every_call_means_what_it_did(then, now):
    assert then["calls"].keys() - now["calls"].keys() == set()
    broken = {key: breaks(old, now["calls"][key]) for key, old in then["calls"].items()}
    assert {key: reasons for key, reasons in broken.items() if reasons} == {}


def test_flags_and_what_a_subclass_must_define_are_unchanged(then, now):
    assert {key: now["values"].get(key, "gone") for key in then["values"]} == then["values"]


A, B = ["a", "POSITIONAL_OR_KEYWORD"], ["b", "POSITIONAL_OR_KEYWORD", "1"]
C, D = ["c", "KEYWORD_ONLY", "2"], ["d", "KEYWORD_ONLY", "3"]


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ([A, B, D, C], []),
        ([A, B], ["c is gone"]),
        ([B, A, C], ["a has moved", "b has moved"]),
        ([A, ["b", "KEYWORD_ONLY", "1"], C], ["b is now KEYWORD_ONLY"]),
        ([A, B, ["c", "KEYWORD_ONLY", "0"]], ["c has lost its default of 2"]),
        ([A, B, C, ["d", "KEYWORD_ONLY"]], ["d is new and required"]),
    ],
)
def test_only_additions_pass_the_comparison(new, expected):
    assert breaks([A, B, C], new) == expected
