import pytest


@pytest.fixture(autouse=True)
def repository(monkeypatch, pytestconfig):
    """The repository's root, from which `benchmarks` is then importable.

    This folder bears the same name, and `tests` is on the path. So it must have no `__init__.py`,
    and tests must import `benchmarks` only once they run, or they would get this folder.
    """
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    return pytestconfig.rootpath
