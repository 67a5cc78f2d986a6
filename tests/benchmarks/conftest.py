import pytest

from ringfeed.workers import processes


@pytest.fixture(autouse=True)
def repository(monkeypatch, pytestconfig):
    """The repository's root, from which `benchmarks` is then importable.

    This folder bears the same name, and `tests` is on the path. So it must have no `__init__.py`,
    and tests must import `benchmarks` only once they run, or they would get this folder.
    """
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    return pytestconfig.rootpath


@pytest.fixture
def no_workers(monkeypatch):
    """For figures that depend only on the order of rows, which workers don't change."""
    monkeypatch.setattr(processes, "default_workers", lambda: 0)
