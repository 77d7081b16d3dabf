import datetime
import math

import polars as pl
import pytest
import torch

from tar_ext.datasets import load_tables
from tar_ext.datasets.task import MASKS
from tar_ext.errors import ConfigError, InputError

IDS = ["007", "7", "NA", "1234567890123456789", "1234567890123456788", "=x"]
COLUMNS = {
    "id": IDS,
    "label": ["spam", "ham", "", "ham", "spam", "ham"],
    "year": ["9", "9", "10", "10", "11", "12"],
    "score": ["0.5", "1", "2", "3", "4", "-5"],
}
EDGES = "source,target\n007,7\n7,007\nNA,=x\n1234567890123456789,7\n7,7\n"
DIRECTED_EDGE_INDEX = [[0, 1, 2, 3, 1], [1, 0, 5, 1, 1]]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def load_graph(tmp_path):
    def write_and_load(columns=None, edges=EDGES, **options):
        columns = COLUMNS | (columns or {})
        columns = {name: cells for name, cells in columns.items() if cells is not None}
        rows = [list(columns), *zip(*columns.values(), strict=True)]
        (tmp_path / "nodes.csv").write_text("".join(";".join(row) + "\n" for row in rows), "utf-8")
        (tmp_path / "edges.txt").write_text(edges)
        options = {"domain_column": "year"} | options
        return load_tables(tmp_path / "edges.txt", tmp_path / "nodes.csv", **options)

    return write_and_load


def test_load_tables_reads_csv(load_graph):
    task = load_graph()
    assert (task.node_ids, task.class_names, task.num_classes) == (IDS, ["ham", "spam"], 2)
    assert task.domain_names == ["9", "10", "11", "12"]
    assert task.data.y.tolist() == [1, 0, -1, 0, 1, 0]
    assert task.data.x.tolist() == [[0.5], [1], [2], [3], [4], [-5]]
    assert task.data.edge_index.tolist() == [[0, 1, 1, 2, 3, 5], [1, 0, 3, 5, 1, 2]]
    nodes = [task.data[mask].nonzero().flatten().tolist() for mask in MASKS]
    assert nodes == [[0, 1, 3], [], [], [4], [5]]


def test_load_tables_reads_typed_parquet_columns(tmp_path):
    first_id = 1234567890123456780
    nodes = {
        "Node ID": [first_id + i for i in range(4)],
        "label": [1.0, float("nan"), 0.0, 1.0],
        "when": [datetime.datetime(2020, 1, day, tzinfo=datetime.UTC) for day in (9, 1, 10, 2)],
        "embedding": [[i, -i] for i in range(4)],
        "active": [True, False, True, True],
    }
    pl.DataFrame(nodes).write_parquet(tmp_path / "n.parquet")
    pl.DataFrame({"dst": [first_id], "src": [first_id + 1]}).write_parquet(tmp_path / "e.parquet")
    task = load_tables(
        tmp_path / "e.parquet", tmp_path / "n.parquet", domain_column="when", directed=True
    )
    assert task.node_ids == list(map(str, nodes["Node ID"]))
    assert task.data.x.tolist() == [[0, 0, 1], [1, -1, 0], [2, -2, 1], [3, -3, 1]]
    assert task.data.y.tolist() == [1, -1, 0, 1]
    assert task.data.domain_id.tolist() == [2, 0, 3, 1]
    assert task.data.edge_index.tolist() == [[1], [0]]


def test_load_tables_handles_other_parquet_types(tmp_path):
    ages = [datetime.timedelta(days=node % 2) for node in range(6)]
    nodes = {"id": range(6), "label": list("aaabbb"), "age": ages}
    pl.DataFrame(nodes).write_parquet(tmp_path / "n.parquet")
    paths = (tmp_path / "e.parquet", tmp_path / "n.parquet")
    pl.DataFrame({"src": [0], "dst": [1], "weight": [["heavy"]]}).write_parquet(paths[0])
    with pytest.raises(InputError, match="expected scalars in column 'weight'"):
        load_tables(*paths, shift="none")
    assert load_tables(*paths, shift="none", weight_column="").data.num_nodes == 6


@pytest.mark.parametrize(
    "header",
    [
        "",
        "# A graph\n# Nodes: 6 Edges: 5\n",
        "# Directed graph\n# FromNodeId\tToNodeId\n",
        "Who follows whom\n\n Source \tTARGET\n",
        "follower\tfollowed\n",
    ],
)
def test_load_tables_detects_edge_header(load_graph, header):
    edges = header + EDGES.partition("\n")[2].replace(",", "\t")
    assert load_graph(edges=edges, directed=True).data.edge_index.tolist() == DIRECTED_EDGE_INDEX


def test_load_tables_finds_edge_columns_by_name(load_graph):
    for edges, options in [
        ("weight,to,from\n1,7,NA\n", {}),
        ("NA 7 7\n", {"weight_column": ""}),
        ("7,a,b\n1,7,NA\n", {"source_column": "B", "target_column": "a"}),
    ]:
        assert load_graph(edges=edges, directed=True, **options).data.edge_index.tolist() == [
            [2],
            [1],
        ]


def test_load_tables_defaults_to_degree_features_and_domains(load_graph):
    data = load_graph({"year": None, "score": None}, domain_column=None).data
    expected = torch.tensor([[1, math.log1p(degree)] for degree in (1, 2, 1, 1, 0, 1)])
    assert torch.allclose(data.x, expected)
    assert data.train_mask.tolist() == [False, True, False, False, False, False]


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["0,5", "1,234"], {}, [0.5, 1.234]),
        (["1,234", "2"], {"decimal": ","}, [1.234, 2]),
        (["1,234", "2.5"], {"decimal": "."}, [1234, 2.5]),
        (["1.234,5", "1\u00a0000"], {"decimal": ","}, [1234.5, 1000]),
        (["TRUE", "false"], {}, [1, 0]),
        (["\u22122", "1E3"], {}, [-2, 1000]),
    ],
)
def test_load_tables_parses_number_formats(load_graph, cells, options, expected):
    x = load_graph({"score": cells * 3}, **options).data.x
    assert x.flatten().tolist() == pytest.approx(expected * 3)


@pytest.mark.parametrize(
    ("cells", "options", "y", "names"),
    [
        (["10", "9", "NA"], {}, [1, 0, -1], ["9", "10"]),
        (["1", "0.0", "1.0"], {}, [1, 0, 1], ["0.0", "1"]),
        (["1", "-1", ""], {}, [1, 0, -1], ["-1", "1"]),
        (["1", "-1", "0"], {"missing_labels": ["-1"]}, [1, -1, 0], ["0", "1"]),
        (["NA", "EU", ""], {"missing_labels": []}, [1, 0, -1], ["EU", "NA"]),
        (["\u00e9", "a", "e\u0301"], {}, [1, 0, 1], ["a", "\u00e9"]),
    ],
)
def test_load_tables_parses_labels(load_graph, cells, options, y, names):
    task = load_graph({"label": cells * 2}, **options)
    assert (task.data.y.tolist(), task.class_names) == (y * 2, names)


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["2021-01-02", "2020-12-31", "2021-10-01"], {}),
        (["2021-01-01T02:00+01:00", "2021-01-01T03:00+05:00", "2021-01-01T01:30+00:00"], {}),
        (["02/01/2021", "31/12/2020", "01/02/2021"], {"date_format": "%d/%m/%Y"}),
        (["9,5", "-1", "10"], {"feature_columns": []}),
    ],
)
def test_load_tables_orders_domains_by_value(load_graph, cells, options):
    task = load_graph({"year": cells * 2, "score": None}, **options)
    assert task.data.domain_id.tolist() == [1, 0, 2] * 2
    assert task.domain_names == [cells[1], cells[0], cells[2]]


def test_load_tables_allows_unlabeled_node_without_domain(load_graph):
    task = load_graph({"year": ["1", "1", "", "2", "3", "4"]})
    assert task.data.domain_id.tolist() == [0, 0, -1, 1, 2, 3]


def test_load_tables_warns_about_imputed_and_skipped_columns(load_graph):
    with pytest.warns(UserWarning, match=r"mean in 'score' \(2\)"):
        data = load_graph({"score": ["1", "", "90", "3", "n/a", "90"]}).data
    assert data.x[[1, 4], 0].tolist() == [2, 2]  # the training nodes are 0, 1 and 3
    with pytest.warns(UserWarning, match="'Unnamed: 4' .*'city'"):
        assert load_graph({"": list("012345"), "city": list("abcde1")}).data.num_features == 1


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"label": ["ham", "Ham", "spam"] * 2}, {}, "both 'Ham' and 'ham'"),
        ({"id": [*IDS[:5], "7"]}, {}, "row 7, column 'id': '7' duplicates"),
        ({"id": [*IDS[:5], ""]}, {}, "row 7, column 'id': an empty cell"),
        ({"id": [*IDS[:5], "Total"]}, {"edges": "7,007\n"}, "'Total' has no edges"),
        ({"label": None}, {}, "label_column="),
        ({"label": ["a"] * 6}, {}, "is not a class label"),
        ({"label": ["NA", "EU"] * 3}, {}, "missing_labels="),
        ({"label": ["-1", "0", "1"] * 2}, {}, "missing_labels="),
        ({"label": list("abcabc")}, {"metric": "roc_auc"}, "two classes"),
        ({"score": ["1,234", "2"] * 3}, {}, "'1,234' is not a number.*decimal="),
        ({"score": ["0,5", "1.200"] * 3}, {}, "'1.200' is not a number.*decimal="),
        ({"score": ["1", "#DIV/0!"] * 3}, {}, r"row 3 \(and 2 more\), column 'score'"),
        ({"score": ["1", "1e39"] * 3}, {}, "overflows float32"),
        ({"year": ["01/02/2020"] * 6}, {}, "date_format="),
        ({"year": ["May 3, 2020"] * 6}, {}, "date_format="),
        ({"year": ["2020-01-01", "2020-13-45"] * 3}, {}, "'2020-13-45' is not a date"),
        ({"year": ["2020-45-45"] * 6}, {}, "is not a date"),
        ({"year": ["1", ""] * 3}, {}, "without a domain"),
        ({"year": ["1"] * 6}, {}, "domain_column="),
        ({}, {"domain_column": "region"}, "no column 'region'.*domain_column="),
        ({}, {"feature_columns": ["label"]}, "the id or the label"),
        ({}, {"edges": "source,target\n7,07\n"}, "row 2, column 'target': '07' is not in"),
        ({}, {"edges": "7,007\n7"}, "row 2.*an empty cell"),
        ({}, {"edges": "a,b,c\n7,007,NA\n"}, "source_column="),
        ({}, {"edges": "source,target\n"}, "no rows"),
    ],
)
def test_load_tables_invalid_input_raises(load_graph, columns, options, message):
    with pytest.raises(InputError, match=message):
        load_graph(columns, **options)


def test_load_tables_error_marks_parameter_names(load_graph):
    with pytest.raises(ConfigError) as error:
        load_graph(label_column="shift=")
    message = error.value.format_message(lambda name: f"<{name}>")
    assert "no column 'shift='" in message
    assert "set <label_column> to" in message


def test_load_tables_splits_by_structure(tmp_path):
    edges = tmp_path / "edges.csv"
    nodes = tmp_path / "nodes.csv"
    edges.write_text("source,target\n" + "".join(f"{node},{node + 1}\n" for node in range(19)))
    nodes.write_text("id,label\n" + "".join(f"{node},{node % 2}\n" for node in range(20)))
    task = load_tables(edges, nodes, shift="locality")
    assert task.data.test_mask.tolist() == [False] * 12 + [True] * 8
    assert task.domain_names[task.data.domain_id[-1]] == "locality decile 1"
    with pytest.raises(ConfigError, match="domain_column= does not apply to shift 'community'"):
        load_tables(edges, nodes, shift="community", domain_column="label")
