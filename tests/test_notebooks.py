from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    shown = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return "".join(o.get("text") or o["data"]["text/plain"] for o in shown)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_gives_its_saved_outputs_on_a_real_kernel(path):
    notebook = nbformat.read(path, as_version=4)
    saved = outputs(notebook)
    assert outputs(NotebookClient(notebook).execute()) == saved != ""
