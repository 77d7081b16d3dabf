import csv
import json
from pathlib import Path

import pytest

pytest.importorskip("polars")


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_predict_command_writes_table_and_reports_scores(run_cli):
    node_lines = [f"n{node},{'ab'[node % 2]},{node % 2 + node % 7 / 3}" for node in range(60)]
    edge_lines = [f"n{node},n{(node + 2) % 60}" for node in range(60)]
    Path("nodes.csv").write_text("\n".join(["id,label,size", *node_lines]))
    Path("edges.csv").write_text("\n".join(["source,target", *edge_lines]))
    tables = "--edges edges.csv --nodes nodes.csv"
    run_cli(f"train {tables} --shift none --metric roc_auc --hidden 8 --epochs 5 --out run")

    text = run_cli(f"predict run {tables} --out out.csv")
    summary = json.loads(run_cli(f"predict run {tables} --out out.csv --json"))

    expected_rows = read_rows("run/seed-0/nodes.csv")
    for actual, expected in zip(read_rows("out.csv"), expected_rows, strict=True):
        assert (actual["id"], actual["prediction"]) == (expected["id"], expected["prediction"])
        assert float(actual["confidence"]) == pytest.approx(float(expected["confidence"]), abs=1e-5)
    test_score = json.loads(Path("run/seed-0/result.json").read_text())["scores"]["test"]
    assert summary["scores"]["unseen"]["roc_auc"] == pytest.approx(test_score)
    assert text.startswith("wrote 60 predictions of seed 0 to out.csv")
    assert f"{100 * test_score:.1f}" in text.splitlines()[-1]
    message = run_cli(f"predict run {tables} --out out.csv --seed 3", expect_failure=True)
    assert "omit --seed" in message
