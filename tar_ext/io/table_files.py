"""Conversion of compressed files, other encodings and workbooks to UTF-8 delimited text."""

import bz2
import codecs
import gzip
import io
import lzma
import mmap
import zipfile
from pathlib import Path
from typing import IO, Any

import fastexcel
import polars as pl
import psutil
from compression import zstd

from tar_ext.errors import InputError
from tar_ext.io.parsing import PARSE_ERRORS
from tar_ext.io.table_layout import MAX_HEADER_LINE, ExpectedColumns, has_expected_columns

Content = bytes | mmap.mmap
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
READ_ERRORS = (
    *PARSE_ERRORS,
    pl.exceptions.PolarsError,
    fastexcel.FastExcelError,
    lzma.LZMAError,
    zstd.ZstdError,
)
_CHUNK_BYTES = 2**24
_MIN_MAPPED_BYTES = 2**20


def _open_zip_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    names = [name for name in names if not name.endswith("/")]
    if len(names) != 1:
        raise ValueError(f"it contains {len(names)} files instead of 1; extract the table")
    return archive.open(names[0])


_OPEN_BY_SUFFIX: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
    ".zip": _open_zip_member,
}


def get_format_suffix(path: Path) -> str:
    """Returns the lower-case suffix of `path` before that of any compression."""
    if path.suffix.lower() in _OPEN_BY_SUFFIX:
        path = path.with_suffix("")
    return path.suffix.lower()


def read_decompressed(path: Path) -> Content:
    """Returns the content of `path`, decompressed according to its suffix, or else mapped."""
    open_compressed = _OPEN_BY_SUFFIX.get(path.suffix.lower())
    if open_compressed is None and path.is_file() and path.stat().st_size >= _MIN_MAPPED_BYTES:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    content = path.read_bytes()
    if open_compressed is None:
        return content
    max_bytes = psutil.virtual_memory().available // 4  # parsing requires several times as much
    output = io.BytesIO()
    try:
        with open_compressed(io.BytesIO(content)) as file:
            while chunk := file.read(_CHUNK_BYTES):
                output.write(chunk)
                if output.tell() > max_bytes:
                    raise ValueError(
                        f"it expands to more than {max_bytes:,} bytes, a quarter of the free memory"
                    )
    except (OSError, RuntimeError) as error:  # a corrupt bz2 stream, an encrypted zip archive
        raise ValueError(error) from error
    return output.getvalue()


def convert_to_utf8(content: Content, encoding: str) -> Content:
    """Returns `content` as UTF-8 without a byte-order mark. UTF-8 is not validated."""
    if codecs.lookup(encoding).name == "utf-8" and content[:3] != codecs.BOM_UTF8:
        return content
    return str(content, encoding).removeprefix("\ufeff").encode()


def convert_workbook_to_csv(path: Path, content: bytes, expected_columns: ExpectedColumns) -> bytes:
    """Returns the only sheet that has cells, or else the only one with the `expected_columns`."""
    workbook = fastexcel.read_excel(content)
    sheets = {name: _read_sheet(workbook, name) for name in workbook.sheet_names}
    names = [name for name, cells in sheets.items() if not cells.is_empty()]
    if not names:
        raise InputError(f"{path} is empty")
    matches = [name for name in names if _has_header(sheets[name], expected_columns)]
    if len(names) > 1 and len(matches) != 1:
        raise InputError(
            f"{path} has the sheets {matches or names}, and any of them may be the table; save "
            "the correct sheet as a file of its own"
        )
    return sheets[(matches or names)[0]].write_csv(include_header=False).encode()


def _read_sheet(workbook: fastexcel.ExcelReader, name: str) -> pl.DataFrame:
    options: dict[str, Any] = {"header_row": None, "skip_rows": 0}
    text = workbook.load_sheet(name, dtypes="string", **options).to_polars()
    numbers = workbook.load_sheet(name, dtypes="float", **options).to_polars()
    columns = []
    for cells, exact in zip(text, numbers, strict=True):
        # fastexcel's text of a number is rounded to 9 decimal places.
        is_rounded = (cells.cast(pl.Float64, strict=False) != exact).fill_null(False)
        columns.append(exact.cast(pl.String).zip_with(is_rounded, cells))
    return pl.DataFrame(columns)


def _has_header(cells: pl.DataFrame, expected_columns: ExpectedColumns) -> bool:
    rows = cells.head(MAX_HEADER_LINE).fill_null("").rows()
    return any(has_expected_columns(row, expected_columns) for row in rows)
