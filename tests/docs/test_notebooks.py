"""Every notebook runs on a real kernel, and gives the text that it was saved with.

A cell whose output differs from run to run, as timings do, has the tag "varies".
"""

import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
# Each notebook starts with no names. A preview gives up its search for rows after a second, which
# would make its text depend on how busy the machine is.
SET_UP = """
import unittest.mock
unittest.mock.patch("ringfeed.records.preview._SEARCH_SECONDS", 600).start()
%reset -f
"""


def text_of(cell):
    """Less sizes in bytes, which a codec's version can change, and the padding that they set."""
    text = "".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in cell.outputs)
    return re.sub(r"\s+", " ", re.sub(r"[\d.]+ [kM]?B\b|--+", "", text)).strip()


def outputs(notebook):
    cells = (cell for cell in notebook.cells if cell.cell_type == "code")
    return [text_of(cell) for cell in cells if "varies" not in cell.metadata.get("tags", ())]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """One kernel for all notebooks, as importing torch takes longer than most of them run."""
    folder = str(tmp_path_factory.mktemp("notebooks"))
    client = NotebookClient(nbformat.v4.new_notebook(), shutdown_kernel="immediate")
    with client.setup_kernel(cwd=folder, env=os.environ | {"TMPDIR": folder}):
        yield client


@each_notebook
def test_a_notebook_gives_its_saved_outputs_on_a_real_kernel(path, client):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(SET_UP))
    saved = outputs(notebook)
    client.nb = notebook
    client.reset_execution_trackers()
    for index, cell in enumerate(notebook.cells):
        client.execute_cell(cell, index)
    assert outputs(notebook) == saved


@each_notebook
def test_a_notebook_is_saved_run_small_and_without_a_machines_paths(path):
    cells = [c for c in nbformat.read(path, as_version=4).cells if c.cell_type == "code"]
    assert all(cell.execution_count for cell in cells)
    assert any(cell.outputs for cell in cells)
    assert path.stat().st_size < 200_000
    text = re.sub(r"[A-Za-z0-9+/]{200,}", "", path.read_text())  # pictures
    assert not re.search(r"/(tmp|home|root|Users|work)/|site-packages", text)
