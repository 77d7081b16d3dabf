"""Trains several seeds, with checkpoints from which an interrupted run resumes."""

import math
import time
import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch_geometric.data import Data
from tqdm import tqdm

from tar_ext import checks, distributed
from tar_ext.datasets import NodeTask
from tar_ext.errors import ConvergenceWarning
from tar_ext.experiments.identity import get_run_config, verify_format_1_code
from tar_ext.experiments.migrations import restore_stored_behavior
from tar_ext.experiments.ownership import check_model_is_new
from tar_ext.experiments.results import RunResult, SeedResult
from tar_ext.experiments.run_directory import RunDirectory
from tar_ext.experiments.settings import CommonSettings
from tar_ext.experiments.stored_schema import write_schema
from tar_ext.experiments.task_types import Task, convert_to_task, create_trainer
from tar_ext.experiments.trainer import Trainer
from tar_ext.io.files import StrPath

CHECKPOINT_SECONDS = 10.0
MAX_SEEDS = 100_000


def run(
    task: Task | Data,
    settings: CommonSettings,
    *,
    seeds: int = 1,
    first_seed: int = 0,
    device: torch.device | str = "cpu",
    folder: StrPath | None = None,
    deadline: float = math.inf,
) -> dict[str, Any]:
    """Trains a model once per seed, and scores it at the epoch with the best validation score.

    In a `torch.distributed` job every process must call it, and only rank 0 accesses `folder`.

    Args:
        task: a `NodeTask`, an `InteractionTask`, or a PyG `Data` as `convert_data` describes it.
        settings: `RankingSettings` for an `InteractionTask`, and otherwise `Settings`.
        seeds: the number of consecutive seeds.
        first_seed: the first of them.
        device: the device to train on.
        folder: the run directory. By default nothing is written. If it already contains this run,
            finished seeds are read, missing or corrupt files are rebuilt, and the others resume.
        deadline: a value of `time.monotonic()` after which training stops.

    Returns:
        The content of `results.json`: `format`, `data`, `settings`, `summary`, `seeds` and
        `unconverged_seeds`. For example, `["summary"]["scores"]["test"]` has the test score's
        `mean` and `deviation`. It covers every finished seed in `folder`, including those of
        earlier calls.

    Warns:
        ConvergenceWarning: a seed reached the epoch limit while its validation score still rose.

    Raises:
        ValueError: `settings` are invalid for `task`, or the model's outputs are not finite.
        FileExistsError: `folder` contains another run or other files, or is locked.
        TimeoutError: `deadline` has passed. A checkpoint was written to `folder`.
    """
    result = train_seeds(
        convert_to_task(task),
        settings,
        seeds=seeds,
        first_seed=first_seed,
        device=device,
        output_directory=folder,
        deadline=deadline,
    )
    warn_if_unconverged(result.config.method_name, result)
    return result.to_json()


def warn_if_unconverged(name: str, result: RunResult) -> None:
    """Issues a `ConvergenceWarning` about the run called `name`, if it has unconverged seeds."""
    if result.unconverged_seeds:
        warnings.warn(
            f"{name}: the validation score was still rising at the limit of "
            f"{result.config.settings['epochs']} epochs in {len(result.unconverged_seeds)} of "
            f"{len(result.seeds)} seeds, so the scores may be too low; increase epochs",
            ConvergenceWarning,
            stacklevel=3,
        )


def train_seeds(
    task: Task,
    settings: CommonSettings,
    *,
    seeds: int = 1,
    first_seed: int = 0,
    device: torch.device | str = "cpu",
    output_directory: StrPath | None = None,
    deadline: float = math.inf,
) -> RunResult:
    """Implements `run`, and returns a typed result."""
    checks.check_int("seeds", seeds, MAX_SEEDS, min_value=1)
    device = torch.device(device)
    is_rank_zero = distributed.get_rank() == 0
    if is_rank_zero and distributed.get_world_size() > 1 and not settings.is_data_parallel:
        warnings.warn("without a sampler every process repeats the same work", stacklevel=3)
    directory = None
    if is_rank_zero and output_directory is not None:
        directory = RunDirectory(output_directory)
    stored_config = distributed.broadcast_from_rank_zero(
        lambda: directory.read_config() if directory and directory.has_config() else None
    )
    requested_task = task
    requested_settings = settings
    if stored_config is not None:
        task, settings = restore_stored_behavior(task, settings, stored_config)
    config = get_run_config(task, settings, stored_config)

    if seeds > 1:
        check_model_is_new(settings)
    # Creating a trainer validates the settings, which must precede the creation of a directory.
    trainer = None
    if stored_config is None:
        trainer = create_trainer(task, settings, first_seed, device)
        trainer.check_test_split(allow_empty=True)

    with directory.lock(config) if directory else nullcontext():
        if stored_config is not None and stored_config.format == 1:
            verify_format_1_code(task, settings, config, directory)
        if directory and (task is not requested_task or settings is not requested_settings):
            warnings.warn(
                f"{directory.path} was started by an earlier version of tar_ext, and keeps that "
                "version's defaults; choose another directory to train with the current ones",
                stacklevel=3,
            )
        if directory and isinstance(task, NodeTask) and isinstance(requested_task, NodeTask):
            write_schema(directory, requested_task, task)
        finished_seeds = distributed.broadcast_from_rank_zero(
            lambda: directory.list_finished_seeds() if directory else []
        )
        seed_results = []
        for seed in sorted({*finished_seeds, *range(first_seed, first_seed + seeds)}):
            stored_result, has_valid_tables = distributed.broadcast_from_rank_zero(
                partial(_read_seed, directory, seed)
            )
            if stored_result is not None and has_valid_tables:
                seed_results.append(stored_result)
                continue
            if trainer is None or trainer.seed != seed:
                trainer = create_trainer(task, settings, seed, device)
            if stored_result is not None and directory:
                trainer.best_checkpoint = directory.read_best_checkpoint(seed)
                directory.write_tables(seed, trainer.create_artifacts())
            seed_results.append(stored_result or _train_seed(trainer, directory, deadline))
        result = RunResult(config, seed_results, directory.path if directory else None)
        if directory:
            directory.write_run_result(result)
    return result


def _read_seed(directory: RunDirectory | None, seed: int) -> tuple[SeedResult | None, bool]:
    """Returns a seed's stored result if it is usable, and whether its tables are valid."""
    if directory is None:
        return None, False
    result = directory.read_seed_result(seed)
    return result, result is not None and directory.has_valid_tables(result)


def _train_seed(trainer: Trainer, directory: RunDirectory | None, deadline: float) -> SeedResult:
    """Trains from the latest checkpoint to the end. `directory` is None except on rank 0."""
    state = distributed.broadcast_from_rank_zero(
        lambda: directory.read_progress(trainer.seed) if directory else None
    )
    if state is not None:
        trainer.load_state_dict(state)

    split = trainer.settings.selection_split
    last_checkpoint_time = time.monotonic()
    with tqdm(
        desc=f"seed {trainer.seed}",
        total=trainer.epoch_limits.epochs,
        initial=len(trainer.history),
        leave=False,
        disable=None if distributed.get_rank() == 0 else True,  # None: only without a terminal
    ) as progress_bar:
        while not trainer.is_finished():
            record = trainer.run_epoch()
            progress_bar.set_postfix({split: record.get(split)}, refresh=False)
            progress_bar.update()
            now = time.monotonic()
            timed_out = now >= deadline
            if directory and (timed_out or now - last_checkpoint_time >= CHECKPOINT_SECONDS):
                directory.write_progress(trainer.seed, trainer.state_dict())
                last_checkpoint_time = time.monotonic()
            if timed_out:
                raise TimeoutError(f"the deadline passed after epoch {len(trainer.history)}")
    return distributed.broadcast_from_rank_zero(lambda: _finish_seed(trainer, directory))


def _finish_seed(trainer: Trainer, directory: RunDirectory | None) -> SeedResult:
    result = trainer.compute_result()
    if directory:
        directory.write_seed_result(result, trainer.create_artifacts())
    return result
