from contextlib import closing

import pytest

from helpers.forked_scripts import Scripts


@pytest.fixture(scope="session")
def scripts():
    with closing(Scripts()) as scripts:
        yield scripts
