"""Reports how well a node classifier does, and where it fails."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch_geometric.data import Data

from tar_ext.datasets import NodeTask
from tar_ext.errors import InputError
from tar_ext.experiments.evaluation.report import EvaluationReport
from tar_ext.experiments.evaluation.scoring import Evaluator
from tar_ext.experiments.migrations import restore_stored_task
from tar_ext.experiments.node_statistics import convert_to_node_task
from tar_ext.experiments.results import RunResult
from tar_ext.experiments.run_directory import RunDirectory
from tar_ext.io.files import StrPath

__all__ = ["EvaluationReport", "evaluate", "evaluate_runs"]


def evaluate(
    task: NodeTask | Data, source: StrPath | Tensor, *, split: str = "test"
) -> EvaluationReport:
    """Scores a classifier overall, and by class, domain, degree, label coverage and community.

    Args:
        task: a `NodeTask`, or a PyG `Data` with its masks.
        source: the directory of a run on `task`, whose finished seeds are averaged, or any model's
            logits of all nodes, [N, num_classes] or [num_seeds, N, num_classes].
        split: the scored nodes: "test", "val", "id_test", "id_val" or "train".

    Returns:
        The report, which has `format()`, `to_json()` and `save_plot(path)`.

    Raises:
        InputError: the run used other data or has no finished seed, the logits have another shape
            or contain NaN, or `split` is unknown or empty.
    """
    task = convert_to_node_task(task)
    if isinstance(source, Tensor):
        return Evaluator(task, split).create_report(_check_logits(task, source))

    directory = RunDirectory(source)
    config = directory.read_config()
    task = restore_stored_task(task, config)
    if task.describe()["sha256"] != config.data["sha256"]:
        raise InputError(
            f"the run in {directory.path} was trained on other data or another split; load the "
            "task with the same files and options"
        )
    seeds = directory.list_finished_seeds()
    if not seeds:
        raise InputError(f"the run in {directory.path} has no finished seed; resume it first")
    return Evaluator(task, split).create_report(_read_logits(directory, seeds))


def evaluate_runs(task: NodeTask, results: Mapping[str, RunResult]) -> dict[str, EvaluationReport]:
    """Scores the test nodes with the seeds of each stored run on `task`, by name."""
    evaluator = Evaluator(task)
    reports = {}
    for name, result in results.items():
        assert result.directory is not None
        seeds = [seed_result.seed for seed_result in result.seeds]
        reports[name] = evaluator.create_report(_read_logits(RunDirectory(result.directory), seeds))
    return reports


def _read_logits(directory: RunDirectory, seeds: Sequence[int]) -> Iterator[Tensor]:
    for seed in seeds:
        yield directory.read_best_checkpoint(seed)["logits"]


def _check_logits(task: NodeTask, logits: Tensor) -> Iterable[Tensor]:
    shape = (task.data.num_nodes, task.num_classes)
    if logits.dim() not in (2, 3) or logits.shape[-2:] != shape or logits.numel() == 0:
        raise InputError(
            f"the logits have shape {list(logits.shape)}; expected {list(shape)}, with one column "
            "per class, or several such matrices stacked"
        )
    logits = logits.detach().cpu().to(torch.promote_types(logits.dtype, torch.float32))
    if logits.isnan().any():
        raise InputError("the logits contain NaN")
    return logits.reshape(-1, *shape)
