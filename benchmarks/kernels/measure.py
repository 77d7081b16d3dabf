"""Measures the time and the peak memory of the implementations of one case."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypedDict

import torch
from torch import Tensor, nn

from tar_ext.testing import measure_peak_bytes

# Speedups are relative to the fastest "baseline". An "informational" implementation computes a
# different result, and is only displayed.
Category = Literal["tar_ext", "baseline", "informational"]

MIN_ROUNDS = 3
MAX_ROUNDS = 7
# After MIN_ROUNDS, no round starts once a case has run for this long.
TIMEOUT_SECONDS = 45


@dataclass(frozen=True)
class Implementation:
    name: str
    category: Category
    run: Callable[[], Tensor]


@dataclass(frozen=True)
class Case:
    """Implementations of one computation.

    Attributes:
        tolerance: the maximum relative L1 distance of each result from the first implementation's.
            None disables the comparison, for results that are random.
    """

    workload: str
    name: str
    implementations: list[Implementation]
    tolerance: float | None = 1e-4


class Measurement(TypedDict):
    """One row of a report. `speedup` is None if the case has no baseline."""

    workload: str
    case: str
    implementation: str
    category: Category
    median_ms: float
    p20_ms: float
    p80_ms: float
    peak_mb: float
    speedup: float | None


def measure_case(case: Case, device: torch.device, seconds: float) -> list[Measurement]:
    """Measures each implementation for about `seconds`, and at least once per round.

    Raises:
        RuntimeError: if a result differs from the first by more than `case.tolerance`.
    """
    _warm_up_and_compare(case, device)
    samples = _sample_times(case.implementations, device, seconds)
    rows = []
    for implementation, times in zip(case.implementations, samples, strict=True):
        times_ms = torch.tensor(times, dtype=torch.float64) * 1e3
        p20, median, p80 = times_ms.quantile(times_ms.new_tensor([0.2, 0.5, 0.8])).tolist()
        rows.append(
            Measurement(
                workload=case.workload,
                case=case.name,
                implementation=implementation.name,
                category=implementation.category,
                median_ms=median,
                p20_ms=p20,
                p80_ms=p80,
                peak_mb=measure_peak_bytes(implementation.run, device) / 1e6,
                speedup=None,
            )
        )
    baseline_times = [row["median_ms"] for row in rows if row["category"] == "baseline"]
    if baseline_times:
        for row in rows:
            row["speedup"] = min(baseline_times) / row["median_ms"]
    return rows


def capture_cuda_graph(implementation: Implementation) -> Implementation:
    """Returns an implementation that replays `implementation`, which must be warmed up."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = implementation.run()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replace(implementation, run=replay)


def create_training_run(
    model: nn.Module, compute_losses: Callable[[], Iterable[Tensor]], lr: float
) -> Callable[[], Tensor]:
    """Returns a function that takes one Adam step on each loss, and returns the last loss."""
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)

    def run() -> Tensor:
        for loss in compute_losses():
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.detach()

    return run


def _warm_up_and_compare(case: Case, device: torch.device) -> None:
    # torch.compile records a CUDA graph only after its first calls.
    num_calls = 3 if device.type == "cuda" else 1
    expected = None
    for implementation in case.implementations:
        for _ in range(num_calls):
            actual = implementation.run()
        if expected is None:
            expected = actual.clone()
        if case.tolerance is None or implementation.category == "informational":
            continue
        error = float((actual - expected).abs().sum() / expected.abs().sum())
        if not error <= case.tolerance:  # Also true for NaN.
            raise RuntimeError(
                f"{case.workload}, {case.name}: {implementation.name!r} differs from "
                f"{case.implementations[0].name!r} by {error:.2g}; tolerance is {case.tolerance}"
            )


def _sample_times(
    implementations: list[Implementation], device: torch.device, seconds: float
) -> list[list[float]]:
    """Interleaves the implementations, so that varying machine load affects them equally."""
    samples: list[list[float]] = [[] for _ in implementations]
    start = time.perf_counter()
    for round_index in range(MAX_ROUNDS):
        if round_index >= MIN_ROUNDS and time.perf_counter() - start > TIMEOUT_SECONDS:
            break
        for implementation, times in zip(implementations, samples, strict=True):
            deadline = time.perf_counter() + seconds / MAX_ROUNDS
            times.append(_time_call(implementation.run, device))
            while time.perf_counter() < deadline:
                times.append(_time_call(implementation.run, device))
    return samples


def _time_call(run: Callable[[], Tensor], device: torch.device) -> float:
    """Returns seconds per call. On a GPU, 10 calls share a synchronization, as in training."""
    num_calls = 10 if device.type == "cuda" else 1
    start = time.perf_counter()
    for _ in range(num_calls):
        run()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / num_calls
