"""Topology-aware reweighting (TAR) with graph extrapolation, after Zheng et al. 2025."""

import warnings
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tar_ext import checks
from tar_ext.errors import InputError
from tar_ext.graph import Graph, Topology, get_topology
from tar_ext.graph.inputs import read_structure
from tar_ext.graph.nearest import link_nearest_labeled
from tar_ext.methods.augmentation import copy_data, drop_edges, is_data, mask_columns, swap_rows
from tar_ext.methods.base import Batch, Method, tunable
from tar_ext.methods.flow_options import FlowOptions
from tar_ext.methods.reweighting import (
    CachedReweighter,
    FullBatchReweighter,
    Reweighter,
    compute_weighted_sum,
)

MAX_NEIGHBORS = 1000


class _NeighborGraphCache(NamedTuple):
    """TAR-N's nearest-neighbor graph, with the inputs that it was computed from."""

    topology: Topology
    labeled_index: Tensor
    neighbor_graph: Graph


class _NodeSet(NamedTuple):
    """The features and the topology that together identify the nodes of a step."""

    x: Tensor
    topology: Topology

    def matches(self, other: "_NodeSet") -> bool:
        """Compares values, because a data loader copies even a full batch in every step."""
        return _are_equal(self.x, other.x) and _are_equal(
            self.topology.edge_index, other.topology.edge_index
        )


@dataclass
class TAR(Method, FlowOptions):
    """Augments the graph, and weights the node losses with the flow on the augmented graph.

    In a custom training loop, call `extrapolate` before the model and `loss` after it in each step.

    Args:
        edge_drop: the probability that an undirected edge is dropped.
        feature_mask: the probability that a feature column is set to 0.
        feature_swap: the probability that a node receives a random donor's features, at the end of
            training. It rises linearly from 0, so select the epoch on validation nodes.
        neighbours: a value above 0 selects TAR-N, whose flow runs on the graph that connects each
            labeled node to this number of nearest labeled nodes.
        donors: "train" samples the donors from the training nodes. "all" samples them from all
            nodes, so that the model trains on the features of validation and test nodes too.
        steps: the number of flow steps. 0 disables reweighting.
        beta: the entropy coefficient. Larger values keep the weights closer to uniform.
        step_size: the step size of the flow.
        refresh: with a sampler, the number of mini-batches between flows on the full graph.

    Attributes:
        edge_mask: [E] booleans, False for the edges that the latest `extrapolate` dropped. It is
            None if `edge_drop` is 0.
        weights: the weights of the latest `loss`, one per loss.
        reweighter: computes the weights in `losses`, which the trainer calls.
    """

    name = "tar"

    edge_drop: float = 0.0
    feature_mask: float = 0.0
    feature_swap: float = tunable(0.7, (0.0, 0.4, 0.7, 1.0))
    neighbours: int = 0
    donors: str = field(default="train", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_flow_options()
        for name in ("edge_drop", "feature_mask", "feature_swap"):
            checks.check_float(name, getattr(self, name), 1)
        checks.check_int("neighbours", self.neighbours, MAX_NEIGHBORS)
        if self.donors not in ("train", "all"):
            raise InputError(f"donors is {self.donors!r}; choose train or all")
        self.reweighter: Reweighter = FullBatchReweighter(self._compute_weights)
        self.edge_mask: Tensor | None = None
        self._extrapolated_graph: Graph | None = None
        self._extrapolated_nodes: _NodeSet | None = None
        self._train_nodes: tuple[_NodeSet, Tensor] | None = None  # with their training mask
        self._neighbor_graph_cache: _NeighborGraphCache | None = None

    def extrapolate(
        self,
        x: Tensor,
        graph: Any,
        progress: float | None = None,
        *,
        mask: Tensor | None = None,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> tuple[Any, ...]:
        """Samples this step's features and graph, and stores the graph for `loss`.

        Args:
            x: [N, F] node features, dense or sparse CSR.
            graph: an `edge_index` [2, E], a `Graph`, a `Data` or `Batch` or, if `edge_drop` is 0,
                a sparse matrix. A `Data` provides the defaults of `edge_weight` and `batch`.
            progress: the completed fraction of training, in [0, 1]. It is required if
                `feature_swap` is above 0.
            mask: the training nodes, which are the donors, as [N] booleans or [n] indices. The
                default is the mask of the latest step's first `loss` outside `torch.no_grad`, if
                that step had the same `x` and `graph`. Otherwise no features are swapped, so
                mini-batches require this argument.
            edge_weight: [E] non-negative values, which the flow also uses.
            edge_attr: [E, *] edge features.
            batch: [N], each node's graph in a batch of graphs. A donor is from the same graph.

        Returns:
            The features [N, F], which are not rescaled, and a graph of the argument's type. Then
            `edge_weight` and `edge_attr` for that graph, each only if it was passed. A returned
            `Data` is a copy with the new features, in which all edge attributes match the edges.
        """
        data = graph if is_data(graph) else None
        flow_weight = edge_weight
        if data is not None:
            graph = data.edge_index
            flow_weight = data.edge_weight if edge_weight is None else edge_weight
            batch = data.batch if batch is None else batch
        full_graph = self._convert_graph(graph, num_nodes=x.shape[0])
        if flow_weight is not None:
            full_graph = full_graph.with_edge_weight(flow_weight)
        if edge_attr is not None and len(edge_attr) != full_graph.num_edges:
            raise InputError(
                f"edge_attr has {len(edge_attr)} rows for {full_graph.num_edges} edges"
            )
        nodes = _NodeSet(x.detach(), full_graph.topology)
        if self.feature_swap > 0:
            if progress is None:
                raise InputError(
                    f"feature_swap={self.feature_swap} requires progress; pass epoch / epochs, or "
                    "set feature_swap=0"
                )
            if batch is not None:
                _check_batch(batch, x)
            probability = self.feature_swap * checks.check_float("progress", progress, 1)
            x = swap_rows(x, probability, self._get_donor_mask(nodes, mask), batch)
        self._extrapolated_nodes = nodes
        self._extrapolated_graph = full_graph
        self.edge_mask = None
        if self.edge_drop > 0:
            self._extrapolated_graph, self.edge_mask = drop_edges(full_graph, self.edge_drop)
        if self.feature_mask > 0:
            x = mask_columns(x, self.feature_mask)

        if isinstance(graph, Graph):  # it retains the dropped edges, with weight 0
            graph = self._extrapolated_graph
            edge_weight = None if edge_weight is None else graph.edge_weight
        elif self.edge_mask is not None:
            edge_weight = None if edge_weight is None else edge_weight[self.edge_mask]
            edge_attr = None if edge_attr is None else edge_attr[self.edge_mask]
            if data is None:
                graph = graph[:, self.edge_mask]
        if data is not None:
            graph = copy_data(data, x, self.edge_mask)
        return x, graph, *(values for values in (edge_weight, edge_attr) if values is not None)

    def loss(self, node_losses: Tensor, mask: Tensor | None = None) -> Tensor:
        """Returns the scalar loss, weighted by the flow on the graph of the latest `extrapolate`.

        Args:
            node_losses: [n] with one loss per labeled node, or [N] with one per node. Trailing
                dimensions, as for multi-label or regression targets, are averaged.
            mask: the labeled nodes, as [N] booleans or [n] indices. The default is all nodes.
        """
        nodes = self._extrapolated_nodes
        if self._extrapolated_graph is None or nodes is None:
            raise RuntimeError(
                "call extrapolate() before loss(), even if edge_drop, feature_mask and "
                "feature_swap are 0"
            )
        if node_losses.dim() > 1:
            node_losses = node_losses.flatten(1).mean(dim=1)
        self.weights = self._compute_weights(node_losses, self._extrapolated_graph, mask)
        self.node_losses = node_losses.detach()
        if mask is None:
            mask = torch.ones_like(self.weights, dtype=torch.bool)
        # A validation loss must not make its nodes the donors of the next step.
        is_first_loss = self._train_nodes is None or self._train_nodes[0] is not nodes
        if is_first_loss and torch.is_grad_enabled():
            self._train_nodes = (nodes, mask)
        return compute_weighted_sum(self.weights, node_losses)

    @property
    def effective_sample_size(self) -> float:
        """`1 / sum(weights^2)` of the latest weights. For n equal weights it is n."""
        sum_of_squares = float(self._get_latest_weights().square().sum())
        return 1 / sum_of_squares if sum_of_squares else 0.0

    @property
    def largest_weight(self) -> float:
        """The maximum of the latest weights."""
        weights = self._get_latest_weights()
        return float(weights.max()) if len(weights) else 0.0

    def start(self, full_batch: Batch, sampled: bool = False) -> None:
        if not sampled:
            self._set_train_nodes(full_batch)
            return
        graph = full_batch.graph
        if self.neighbours > 0:
            graph = self._get_neighbor_graph(graph, full_batch.mask)
        memory = self._create_flow_memory(graph, full_batch.mask)
        self.state["memory"] = memory
        self.reweighter = CachedReweighter(memory)

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        self._set_train_nodes(batch)
        x, graph = self.extrapolate(batch.x, batch.graph, batch.progress)
        batch = replace(batch, x=x, graph=graph)
        losses = batch.node_losses(model)
        weights = self.reweighter.compute_weights(losses, batch)
        self.node_losses = self.reweighter.node_losses
        self.weights = self.reweighter.weights
        yield compute_weighted_sum(weights, losses)

    def _set_train_nodes(self, batch: Batch) -> None:
        self._train_nodes = (_NodeSet(batch.x, batch.graph.topology), batch.targets >= 0)

    def _get_donor_mask(self, nodes: _NodeSet, mask: Tensor | None) -> Tensor | None:
        """Returns the `donor_mask` for `swap_rows`."""
        if self.donors == "all":
            return None
        num_nodes = nodes.x.shape[0]
        if mask is not None:
            checks.check_tensor("mask", mask)
            if mask.dtype != torch.bool:
                checks.check_index_vector("mask", mask)
                checks.check_node_indices("mask", mask, num_nodes)
                if len(mask.unique()) < len(mask):
                    raise InputError("mask repeats a node index; if it is 0 or 1, pass mask.bool()")
            elif mask.shape != (num_nodes,):
                raise InputError(f"mask has shape {list(mask.shape)}, but x has {num_nodes} rows")
            return mask
        if self._train_nodes is not None and self._train_nodes[0].matches(nodes):
            return self._train_nodes[1]
        if self._extrapolated_nodes is not None:  # no `loss` can precede the first step
            warnings.warn(
                "no features are swapped, because the training nodes of this x and graph are "
                "unknown; pass them as extrapolate(x, graph, progress, mask=train_mask)",
                stacklevel=3,
            )
        return torch.zeros(num_nodes, dtype=torch.bool, device=nodes.x.device)

    def _convert_graph(self, graph: Any, num_nodes: int) -> Graph:
        if isinstance(graph, Graph):
            return graph
        if not isinstance(graph, Tensor):
            raise TypeError(
                f"graph is a {type(graph).__name__}; pass its edge_index, or Graph(graph)"
            )
        if graph.layout != torch.strided and self.edge_drop > 0:
            raise TypeError(
                f"edge_drop is {self.edge_drop}, but graph is a sparse matrix; pass its "
                "edge_index, or Graph(graph)"
            )
        edge_index, _ = read_structure(graph)
        topology = get_topology(edge_index, num_nodes, graph)
        previous = self._extrapolated_graph
        if previous is not None and previous.topology is topology:
            return previous.with_edge_weight(None)  # avoids a new cache entry in every step
        return Graph.from_topology(topology)

    def _compute_weights(self, losses: Tensor, graph: Graph, mask: Tensor | None) -> Tensor:
        if self.neighbours > 0:
            graph, _ = drop_edges(self._get_neighbor_graph(graph, mask), self.edge_drop)
        return self._compute_flow_weights(losses, graph, mask)

    def _get_neighbor_graph(self, graph: Graph, mask: Tensor | None) -> Graph:
        """Returns TAR-N's cached graph. The search uses all edges, including dropped ones."""
        labeled_index = torch.arange(graph.num_nodes, device=graph.device)
        if mask is not None:
            labeled_index = labeled_index[mask]
        cache = self._neighbor_graph_cache
        if (
            cache is None
            or cache.topology is not graph.topology
            or not torch.equal(cache.labeled_index, labeled_index)
        ):
            neighbor_graph = link_nearest_labeled(graph, labeled_index, self.neighbours)
            cache = _NeighborGraphCache(graph.topology, labeled_index, neighbor_graph)
            self._neighbor_graph_cache = cache
        return cache.neighbor_graph

    def _get_latest_weights(self) -> Tensor:
        if self.weights is None:
            raise RuntimeError("no weights have been computed yet; call loss() first")
        return self.weights


@dataclass
class PaperTAR(TAR):
    """Algorithm 1 of the paper, with the paper's search space and defaults in the middle of it.

    It takes the options of `TAR`. By default it drops edges and masks feature columns, and swaps
    no features, so `extrapolate` needs no `progress`.
    """

    name = "tar-paper"

    edge_drop: float = tunable(0.2, (0.0, 0.2, 0.4))
    feature_mask: float = tunable(0.2, (0.0, 0.2, 0.4))
    feature_swap: float = 0.0
    _: KW_ONLY
    steps: int = tunable(10, (0, 1, 3, 5, 10, 20))
    beta: float = tunable(0.1, (0.001, 0.01, 0.1, 1.0))
    step_size: float = tunable(0.01, (0.001, 0.01, 0.1))


def _check_batch(batch: Tensor, x: Tensor) -> None:
    checks.check_index_vector("batch", batch)
    checks.check_same_device("batch", batch, x.device)
    if len(batch) != x.shape[0]:
        raise InputError(f"batch has {len(batch)} elements, but x has {x.shape[0]} rows")


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """Compares two dense or sparse CSR tensors. It does not read those that share their memory."""
    if (first.layout, first.device, first.shape) != (second.layout, second.device, second.shape):
        return False
    if first.layout == torch.sparse_csr:
        return (
            _are_equal(first.crow_indices(), second.crow_indices())
            and _are_equal(first.col_indices(), second.col_indices())
            and _are_equal(first.values(), second.values())
        )
    return first.is_set_to(second) or torch.equal(first, second)
