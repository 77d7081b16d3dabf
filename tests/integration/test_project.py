"""The built wheel, the uninstalled checkout and the GPU check script, each in a subprocess."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BENCH_COMMAND = ("-m", "tar_ext", "bench", "--seconds=0", "--no-compiled", "--device=cpu")


@pytest.mark.requires_pyg_layers
def test_wheel_built_from_sdist_runs_outside_checkout(run_python, cpu_library, tmp_path):
    ignore = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "runs")
    source_directory = shutil.copytree(ROOT, tmp_path / "source", ignore=ignore)
    run_python("-m", "build", "--outdir", tmp_path, source_directory)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    site_directory = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site_directory)

    options = {"PYTHONPATH": site_directory, "cwd": tmp_path, "TAR_EXT_DATA": tmp_path}
    script = "from tar_ext.native.build_config import SOURCE_ROOT; print(SOURCE_ROOT)"
    source_root = run_python("-c", script, **options).stdout.strip()
    assert source_root == str(site_directory / "tar_ext/csrc")
    for path in ROOT.glob("benchmarks/results/shift_*.json*"):  # the evidence of `diagnose`
        installed_path = site_directory / "tar_ext" / path.relative_to(ROOT)
        assert installed_path.read_bytes() == path.read_bytes()

    process = run_python(*BENCH_COMMAND, "--workload=twitch", "--json", **options)
    assert json.loads(process.stdout)["rows"][0]["workload"] == "twitch-sized"
    assert "compiling" not in process.stderr  # Identical sources have the same cache key.


@pytest.mark.requires_pyg_layers
def test_bench_runs_from_checkout_despite_other_benchmarks_package(run_python, tmp_path):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/__init__.py").touch()
    process = run_python(*BENCH_COMMAND, "--workload=700-nodes", "--out=report", cwd=tmp_path)
    rows = json.loads((tmp_path / "report/flow.json").read_text())["rows"]
    _, _, *table_rows = process.stdout.splitlines()
    printed_names = [line.split("|")[3].strip() for line in table_rows]
    assert printed_names == [row["implementation"] for row in rows]
    assert printed_names[0] == "prepared Graph"


@pytest.mark.requires_pyg_layers
@pytest.mark.skipif(sys.platform == "win32", reason="uses process groups")
def test_gpu_check_runs_on_cpu_and_continues_after_failed_step(run_python, tmp_path):
    command = (ROOT / "scripts/gpu_check.py", "--device=cpu", "--out", tmp_path)

    def read_step_results():
        summary = json.loads((tmp_path / "summary.json").read_text())
        return {name: step["result"] for name, step in summary.items()}

    run_python(*command, PYTHONPATH=None, PYTEST_ADDOPTS=None)
    assert read_step_results() == {"build": "passed", "tests": "passed", "flow": "passed"}
    assert (tmp_path / "flow/flow.png").exists()

    assert run_python(*command, check=False, PYTEST_ADDOPTS="--no-such-option").returncode == 1
    assert read_step_results() == {"build": "passed", "tests": "failed", "flow": "passed"}
