"""The environment variables that configure the library."""

import os
from pathlib import Path

from tar_ext.errors import InputError

BACKENDS = ("auto", "native", "reference")


def get_backend() -> str:
    """Returns `TAR_EXT_BACKEND`, which selects between the kernels and the PyTorch reference."""
    backend = os.environ.get("TAR_EXT_BACKEND") or "auto"
    if backend not in BACKENDS:
        raise InputError(f"TAR_EXT_BACKEND is {backend!r}; expected one of {', '.join(BACKENDS)}")
    return backend


def get_cache_directory() -> Path:
    """Returns `TAR_EXT_CACHE`, the directory of compiled kernels and other derived files."""
    return _get_directory("TAR_EXT_CACHE", os.environ.get("XDG_CACHE_HOME") or "~/.cache")


def get_data_directory() -> Path:
    """Returns `TAR_EXT_DATA`, the directory of raw data sets."""
    return _get_directory("TAR_EXT_DATA", os.environ.get("XDG_DATA_HOME") or "~/.local/share")


def get_resource_directory(name: str) -> Path:
    """Returns a top-level directory of the repository, which a wheel has inside the package."""
    package_directory = Path(__file__).resolve().parent
    if (package_directory / name).is_dir():
        return package_directory / name
    return package_directory.parent / name


def _get_directory(variable: str, default_parent: str) -> Path:
    directory = os.environ.get(variable) or os.path.join(default_parent, "tar_ext")
    return Path(os.path.expanduser(directory)).absolute()
