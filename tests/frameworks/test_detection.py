"""A framework is known by the module that calls, which these tests give a framework's name."""

import functools

import pytest

from helpers.writers import write_lines
from ringfeed import Loader, read

UNEQUAL = {"rank": 0, "world_size": 2, "uneven": "allow", "shuffle": True, "num_workers": 0}


def length_under(package, loader):
    return eval("len(loader)", {"__name__": f"{package}.module", "loader": loader})


def logged(method):
    @functools.wraps(method)
    def wrapper(*arguments):
        return method(*arguments)

    return wrapper


class Overriding(Loader):
    def __len__(self):
        return super().__len__()


class Indirect(Overriding):
    @logged
    def __len__(self):
        return max(self.length() for _ in range(2))

    def length(self):
        return super().__len__()


@pytest.fixture
def records(tmp_path):
    records = read(write_lines(tmp_path, [40]))
    records.count()
    return records


@pytest.mark.parametrize("kind", [Loader, Overriding, Indirect])
@pytest.mark.parametrize("package", ["lightning", "transformers"])
def test_a_subclass_is_seen_through(records, kind, package):
    loader = kind(records, 10, **UNEQUAL)
    assert length_under("mine", loader) == 2
    with pytest.raises(TypeError, match="differs by epoch"):
        length_under(package, loader)


def test_detection_can_be_switched_off(records, monkeypatch):
    monkeypatch.setenv("RINGFEED_DETECT_FRAMEWORKS", "0")
    assert length_under("lightning", Loader(records, 10, **UNEQUAL)) == 2
