"""File primitives: atomic writes and checksums."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

StrPath = str | os.PathLike[str]


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yields a temporary binary file that is renamed to `path` if the block succeeds.

    Missing parent directories are created. If the block raises, `path` is unchanged.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno:  # ENOSPC has no filename, and other errors name the temporary file
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def compute_sha256(path: Path) -> str:
    """Returns the hexadecimal SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
