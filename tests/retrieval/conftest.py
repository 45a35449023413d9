import pytest


@pytest.fixture(autouse=True)
def _faiss():
    pytest.importorskip("faiss")
