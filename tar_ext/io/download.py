"""Downloads raw files that are missing from the data directory.

PyG's `download_url` is not used: it disables certificate verification, shows no progress, and
writes directly to the final path, so an interrupted download is later treated as complete.
"""

import gzip
import hashlib
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from zipfile import ZipFile

from tqdm import tqdm

from tar_ext.io.files import atomic_write
from tar_ext.io.parsing import PARSE_ERRORS

TIMEOUT_SECONDS = 30
MAX_ATTEMPTS = 4
BACKOFF_SECONDS = 0.5  # the delay before the first retry; it doubles with each retry
TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)
CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class RawFile:
    """A raw data file and its source.

    Attributes:
        path: The destination, relative to the data directory.
        url: The URL of the file, or of the zip archive that contains it.
        member: The file's name in the archive, or None if `url` is the file itself.
        url_sha256: The expected checksum of the content at `url`, if it is known.
        compress: If True, `member` is gzipped when it is extracted.
    """

    path: str
    url: str
    member: str | None = None
    url_sha256: str | None = None
    compress: bool = False


def require_files(root: Path, files: Sequence[RawFile], download: bool) -> None:
    """Ensures that all `files` exist under `root`. Existing files are never modified.

    Raises:
        FileNotFoundError: A file is missing, and `download` is False or its download failed. The
            message lists the path and the URL of each missing file.
    """
    reason = "downloading is disabled"
    if download:
        files_by_url = defaultdict(list)
        for file in _find_missing_files(root, files):
            files_by_url[file.url].append(file)
        try:
            for url_files in files_by_url.values():
                _download_files(root, url_files)
        except (OSError, *PARSE_ERRORS) as error:  # requests' exceptions derive from OSError
            reason = f"the download failed ({error})"

    missing_files = _find_missing_files(root, files)
    if missing_files:
        listing = "".join(_format_source(root, file) for file in missing_files)
        raise FileNotFoundError(
            f"Raw files are missing and {reason}. Set TAR_EXT_DATA to a directory that contains "
            f"them, or save them at these paths:{listing}"
        )


def _find_missing_files(root: Path, files: Sequence[RawFile]) -> list[RawFile]:
    return [file for file in files if not (root / file.path).is_file()]


def _format_source(root: Path, file: RawFile) -> str:
    source = file.url if file.member is None else f"{file.member} in {file.url}"
    if file.compress:
        source += ", compressed with gzip"
    return f"\n  {root / file.path}\n    from {source}"


def _download_files(root: Path, files: Sequence[RawFile]) -> None:
    """Downloads a single file, or members of one archive. All `files` have the same URL."""
    source = files[0]
    if source.member is None:
        with atomic_write(root / source.path) as output:
            _download_url(source.url, source.url_sha256, output)
        return
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=root) as archive_file:
        _download_url(source.url, source.url_sha256, archive_file)
        with ZipFile(archive_file) as archive:
            for file in files:
                with (
                    archive.open(str(file.member)) as member,
                    atomic_write(root / file.path) as output,
                ):
                    if file.compress:
                        output.write(gzip.compress(member.read()))
                    else:
                        shutil.copyfileobj(member, output)


def _download_url(url: str, expected_sha256: str | None, output: IO[bytes]) -> None:
    """Writes the content at `url` to `output`, restarting the transfer after a transient error."""
    import tenacity

    with_retries = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient_error),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        wait=tenacity.wait_exponential(multiplier=BACKOFF_SECONDS),
        reraise=True,
    )
    actual_sha256 = with_retries(_stream_response, url, output)
    if expected_sha256 is not None and actual_sha256 != expected_sha256:
        raise OSError(f"expected {url} to have sha256 {expected_sha256}, but got {actual_sha256}")


def _is_transient_error(error: BaseException) -> bool:
    from requests import exceptions

    if isinstance(error, exceptions.HTTPError):
        return error.response is not None and error.response.status_code in TRANSIENT_STATUS_CODES
    # A body that is shorter than its Content-Length raises ChunkedEncodingError.
    return isinstance(
        error, exceptions.ConnectionError | exceptions.Timeout | exceptions.ChunkedEncodingError
    )


def _stream_response(url: str, output: IO[bytes]) -> str:
    """Replaces the content of `output` with the response body, and returns the body's SHA-256."""
    import requests

    output.seek(0)
    output.truncate()
    digest = hashlib.sha256()
    headers = {"Accept-Encoding": "identity"}  # so that Content-Length is the size of the file
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        if response.headers.get("Content-Type", "").lower().startswith("text/html"):
            raise OSError(f"{url} returned an HTML page, possibly from a captive portal")
        with tqdm(
            desc=url.rpartition("/")[2],
            total=response.raw.length_remaining,
            unit="B",
            unit_scale=True,
        ) as progress_bar:
            for chunk in response.iter_content(CHUNK_BYTES):
                output.write(chunk)
                digest.update(chunk)
                progress_bar.update(len(chunk))
    return digest.hexdigest()
