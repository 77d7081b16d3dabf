"""Applies the selected models of a finished run to a new graph."""

import copy
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from tar_ext import datasets, metrics
from tar_ext.errors import ConfigError, InputError, Parameter
from tar_ext.experiments.adapter import EdgeIndexAdapter
from tar_ext.experiments.loading import read_run_config, restore_model
from tar_ext.experiments.prediction_inputs import (
    PredictionInputs,
    convert_data_inputs,
    read_table_inputs,
)
from tar_ext.experiments.results import RunConfig
from tar_ext.experiments.run_directory import RunDirectory
from tar_ext.experiments.settings import CUSTOM_MODEL_NAME
from tar_ext.experiments.stored_schema import read_schema
from tar_ext.experiments.task_types import NODE_CLASSIFICATION
from tar_ext.io.files import StrPath
from tar_ext.methods import METHODS, Batch, Method
from tar_ext.models import ConvStack, Polynormer, predict_by_layers
from tar_ext.models.layerwise import DEFAULT_CHUNK_SIZE

_CPU_CHUNK_SIZE = 10_000  # the allocator reuses buffers of this size, so they cause no page faults
_OUTPUT_HEADER = b'"id","prediction","confidence"\n'


@dataclass(frozen=True, kw_only=True)
class Predictions:
    """The predictions for N nodes, in the order of the node table or of `data.x`.

    Attributes:
        node_ids: the user's id of each node.
        class_names: the name of each of the model's C classes.
        probabilities: [N, C], the mean over `seeds`.
        seeds: the seeds whose models were applied.
        scores: the scores of the labeled nodes, in two groups: "all", and "unseen", which excludes
            the run's training and validation nodes. A group without labeled nodes is absent. Each
            has `node_count`, `accuracy`, `balanced_accuracy`, `macro_f1` and, if it is the run's
            metric, `roc_auc`, which is None unless both classes occur.
    """

    node_ids: list[str] = field(repr=False)
    class_names: list[str]
    probabilities: Tensor = field(repr=False)
    seeds: list[int]
    scores: dict[str, dict[str, float | None]]

    def to_columns(self) -> dict[str, list[Any]]:
        """Returns the columns `id`, `prediction` and `confidence`, as a data frame takes them."""
        confidence, labels = self.probabilities.max(dim=1)
        return {
            "id": self.node_ids,
            "prediction": [self.class_names[label] for label in labels.tolist()],
            "confidence": confidence.double().round(decimals=6).tolist(),
        }


def predict(
    run_directory: StrPath,
    edges: StrPath | None = None,
    nodes: StrPath | None = None,
    *,
    data: Data | None = None,
    output_path: StrPath | None = None,
    seed: int | None = None,
    module: nn.Module | None = None,
    method: Method | None = None,
    device: torch.device | str = "cpu",
) -> Predictions:
    """Predicts the class of every node of a new graph, and scores the nodes that have a label.

    Args:
        run_directory: a node classification run with at least one finished seed.
        edges: the edge table, for a run that was trained on tables.
        nodes: the node table. Its columns are matched by name, and the label column is optional.
        data: the graph, for any other run. `x` must have the training graph's columns in the same
            order. `y` is optional, and `train_mask` and `val_mask` mark the run's own nodes.
        output_path: a CSV file for `Predictions.to_columns`, which is written atomically. It
            replaces an existing file only if that is empty or an earlier output.
        seed: the seed to apply. By default the probabilities of all finished seeds are averaged.
        module: an instance of the run's custom module. It is not modified.
        method: an instance of the run's custom method, if that overrides `postprocess_logits`.
        device: the device that runs the model.

    Raises:
        InputError: the run cannot be applied to these inputs, for example if a column is missing.
        FileExistsError: `output_path` is an input or another file.
    """
    if not (edges is None) == (nodes is None) == (data is not None):
        raise TypeError("pass either both edges and nodes, or data=")
    directory = RunDirectory(run_directory)
    config = read_run_config(directory, NODE_CLASSIFICATION)
    seeds = _select_seeds(directory, seed)
    if output_path is not None:
        _check_output_path(Path(output_path).expanduser(), edges, nodes)
    if (module is None) == (config.model_name == CUSTOM_MODEL_NAME):
        raise InputError(
            f"the run in {directory.path} trained the model {config.model_name!r}; module= of "
            "tar_ext.experiments.predict is required for a custom module, and only for that"
        )
    checkpoints = {seed: _read_checkpoint(directory, seed) for seed in seeds}
    first_checkpoint = checkpoints[seeds[0]]
    method = method or _restore_postprocessing_method(config, first_checkpoint)

    if edges is not None and nodes is not None:
        inputs = read_table_inputs(directory, first_checkpoint, edges, nodes)
    else:
        inputs = convert_data_inputs(directory, config, first_checkpoint, data)
    if inputs.x.shape[1] != config.data["num_features"]:
        raise InputError(
            f"the graph has {inputs.x.shape[1]} features, but the run was trained on "
            f"{config.data['num_features']}"
        )

    schema = read_schema(directory)
    total = None
    for checkpoint in checkpoints.values():
        model = restore_model(config, checkpoint, schema, copy.deepcopy(module))
        logits = _compute_logits(model, inputs, torch.device(device), is_custom=module is not None)
        if method is not None:
            logits = method.postprocess_logits(logits, _make_batch(inputs))
        # Probabilities would round to 0 and 1, and the resulting ties would change ROC-AUC.
        log_probabilities = logits.float().log_softmax(dim=1)
        total = log_probabilities if total is None else total.logaddexp(log_probabilities)
    assert total is not None
    log_probabilities = total.sub_(math.log(len(seeds)))

    predictions = Predictions(
        node_ids=inputs.node_ids,
        class_names=inputs.class_names,
        probabilities=log_probabilities.exp(),
        seeds=seeds,
        scores=_compute_scores(log_probabilities, inputs, config.data["metric"]),
    )
    if output_path is not None:
        datasets.write_table(output_path, predictions.to_columns())
    return predictions


def _select_seeds(directory: RunDirectory, seed: int | None) -> list[int]:
    finished_seeds = directory.list_finished_seeds()
    if not finished_seeds:
        raise InputError(
            f"the run in {directory.path} has no finished seed; repeat its training command, "
            "which resumes it"
        )
    if seed is None:
        return finished_seeds
    if seed not in finished_seeds:
        raise ConfigError(
            f"the run in {directory.path} has not finished seed {seed}; omit ",
            Parameter("seed"),
            f", or choose from {finished_seeds}",
        )
    return [seed]


def _check_output_path(path: Path, *input_paths: StrPath | None) -> None:
    if path.exists():
        for input_path in filter(None, input_paths):
            if path.samefile(Path(input_path).expanduser()):
                raise FileExistsError(f"the output {path} is an input; choose another file")
        if not _is_earlier_output(path):
            raise FileExistsError(
                f"the output {path} exists and is not a table of predictions; choose another file"
            )
    if path.suffix.lower() != ".csv":
        raise InputError(f"the output {path} is written as CSV; give it the suffix .csv")


def _is_earlier_output(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_OUTPUT_HEADER)) in (b"", _OUTPUT_HEADER)


def _read_checkpoint(directory: RunDirectory, seed: int) -> dict[str, Any]:
    """Omits the per-node tensors of the training graph, which would accumulate over the seeds."""
    checkpoint = directory.read_best_checkpoint(seed)
    return {key: value for key, value in checkpoint.items() if not isinstance(value, Tensor)}


def _restore_postprocessing_method(config: RunConfig, checkpoint: dict[str, Any]) -> Method | None:
    """Returns the run's method if it overrides `postprocess_logits`."""
    if not checkpoint.get("postprocessed"):
        return None
    options = dict(config.settings["method"])
    name = options.pop("name")
    if "method" in config.fingerprints:
        raise InputError(
            f"the custom method {name!r} of this run postprocesses the logits; pass an instance "
            "as method= to tar_ext.experiments.predict"
        )
    return METHODS[name](**options)


@torch.no_grad()
def _compute_logits(
    model: nn.Module, inputs: PredictionInputs, device: torch.device, is_custom: bool
) -> Tensor:
    model.to(device)
    if not is_custom and isinstance(model, ConvStack | Polynormer):
        chunk_size = _CPU_CHUNK_SIZE if device.type == "cpu" else DEFAULT_CHUNK_SIZE
        logits = predict_by_layers(model, inputs.x, inputs.graph, chunk_size)
    else:
        adapter = EdgeIndexAdapter(model, weighted=inputs.graph.edge_weight is not None)
        logits = adapter(inputs.x.to(device), inputs.graph.to(device)).cpu()
    invalid_nodes = logits.isfinite().all(dim=1).logical_not_().nonzero()
    if len(invalid_nodes) > 0:
        raise InputError(
            f"the model's outputs are not finite for {len(invalid_nodes)} nodes, the first of "
            f"which is {inputs.node_ids[int(invalid_nodes[0])]!r}; check it and its neighbors for "
            "very large features"
        )
    return logits


def _make_batch(inputs: PredictionInputs) -> Batch:
    """Returns a batch with the run's training labels, and none of the labels that are scored."""
    mask = inputs.train_y >= 0
    group_id = mask.long() - 1
    return Batch(
        x=inputs.x,
        graph=inputs.graph,
        y=inputs.train_y,
        mask=mask,
        env_id=group_id,
        domain_id=group_id,
        num_classes=len(inputs.class_names),
    )


def _compute_scores(
    logits: Tensor, inputs: PredictionInputs, metric_name: str
) -> dict[str, dict[str, float | None]]:
    score_functions = {
        "accuracy": metrics.compute_accuracy,
        "balanced_accuracy": metrics.compute_balanced_accuracy,
        "macro_f1": metrics.compute_macro_f1,
        metric_name: metrics.METRICS[metric_name],
    }
    masks = {"all": inputs.y >= 0}
    if inputs.unseen_mask is not None:
        masks["unseen"] = masks["all"] & inputs.unseen_mask
    scores = {}
    for group, mask in masks.items():
        if mask.any():
            values = {
                name: compute_score(logits[mask], inputs.y[mask])
                for name, compute_score in score_functions.items()
            }
            scores[group] = {"node_count": int(mask.sum())} | values
    return scores
