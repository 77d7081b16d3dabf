"""Converts new tables, or a `Data`, to the graph that a stored run predicts on."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from tar_ext import datasets
from tar_ext.datasets.conversion import convert_graph, convert_labels, convert_mask
from tar_ext.errors import InputError
from tar_ext.experiments.loading import load_schema
from tar_ext.experiments.results import RunConfig
from tar_ext.experiments.run_directory import RunDirectory
from tar_ext.experiments.stored_schema import read_schema, read_used_labels
from tar_ext.graph import Graph
from tar_ext.io.files import StrPath


@dataclass(frozen=True, kw_only=True)
class PredictionInputs:
    """A graph of N nodes to predict on.

    Attributes:
        x: [N, F] features, which are not standardized.
        graph: the edges, with weights if the run used weights.
        node_ids: the user's id of each node.
        class_names: the name of each class of the model.
        y: [N], the labels to score, or -1. A value that `class_names` lacks is a new class.
        train_y: [N], the label with which the run trained on a node, or -1.
        unseen_mask: [N] booleans, the nodes outside training and validation, or None if unknown.
    """

    x: Tensor
    graph: Graph
    node_ids: list[str]
    class_names: list[str]
    y: Tensor
    train_y: Tensor
    unseen_mask: Tensor | None


def read_table_inputs(
    directory: RunDirectory, checkpoint: dict[str, Any], edges: StrPath, nodes: StrPath
) -> PredictionInputs:
    """Reads two tables under the run's schema, and matches the run's nodes by their ids."""
    schema = load_schema(directory.path)
    used_labels = read_used_labels(directory)
    snapshot = datasets.read_snapshot(edges, nodes, schema)
    data = snapshot.data
    edge_weight = data.edge_weight if checkpoint.get("weighted") else None
    node_ids = snapshot.node_ids
    train_y = torch.tensor([used_labels.train.get(node_id, -1) for node_id in node_ids])
    validation_ids = set(used_labels.validation)
    is_validation = torch.tensor([node_id in validation_ids for node_id in node_ids])
    return PredictionInputs(
        x=data.x,
        graph=Graph(data.edge_index, len(node_ids), edge_weight),
        node_ids=node_ids,
        class_names=list(schema.class_names),
        y=data.y,
        train_y=train_y,
        unseen_mask=(train_y < 0) & ~is_validation,
    )


def convert_data_inputs(
    directory: RunDirectory, config: RunConfig, checkpoint: dict[str, Any], data: Data
) -> PredictionInputs:
    """Converts a graph whose `train_mask` and `val_mask`, if any, mark the run's nodes."""
    if read_schema(directory) is not None:
        raise InputError(
            f"the run in {directory.path} was trained on tables, and a Data has no column names "
            "to match with them; pass edges= and nodes= instead of data="
        )
    graph = convert_graph(data)
    if checkpoint.get("weighted") and graph.edge_weight is None:
        raise InputError("the run was trained with edge weights; set data.edge_weight")
    if not checkpoint.get("weighted") and graph.edge_weight is not None:
        raise InputError(
            "the run was trained without edge weights; remove them with `del data.edge_weight`"
        )
    num_nodes = len(graph.x)
    y = convert_labels(data) if _has_labels(data) else torch.full((num_nodes,), -1)
    train_y = torch.full_like(y, -1)
    unseen_mask = None
    if "train_mask" in data:
        if data.train_mask.numel() > num_nodes:
            raise InputError(
                f"data.train_mask has shape {list(data.train_mask.shape)}; select the run's split "
                "with convert_data(data, split_index=...).data"
            )
        train_y = y.masked_fill(~convert_mask(data, "train_mask"), -1)
        names = [name for name in ("train_mask", "val_mask", "id_val_mask") if name in data]
        unseen_mask = ~torch.stack([convert_mask(data, name) for name in names]).any(dim=0)
    num_classes = config.data["num_classes"]
    return PredictionInputs(
        x=graph.x,
        graph=Graph(graph.edge_index, num_nodes, graph.edge_weight),
        node_ids=[str(node) for node in range(num_nodes)],
        class_names=checkpoint.get("class_names") or [str(label) for label in range(num_classes)],
        y=y,
        train_y=train_y,
        unseen_mask=unseen_mask,
    )


def _has_labels(data: Data) -> bool:
    return "y" in data and bool((torch.as_tensor(data.y) >= 0).any())
