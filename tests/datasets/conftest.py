import pytest

from download_fixtures import restrict_downloads_to_loopback, server  # noqa: F401
from tar_ext.datasets import load_benchmark


@pytest.fixture(autouse=True)
def _use_temporary_cache(cpu_library, tmp_path, monkeypatch):
    """`cpu_library` loads the kernels first, which prevents a build in the empty cache."""
    monkeypatch.setenv("TAR_EXT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def read_or_skip(_use_temporary_cache, session_cache, monkeypatch):
    """Calls a function that reads from TAR_EXT_DATA, and skips the test if a file is missing."""
    monkeypatch.setenv("TAR_EXT_CACHE", str(session_cache))  # computes each SVD once per run

    def read(function, *args, **kwargs):
        try:
            return function(*args, **kwargs)
        except FileNotFoundError:
            pytest.skip("requires raw files in TAR_EXT_DATA")

    return read


@pytest.fixture
def load_real_dataset(read_or_skip):
    def load(name, shift="covariate"):
        return read_or_skip(load_benchmark, name, shift, download=False)

    return load
