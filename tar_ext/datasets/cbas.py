"""GOOD-CBAS: house motifs on a Barabási-Albert graph, with colors as spurious features."""

from random import Random

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from tar_ext.datasets.edges import symmetrize_edges
from tar_ext.datasets.partition import (
    GOOD_SEED,
    Partition,
    make_holdout_partition,
    sample_permutation,
)
from tar_ext.datasets.splits import apply_partition
from tar_ext.datasets.task import NodeTask

NUM_BASE_NODES = 300
NUM_EDGES_PER_NODE = 5
NUM_HOUSES = 80
NUM_ENVIRONMENTS = 5
HOUSE_EDGE_INDEX = ((0, 1, 2, 3, 0, 1), (1, 2, 3, 0, 4, 4))
HOUSE_LABELS = (1, 1, 2, 2, 3)
CLASS_NAMES = ("base", "house middle", "house bottom", "house top")
COVARIATE_COLORS = {
    "red": (1, 0, 0, 0.5),
    "green": (0, 1, 0, 0.7),
    "blue": (0, 0, 1, 0.3),
    "yellow": (1, 1, 0, 0.4),
    "cyan": (0, 1, 1, 0.6),
    "magenta": (1, 0, 1, 1),
    "black": (0, 0, 0, 0.1),
}
CONCEPT_COLORS = {
    "red": (1, 0, 0, 0.5),
    "green": (0, 1, 0, 0.7),
    "blue": (0, 0, 1, 0.3),
    "yellow": (1, 1, 0, 0.2),
}
# The probability that a node's color is set to its label, in each environment, then in the
# validation set and the test set.
CONCEPT_CORRELATIONS = (0.95, 0.9, 0.85, 0.8, 0.75, 0.3, 0.0)


def generate_cbas(shift: str, seed: int) -> NodeTask:
    """Generates the graph and GOOD's split for a "covariate" or a "concept" `shift`."""
    y = torch.tensor((0,) * NUM_BASE_NODES + HOUSE_LABELS * NUM_HOUSES)
    num_nodes = len(y)
    rng = Random(seed)
    permutation = sample_permutation(num_nodes, rng)
    color_id = np.empty_like(permutation)
    # Also computed for a concept shift: GOOD draws both splits from one generator, in order.
    blocks = _split_into_blocks(permutation, holdout_size=num_nodes // 10)
    partition = _partition_blocks(blocks, rng)
    if shift == "covariate":
        colors = COVARIATE_COLORS
        for index, block in enumerate(blocks):
            color_id[block] = index
    else:
        colors = CONCEPT_COLORS
        blocks = _split_into_blocks(permutation, holdout_size=num_nodes // 5)
        for block, correlation in zip(blocks, CONCEPT_CORRELATIONS, strict=True):
            for node in block:
                random_color_id = rng.randrange(len(colors))
                color_id[node] = y[node] if rng.random() < correlation else random_color_id
        partition = _partition_blocks(blocks, rng)
    x = torch.tensor(list(colors.values()), dtype=torch.float32)[color_id]
    data = Data(x=x, edge_index=symmetrize_edges(_generate_ba_shapes_edges(), num_nodes), y=y)
    return NodeTask(
        name="cbas",
        shift=shift,
        data=apply_partition(data, partition, color_id),
        num_classes=len(CLASS_NAMES),
        class_names=list(CLASS_NAMES),
        domain_names=list(colors),
        comparable=True,
    )


def _split_into_blocks(nodes: np.ndarray, holdout_size: int) -> list[np.ndarray]:
    """Returns equally large environments, then a validation and a test set of `holdout_size`."""
    pool_size = len(nodes) - 2 * holdout_size
    return np.split(nodes[:pool_size], NUM_ENVIRONMENTS) + np.split(nodes[pool_size:], 2)


def _partition_blocks(blocks: list[np.ndarray], rng: Random) -> Partition:
    *environments, val, test = blocks
    return make_holdout_partition(environments, val, test, holdout_size=len(val), rng=rng)


def _generate_ba_shapes_edges() -> Tensor:
    """Returns the edges of PyG's `BAShapes` at GOOD's seed, without using the global generators."""
    torch_generator = torch.Generator().manual_seed(GOOD_SEED)
    numpy_rng = np.random.RandomState(GOOD_SEED)
    sources = list(range(NUM_EDGES_PER_NODE))
    targets = torch.randperm(NUM_EDGES_PER_NODE, generator=torch_generator).tolist()
    for node in range(NUM_EDGES_PER_NODE, NUM_BASE_NODES):
        sources += [node] * NUM_EDGES_PER_NODE
        targets += numpy_rng.choice(sources + targets, NUM_EDGES_PER_NODE).tolist()
    base_edges = torch.tensor([sources, targets])

    house_offsets = NUM_BASE_NODES + len(HOUSE_LABELS) * torch.arange(NUM_HOUSES)
    house_edges = (torch.tensor(HOUSE_EDGE_INDEX).unsqueeze(2) + house_offsets).flatten(1)
    attachment_nodes = torch.randperm(NUM_BASE_NODES, generator=torch_generator)[:NUM_HOUSES]
    attachment_edges = torch.stack([house_offsets, attachment_nodes])
    return torch.cat([base_edges, house_edges, attachment_edges], dim=1)
