from pathlib import Path
from typing import NamedTuple

import pytest

from golden.inputs import unpack


class Inputs(NamedTuple):
    root: Path
    digests: dict[str, str]


@pytest.fixture(scope="session")
def golden_inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("golden")
    return Inputs(root, unpack(root))
