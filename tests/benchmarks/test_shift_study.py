"""The study of diffusion: its protocol, and the tables that the manual shows."""

from pathlib import Path

import shift_study
from shift_study import SETTINGS, Study, read_records
from shift_study_report import format_tables


def test_manual_shows_tables_of_stored_results():
    manual = (Path(__file__).parents[2] / "docs" / "diffusion.md").read_text()
    for table in format_tables():
        assert table in manual


def test_study_selects_on_validation_and_reuses_stored_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(shift_study, "RESULTS_PATH", tmp_path / "results.jsonl")
    monkeypatch.setattr(shift_study, "MAX_EPOCHS", 20)
    monkeypatch.setattr(shift_study, "SEEDS", range(1))
    grid = [{"lr": 0.0, "weight_decay": 0.0}, {"lr": 0.03, "weight_decay": 0.0}]
    monkeypatch.setattr(shift_study, "OPTIMIZER_GRID", grid)
    study = Study(SETTINGS["minority-region/0.0"], "cpu")

    study.run_stage("diffusion")
    records = list(read_records())
    study.run_stage("diffusion")

    assert list(read_records()) == records
    *trials, final_run = records
    assert not any("test" in trial or trial["seed"] == final_run["seed"] for trial in trials)
    assert final_run["options"] == grid[1]
