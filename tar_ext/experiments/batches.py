"""Converts a node task into the batches that methods train on."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch_geometric import utils
from torch_geometric.data import Data

from tar_ext.datasets import NodeTask
from tar_ext.datasets.splits import compute_degree_features
from tar_ext.distributed import SharedBatch
from tar_ext.graph import Graph
from tar_ext.graph.sampling import SubgraphLoader
from tar_ext.methods import Batch

# Features this sparse and this wide are multiplied faster as a CSR matrix.
_MAX_SPARSE_DENSITY = 0.02
_MIN_SPARSE_CHANNELS = 512


@dataclass(frozen=True, kw_only=True)
class MiniBatch(Batch):
    """This rank's subgraph of n nodes, with the losses of the M training nodes of all ranks.

    Attributes:
        shared_batch: gathers the values of the training nodes from all ranks.
        loss_index: the rows of `x` for which this rank computes a loss.
        local_n_id: [n], the index of each row of `x` in the full graph.
        local_y: [n], the label of each row of `x`, and -1 outside the training nodes.
        loss_weights: [M], the weights that correct for the sampling probabilities.
    """

    shared_batch: SharedBatch
    loss_index: Tensor
    local_n_id: Tensor
    local_y: Tensor
    loss_weights: Tensor

    @property
    def targets(self) -> Tensor:
        return self.local_y

    def collect(self, values: Tensor) -> Tensor:
        return self.shared_batch.gather(values[self.loss_index])

    def collect_all(self, values: Tensor) -> tuple[Tensor, Tensor]:
        shared_batch = SharedBatch(self.local_n_id)
        return shared_batch.gather(values), shared_batch.n_id

    def shares(self) -> Tensor:
        return self.loss_weights


def make_full_batch(
    task: NodeTask, device: torch.device, allow_sparse: bool, node_mask: Tensor | None = None
) -> Batch:
    """Returns the full graph, with labels, environments and domains -1 outside `train_mask`.

    Args:
        task: the task whose graph is converted. Its schema standardizes the features.
        device: the device of the result.
        allow_sparse: whether sparse features may be converted to a CSR matrix.
        node_mask: [N] booleans. If given, the result is the subgraph that these nodes induce.
    """
    data = task.data
    nodes = slice(None) if node_mask is None else node_mask
    x = data.x[nodes]
    edge_index = data.edge_index
    edge_weight = data.edge_weight
    if node_mask is not None:
        edge_index, edge_weight = utils.subgraph(
            node_mask, edge_index, edge_weight, relabel_nodes=True
        )
        if task.schema is not None and not task.schema.feature_columns:
            # The degrees in `data.x` count the edges to nodes outside the subgraph.
            x = compute_degree_features(Data(edge_index=edge_index, num_nodes=len(x)))
    if task.schema is not None:
        x = task.schema.standardize(x)
    if allow_sparse and _benefits_from_sparse_layout(x):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")  # torch warns that CSR support is in beta
            x = x.to_sparse_csr()
    if edge_weight is not None:
        edge_weight = edge_weight.to(device)

    def mask_held_out_nodes(values: Tensor) -> Tensor:
        return values.masked_fill(~data.train_mask, -1)[nodes].to(device)

    return Batch(
        x=x.to(device),
        graph=Graph(edge_index.to(device), len(x), edge_weight),
        y=mask_held_out_nodes(data.y),
        mask=data.train_mask[nodes].to(device),
        env_id=mask_held_out_nodes(data.env_id),
        domain_id=mask_held_out_nodes(data.domain_id),
        num_classes=task.num_classes,
    )


def generate_minibatches(
    full_batch: Batch, loader: SubgraphLoader, epoch: int, device: torch.device
) -> Iterator[Batch]:
    """Yields an epoch's mini-batches on `device`, skipping those without a training node.

    Args:
        full_batch: the full graph, on the CPU.
        loader: samples the subgraphs of this rank.
        epoch: the epoch, counted from 1.
        device: the device to train on.
    """
    num_train_nodes = full_batch.mask.sum()
    for subgraph_n_id, subgraph, loss_index in loader.sample_epoch(epoch):
        shared_batch = SharedBatch(subgraph_n_id[loss_index].to(device))
        loss_n_id = shared_batch.n_id.cpu()
        if len(loss_n_id) == 0:
            continue
        if loader.inclusion is None:
            loss_weights = torch.full(loss_n_id.shape, 1 / len(loss_n_id))
        else:
            loss_weights = 1 / (num_train_nodes * loader.inclusion[loss_n_id])
        yield MiniBatch(
            x=full_batch.x[subgraph_n_id].to(device),
            graph=subgraph.to(device),
            y=full_batch.y[loss_n_id].to(device),
            mask=full_batch.mask[loss_n_id].to(device),
            env_id=full_batch.env_id[loss_n_id].to(device),
            domain_id=full_batch.domain_id[loss_n_id].to(device),
            num_classes=full_batch.num_classes,
            n_id=shared_batch.n_id,
            shared_batch=shared_batch,
            loss_index=loss_index.to(device),
            local_n_id=subgraph_n_id.to(device),
            local_y=full_batch.y[subgraph_n_id].to(device),
            loss_weights=loss_weights.to(device),
        )


def _benefits_from_sparse_layout(x: Tensor) -> bool:
    if x.shape[1] < _MIN_SPARSE_CHANNELS:
        return False
    return bool(x.count_nonzero() < _MAX_SPARSE_DENSITY * x.numel())
