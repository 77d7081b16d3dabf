"""Converts a PyG `Data` that has its own masks to a `NodeTask`."""

from itertools import combinations

import torch
from torch import Tensor
from torch_geometric.data import Data

from tar_ext import checks
from tar_ext.datasets.domain_bins import Ranking, bin_domains
from tar_ext.datasets.splits import get_class_indices
from tar_ext.datasets.task import MASKS, Metric, NodeTask
from tar_ext.errors import InputError
from tar_ext.graph.inputs import read_structure
from tar_ext.metrics import METRICS

_REQUIRED_MASKS = ("train_mask", "val_mask", "test_mask")
# Without a shift, each of these pairs is one set of nodes.
_INTERCHANGEABLE_MASKS = {"id_val_mask": "val_mask", "id_test_mask": "test_mask"}


def convert_data(
    data: Data, *, split_index: int = 0, metric: Metric = "accuracy", name: str = "data"
) -> NodeTask:
    """Returns the task that a graph and its masks define. `data` is not modified.

    Args:
        data: A graph with `x` [N, F], `edge_index` [2, E], class indices `y` of shape [N] or
            [N, 1], and `train_mask`, `val_mask` and `test_mask`. A node whose `y` is negative or
            NaN is unlabeled, and is removed from the masks. `edge_weight`, `id_val_mask`,
            `id_test_mask`, `env_id`, `domain_id` and `time_rank` are used as in `NodeTask`.
        split_index: The column to use of masks that have shape [N, num_splits].
        metric: "accuracy", or "roc_auc" for two classes.
        name: The name of the task in reports.

    Raises:
        InputError: An attribute is missing or invalid, or two masks overlap.
    """
    graph = convert_graph(data)
    graph.y = convert_labels(data)
    num_classes = int(graph.y.max()) + 1
    if len(graph.y[graph.y >= 0].unique()) < 2:
        raise InputError(f"data.y has only class {num_classes - 1}; at least 2 are required")
    if num_classes > graph.num_nodes:
        raise InputError(
            f"data.y contains {num_classes - 1}, but the graph has only {graph.num_nodes} nodes; "
            "number the classes from 0, as y.unique(return_inverse=True)[1] does"
        )
    if metric not in METRICS or (metric == "roc_auc" and num_classes != 2):
        raise InputError(
            f"metric is {metric!r} and data.y has {num_classes} classes; expected 'accuracy', or "
            "'roc_auc' for 2 classes"
        )

    for mask_name in _REQUIRED_MASKS:
        if mask_name not in data:
            raise InputError(
                f"data has no {mask_name}; set {', '.join(_REQUIRED_MASKS)}, or create them with "
                "tar_ext.datasets.split_graph(data)"
            )
    for mask_name in MASKS:
        source_name = mask_name if mask_name in data else _INTERCHANGEABLE_MASKS[mask_name]
        graph[mask_name] = convert_mask(data, source_name, split_index) & (graph.y >= 0)
    _check_masks(graph)

    zeros = torch.zeros_like(graph.y)
    graph.domain_id = _convert_index_vector(data, "domain_id") if "domain_id" in data else zeros
    graph.domain_id = graph.domain_id.unique(return_inverse=True)[1]
    domain_names = None
    if "domain_id" in data:
        names = [str(value) for value in data.domain_id.unique().tolist()]
        domains = bin_domains(graph, Ranking(graph.domain_id.numpy(), names, is_time=False))
        graph.domain_id = torch.from_numpy(domains.ranks)
        domain_names = domains.names
    env_id = _convert_index_vector(data, "env_id") if "env_id" in data else graph.domain_id
    graph.env_id = torch.full_like(zeros, -1)
    graph.env_id[graph.train_mask] = env_id[graph.train_mask].unique(return_inverse=True)[1]
    if "time_rank" in data:
        graph.time_rank = _convert_index_vector(data, "time_rank")

    has_several_splits = any(data[key].numel() > graph.num_nodes for key in _REQUIRED_MASKS)
    if not has_several_splits:
        checks.check_int("split_index", split_index, 0)
    shift = f"split-{split_index}" if has_several_splits else "given"
    return NodeTask(name, shift, graph, num_classes, metric, domain_names=domain_names)


def convert_graph(data: Data) -> Data:
    """Returns validated float32 `x`, int64 `edge_index` and float32 `edge_weight`, on the CPU."""
    if not isinstance(data, Data):
        raise TypeError(
            f"data is a {type(data).__name__}; expected one homogeneous Data, such as dataset[0] "
            "or hetero_data.to_homogeneous()"
        )
    x = _get_tensor(data, "x").to_dense().float()
    if x.dim() == 1:
        x = x.unsqueeze(1)
    if x.dim() != 2 or x.numel() == 0 or len(x) != data.num_nodes:
        raise InputError(
            f"data.x has shape {list(x.shape)}; expected [{data.num_nodes}, num_features]"
        )
    if not all(bound.isfinite() for bound in x.aminmax()):
        node, column = x.isfinite().logical_not_().nonzero()[0].tolist()
        raise InputError(
            f"data.x[{node}, {column}] is {float(x[node, column])} in float32; replace missing and "
            "infinite values, for example with torch.nan_to_num"
        )
    edge_index = _get_tensor(data, "edge_index")
    if edge_index.layout != torch.strided:
        raise InputError(
            "data.edge_index is a sparse matrix; convert it with "
            "torch_geometric.utils.to_edge_index"
        )
    edge_index, _ = read_structure(edge_index)
    checks.check_node_indices("data.edge_index", edge_index, len(x))
    graph = Data(x=x, edge_index=edge_index.long())
    if "edge_weight" in data:
        edge_weight = _get_tensor(data, "edge_weight")
        if edge_weight.shape == (graph.num_edges, 1):
            edge_weight = edge_weight.squeeze(1)
        checks.check_edge_weight_shape(edge_weight, edge_index, "data.edge_weight")
        checks.check_edge_weight_values(edge_weight)
        graph.edge_weight = edge_weight.float()
    return graph


def convert_labels(data: Data) -> Tensor:
    """Returns `data.y` as int64 [N], with -1 for an unlabeled node."""
    return torch.from_numpy(get_class_indices(data)).clamp(-1, checks.MAX_SIZE).long()


def convert_mask(data: Data, name: str, split_index: int = 0) -> Tensor:
    """Returns `data[name]`, or its column `split_index`, as [N] booleans."""
    mask = _get_tensor(data, name)
    if mask.dim() not in (1, 2) or len(mask) != data.num_nodes or (mask != mask.bool()).any():
        raise InputError(
            f"data.{name} has dtype {mask.dtype} and shape {list(mask.shape)}; expected booleans "
            f"of shape [{data.num_nodes}] or [{data.num_nodes}, num_splits] (convert node indices "
            "with torch_geometric.utils.index_to_mask)"
        )
    if mask.dim() == 2 and mask.shape[1] != 1:
        mask = mask[:, checks.check_int("split_index", split_index, mask.shape[1] - 1)]
    return mask.flatten().bool()


def _check_masks(graph: Data) -> None:
    for name in _REQUIRED_MASKS:
        if not graph[name].any():
            raise InputError(f"data.{name} selects no labeled node")
    pairs = [*combinations(_REQUIRED_MASKS, 2), *combinations(MASKS, 2)]
    for first, second in pairs:
        overlap = (graph[first] & graph[second]).nonzero().squeeze(1)
        if len(overlap) > 0 and _INTERCHANGEABLE_MASKS.get(first) != second:
            raise InputError(
                f"data.{first} and data.{second} have {len(overlap)} nodes in common, the first of "
                f"which is node {int(overlap[0])}; each node must be in at most one of them"
            )


def _convert_index_vector(data: Data, name: str) -> Tensor:
    values = _get_tensor(data, name)
    if values.is_floating_point() or values.shape not in ((data.num_nodes,), (data.num_nodes, 1)):
        raise InputError(
            f"data.{name} has dtype {values.dtype} and shape {list(values.shape)}; expected "
            f"{data.num_nodes} integers"
        )
    return values.flatten().long()


def _get_tensor(data: Data, name: str) -> Tensor:
    if name not in data:
        raise InputError(f"data has no {name}; its attributes are {sorted(data.keys())}")
    checks.check_tensor(f"data.{name}", data[name])
    return data[name].detach().cpu()
