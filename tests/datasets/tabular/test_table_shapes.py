"""A table of another shape or notation gives the right result or an error with a remedy."""

import pytest
import torch

from sample_tables import (
    EDGES,
    LABELS,
    NODES,
    SCORES,
    get_edge_set,
    load_sample,
    repeat_values,
    write_csv,
    write_tables,
)
from tar_ext.datasets import load_tables
from tar_ext.errors import InputError

EXPECTED_EDGES = set(map(frozenset, EDGES))
TRANSPOSED = list(zip(*EDGES, strict=True))
MATRIX = [[int((row, column) in EDGES) for column in NODES] for row in NODES]
NEIGHBORS = [[node, *((node + step) % 120 for step in range(1, 3 + node % 3))] for node in NODES]
OTHER_SHAPES = {
    "two rows": TRANSPOSED,
    "two rows with header": [range(len(EDGES)), *TRANSPOSED],
    "two named rows": [("source", *TRANSPOSED[0]), ("target", *TRANSPOSED[1])],
    "matrix": MATRIX,
    "matrix with header": [NODES, *MATRIX],
    "matrix with index": [["", *NODES], *([node, *MATRIX[node]] for node in NODES)],
    "growing lists": NEIGHBORS,
    "shrinking lists": sorted(NEIGHBORS, key=len, reverse=True),
    "equally long lists": [row[:3] for row in NEIGHBORS],
    "lists in a cell": [("node", "neighbors"), *((row[0], row[1:]) for row in NEIGHBORS)],
    "row index without header": [(index, *edge) for index, edge in enumerate(EDGES[:100], 1)],
    "relation between the ids": [(source, 1, target) for source, target in EDGES],
}


@pytest.mark.parametrize("separator", [",", " "])
@pytest.mark.parametrize("shape", OTHER_SHAPES)
def test_edge_table_of_other_shape_raises(tmp_path, shape, separator):
    with pytest.raises(InputError, match="one row per edge"):
        load_sample(tmp_path, edges=OTHER_SHAPES[shape], separator=separator)


@pytest.mark.parametrize("separator", [",", "\t"])
def test_numbered_first_row_raises_until_columns_are_named(tmp_path, separator):
    options = {"edges": [(0, 1), *EDGES], "separator": separator}
    with pytest.raises(InputError, match="header that pandas writes"):
        load_sample(tmp_path, **options)
    task = load_sample(tmp_path, source_column="0", target_column="1", **options)
    assert get_edge_set(task) == EXPECTED_EDGES
    task = load_sample(tmp_path, source_column="column 1", target_column="column 2", **options)
    assert get_edge_set(task) == EXPECTED_EDGES | {frozenset((0, 1))}


@pytest.mark.parametrize(("rows", "separator"), [([(0, 1)], " "), ([(0, 1), (1, 0)], ",")])
def test_numbered_first_row_is_an_edge_where_unambiguous(tmp_path, rows, separator):
    task = load_sample(tmp_path, edges=[*rows, *EDGES], separator=separator)
    assert get_edge_set(task) == EXPECTED_EDGES | {frozenset((0, 1))}


@pytest.mark.parametrize(
    ("header", "make_row"),
    [
        (("paper", "paper"), lambda index, edge: edge),
        (("source", "destination"), lambda index, edge: edge),
        (("to", "origin"), lambda index, edge: edge[::-1]),
        (("", 0, 1), lambda index, edge: (index, *edge)),
        (("index", "u", "v", "weight"), lambda index, edge: (index, *edge, 1)),
    ],
)
def test_edge_header_variants_keep_direction(tmp_path, header, make_row):
    rows = [header, *(make_row(index, edge) for index, edge in enumerate(EDGES))]
    task = load_sample(tmp_path, edges=rows, directed=True)
    assert list(map(tuple, task.data.edge_index.t().tolist())) == EDGES


@pytest.mark.filterwarnings("ignore:.*has no header")
@pytest.mark.parametrize(
    ("first_row", "name"), [(("from", "to", "value"), "value"), ((*EDGES[0], 1), "column 3")]
)
def test_matrix_in_long_format_raises_until_weight_column_is_set(tmp_path, first_row, name):
    rows = [first_row, (0, 1, 0), *((*edge, 1) for edge in EDGES)]
    with pytest.raises(InputError, match=r"row 2.*there is no edge.*weight_column="):
        load_sample(tmp_path, edges=rows)
    assert get_edge_set(load_sample(tmp_path, edges=rows, weight_column=name)) == EXPECTED_EDGES
    assert len(get_edge_set(load_sample(tmp_path, edges=rows, weight_column=""))) == len(EDGES) + 1


def test_first_edge_between_unknown_nodes_is_not_a_header(tmp_path):
    with pytest.raises(InputError, match=r"row 1.*'500' is not in"):
        load_sample(tmp_path, edges=[(500, 501), *EDGES])


@pytest.mark.parametrize(
    "columns", [(NODES, SCORES, LABELS), ([f"n{node}" for node in NODES], LABELS)]
)
def test_node_table_without_header_raises(tmp_path, columns):
    edges, nodes = write_tables(tmp_path)
    with pytest.raises(InputError, match="add a header"):
        load_tables(edges, write_csv(nodes, zip(*columns, strict=True)))


@pytest.mark.parametrize(
    "template",
    [
        *("[{}, 0.5, -2]", "[ {}  5.e-01 -2. ]", "{},0.5,-2", "{} 0.5 -2", "({}|.5|-2)"),
        "tensor([{}, 0.5000, -2.], dtype=torch.float64)",
        "[np.float64({}), np.float32(0.5), np.int64(-2)]",
    ],
)
def test_vector_in_one_cell_gives_one_feature_per_element(tmp_path, template):
    task = load_sample(tmp_path, {"score": map(template.format, SCORES)}, separator="\t")
    assert task.feature_names == ["score[0]", "score[1]", "score[2]"]
    assert torch.equal(task.data.x, torch.tensor([[score, 0.5, -2] for score in SCORES]))


@pytest.mark.parametrize("cells", [["1,2,3", "4,5,6,7"], ["[1 2 ... 9]", "[1 3 ... 9]"]])
def test_incomplete_vector_raises_until_ignored(tmp_path, cells):
    columns = {"words": repeat_values(cells)}
    with pytest.raises(InputError, match=r"column 'words'.*ignore_columns="):
        load_sample(tmp_path, columns)
    assert load_sample(tmp_path, columns, ignore_columns=["words"]).feature_names == ["score"]


@pytest.mark.parametrize(
    ("cells", "separator", "decimal", "expected"),
    [
        (["12.345", "1.200"], ";", ",", [12345, 1200]),
        (["12.345", "1.200"], "\t", ".", [12.345, 1.2]),
        (["950", "1.200"], ",", ",", [950, 1200]),
        (["1.234.567", "1.200"], ",", ",", [1234567, 1200]),
        (["1,234,567", "2,000,100"], "\t", ".", [1234567, 2000100]),
        (["1 234 567", "2 000"], ",", ".", [1234567, 2000]),
        (["1\u2019234", "12,34,567"], ";", ".", [1234, 1234567]),
        (["$1,200", "$3"], ",", ".", [1200, 3]),
    ],
)
def test_thousands_separator_raises_until_decimal_is_set(
    tmp_path, cells, separator, decimal, expected
):
    options = {"columns": {"score": repeat_values(cells)}, "separator": separator}
    with pytest.raises(InputError, match="decimal="):
        load_sample(tmp_path, **options)
    x = load_sample(tmp_path, decimal=decimal, **options).data.x
    assert x[:, 0].tolist() == pytest.approx(repeat_values(expected))


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["12.345", "1.200"], ";", [12.345, 1.2]),  # the score column has a decimal point
        (["12.5%", "3 %"], ",", [0.125, 0.03]),
        (["\u20ac4.50", "\u20ac7"], ",", [4.5, 7]),
        (["Yes", "no"], ",", [1, 0]),
    ],
)
def test_unambiguous_notation_is_parsed(tmp_path, cells, separator, expected):
    x = load_sample(tmp_path, {"value": repeat_values(cells)}, separator=separator).data.x
    assert x[:, 0].tolist() == pytest.approx(repeat_values(expected))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("last_cell", ["7", "", "NA", "2.5", " 7 ", "1,200", "seven"])
@pytest.mark.parametrize("title", ["", "Export \u00e9\n\n"])
def test_large_file_path_matches_small_file_path(tmp_path, monkeypatch, last_cell, title):
    columns = {"count": [*repeat_values([1, 2])[:-1], last_cell], "color": repeat_values("rgb ")}
    edges, nodes = write_tables(tmp_path, columns)
    nodes.write_text(title + nodes.read_text() + "\n", "utf-8")

    def describe_result():
        try:
            task = load_tables(edges, nodes, shift="none")
        except InputError as error:
            return str(error)
        return task.describe(), task.schema

    expected = describe_result()
    monkeypatch.setattr("tar_ext.io.table_parser.SAMPLE_BYTES", 300)
    monkeypatch.setattr("tar_ext.io.table_files._MIN_MAPPED_BYTES", 300)
    assert describe_result() == expected
