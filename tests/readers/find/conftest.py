import os

import fsspec
import pytest
from pyarrow import fs

import ringfeed


@pytest.fixture(params=["disk", "pyarrow", "fsspec"])
def read(request, tmp_path):
    """`ringfeed.read`, of names below `tmp_path`."""

    def placed(names):
        if isinstance(names, dict):
            return {key: placed(own) for key, own in names.items()}
        if isinstance(names, list):
            return list(map(placed, names))
        return names if request.param == "pyarrow" else os.path.join(tmp_path, names)

    def read(names, *arguments, **options):
        if request.param == "pyarrow":
            options["filesystem"] = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
        if request.param == "fsspec":
            options["filesystem"] = fsspec.filesystem("file")
        return ringfeed.read(placed(names), *arguments, **options)

    return read


@pytest.fixture(params=["disk", "store"])
def place(request):
    return {} if request.param == "disk" else {"filesystem": fsspec.filesystem("file")}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"
