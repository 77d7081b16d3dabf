from importlib.util import find_spec

import pytest

from tar_ext import datasets


@pytest.fixture(scope="module")
def task():
    return datasets.load_benchmark("cbas", "concept")


@pytest.fixture(autouse=True)
def has_polars(monkeypatch):
    """Disables CSV output if Polars is missing, as on GPU images, so that the tests still run."""
    if find_spec("polars") is not None:
        return True
    monkeypatch.setitem(vars(datasets), "write_table", lambda path, columns: None)
    return False
