import dataclasses
import itertools

import pytest

from ringfeed.batch.ids import TensorId


@pytest.mark.parametrize(
    ("text", "name", "index"),
    [
        ("foo", "foo", 0),
        ("foo:0", "foo", 0),
        ("foo:017", "foo", 17),
        ("^foo", "foo", -1),
        ("a:b:3", "a:b", 3),
        ("^foo:1", "^foo", 1),
        ("foo:", "foo:", 0),
        (":1", ":1", 0),
        ("foo:-1", "foo:-1", 0),
        ("xyz1_17", "xyz1_17", 0),
        ("^", "", -1),
        ("foo:٣", "foo:٣", 0),
        ("foo:1\n", "foo:1\n", 0),
        ("foo:4294967296", "foo", 2**32),
    ],
)
def test_parse(text, name, index):
    assert TensorId.parse(text) == TensorId(name, index)


def test_every_short_text_parses_and_round_trips():
    for size in range(6):
        for letters in itertools.product("a^:01", repeat=size):
            parsed = TensorId.parse("".join(letters))
            assert TensorId.parse(str(parsed)) == parsed


def test_is_immutable_and_hashable():
    assert {TensorId("a"): 1}[TensorId.parse("a:0")] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        TensorId("a").index = 1


@pytest.mark.parametrize("fields", [("a", -2), ("a:1", -1), ("", 1), (1, 0), ("a", "1")])
def test_refuses_what_no_text_names(fields):
    with pytest.raises((TypeError, ValueError)):
        TensorId(*fields)
