from tar_ext.formatting import format_percent, format_signed_percent, format_table


def test_format_table_pads_columns():
    table = format_table(["method", "test"], iter([["erm", "71.1 ± 4.1"]]))
    assert table.splitlines() == [
        "| method | test       |",
        "| ------ | ---------- |",
        "| erm    | 71.1 ± 4.1 |",
    ]


def test_format_percent_omits_only_missing_uncertainty():
    assert format_percent(0.7114, None) == "71.1"
    assert format_percent(0.7114, 0.0) == "71.1 ± 0.0"
    assert format_signed_percent(0.007, None) == "+0.7"
    assert format_signed_percent(-0.007, 0.04) == "-0.7 ± 4.0"
