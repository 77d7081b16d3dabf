import bz2
import csv
import datetime
import gzip
import lzma
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xlsxwriter
from compression import zstd
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tar_ext.datasets import read_table, write_table
from tar_ext.errors import InputError

ROWS = [("007", "a b"), ("NA", None), ("1234567890123456789", "São")]
CANONICAL_CSV = "id,label\n007,a b\nNA,\n1234567890123456789,São\n"
FORMAT_VARIANTS = {
    "clean": CANONICAL_CSV,
    "semicolons": CANONICAL_CSV.replace(",", ";"),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "pipes": CANONICAL_CSV.replace(",", "|"),
    "spaces": 'id   label\n  007 "a b"  \r\nNA\n1234567890123456789\t São\n',
    "windows": "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
    "old mac": CANONICAL_CSV.replace("\n", "\r"),
    "padded": CANONICAL_CSV.replace("a b", '"a b"').replace(",", " , "),
    "empty rows": "\n" + CANONICAL_CSV.replace("\n", "\n,\n  \n") + "\n",
    "title": "Nodes, as of May\nsep=,\n,\n" + CANONICAL_CSV,
    "comments": "# Nodes: 3, Edges: 2, more\n" + CANONICAL_CSV.replace("NA", "# a, b, c, d\nNA"),
    "header in a comment": "# Directed graph\n# " + CANONICAL_CSV,
    "repeated header": CANONICAL_CSV.replace("NA", "id,label\nNA"),
    "empty last column": CANONICAL_CSV.replace("\n", ",\n"),
    "rows end with a separator": CANONICAL_CSV.replace("\n", ",\n").replace("label,", "label"),
}


def write_and_read(tmp_path, content, name="table.csv", **options):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(path, [["label"]], **options)


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_read_table_accepts_format_variants(tmp_path, variant):
    frame = write_and_read(tmp_path, FORMAT_VARIANTS[variant]).frame
    assert (frame.columns, frame.rows()) == (["id", "label"], ROWS)


def test_read_table_supports_gzip_and_encodings(tmp_path):
    assert (
        write_and_read(tmp_path, gzip.compress(CANONICAL_CSV.encode()), "[t].CSV.GZ").frame.rows()
        == ROWS
    )
    assert (
        write_and_read(tmp_path, CANONICAL_CSV.encode("utf-16"), encoding="utf-16").frame.rows()
        == ROWS
    )


@pytest.mark.parametrize(("suffix", "module"), [("bz2", bz2), ("xz", lzma), ("zst", zstd)])
def test_read_table_decompresses(tmp_path, suffix, module):
    content = module.compress(CANONICAL_CSV.encode())
    assert write_and_read(tmp_path, content, f"t.csv.{suffix}").frame.rows() == ROWS


def test_read_table_reads_zip_archive_with_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("export/t.csv", CANONICAL_CSV)
        archive.writestr("__MACOSX/._t.csv", "")
    assert read_table(tmp_path / "t.zip").frame.rows() == ROWS
    with zipfile.ZipFile(tmp_path / "t.zip", "a") as archive:
        archive.writestr("other.csv", CANONICAL_CSV)
    with pytest.raises(InputError, match="2 files"):
        read_table(tmp_path / "t.zip")


def test_read_table_content_beyond_free_memory_raises(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=4000))
    with pytest.raises(InputError, match="more than 1,000 bytes"):
        write_and_read(tmp_path, gzip.compress(b"a,b\n" * 251), "t.csv.gz")


def test_read_table_selects_workbook_sheet_and_keeps_values(tmp_path):
    path = tmp_path / "book.xlsx"
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy"}) as workbook:
        workbook.add_worksheet("Notes").write_row(0, 0, ["exported", "in May"])
        workbook.add_worksheet("Blank")
        sheet = workbook.add_worksheet("Nodes")
        sheet.write(0, 1, "Title")
        sheet.write_row(2, 1, ["id", "label", "score", "day"])
        sheet.write_row(3, 1, ["007", "a, b", 1.5e-12, datetime.date(2020, 2, 1)])
        sheet.write_row(4, 1, [7, None, 1234.5, True])
    table = read_table(path, [["label"]])
    assert table.frame.rows() == [
        ("007", "a, b", "1.5e-12", "2020-02-01 00:00:00"),
        ("7", None, "1234.5", "true"),
    ]
    assert table.row_numbers.to_list() == [4, 5]
    with pytest.raises(InputError, match="'Notes', 'Nodes'"):
        read_table(path)


def test_read_table_records_file_row_numbers(tmp_path):
    assert write_and_read(
        tmp_path, "Title\n\nid,label\na,1\n\n# note\nb,2\n"
    ).row_numbers.to_list() == [4, 7]


def test_read_table_preserves_quoted_text(tmp_path):
    table = write_and_read(tmp_path, 'id, label\n#tag, "a,  ""b""\n# c"\n')
    assert table.frame.rows() == [("#tag", 'a,  "b"\n# c')]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", ",,\n", "is empty"),
        ("t.csv", "id,label\na,1\nb,2,5\nc,1\n", "row 3 has more cells"),
        ("t.csv", "id,label\na,1\nb,2,5,6\nc,1\n", "row 3 has more cells"),
        ("t.csv", 'id,label\na,1\n"b,2\nc,1\n', "row 3: a quoted cell"),
        ("t.csv", 'id,label\na,5" disk\nb,x\nc,3" disk\n', "row 2 has a stray"),
        ("t.csv", "id,label,label\na,1,2\n", "2 columns named 'label'"),
        ("t.csv", CANONICAL_CSV.encode("cp1252"), "encoding="),
        ("t.csv", CANONICAL_CSV.encode("utf-16"), "encoding="),
        ("t.csv.gz", gzip.compress(CANONICAL_CSV.encode())[:-9], "cannot be read"),
        ("t.parquet", b"PAR1 cut off", "cannot be read"),
        ("t.xlsx", b"PK", "cannot be read"),
        ("t.csv.bz2", b"BZh9 cut off", "cannot be read"),
        ("t.csv.xz", b"not xz at all", "cannot be read"),
        ("t.csv.zst", b"not zstd", "cannot be read"),
        ("t.zip", b"PK", "cannot be read"),
        ("t.mtx", "%%MatrixMarket matrix\n3 3 1\n1 2 1\n", "Matrix Market"),
    ],
)
def test_read_table_malformed_file_raises(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        write_and_read(tmp_path, content, name)


@settings(max_examples=150)
@given(st.lists(st.text("'\"=+-@#,;|.1a é\t\r\n", min_size=1, max_size=6), min_size=1, max_size=6))
@example(["=1+1", "'=1+1", "-5", "'-5", "-5+A1", "007", "NA", " a", "a ", "# a", "id"])
def test_write_table_round_trips_text_and_escapes_formulas(tmp_path, ids):
    path = tmp_path / "out.csv"
    write_table(path, {"id": ids, "=name": ids})
    assert read_table(path).frame.to_dict(as_series=False) == {"id": ids, "=name": ids}
    with path.open(newline="", encoding="utf-8") as file:
        for cell in (cell for row in csv.reader(file) for cell in row):
            assert cell.lstrip()[:1] not in tuple("=+-@") or float(cell) <= 0


def test_write_table_does_not_quote_numbers(tmp_path):
    path = tmp_path / "out.csv"
    write_table(path, {"a": torch.tensor([-0.5, 1]), "b": np.arange(2), "c": [None, "x"]})
    assert path.read_text().splitlines()[1:] == ["-0.5,0,", '1.0,1,"x"']
    with pytest.raises(ValueError, match="differ in length"):
        write_table(path, {"a": [1], "b": [1, 2]})
    assert read_table(path).frame.height == 2
