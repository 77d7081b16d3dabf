"""The suites of `tar-ext bench`. No test asserts on a duration."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from benchmarks.kernels import attention, scale, spmm, tables
from benchmarks.kernels.measure import Case, Implementation, Measurement, measure_case
from benchmarks.kernels.recommender_baselines import PygStableRecommender
from benchmarks.kernels.report import run_suite, save_chart
from benchmarks.kernels.workloads import Workload, load_workload
from tar_ext.errors import InputError
from tar_ext.methods import StableLearning
from tar_ext.models import StableRecommender
from tar_ext.testing import generate_grid_graph, generate_interactions, generate_star_graph

RESULTS_DIRECTORY = Path(__file__).parents[2] / "benchmarks" / "results"
CPU = torch.device("cpu")


@pytest.fixture
def run_workload(monkeypatch):
    """Returns the rows of one workload, from a single round without compiled baselines."""
    monkeypatch.setattr("benchmarks.kernels.measure.MAX_ROUNDS", 1)

    def run(suite_name, workload_name):
        return run_suite(suite_name, [workload_name], CPU, 0, False, print)["rows"]

    return run


def read_stored_report(suite_name):
    return json.loads((RESULTS_DIRECTORY / f"{suite_name}.json").read_text())


def get_row_labels(rows):
    """Omits the implementations that need torch.compile or torch-scatter."""
    return [
        (row["case"], row["implementation"], row["category"])
        for row in rows
        if "compile" not in row["implementation"] and row["implementation"] != "torch-scatter"
    ]


@pytest.mark.parametrize(
    ("suite_name", "workload_name"),
    [
        ("flow", "700-nodes"),
        ("step", "700-nodes"),
        ("attention", "citeseer"),
        ("recommender", "small"),
        ("scale", "arxiv-x1"),
    ],
)
def test_suite_rows_match_stored_report(run_workload, monkeypatch, suite_name, workload_name):
    grid = Workload("citeseer", *generate_grid_graph(8))
    monkeypatch.setattr(attention, "_load_citeseer", lambda: grid)
    monkeypatch.setitem(scale.GENERATORS, "arxiv-x1", partial(generate_grid_graph, 8))
    stored_rows = read_stored_report(suite_name)["rows"]
    expected = [row for row in stored_rows if row["workload"] == workload_name]
    assert get_row_labels(run_workload(suite_name, workload_name)) == get_row_labels(expected)
    assert all(row.keys() == Measurement.__required_keys__ for row in stored_rows)


@pytest.mark.parametrize(
    ("suite_name", "num_cases"),
    [("spmm", len(spmm.WIDTHS) + 1), ("convert", 2), ("diffusion", 4), ("step", 1)],
)
def test_arxiv_cases_agree_with_baselines(run_workload, monkeypatch, suite_name, num_cases):
    """`measure_case` raises if an implementation's result differs."""
    grid = Workload("arxiv", *generate_grid_graph(8))
    monkeypatch.setattr(f"benchmarks.kernels.{suite_name}.load_workload", lambda name: grid)
    rows = run_workload(suite_name, "arxiv")
    assert len({row["case"] for row in rows if row["category"] == "tar_ext"}) == num_cases
    assert all(row["speedup"] is not None for row in rows)


def test_run_suite_selects_cases_by_name(monkeypatch):
    monkeypatch.setattr(spmm, "load_workload", lambda name: Workload(name, *generate_grid_graph(3)))
    run = partial(run_suite, "spmm", [], CPU, 0, False, print)
    cases = {row["case"] for row in run(case_filters=["width 7", "bfloat16"])["rows"]}
    assert cases == {"width 7", "bfloat16, width 256"}
    with pytest.raises(InputError, match=r"no case whose name contains one of \['width 9'\]"):
        run(case_filters=["width 9"])


def test_print_tables_formats_stored_report(tmp_path, capsys):
    rows = [
        {"implementation": "fused", "category": "tar_ext", "median_ms": 1234.0, "speedup": 2.0},
        {"implementation": "slow", "category": "baseline", "median_ms": 4936.0, "speedup": 0.5},
        {"implementation": "fast", "category": "baseline", "median_ms": 2468.0, "speedup": 1.0},
    ]
    rows = [row | {"workload": "grid", "case": "layer", "peak_mb": 7.2} for row in rows]
    report = {"suite": "spmm", "device": "cpu", "date": "2027-01-01", "rows": rows}
    (tmp_path / "spmm.json").write_text(json.dumps(report))
    (tmp_path / "published.json").write_text("{}")
    tables.print_tables(tmp_path)
    assert capsys.readouterr().out.splitlines()[2:5] == [
        "| Graph | Case | fused | Fastest baseline |",
        "|---|---|---|---|",
        "| grid | layer | 1,230 ms, 7 MB (2\N{MULTIPLICATION SIGN}) | 2,470 ms, 7 MB (fast) |",
    ]


def test_scale_suite_restores_thread_count(run_workload, monkeypatch, set_num_threads):
    monkeypatch.setitem(scale.GENERATORS, "star", partial(generate_star_graph, 50))
    set_num_threads(2)
    rows = run_workload("scale", "star")
    assert [row["implementation"] for row in rows[1:]] == ["1 thread(s)", "2 thread(s)"]
    assert torch.get_num_threads() == 2


def test_run_suite_unknown_workload_raises(run_workload):
    with pytest.raises(InputError, match="no workload 'cora'; choose from small, paper-sized"):
        run_workload("recommender", "cora")


def test_load_workload_reads_real_arxiv():
    workload = load_workload("arxiv")
    if workload.name == "arxiv-sized":
        pytest.skip("TAR_EXT_DATA lacks ogbn-arxiv")
    assert workload.num_nodes == 169_343
    assert workload.edge_index.shape == (2, 1_166_243)
    assert torch.bincount(workload.edge_index[1]).max() == 13_155  # The most cited paper.


def test_load_workload_generates_substitute_for_missing_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TAR_EXT_DATA", str(tmp_path))
    workload = load_workload("arxiv")
    assert workload.name == "arxiv-sized"
    assert workload.edge_index.shape == (2, 1_166_243)


def create_constant(name, category, value):
    return Implementation(name, category, partial(torch.tensor, value))


@pytest.mark.parametrize("value", [1.001, torch.nan])
def test_measure_case_with_different_baseline_result_raises(value):
    implementations = [
        create_constant("a", "tar_ext", 1.0),
        create_constant("b", "baseline", value),
    ]
    with pytest.raises(RuntimeError, match="'b' differs from 'a'"):
        measure_case(Case("workload", "case", implementations), CPU, seconds=0)


def test_measure_case_speedup_is_relative_to_fastest_baseline(monkeypatch):
    implementations = [
        create_constant("fused", "tar_ext", 2.0),
        create_constant("slow", "baseline", 12.0),
        create_constant("fast", "baseline", 6.0),
        create_constant("undamped", "informational", 1.0),
    ]
    monkeypatch.setattr("benchmarks.kernels.measure._time_call", lambda run, device: float(run()))
    rows = measure_case(Case("workload", "case", implementations, tolerance=None), CPU, seconds=0)
    assert [row["speedup"] for row in rows] == [3, 0.5, 1, 6]


def test_save_chart_writes_png(tmp_path):
    save_chart(read_stored_report("step"), tmp_path / "step.png")
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")


def test_stable_recommender_baseline_computes_same_losses():
    torch.manual_seed(0)
    interactions = generate_interactions(12, 17, 60)
    triples = torch.stack([interactions[0, :20], interactions[1, :20], interactions[1, 20:40]])
    environments = torch.rand(3, 20) < 0.5
    model = StableRecommender(interactions, 12, 17, hidden=6, num_envs=4).eval()
    baseline = PygStableRecommender(interactions, 12, 17, hidden_channels=6, num_layers=3).eval()
    attention_state = {"observed_att": model.importance.att[0], "env_att": model.importance.env_att}
    baseline.load_state_dict(model.state_dict() | attention_state, strict=False)
    expected = StableLearning(model).updates(
        lambda env: model(triples, env), torch.ones(20, dtype=torch.bool), environments
    )
    assert_close(list(baseline.compute_losses(triples, environments)), list(expected))
