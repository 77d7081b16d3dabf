"""GroupDRO on groups that are derived from the graph."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from tar_ext import checks
from tar_ext.datasets.communities import get_communities
from tar_ext.methods.base import Batch, tunable
from tar_ext.methods.baselines.risks import GroupDRO


@dataclass
class CommunityDRO(GroupDRO):
    """`GroupDRO` whose groups are the Louvain communities instead of `env_id`.

    It also takes the options of `GroupDRO`. At a `rate` of 0, all groups have the same weight.

    Args:
        strength: the weight of the robust loss, from 0 to 1. The mean loss has the remaining
            weight, so 0 is ERM.
        min_size: the communities with fewer training nodes are merged into one group.
    """

    name = "community-dro"
    min_train_envs = 1

    rate: float = tunable(0.01, (0.0, 0.01, 0.1, 1.0))
    strength: float = tunable(1.0, (0.0, 0.5, 1.0))
    min_size: int = tunable(3, (3, 10, 30))

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_float("strength", self.strength, 1)

    def start(self, full_batch: Batch, sampled: bool = False) -> None:
        mask = full_batch.mask
        graph = Data(edge_index=full_batch.graph.edge_index, num_nodes=len(mask))
        community_id = get_communities(graph).to(mask.device)[mask]
        community_id[community_id.bincount()[community_id] < self.min_size] = -1
        group_id = torch.full_like(full_batch.y, -1)
        group_id[mask] = community_id.unique(return_inverse=True)[1]
        self.state.register_buffer("group_id", group_id, persistent=False)
        super().start(replace(full_batch, env_id=group_id), sampled)

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        batch = replace(batch, env_id=batch.select_nodes(self.state.get_buffer("group_id")))
        losses = batch.node_losses(model)
        robust_loss = self._compute_robust_loss(losses, batch)
        yield self.strength * robust_loss + (1 - self.strength) * (batch.shares() @ losses)
