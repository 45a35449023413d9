"""The notebooks run from top to bottom, and are stored without outputs."""

import shutil

import nbformat
import pytest
from nbclient import NotebookClient

from doctests.pages import NOTEBOOKS, name_of

pytestmark = pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)


def test_notebook_is_stored_without_outputs(path):
    cells = nbformat.read(path, as_version=4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def test_notebook_runs_and_draws(path, tmp_path):
    """The executed copy stays in pytest's temporary folder, to look at."""
    shutil.copy(path.with_name("pictures.py"), tmp_path)
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    nbformat.write(notebook, tmp_path / path.name)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
