"""Subgraph samplers for mini-batch training, implemented in PyTorch on the CPU."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from tar_ext import checks
from tar_ext.graph.csr import expand_ranges, get_csr
from tar_ext.graph.prepared import Graph
from tar_ext.seeding import derive_seed

# GraphSAINT's bounds on its estimates, as in PyG's GraphSAINTSampler.
MAX_EDGE_NORM = 1e4
UNSAMPLED_EDGE_NORM = 0.1
UNSAMPLED_NODE_COUNT = 0.1


class Subgraph(NamedTuple):
    """An induced subgraph.

    Attributes:
        n_id: [n] sorted node indices in the full graph.
        graph: all edges between those nodes with their weights, relabeled to positions in `n_id`.
        loss_index: the positions in `n_id` of the nodes that contribute a loss.
    """

    n_id: Tensor
    graph: Graph
    loss_index: Tensor


class SubgraphLoader(NamedTuple):
    """A sampler that is bound to one graph, seed and rank.

    Attributes:
        sample_epoch: yields this rank's subgraphs for an epoch. Every rank gets the same number.
        inclusion: [N], the probability that a step includes a node's loss on any rank, or None if
            all training nodes have the same probability.
    """

    sample_epoch: Callable[[int], Iterator[Subgraph]]
    inclusion: Tensor | None


@dataclass(frozen=True)
class Neighbours:
    """Neighbor sampling. In each epoch, every training node is a seed node of exactly one batch.

    Args:
        batch_size: the maximum number of seed nodes in one rank's batch.
        fanout: for each hop, the maximum number of incoming edges sampled per frontier node.
    """

    name: ClassVar[str] = "neighbours"

    batch_size: int = 1024
    fanout: tuple[int, ...] = (10, 10)

    def __post_init__(self) -> None:
        checks.check_int("batch_size", self.batch_size, checks.MAX_SIZE, min_value=1)
        for num_neighbors in self.fanout:
            checks.check_int("fanout", num_neighbors, checks.MAX_SIZE, min_value=1)

    def create_loader(
        self, graph: Graph, mask: Tensor, seed: int, rank: int, world_size: int
    ) -> SubgraphLoader:
        """Binds the sampler to a CPU `graph`, whose training nodes are `mask` ([N] booleans)."""
        train_index = mask.nonzero().squeeze(1)
        inducer = _SubgraphInducer(graph)
        num_batches = world_size * math.ceil(len(train_index) / (world_size * self.batch_size))

        def sample_epoch(epoch: int) -> Iterator[Subgraph]:
            perm = torch.randperm(len(train_index), generator=_create_generator(seed, epoch))
            seed_batches = train_index[perm].tensor_split(num_batches)
            for batch_index in range(rank, num_batches, world_size):
                seed_nodes = seed_batches[batch_index]
                generator = _create_generator(seed, epoch, batch_index)
                n_id = self._sample_nodes(graph, seed_nodes, generator)
                edge_index, edge_id = inducer.induce_edges(n_id)
                edge_weight = None if graph.edge_weight is None else graph.edge_weight[edge_id]
                loss_index = torch.searchsorted(n_id, seed_nodes)
                yield Subgraph(n_id, Graph(edge_index, len(n_id), edge_weight), loss_index)

        return SubgraphLoader(sample_epoch, inclusion=None)

    def _sample_nodes(self, graph: Graph, seed_nodes: Tensor, generator: torch.Generator) -> Tensor:
        csr = get_csr(graph.topology, "dst")
        visited = seed_nodes
        frontier = seed_nodes
        for max_neighbors in self.fanout:
            row_start = csr.rowptr[frontier].long()
            degree = csr.rowptr[frontier + 1] - row_start
            num_samples = degree.clamp(max=max_neighbors)
            # Stratified sampling without replacement: split each row into num_samples ranges of
            # equal length, and sample one edge from each.
            row, stratum = expand_ranges(torch.zeros_like(num_samples), num_samples)
            row_degree = degree[row]
            num_strata = num_samples[row]
            stratum_start = row_degree * stratum // num_strata
            stratum_end = row_degree * (stratum + 1) // num_strata
            offset = stratum_start + _sample_below(stratum_end - stratum_start, generator)
            neighbors = csr.col[row_start[row] + offset].unique().long()
            frontier = neighbors[~torch.isin(neighbors, visited, assume_unique=True)]
            visited = torch.cat([visited, frontier])
        return _deduplicate_and_pad(visited)


@dataclass(frozen=True)
class RandomWalks:
    """GraphSAINT's random walk sampler and bias correction, as used by the GOOD benchmark.

    Args:
        batch_size: the number of root nodes, sampled from all nodes with replacement.
        length: the number of steps of a walk, which follows outgoing edges.
        batches: the number of subgraphs per epoch, summed over all ranks.
        coverage: the mean number of times that each node is sampled to estimate the correction.
    """

    name: ClassVar[str] = "walks"

    batch_size: int = 2048
    length: int = 3
    batches: int = 10
    coverage: int = 100

    def __post_init__(self) -> None:
        for option in fields(self):
            checks.check_int(option.name, getattr(self, option.name), checks.MAX_SIZE, min_value=1)

    def create_loader(
        self, graph: Graph, mask: Tensor, seed: int, rank: int, world_size: int
    ) -> SubgraphLoader:
        """Binds the sampler to a CPU `graph`, whose training nodes are `mask` ([N] booleans)."""
        inducer = _SubgraphInducer(graph)
        edge_norm, node_probability = self._estimate_correction(graph, inducer, seed)
        if graph.edge_weight is not None:
            edge_norm = (edge_norm * graph.edge_weight).clamp_(max=checks.MAX_EDGE_WEIGHT)

        def sample_epoch(epoch: int) -> Iterator[Subgraph]:
            for first_batch_index in range(0, self.batches, world_size):
                generator = _create_generator(seed, epoch, first_batch_index + rank)
                n_id = self._sample_nodes(graph, generator)
                edge_index, edge_id = inducer.induce_edges(n_id)
                subgraph = Graph(edge_index, len(n_id), edge_norm[edge_id])
                yield Subgraph(n_id, subgraph, loss_index=mask[n_id].nonzero().squeeze(1))

        inclusion = 1 - (1 - node_probability) ** world_size
        return SubgraphLoader(sample_epoch, inclusion.float())

    def _estimate_correction(
        self, graph: Graph, inducer: "_SubgraphInducer", seed: int
    ) -> tuple[Tensor, Tensor]:
        """Returns GraphSAINT's edge weights [E], and each node's probability per subgraph [N]."""
        node_counts = torch.zeros(graph.num_nodes)
        edge_counts = torch.zeros(graph.num_edges)
        num_subgraphs = 0
        num_sampled_nodes = 0
        min_sampled_nodes = self.coverage * graph.num_nodes
        with tqdm(
            desc="estimating", total=min_sampled_nodes, leave=False, delay=2, disable=None
        ) as progress_bar:
            while num_sampled_nodes < min_sampled_nodes or num_subgraphs % self.batches != 0:
                n_id = self._sample_nodes(graph, _create_generator(seed, "estimate", num_subgraphs))
                _, edge_id = inducer.induce_edges(n_id)
                node_counts[n_id] += 1
                edge_counts[edge_id] += 1
                num_subgraphs += 1
                num_sampled_nodes += len(n_id)
                progress_bar.update(len(n_id))
        edge_norm = node_counts[graph.edge_index[0]] / edge_counts
        edge_norm.clamp_(max=MAX_EDGE_NORM).nan_to_num_(UNSAMPLED_EDGE_NORM)
        return edge_norm, node_counts.double().clamp_(min=UNSAMPLED_NODE_COUNT) / num_subgraphs

    def _sample_nodes(self, graph: Graph, generator: torch.Generator) -> Tensor:
        csr = get_csr(graph.topology, "src")
        current = torch.randint(graph.num_nodes, (self.batch_size,), generator=generator)
        visited = [current]
        for _ in range(self.length):
            row_start = csr.rowptr[current]
            degree = csr.rowptr[current + 1] - row_start
            has_edges = degree > 0  # a walk ends at a node without outgoing edges
            offset = _sample_below(degree[has_edges], generator)
            current = csr.col[row_start[has_edges] + offset].long()
            visited.append(current)
        return _deduplicate_and_pad(torch.cat(visited))


Sampler = Neighbours | RandomWalks
SAMPLERS: dict[str, type[Sampler]] = {Neighbours.name: Neighbours, RandomWalks.name: RandomWalks}


class _SubgraphInducer:
    """Extracts induced subgraphs in time that is independent of the full graph's size."""

    def __init__(self, graph: Graph) -> None:
        self._csr = get_csr(graph.topology, "dst")
        # Maps a node to its position in n_id during a call. Between calls, all entries are -1.
        self._local_index = torch.full((graph.num_nodes,), -1)

    def induce_edges(self, n_id: Tensor) -> tuple[Tensor, Tensor]:
        """Finds the edges between the distinct nodes `n_id`.

        Returns:
            edge_index: [2, e], relabeled to positions in `n_id`.
            edge_id: [e], their columns in the full graph's `edge_index`.
        """
        csr = self._csr
        dst, csr_index = expand_ranges(csr.rowptr[n_id], csr.rowptr[n_id + 1])
        self._local_index[n_id] = torch.arange(len(n_id))
        src = self._local_index.index_select(0, csr.col.index_select(0, csr_index))
        self._local_index[n_id] = -1
        internal = (src >= 0).nonzero().squeeze(1)
        return torch.stack([src[internal], dst[internal]]), csr.edge_id[csr_index[internal]].long()


def _create_generator(*seed_parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed("sample", *seed_parts))


def _sample_below(upper_bounds: Tensor, generator: torch.Generator) -> Tensor:
    """Samples a uniform integer in [0, bound) for each element of `upper_bounds`."""
    return torch.randint(2**62, upper_bounds.shape, generator=generator) % upper_bounds


def _deduplicate_and_pad(nodes: Tensor) -> Tensor:
    """Returns the sorted, distinct nodes. Batch norm needs 2, so fewer get nodes 0 and 1 added."""
    nodes = nodes.unique()
    return nodes if len(nodes) > 1 else torch.cat([nodes, torch.arange(2)]).unique()
