import json
from pathlib import Path

import pytest

from tar_ext.experiments.migrations import migrate_content
from tar_ext.experiments.results import RunResult
from tar_ext.experiments.task_types import TASK_TYPES

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"


def read_result(name):
    text = (FIXTURES / f"{name}_finished" / "results.json").read_text()
    return RunResult.from_json(migrate_content(json.loads(text))), text


@pytest.mark.parametrize(
    ("name", "task_type"),
    [("node_tar", "node_classification"), ("recommender_stable", "recommendation")],
)
def test_run_result_round_trips_released_file(name, task_type):
    result, text = read_result(name)
    assert result.config.task_type == task_type
    assert migrate_content(json.loads(text)).items() <= result.to_json().items()


@pytest.mark.parametrize(
    ("name", "expected_rows"),
    [
        ("node_tar", ["validation, shifted | 66.7", "test environment '2009' | 44.4"]),
        ("recommender_stable", ["users | Recall@3 (%) | NDCG@3 (%)", "test | 25.0 | 18.8"]),
    ],
)
def test_format_report_lists_scores(name, expected_rows):
    result, _ = read_result(name)
    report = TASK_TYPES[result.config.task_type].format_report(result)
    rows = {" ".join(line.strip("|").split()) for line in report.splitlines()}
    assert rows >= set(expected_rows)
