"""The data directory, and the cache of arrays derived from its raw files."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from tar_ext.io.files import StrPath, atomic_write, compute_sha256
from tar_ext.io.parsing import PARSE_ERRORS
from tar_ext.settings import get_cache_directory, get_data_directory


def resolve_root(root: StrPath | None) -> Path:
    """Returns `root` with `~` expanded, or the default data directory if `root` is None."""
    return get_data_directory() if root is None else Path(root).expanduser()


def load_cached_array(
    name: str, source_paths: Sequence[Path], compute: Callable[[], np.ndarray]
) -> np.ndarray:
    """Returns `compute()`, cached on disk under `name` and the contents of `source_paths`.

    A corrupt entry is recomputed, and an unwritable cache is ignored. Change `name` whenever the
    result of `compute` changes.
    """
    checksums = "".join(compute_sha256(path) for path in source_paths)
    key = hashlib.sha256(checksums.encode()).hexdigest()[:16]
    # Unlike .npy, the .npz format has a CRC, which detects a corrupt entry.
    cache_path = get_cache_directory() / "datasets" / f"{name}-{key}.npz"
    with suppress(OSError, *PARSE_ERRORS), cache_path.open("rb") as file:
        return np.load(file)["array"]
    array = compute()
    with suppress(OSError), atomic_write(cache_path) as file:
        np.savez(file, array=array)
    return array
