import pytest


@pytest.fixture(autouse=True)
def _doctest_folder(request, doctest_namespace):
    """Docstring examples write their files to `tmp_path`."""
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace["tmp_path"] = request.getfixturevalue("tmp_path")
