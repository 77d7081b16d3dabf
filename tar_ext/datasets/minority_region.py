"""A synthetic task with a connected minority region, and label noise on all training nodes."""

import torch
from torch import Tensor
from torch_geometric.data import Data

from tar_ext.datasets.edges import symmetrize_edges
from tar_ext.datasets.task import NodeTask

NUM_NODES = 6000
NUM_FEATURES = 8
EDGES_PER_NODE = 3
MINORITY_FRACTION = 0.1
# These edges have a uniform target. The others stay within one region and class.
RANDOM_EDGE_FRACTION = 0.2
INVARIANT_SIGNAL = 0.3
SPURIOUS_SIGNAL = 1.5


def generate_minority_region_task(label_noise: float) -> NodeTask:
    """Generates a binary task whose strongest feature has the opposite sign in the minority.

    Feature 0 correlates with the class everywhere, and feature 1 more strongly but with a sign that
    depends on the region. Both regions have equally many validation nodes in expectation. The test
    nodes are scored by region.

    Args:
        label_noise: the probability that a training label is flipped.
    """
    generator = torch.Generator().manual_seed(0)

    def sample_mask(probability: float, size: int = NUM_NODES) -> Tensor:
        return torch.rand(size, generator=generator) < probability

    y = sample_mask(0.5).long()
    region = sample_mask(MINORITY_FRACTION).long()

    src = torch.arange(NUM_NODES).repeat(EDGES_PER_NODE)
    block = 2 * region + y
    block_membership = (block == torch.arange(4).unsqueeze(1)).float()
    dst_by_block = block_membership.multinomial(len(src), replacement=True, generator=generator)
    same_block_dst = dst_by_block[block[src], torch.arange(len(src))]
    uniform_dst = torch.randint(NUM_NODES, src.shape, generator=generator)
    dst = torch.where(sample_mask(RANDOM_EDGE_FRACTION, len(src)), uniform_dst, same_block_dst)

    x = torch.randn(NUM_NODES, NUM_FEATURES, generator=generator)
    class_sign = 2 * y - 1
    x[:, 0] += INVARIANT_SIGNAL * class_sign
    x[:, 1] += SPURIOUS_SIGNAL * class_sign * (1 - 2 * region)

    train_mask = sample_mask(0.5)
    minority_val_mask = sample_mask(0.4)
    majority_val_mask = sample_mask(0.4 * MINORITY_FRACTION / (1 - MINORITY_FRACTION))
    val_mask = ~train_mask & torch.where(region == 1, minority_val_mask, majority_val_mask)
    test_mask = ~train_mask & ~val_mask
    is_flipped = train_mask & sample_mask(label_noise)
    data = Data(
        x=x,
        edge_index=symmetrize_edges(torch.stack([src, dst]), NUM_NODES),
        y=torch.where(is_flipped, 1 - y, y),
        env_id=torch.where(train_mask, region, -1),  # Of the compared methods, GroupDRO reads it.
        domain_id=region,
        train_mask=train_mask,
        val_mask=val_mask,
        id_val_mask=val_mask,
        test_mask=test_mask,
        id_test_mask=test_mask,
    )
    return NodeTask(
        name="region",
        shift=f"noise-{label_noise}",
        data=data,
        num_classes=2,
        domain_names=["majority", "minority"],
    )
