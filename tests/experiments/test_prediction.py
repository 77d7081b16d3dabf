import csv
import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.nn.models import GraphSAGE

from experiment_cases import SMALL_GAT, SMALL_GCN
from tar_ext import Graph
from tar_ext.datasets import load_tables, read_snapshot, read_table
from tar_ext.errors import InputError
from tar_ext.experiments import Settings, load_model, load_schema, predict, run
from tar_ext.experiments.batches import make_full_batch
from tar_ext.methods import ERM, TAR, Propagation
from tar_ext.models import Backbone, predict_by_layers

pytest.importorskip("polars")

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
CLASS_NAMES = ("=HYPERLINK(1)", "007", "blue")
COLUMNS = ("id", "label", "height", "income")


def write_csv(path, rows, columns):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_stored_logits(directory, seed=0):
    return torch.load(directory / f"seed-{seed}" / "best.pt")["logits"]


@dataclass
class Tables:
    rows: list[dict]
    edges: Path
    nodes: Path

    def train(self, directory, method=None, model=SMALL_GCN, seeds=1):
        task = load_tables(self.edges, self.nodes, shift="none")
        run(task, Settings(method or ERM(), model, epochs=15), seeds=seeds, folder=directory)
        return task


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    rng = random.Random(0)
    rows = [
        {
            "id": f"@user{node}" if node % 2 else f"{node:04}",
            "label": CLASS_NAMES[node % 3],
            "height": round(rng.gauss(node % 3, 2), 3),
            "income": round(rng.gauss(50_000, 9000), 2),
        }
        for node in range(90)
    ]
    pairs = [(node, (node + rng.choice([1, 3, 6, 9])) % 90) for node in [*range(90)] * 2]
    edge_rows = [{"source": rows[src]["id"], "target": rows[dst]["id"]} for src, dst in pairs]
    edges = write_csv(directory / "edges.csv", edge_rows, ("source", "target"))
    return Tables(rows, edges, write_csv(directory / "nodes.csv", rows, COLUMNS))


@pytest.fixture(scope="module")
def trained(tables, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return directory, tables.train(directory, seeds=2)


def test_predict_on_training_tables_reproduces_each_seed_and_their_mean(tables, trained):
    directory, _ = trained
    expected = [read_stored_logits(directory, seed).softmax(dim=1) for seed in (0, 1)]
    assert_close(predict(directory, tables.edges, tables.nodes, seed=1).probabilities, expected[1])
    actual = predict(directory, tables.edges, tables.nodes)
    assert actual.seeds == [0, 1]
    assert_close(actual.probabilities, (expected[0] + expected[1]) / 2)


def test_predict_scores_unseen_nodes_separately(tables, trained):
    directory, task = trained
    scores = predict(directory, tables.edges, tables.nodes, seed=0).scores
    expected = json.loads((directory / "seed-0/result.json").read_text())["scores"]
    assert scores["all"]["node_count"] == 90
    assert scores["unseen"]["node_count"] == task.data.test_mask.sum()
    assert scores["unseen"]["accuracy"] == expected["test"]


def test_predict_ignores_order_of_rows_and_columns_and_needs_no_labels(tables, trained, tmp_path):
    directory, _ = trained
    rows = [row | {"comment": "new"} for row in reversed(tables.rows)]
    nodes = write_csv(tmp_path / "nodes.csv", rows, ("income", "comment", "height", "id"))
    expected = predict(directory, tables.edges, tables.nodes)
    actual = predict(directory, tables.edges, nodes)
    assert actual.node_ids == expected.node_ids[::-1]
    assert_close(actual.probabilities, expected.probabilities.flip(0))
    assert actual.scores == {}


def test_predict_scales_with_training_statistics_and_counts_new_class_as_error(
    tables, trained, tmp_path
):
    directory, _ = trained
    new_rows = [{"id": f"n{node}", "label": "red", "height": 99, "income": 1} for node in range(30)]
    nodes = write_csv(tmp_path / "nodes.csv", tables.rows + new_rows, COLUMNS)
    expected = predict(directory, tables.edges, tables.nodes)
    actual = predict(directory, tables.edges, nodes)
    assert_close(actual.probabilities[:90], expected.probabilities)
    accuracy = expected.scores["all"]["accuracy"] * 90 / 120
    assert actual.scores["all"]["accuracy"] == pytest.approx(accuracy)


def test_predict_missing_column_raises(tables, trained, tmp_path):
    nodes = write_csv(tmp_path / "nodes.csv", tables.rows, ("id", "label", "height"))
    with pytest.raises(InputError, match="income"):
        predict(trained[0], tables.edges, nodes, output_path=tmp_path / "out.csv")
    assert list(tmp_path.iterdir()) == [nodes]


def test_output_keeps_user_text_and_replaces_earlier_output(tables, trained, tmp_path):
    path = tmp_path / "out.csv"
    predict(trained[0], tables.edges, tables.nodes, output_path=path, seed=0)
    columns = predict(trained[0], tables.edges, tables.nodes, output_path=path).to_columns()

    header, *rows = csv.reader(path.read_text().splitlines())
    assert header == ["id", "prediction", "confidence"]
    assert [row[0] for row in rows[:2]] == ["0000", "'@user1"]
    assert {row[1] for row in rows} == {"'=HYPERLINK(1)", "007", "blue"}
    assert [float(row[2]) for row in rows] == columns["confidence"]
    table = read_table(path)
    assert table.get_text("id").to_list() == [row["id"] for row in tables.rows]
    assert table.get_text("prediction").to_list() == columns["prediction"]


def test_output_never_replaces_another_file(tables, trained, tmp_path):
    directory, _ = trained
    link = tmp_path / "link.csv"
    link.symlink_to(tables.edges)
    for path, message in [
        (tables.nodes, "is an input"),
        (link, "is an input"),
        (directory / "seed-0/nodes.csv", "not a table of predictions"),
        (directory / "run.json", "not a table of predictions"),
    ]:
        content = path.read_bytes()
        with pytest.raises(FileExistsError, match=message):
            predict(directory, tables.edges, tables.nodes, output_path=path)
        assert path.read_bytes() == content
    with pytest.raises(InputError, match=r"suffix \.csv"):
        predict(directory, tables.edges, tables.nodes, output_path=tmp_path / "out.parquet")


def test_load_model_takes_snapshot_in_units_of_tables(tables, trained, tmp_path):
    directory, _ = trained
    nodes = write_csv(tmp_path / "nodes.csv", tables.rows, COLUMNS[::-1])
    data = read_snapshot(tables.edges, nodes, load_schema(directory)).data
    model = load_model(directory, seed=1)
    load_model(directory, seed=0, module=model)  # must not standardize twice
    expected = read_stored_logits(directory)
    assert_close(model(data.x, data.edge_index), expected)
    assert_close(model(x=data.x, graph=data.edge_index), expected)
    assert_close(predict_by_layers(model, data.x, Graph(data), size=20), expected)


def test_predict_with_custom_module(tables, tmp_path):
    tables.train(tmp_path, model=lambda: GraphSAGE(-1, 8, 2, 3))
    actual = predict(tmp_path, tables.edges, tables.nodes, module=GraphSAGE(2, 8, 2, 3))
    assert_close(actual.probabilities, read_stored_logits(tmp_path).softmax(dim=1))
    with pytest.raises(InputError, match="module="):
        predict(tmp_path, tables.edges, tables.nodes)


def test_predict_propagates_only_training_labels(tables, tmp_path):
    directory = tmp_path / "run"
    tables.train(directory, Propagation(hops=2))
    rows = [row | {"label": "blue"} for row in reversed(tables.rows)]
    actual = predict(directory, tables.edges, write_csv(tmp_path / "nodes.csv", rows, COLUMNS))
    assert_close(actual.probabilities.flip(0), read_stored_logits(directory).softmax(dim=1))


@dataclass
class Sharpening(ERM):
    def postprocess_logits(self, logits, full_batch):
        return 3 * logits


def test_predict_requires_custom_postprocessing_method(tables, tmp_path):
    tables.train(tmp_path, Sharpening())
    with pytest.raises(InputError, match=r"'sharpening'.*method="):
        predict(tmp_path, tables.edges, tables.nodes)
    actual = predict(tmp_path, tables.edges, tables.nodes, method=Sharpening())
    assert_close(actual.probabilities, read_stored_logits(tmp_path).softmax(dim=1))


def test_predict_on_data(task, tmp_path):
    run(task, Settings(Propagation(), SMALL_GCN, epochs=2), folder=tmp_path)
    data = task.data

    actual = predict(tmp_path, data=data)

    assert_close(actual.probabilities, read_stored_logits(tmp_path).softmax(dim=1))
    assert actual.class_names == task.class_names
    assert actual.scores["unseen"]["node_count"] == (data.test_mask | data.id_test_mask).sum()
    assert predict(tmp_path, data=Data(data.x, data.edge_index)).scores == {}
    with pytest.raises(InputError, match="has 3 features, but the run was trained on 4"):
        predict(tmp_path, data=Data(data.x[:, :3], data.edge_index))
    with pytest.raises(InputError, match="trained without edge weights"):
        predict(tmp_path, data=Data(data.x, data.edge_index, edge_weight=torch.ones(3962)))
    with pytest.raises(InputError, match="not trained on tables"):
        predict(tmp_path, "edges.csv", "nodes.csv")


def test_run_on_changed_features_stores_no_schema(tables, tmp_path):
    task = load_tables(tables.edges, tables.nodes, shift="none")
    task.data.x[:, 1].log_()
    run(task, Settings(ERM(), SMALL_GCN, epochs=1), folder=tmp_path)
    with pytest.raises(InputError, match="changed after load_tables"):
        predict(tmp_path, tables.edges, tables.nodes)
    expected = read_stored_logits(tmp_path).softmax(dim=1)
    assert_close(predict(tmp_path, data=task.data).probabilities, expected)


def test_run_trains_on_standardized_features(trained):
    _, task = trained
    batch = make_full_batch(task, torch.device("cpu"), allow_sparse=False)
    std, mean = torch.std_mean(batch.x[batch.mask], dim=0)
    assert_close(mean, torch.zeros(2), atol=1e-4, rtol=0)
    assert_close(std, torch.ones(2), atol=0.02, rtol=0)


def test_predict_reads_edge_weights(tables, tmp_path):
    rows = list(csv.DictReader(tables.edges.read_text().splitlines()))
    rows = [row | {"weight": 1 + index % 7} for index, row in enumerate(rows)]
    edges = write_csv(tmp_path / "edges.csv", rows, ("weight", "target", "source"))
    directory = tmp_path / "run"
    task = Tables(tables.rows, edges, tables.nodes).train(directory, model=SMALL_GAT)
    assert task.data.edge_weight.max() >= 7
    expected = read_stored_logits(directory).softmax(dim=1)
    assert_close(predict(directory, edges, tables.nodes).probabilities, expected)
    with pytest.raises(InputError, match="weight"):
        predict(directory, tables.edges, tables.nodes)


def test_predict_invalid_run_raises(tables, trained, tmp_path):
    directory, task = trained
    for path, options, message in [
        (directory, {"seed": 5}, r"not finished seed 5.*\[0, 1\]"),
        (tmp_path, {}, "not a run directory"),
        (FIXTURES / "node_tar_interrupted", {}, "no finished seed"),
        (FIXTURES / "recommender_stable_finished", {}, "load_recommendations"),
    ]:
        with pytest.raises(InputError, match=message):
            predict(path, tables.edges, tables.nodes, **options)
    with pytest.raises(InputError, match="trained on tables"):
        predict(directory, data=task.data)
    with pytest.raises(TypeError, match="both edges and nodes"):
        predict(directory, tables.edges)


def test_deleted_schema_raises_until_run_is_repeated(tables, tmp_path):
    task = tables.train(tmp_path)
    (tmp_path / "schema.json").unlink()
    with pytest.raises(InputError, match=r"has no schema\.json"):
        load_model(tmp_path)
    tables.train(tmp_path)
    logits = load_model(tmp_path)(task.data.x, task.data.edge_index)
    assert_close(logits, read_stored_logits(tmp_path))


def test_format_1_run_predicts_after_its_training_is_repeated(tmp_path):
    directory = shutil.copytree(FIXTURES / "node_tar_finished", tmp_path / "run")
    edges = FIXTURES / "edges.csv"
    rows = list(csv.DictReader((FIXTURES / "nodes.csv").read_text().splitlines()))
    # Format 1 ignored text columns, which are now categorical features.
    rows = [row | {"color": ("red", "green")[index // 7 % 2]} for index, row in enumerate(rows)]
    training_nodes = write_csv(tmp_path / "training" / "nodes.csv", rows, list(rows[0]))
    nodes = write_csv(tmp_path / "nodes.csv", rows, ("width", "height", "year", "label", "id"))
    settings = Settings(TAR(), Backbone(hidden=4, layers=2), epochs=4)
    with pytest.raises(FileExistsError, match="holds another run"):
        run(load_tables(edges, nodes, domain_column="year"), settings, folder=directory)
    with pytest.raises(InputError, match=r"repeat .*tar-ext train"):
        predict(directory, edges, nodes)

    task = load_tables(edges, training_nodes, domain_column="year")
    assert task.data.num_features == 4
    with pytest.warns(UserWarning, match="earlier version"):
        run(task, settings, folder=directory)

    expected = read_stored_logits(FIXTURES / "node_tar_finished").softmax(dim=1)
    assert_close(predict(directory, edges, nodes).probabilities, expected)


def test_predict_without_checkpoint_names_remedy(tables, tmp_path):
    tables.train(tmp_path)
    (tmp_path / "seed-0/best.pt").unlink()
    with pytest.raises(FileNotFoundError, match="repeat the run's training command"):
        predict(tmp_path, tables.edges, tables.nodes)
