"""Builds, tests, sanitizes and benchmarks on a GPU, from a checkout and without a network.

    python scripts/gpu_check.py --out gpu-check

Every step runs even if an earlier one failed. The output directory receives a log for each step,
and summary.json.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOTAL_TIMEOUT_SECONDS = 460
WORKLOADS = ("arxiv", "twitch", "700-nodes")
TAR_EXT_COMMAND = [sys.executable, "-m", "tar_ext"]

# The self-tests launch every kernel variant on a small graph.
SELF_TEST_SCRIPT = """
import torch
from tar_ext import native
from tar_ext.ops.self_test import SELF_TESTS
device = torch.device("cuda")
native.load(device)
for self_test in SELF_TESTS.values():
    self_test(device)
"""


@dataclass(frozen=True)
class Step:
    name: str
    timeout_seconds: int
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def make_test_step(device: str) -> Step:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
    if device == "cpu":
        return Step("tests", 150, [*command, "-k", "worked_example", "tests/ops/flow"])
    command += ["--continue-on-collection-errors", "-m", "gpu"]
    if find_spec("xdist"):
        command += ["-n", "auto", "--maxprocesses=8", "--dist=worksteal"]
    if not find_spec("polars"):  # the trainer's tests import it
        command += ["tests/graph", "tests/ops", "tests/nn", "tests/models", "tests/methods"]
    return Step("tests", 150, command)


def make_sanitizer_step(tool: str) -> Step:
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    command = [sanitizer, "--tool", tool, "--error-exitcode=1", "--kernel-name", "kns=tar_ext"]
    command += [sys.executable, "-c", SELF_TEST_SCRIPT]
    # torch's caching allocator would hide the bounds of each tensor from memcheck.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {}
    return Step(tool, 40, command, environment)


def plan_steps(device: str, output_directory: Path) -> list[Step]:
    """Returns the steps, the most important first."""

    def make_benchmark_step(name: str, workloads: tuple[str, ...], *options: str) -> Step:
        command = [*TAR_EXT_COMMAND, "bench", *options, "--device", device, "--seconds", "0.2"]
        command += ["--out", str(output_directory / name)]
        command += [f"--workload={workload}" for workload in workloads]
        return Step(name, 90, command)

    steps = [Step("build", 120, [*TAR_EXT_COMMAND, "doctor", "--build"]), make_test_step(device)]
    if device == "cpu":
        return [*steps, make_benchmark_step("flow", ("700-nodes",), "--no-compiled")]
    steps.append(make_benchmark_step("flow", WORKLOADS, "--no-compiled"))
    steps += [make_sanitizer_step(tool) for tool in ("memcheck", "racecheck", "synccheck")]
    steps += [make_benchmark_step(f"flow-compiled-{name}", (name,)) for name in WORKLOADS]
    steps.append(make_benchmark_step("attention", ("twitch",), "attention"))
    steps.append(make_benchmark_step("spmm", ("arxiv",), "spmm"))
    steps.append(make_benchmark_step("diffusion", ("arxiv",), "diffusion", "--no-compiled"))
    return steps


def run_step(step: Step, timeout_seconds: float, log_path: Path) -> str:
    """Returns "passed", "failed" or "timed out"."""
    environment = os.environ | {"TAR_EXT_BACKEND": "native"} | step.environment
    with log_path.open("w") as log:
        try:
            process = subprocess.Popen(
                step.command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0
            )
        except OSError as error:
            log.write(f"{error}\n")
            return "failed"
        try:
            return "passed" if process.wait(timeout_seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="output directory")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a short test of this script"
    )
    arguments = parser.parse_args()
    output_directory = arguments.out.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + TOTAL_TIMEOUT_SECONDS
    summary = {}
    for step in plan_steps(arguments.device, output_directory):
        start_time = time.monotonic()
        timeout_seconds = min(step.timeout_seconds, deadline - start_time)
        result = run_step(step, timeout_seconds, output_directory / f"{step.name}.log")
        elapsed_seconds = round(time.monotonic() - start_time)
        summary[step.name] = {"result": result, "seconds": elapsed_seconds}
        (output_directory / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
        print(f"{step.name:<26} {result:<10} {elapsed_seconds} s", flush=True)
    return 0 if all(entry["result"] == "passed" for entry in summary.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
