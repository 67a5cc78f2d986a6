import gc
import sys

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Make collection cheap, as every run and every xdist worker pays for it.

    Collection imports torch and all the tests, which makes many objects and little garbage. It
    also rewrites every test's assertions, and keeps the result only if it may write bytecode.
    """
    gc.disable()
    setting, sys.dont_write_bytecode = sys.dont_write_bytecode, False
    try:
        return (yield)
    finally:
        sys.dont_write_bytecode = setting
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _doctest_folder(request, doctest_namespace):
    """Docstring examples write their files to `tmp_path`."""
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace["tmp_path"] = request.getfixturevalue("tmp_path")
