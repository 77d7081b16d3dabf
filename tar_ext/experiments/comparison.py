"""Tunes several methods over the same optimizer settings, and compares them on paired seeds."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data

from tar_ext.errors import InputError
from tar_ext.experiments.identity import get_run_config
from tar_ext.experiments.ownership import check_model_is_new
from tar_ext.experiments.results import (
    CandidateResult,
    ComparisonResult,
    compute_digest,
    compute_paired_difference,
)
from tar_ext.experiments.run_directory import write_json
from tar_ext.experiments.runs import warn_if_unconverged
from tar_ext.experiments.settings import CUSTOM_MODEL_NAME, CommonSettings
from tar_ext.experiments.task_types import Task, convert_to_task, create_trainer
from tar_ext.experiments.trainer import DivergenceError
from tar_ext.experiments.tuning import DEFAULT_TRIALS, tune_and_run
from tar_ext.io.files import StrPath


def compare(
    task: Task | Data,
    candidates: Sequence[CommonSettings],
    *,
    trials: int = DEFAULT_TRIALS,
    seeds: int = 5,
    fixed: Collection[str] = (),
    device: torch.device | str = "cpu",
    folder: StrPath | None = None,
    seconds: float | None = None,
    notify: Callable[[str], None] = lambda message: None,
) -> dict[str, Any]:
    """Tunes each candidate on the validation split, and compares its test score with the first's.

    Args:
        task: a `NodeTask`, an `InteractionTask`, or a PyG `Data` as `convert_data` describes it.
        candidates: settings that differ in their method or model. The first is the baseline.
        trials: the number of optimizer settings, which are the same for all candidates, and of
            option values per method. The default covers the optimizer's grid. The trials that turn
            off a method's components run even if they exceed it. 1 disables tuning.
        seeds: the number of seeds for each candidate's best configuration.
        fixed: the names of hyperparameters to exclude from tuning.
        device: the device to train on.
        folder: the directory for all runs and for the result. A second call resumes them. By
            default nothing is written.
        seconds: a timeout, checked after each epoch. The result has the finished candidates.
        notify: receives progress messages.

    Returns:
        The content of `comparison-DIGEST.json`. `["methods"][name]` has the keys of `run`'s result,
        `trials`, and for all but the baseline `difference`: the `mean` paired difference of the
        test score, and the `margin` of its 95 % confidence interval. `refused` maps the candidates
        that could not be trained to the error message, and `unfinished` lists those that timed out.
    """
    result = compare_candidates(
        convert_to_task(task),
        candidates,
        trials=trials,
        seeds=seeds,
        fixed=fixed,
        device=device,
        output_directory=folder,
        timeout_seconds=seconds,
        log=notify,
    )
    return result.to_json()


def compare_candidates(
    task: Task,
    candidates: Sequence[CommonSettings],
    *,
    trials: int,
    seeds: int,
    fixed: Collection[str],
    device: torch.device | str,
    output_directory: StrPath | None,
    timeout_seconds: float | None,
    log: Callable[[str], None],
) -> ComparisonResult:
    """Implements `compare`, and returns a typed result."""
    deadline = math.inf if timeout_seconds is None else time.monotonic() + timeout_seconds
    named_candidates = _name_candidates(candidates)
    baseline = next(iter(named_candidates))

    errors = {}
    for name, settings in named_candidates.items():
        try:
            check_model_is_new(settings)
            trainer = create_trainer(task, settings, 0, torch.device(device))
            trainer.check_test_split(allow_empty=False)
        except ValueError as error:  # a custom method's `start` need not raise InputError
            if name == baseline:
                raise
            errors[name] = str(error)
            log(f"skipping {name}: {error}")

    configs = [get_run_config(task, settings).to_json() for settings in candidates]
    results: dict[str, CandidateResult] = {}
    for name, settings in named_candidates.items():
        if name in errors:
            continue
        log(f"running {name}")
        try:
            result = tune_and_run(
                task,
                settings,
                trials,
                seeds,
                fixed,
                candidates=candidates,
                device=device,
                output_directory=output_directory,
                deadline=deadline,
            )
        except TimeoutError:
            break
        except DivergenceError as error:
            errors[name] = str(error)
            continue
        if baseline in results:
            baseline_seeds = results[baseline].run.seeds
            difference = compute_paired_difference(result.run.seeds, baseline_seeds, "test")
            result = replace(result, difference=difference)
        warn_if_unconverged(name, result.run)
        results[name] = result

    digest = compute_digest([configs, trials, seeds, sorted(fixed)])
    comparison = ComparisonResult(
        name=f"comparison-{digest}",
        data=task.describe(),
        baseline=baseline,
        candidates=results,
        errors=errors,
        unfinished=[name for name in named_candidates if name not in results | errors],
    )
    if output_directory is not None:
        path = Path(output_directory).expanduser() / f"{comparison.name}.json"
        write_json(path, comparison.to_json())
    return comparison


def _name_candidates(candidates: Sequence[CommonSettings]) -> dict[str, CommonSettings]:
    """Names each candidate by its method, and also by its model if the method occurs twice."""
    method_counts = Counter(settings.method.name for settings in candidates)
    names = []
    for settings in candidates:
        name = settings.method.name
        if method_counts[name] > 1:
            name += f" on {getattr(settings.model, 'name', CUSTOM_MODEL_NAME)}"
        names.append(name)
    if not names or len(set(names)) < len(names):
        raise InputError(
            f"candidates must be non-empty and differ in their method or model, but got {names}"
        )
    return dict(zip(names, candidates, strict=True))
