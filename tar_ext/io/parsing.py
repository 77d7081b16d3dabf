"""Parsing of machine-written files, with errors that name the file."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from gzip import BadGzipFile
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from tar_ext.errors import InputError

PARSE_ERRORS = (ValueError, LookupError, EOFError, BadGzipFile, BadZipFile, zlib.error)


@contextmanager
def wrap_parse_errors(path: Path) -> Iterator[None]:
    """Converts any of `PARSE_ERRORS` raised in the block to an `InputError` that names `path`."""
    try:
        yield
    except PARSE_ERRORS as error:
        raise InputError(
            f"{path} is corrupt or is not the expected file ({error}); delete or replace it"
        ) from error


def read_array(
    path: Path, dtype: type = np.int64, *, delimiter: str = ",", **options: Any
) -> np.ndarray:
    """Reads a delimited text file, which may be gzipped, as [num_rows, num_columns].

    `options` are passed to `np.loadtxt`.
    """
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; TAR_EXT_DATA sets the data directory")
    with wrap_parse_errors(path):
        return np.loadtxt(path, dtype, delimiter=delimiter, ndmin=2, **options)
