"""benchmarks/accuracy.py, its stored results, and their copies in docs/results.md."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import accuracy
import cells
from minority_region import ShuffledTAR
from tables import TABLES, Row, Table
from tar_ext.experiments import Settings, run
from tar_ext.methods import ERM, TAR
from tar_ext.models import Backbone

RESULTS_PAGE = Path(__file__).parents[2] / "docs" / "results.md"
STORED_TABLES = sorted(
    path.stem for path in cells.RESULTS_DIRECTORY.glob("*.jsonl") if path.stem in TABLES
)


def parse_tables(markdown):
    """Returns each Markdown table as rows of stripped cells, without the separator row."""
    tables = []
    for block in re.findall(r"(?m)(?:^\|.*\n?)+", markdown):
        header, _, *rows = block.splitlines()
        tables.append([[cell.strip() for cell in row.split("|")[1:-1]] for row in (header, *rows)])
    return tables


def get_documented_tables():
    return [table for table in parse_tables(RESULTS_PAGE.read_text()) if "s per seed" in table[0]]


def get_labels(table):
    return table[0], [row[0] for row in table]


@pytest.mark.parametrize("table_name", STORED_TABLES)
def test_documented_table_matches_stored_results(table_name):
    for expected in parse_tables("\n\n".join(accuracy.format_tables(table_name))):
        documented = [
            table for table in get_documented_tables() if get_labels(table) == get_labels(expected)
        ]
        assert documented == [expected]


def test_every_documented_table_has_stored_results():
    assert len(get_documented_tables()) == sum(
        len(TABLES[name].score_names) for name in STORED_TABLES
    )


@pytest.mark.parametrize("table_name", STORED_TABLES)
def test_stored_cells_match_table_definition(table_name):
    table = TABLES[table_name]
    stored_cells = cells.read_cells(table_name)
    assert stored_cells.keys() == {(row, column) for row in table.rows for column in table.columns}
    for (row, _), cell in stored_cells.items():
        assert cell["settings"]["method"]["name"] == table.rows[row].method.name
        assert [seed["seed"] for seed in cell["seeds"]] == list(range(table.num_seeds))


@pytest.mark.parametrize(
    "table_name", [name for name in STORED_TABLES if "cbas concept" in TABLES[name].columns]
)
def test_stored_cbas_cells_are_up_to_date(table_name):
    """CBAS is generated, so its hashes do not depend on files."""
    for row in TABLES[table_name].rows:
        cell = cells.read_cells(table_name)[row, "cbas concept"]
        config = cells.get_cell_config(table_name, row, "cbas concept")
        assert cell["config_hash"] == config.compute_hash(), row


def test_train_outdated_cells_trains_only_changed_rows(tmp_path, monkeypatch, set_num_threads):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cells, "RESULTS_DIRECTORY", tmp_path)
    rows = {"erm": Row(ERM(), {"epochs": 1}), "tar": Row(TAR(), {"epochs": 1})}
    monkeypatch.setitem(TABLES, "tiny", Table(num_seeds=1, columns=["cbas concept"], rows=rows))
    with ThreadPoolExecutor(1) as executor:
        cells.train_outdated_cells("tiny", executor)
        first_cells = cells.read_cells("tiny")
        shutil.rmtree("runs")  # A retrained cell would now record a different duration.
        rows["tar"] = Row(TAR(), {"epochs": 2})
        cells.train_outdated_cells("tiny", executor)
    second_cells = cells.read_cells("tiny")
    assert second_cells["erm", "cbas concept"] == first_cells["erm", "cbas concept"]
    assert second_cells["tar", "cbas concept"]["seeds"][0]["epochs"] == 2


def test_row_uses_optimizer_values_that_its_optimizer_row_selected(
    tmp_path, monkeypatch, set_num_threads
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cells, "RESULTS_DIRECTORY", tmp_path)
    rows = {
        "tar": Row(TAR(), {"epochs": 1, "hidden": 4}, num_trials=2, optimizer_row="erm"),
        "erm": Row(ERM(), {"epochs": 1, "hidden": 4, "lr": 0.5}),
    }
    monkeypatch.setitem(TABLES, "tiny", Table(num_seeds=1, columns=["cbas concept"], rows=rows))
    assert not accuracy.is_complete("tiny")
    with ThreadPoolExecutor(1) as executor:
        cells.train_outdated_cells("tiny", executor)
    assert accuracy.is_complete("tiny")
    cell = cells.read_cells("tiny")["tar", "cbas concept"]
    assert cell["settings"]["lr"] == 0.5
    assert [trial.keys() & {"lr", "steps"} for trial in cell["trials"]] == [{"steps"}] * 4


def test_save_stability_figure_writes_png(tmp_path, monkeypatch):
    monkeypatch.setattr(accuracy, "RESULTS_DIRECTORY", tmp_path)
    accuracy.save_stability_figure("movielens", "Recall@20")
    assert (tmp_path / "movielens.png").read_bytes().startswith(b"\x89PNG")


def test_minority_region_reverses_spurious_feature():
    data = cells.load_task("region 0.0").data
    signed_x = data.x[:, :2] * (2 * data.y - 1).unsqueeze(1)
    actual = torch.stack([signed_x[data.domain_id == region].mean(dim=0) for region in (0, 1)])
    torch.testing.assert_close(actual, torch.tensor([[0.3, 1.5], [0.3, -1.5]]), atol=0.12, rtol=0)


def test_shuffled_tar_differs_from_tar_only_through_flow():
    def get_first_loss(method_class, steps):
        settings = Settings(
            method_class(feature_swap=0.0, steps=steps), Backbone(hidden=8), epochs=1
        )
        return run(cells.load_task("cbas concept"), settings)["seeds"][0]["history"]["loss"][0]

    assert get_first_loss(ShuffledTAR, steps=0) == get_first_loss(TAR, steps=0)
    assert get_first_loss(ShuffledTAR, steps=10) != get_first_loss(TAR, steps=10)
