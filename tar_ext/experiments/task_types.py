"""The table of everything that differs between node classification and recommendation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch_geometric.data import Data

from tar_ext.datasets import InteractionTask, NodeTask, convert_data
from tar_ext.datasets.task import VALIDATION
from tar_ext.experiments.node_trainer import NodeTrainer
from tar_ext.experiments.presets import get_node_preset, get_ranking_preset
from tar_ext.experiments.ranking_trainer import RankingTrainer
from tar_ext.experiments.reports import format_node_report, format_ranking_report
from tar_ext.experiments.results import RunResult, TaskTypeName
from tar_ext.experiments.settings import CommonSettings, RankingSettings, Settings
from tar_ext.experiments.trainer import Trainer
from tar_ext.methods import Method

Task = NodeTask | InteractionTask


@dataclass(frozen=True, kw_only=True)
class TaskType:
    """How tasks of one class are configured, trained, reported and loaded.

    Attributes:
        trainer_class: is called as `trainer_class(task, settings, seed, device)`.
        get_preset: is called as `get_preset(task, method, overrides)`.
        get_validation_size: is called as `get_validation_size(task, settings)`, and returns the
            number of nodes or users whose score selects the epoch.
        loader_name: the function in `tar_ext.experiments` that opens a finished run.
        default_method: the method of `tar-ext train`.
        default_compared_methods: the methods that `tar-ext compare` compares with ERM.
    """

    name: TaskTypeName
    task_class: type[Task]
    settings_class: type[CommonSettings]
    trainer_class: Callable[[Any, Any, int, torch.device], Trainer]
    get_preset: Callable[[Any, Method, dict[str, Any]], CommonSettings]
    get_validation_size: Callable[[Any, Any], int]
    format_report: Callable[[RunResult], str]
    loader_name: str
    default_method: str
    default_compared_methods: tuple[str, ...]


def _count_validation_nodes(task: NodeTask, settings: Settings) -> int:
    return int(task.data[f"{settings.selection_split}_mask"].sum())


def _count_validation_users(task: InteractionTask, settings: RankingSettings) -> int:
    return len(task.interactions[0, task.split == VALIDATION].unique())


NODE_CLASSIFICATION = TaskType(
    name="node_classification",
    task_class=NodeTask,
    settings_class=Settings,
    trainer_class=NodeTrainer,
    get_preset=get_node_preset,
    get_validation_size=_count_validation_nodes,
    format_report=format_node_report,
    loader_name="load_model",
    default_method="diffusion",
    default_compared_methods=("diffusion", "propagation", "self-training", "tar"),
)
RECOMMENDATION = TaskType(
    name="recommendation",
    task_class=InteractionTask,
    settings_class=RankingSettings,
    trainer_class=RankingTrainer,
    get_preset=get_ranking_preset,
    get_validation_size=_count_validation_users,
    format_report=format_ranking_report,
    loader_name="load_recommendations",
    default_method="erm",
    default_compared_methods=("stable",),
)
TASK_TYPES = {task_type.name: task_type for task_type in (NODE_CLASSIFICATION, RECOMMENDATION)}


def convert_to_task(task: Task | Data) -> Task:
    """Returns the task to train on. Anything but a task is converted with `convert_data`."""
    if isinstance(task, NodeTask):
        return task.drop_outdated_schema()
    return task if isinstance(task, InteractionTask) else convert_data(task)


def get_task_type(task: Task) -> TaskType:
    for task_type in TASK_TYPES.values():
        if isinstance(task, task_type.task_class):
            return task_type
    expected = " or ".join(task_type.task_class.__name__ for task_type in TASK_TYPES.values())
    raise TypeError(f"task must be of type {expected}, but got {type(task).__name__}")


def create_trainer(
    task: Task, settings: CommonSettings, seed: int, device: torch.device
) -> Trainer:
    """Builds the model and the optimizer of one seed, which validates `settings` for `task`."""
    task_type = get_task_type(task)
    if not isinstance(settings, task_type.settings_class):
        raise TypeError(
            f"settings must be of type {task_type.settings_class.__name__} for a task of type "
            f"{type(task).__name__}, but got {type(settings).__name__}"
        )
    return task_type.trainer_class(task, settings, seed, device)


def get_preset_settings(task: Task, method: Method, **overrides: Any) -> CommonSettings:
    """Returns the settings of the protocol that `task` comes from.

    Args:
        task: its type and name select the preset.
        method: the training method, which also selects the default model.
        overrides: `model` and `sampler` by name, and fields of the settings, the model or the
            sampler. None values are ignored.

    Raises:
        ConfigError: an override is no field of any of these.
    """
    overrides = {name: value for name, value in overrides.items() if value is not None}
    return get_task_type(task).get_preset(task, method, overrides)
