"""Loads the selected model of a finished run."""

from typing import Any

from torch import nn

from tar_ext.datasets import TableSchema
from tar_ext.errors import InputError
from tar_ext.experiments.results import RunConfig
from tar_ext.experiments.run_directory import RunDirectory
from tar_ext.experiments.settings import CUSTOM_MODEL_NAME
from tar_ext.experiments.stored_schema import read_schema
from tar_ext.experiments.task_types import NODE_CLASSIFICATION, RECOMMENDATION, TASK_TYPES, TaskType
from tar_ext.graph import Graph
from tar_ext.io.files import StrPath
from tar_ext.models import Backbone, RecommenderBackbone
from tar_ext.models.input_transform import set_input_transform
from tar_ext.recommender import Recommendations


def load_model(folder: StrPath, seed: int = 0, module: nn.Module | None = None) -> nn.Module:
    """Loads the node classifier of a seed's selected epoch.

    The model identifies features and classes by their index. For new tables, use `predict`, or
    `read_snapshot` with `load_schema`: `load_tables` derives both orders from the tables it reads.

    Args:
        folder: the run directory.
        seed: a finished seed of the run.
        module: the module to load the weights into. Required if the run trained a custom module.

    Returns:
        The model in evaluation mode, on the CPU unless `module` is elsewhere. A built-in model maps
        `x` [N, F] and `edge_index` [2, E] to logits [N, num_classes]. If the run had edge weights,
        it requires a weighted `Graph` instead of `edge_index`. If the run standardized its
        features, a forward hook does the same to `x`.
    """
    directory = RunDirectory(folder)
    config = read_run_config(directory, NODE_CLASSIFICATION)
    if module is None and config.model_name == CUSTOM_MODEL_NAME:
        raise InputError(
            f"the run in {folder} trained a custom module; pass an instance with the same "
            "architecture as module="
        )
    checkpoint = directory.read_best_checkpoint(seed)
    return restore_model(config, checkpoint, read_schema(directory), module)


def restore_model(
    config: RunConfig,
    checkpoint: dict[str, Any],
    schema: TableSchema | None,
    module: nn.Module | None,
) -> nn.Module:
    """Loads `checkpoint` into `module`, or into a new built-in model if `module` is None."""
    if module is None:
        module = Backbone(**config.settings["model"]).build(
            config.data["num_features"],
            config.data["num_classes"],
            checkpoint["num_envs"],
            checkpoint.get("weighted", False),
        )
        if checkpoint.get("weighted"):
            module.register_forward_pre_hook(_check_graph_is_weighted, with_kwargs=True)
    module.load_state_dict(checkpoint["model"])
    set_input_transform(module, schema.standardize if schema and schema.center else None)
    return module.eval()


def _check_graph_is_weighted(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    graph = args[1] if len(args) > 1 else kwargs.get("graph")
    if not isinstance(graph, Graph) or graph.edge_weight is None:
        raise InputError(
            "the model was trained with edge weights, but graph has none; pass "
            "Graph(data.edge_index, data.num_nodes, data.edge_weight)"
        )


def load_schema(run_directory: StrPath) -> TableSchema:
    """Loads the description of the tables that a run was trained on, for `read_snapshot`.

    Raises:
        InputError: the run was not trained on tables, or has format 1 and no schema yet.
    """
    directory = RunDirectory(run_directory)
    config = read_run_config(directory, NODE_CLASSIFICATION)
    schema = read_schema(directory)
    if schema is not None:
        return schema
    if config.format == 1:
        raise InputError(
            f"the run in {directory.path} has format 1, which does not name its columns; repeat "
            f"its `tar-ext train` command with --method {config.method_name} --out "
            f"{directory.path} (or its call of run) on the original tables, which verifies their "
            "checksum and adds schema.json without training"
        )
    raise InputError(
        f"the run in {directory.path} was not trained on tables, or on features that were changed "
        "after load_tables; pass a Data as data= to tar_ext.experiments.predict"
    )


def load_recommendations(folder: StrPath, seed: int = 0) -> Recommendations:
    """Loads the recommender of a seed's selected epoch. The original data files are not needed.

    Args:
        folder: the run directory.
        seed: a finished seed of the run.

    Returns:
        An object on the CPU whose `top(k, users)` returns each user's top-K items.
    """
    directory = RunDirectory(folder)
    config = read_run_config(directory, RECOMMENDATION)
    checkpoint = directory.read_best_checkpoint(seed)
    model = RecommenderBackbone(**config.settings["model"]).build(
        checkpoint["model"]["interactions"],
        config.data["num_users"],
        config.data["num_items"],
        checkpoint["num_envs"],
    )
    model.load_state_dict(checkpoint["model"])
    return Recommendations(
        model.eval(), checkpoint["user_ids"], checkpoint["item_ids"], checkpoint["known"]
    )


def read_run_config(directory: RunDirectory, expected_type: TaskType) -> RunConfig:
    """Returns the config of the run in `directory`, which must have `expected_type`."""
    if directory.path.is_dir() and not directory.has_config():
        example = min(
            [*directory.path.glob("*/run.json"), *directory.path.glob("final/*/run.json")],
            default=None,
        )
        hint = "" if example is None else f"; choose a run inside it, such as {example.parent}"
        raise InputError(f"{directory.path} is not a run directory, as it has no run.json{hint}")
    config = directory.read_config()
    actual_type = TASK_TYPES[config.task_type]
    if actual_type is not expected_type:
        raise InputError(
            f"the run in {directory.path} has task type {actual_type.name}, not "
            f"{expected_type.name}; open it with {actual_type.loader_name}"
        )
    return config
