"""`diagnose`, and the reports that `train` and `compare` print."""

import json
import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
TABLES = f"--edges {FIXTURES / 'edges.csv'} --nodes {FIXTURES / 'nodes.csv'} --domain-column year"


def test_diagnose_writes_files_only_on_request(run_cli, tmp_path):
    output = run_cli("diagnose --dataset cbas --shift covariate")
    assert "'magenta'" in output
    assert "Recommended method:" in output
    assert list(tmp_path.iterdir()) == []

    report = json.loads(run_cli("diagnose --dataset cbas --shift covariate --plot --json"))
    assert report["splits"]["test"]["domains"] == {"black": 70}
    assert report["shifts"]["features"]["size"] == "large"
    assert (tmp_path / "runs/diagnose-cbas-covariate/diagnosis.png").exists()


def test_diagnose_rejects_interactions(run_cli):
    error = run_cli(f"diagnose --interactions {FIXTURES / 'interactions.csv'}", expect_failure=True)
    assert "requires node classification" in error


def test_train_reports_splits_and_evaluation_of_format_1_run(run_cli, tmp_path):
    shutil.copytree(FIXTURES / "node_tar_finished", tmp_path / "run")
    arguments = f"train {TABLES} --method tar --hidden 4 --layers 2 --epochs 4 --out run"
    with pytest.warns(UserWarning, match="earlier version"):
        report = json.loads(run_cli(f"{arguments} --json --plot"))
        output = run_cli(arguments)

    evaluation = report["evaluation"]
    expected = report["summary"]["scores"]["test"]["mean"]
    assert evaluation["scores"]["accuracy"]["value"] == pytest.approx(expected)
    assert evaluation["nodes"] == report["splits"]["test"]["nodes"]
    assert (tmp_path / "run/evaluation.png").exists()
    assert output.startswith("| split")
    assert "majority baseline" in output


def test_compare_evaluates_requested_seeds_of_each_method(run_cli):
    arguments = "compare --dataset cbas --method tar --hidden 8 --epochs 2 --trials 1"
    assert "always 'base'" in run_cli(f"{arguments} --seeds 2")

    methods = json.loads(run_cli(f"{arguments} --seeds 1 --json"))["methods"]

    assert list(methods) == ["erm", "tar"]
    for result in methods.values():
        assert result["evaluation"]["seeds"] == 1
        expected = result["summary"]["scores"]["test"]["mean"]
        assert result["evaluation"]["scores"]["accuracy"]["value"] == pytest.approx(expected)
