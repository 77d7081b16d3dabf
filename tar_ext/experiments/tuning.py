"""Coordinate search over the hyperparameters of the optimizer and of a method."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

import torch

from tar_ext import checks
from tar_ext.errors import InsufficientMemoryError
from tar_ext.experiments.identity import get_directory_name
from tar_ext.experiments.results import CandidateResult, RunResult, TrialResult
from tar_ext.experiments.runs import MAX_SEEDS, train_seeds
from tar_ext.experiments.search_space import (
    Hyperparameters,
    apply_hyperparameters,
    get_tunable_values,
    list_method_options,
    list_optimizer_values,
)
from tar_ext.experiments.settings import CommonSettings
from tar_ext.experiments.task_types import Task, get_task_type
from tar_ext.experiments.trainer import DivergenceError
from tar_ext.io.files import StrPath

DEFAULT_TRIALS = 12
MAX_TRIALS = 10_000
# Larger than every seed of a final run, so that no reported seed was used for tuning.
FIRST_TUNING_SEED = MAX_SEEDS
# Below this size, the standard error of a validation accuracy exceeds about 1 percentage point.
SMALL_VALIDATION_SIZE = 2000
SMALL_VALIDATION_SEEDS = 3


def tune_and_run(
    task: Task,
    settings: CommonSettings,
    trials: int,
    seeds: int,
    fixed: Collection[str] = (),
    *,
    candidates: Sequence[CommonSettings] | None = None,
    device: torch.device | str = "cpu",
    output_directory: StrPath | None = None,
    deadline: float = math.inf,
) -> CandidateResult:
    """Selects hyperparameters by the validation score, and trains them on `seeds` other seeds.

    The search has three stages: the optimizer's values with the method's own options, the method's
    options with the best optimizer values, and the optimizer's values again with the best options.
    A trial that diverges or does not fit into memory scores 0. The earliest trial wins a tie.

    `candidates` are all compared settings, which share their optimizer values. Runs are stored
    under `tuning/` and `final/` in `output_directory`. The other arguments are those of `compare`
    and `run`.
    """
    checks.check_int("trials", trials, MAX_TRIALS, min_value=1)

    def train(run_settings: CommonSettings, stage: str, first_seed: int, count: int) -> RunResult:
        run_path = None
        if output_directory is not None:
            run_path = Path(output_directory, stage, get_directory_name(task, run_settings))
        return train_seeds(
            task,
            run_settings,
            seeds=count,
            first_seed=first_seed,
            device=device,
            output_directory=run_path,
            deadline=deadline,
        )

    def score_seed(hyperparameters: Hyperparameters, seed: int) -> float:
        trial_settings = apply_hyperparameters(settings, hyperparameters)
        try:
            result = train(trial_settings, "tuning", first_seed=seed, count=1)
        except (DivergenceError, InsufficientMemoryError):
            return 0.0
        return result.get_seed(seed).scores[settings.selection_split]

    optimizer_values = list_optimizer_values(candidates or [settings], trials, fixed)
    method_options = list_method_options(settings.method, trials, fixed)
    search = _Search(score_seed, get_tuning_seed_count(task, settings))
    best_settings = settings
    if trials > 1 and len(optimizer_values) * len(method_options) > 1:
        best = get_tunable_values(settings, fixed) | get_tunable_values(settings.method, fixed)
        for stage_values in (optimizer_values, method_options, optimizer_values):
            best = search.select_best([best | values for values in stage_values])
        best_settings = apply_hyperparameters(settings, best)

    final_run = train(best_settings, "final", first_seed=0, count=seeds)
    # The directory may have more seeds, from a comparison that requested more.
    seed_results = [replace(final_run.get_seed(seed), history=None) for seed in range(seeds)]
    trial_results = [TrialResult(trial.hyperparameters, trial.score) for trial in search.trials]
    return CandidateResult(replace(final_run, seeds=seed_results), trial_results)


def get_tuning_seed_count(task: Task, settings: CommonSettings) -> int:
    """Returns the number of seeds whose mean validation score selects a trial."""
    validation_size = get_task_type(task).get_validation_size(task, settings)
    return SMALL_VALIDATION_SEEDS if validation_size < SMALL_VALIDATION_SIZE else 1


@dataclass
class _Trial:
    hyperparameters: Hyperparameters
    seed_scores: list[float] = field(default_factory=list)

    @property
    def score(self) -> float:
        return fmean(self.seed_scores)


class _Search:
    """Scores each trial on one seed, and on further seeds only while it has the best mean."""

    def __init__(
        self, score_seed: Callable[[Hyperparameters, int], float], seed_count: int
    ) -> None:
        self.trials: list[_Trial] = []
        self._score_seed = score_seed
        self._seed_count = seed_count

    def select_best(self, new_trials: Sequence[Hyperparameters]) -> Hyperparameters:
        """Adds `new_trials`, and returns the best of all trials, which has run on every seed."""
        for hyperparameters in new_trials:
            if all(trial.hyperparameters != hyperparameters for trial in self.trials):
                self.trials.append(_Trial(hyperparameters))
                self._add_seed(self.trials[-1])
        while True:
            best_trial = max(self.trials, key=lambda trial: trial.score)
            if len(best_trial.seed_scores) == self._seed_count:
                return best_trial.hyperparameters
            self._add_seed(best_trial)

    def _add_seed(self, trial: _Trial) -> None:
        seed = FIRST_TUNING_SEED + len(trial.seed_scores)
        trial.seed_scores.append(self._score_seed(trial.hyperparameters, seed))
