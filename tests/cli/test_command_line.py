"""The subcommands `demo`, `doctor` and `bench`."""

import json
import sys

import pytest


def test_demo_shows_diffusion_recovering_minority_region(run_cli, monkeypatch, tmp_path):
    monkeypatch.setattr(sys.modules["tar_ext.cli.demo"], "NUM_SEEDS", 1)
    scores = json.loads(run_cli(f"demo --json --out {tmp_path / 'demo.png'}"))
    assert list(scores) == ["erm", "tar-paper", "diffusion"]
    assert all(method_scores["test"]["mean"] > 0.8 for method_scores in scores.values())
    assert scores["diffusion"]["minority"]["mean"] > scores["erm"]["minority"]["mean"] + 0.15
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_doctor_reports_built_kernels(run_cli):
    assert json.loads(run_cli("doctor --build --json"))["kernels"]["cpu"]["status"] == "ready"
    assert "ready" in run_cli("doctor")


@pytest.mark.parametrize(
    ("flags", "exit_code", "status"), [([], 0, "not built"), (["--build"], 1, "failed")]
)
def test_doctor_without_compiler_fails_only_with_build(
    run_python, tmp_path, flags, exit_code, status
):
    environment = {"TAR_EXT_CACHE": tmp_path, "CXX": "/missing/c++"}
    process = run_python("-m", "tar_ext", "doctor", "--json", *flags, check=False, **environment)
    assert process.returncode == exit_code
    assert json.loads(process.stdout)["kernels"]["cpu"]["status"] == status


@pytest.mark.parametrize(
    ("suite", "workload"),
    [
        ("flow", "700-nodes"),
        ("step", "700-nodes"),
        ("attention", "citeseer"),
        ("recommender", "small"),
    ],
)
def test_bench_writes_report_and_chart(run_cli, tmp_path, suite, workload):
    arguments = f"bench {suite} --workload {workload} --seconds 0 --no-compiled --out output --json"
    report = json.loads(run_cli(arguments))
    assert json.loads((tmp_path / f"output/{suite}.json").read_text()) == report
    assert (tmp_path / f"output/{suite}.png").read_bytes().startswith(b"\x89PNG")
    assert {"tar_ext", "baseline"} <= {row["category"] for row in report["rows"]}
    for row in report["rows"]:
        assert 0 < row["p20_ms"] <= row["median_ms"] <= row["p80_ms"]
        assert row["peak_mb"] > 0
