"""The recommenders against PyG: an epoch of LightGCN, and an iteration of stable learning."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn.models import LightGCN as PygLightGCN
from torch_geometric.utils import to_torch_csr_tensor

from tar_ext.methods import Stable
from tar_ext.models import LightGCN, StableRecommender
from tar_ext.ranking import triple_sampler
from tar_ext.recommender import StableObjective, TripleBatch
from tar_ext.testing import generate_interactions

from .measure import Case, Implementation, create_training_run
from .recommender_baselines import PygStableRecommender


class DatasetSize(NamedTuple):
    num_users: int
    num_items: int
    num_interactions: int


SIZES = {
    "small": DatasetSize(num_users=200, num_items=300, num_interactions=3000),
    "paper-sized": DatasetSize(num_users=9052, num_items=20_392, num_interactions=180_792),
}
WORKLOADS = tuple(SIZES)
HIDDEN_CHANNELS = 64
NUM_LAYERS = 3
LEARNING_RATE = 0.001
LIGHTGCN_BATCH_SIZE = 8192
STABLE_BATCH_SIZE = 512


def create_cases(name: str, device: torch.device, include_compiled: bool) -> Iterator[Case]:
    benchmark = RecommenderBenchmark(name, device, include_compiled)
    yield benchmark.create_lightgcn_case()
    yield benchmark.create_stable_case()


class RecommenderBenchmark:
    """Generated interactions, and the cases that run on them.

    tar_ext samples its triples in the timed region, and the baselines reuse one sample. The results
    are therefore not compared.
    """

    def __init__(self, name: str, device: torch.device, include_compiled: bool) -> None:
        self.workload_name = name
        self.device = device
        self.include_compiled = include_compiled
        self.num_users, self.num_items, num_interactions = SIZES[name]
        interactions = generate_interactions(self.num_users, self.num_items, num_interactions)
        self.interactions = interactions.to(device)
        users = torch.arange(self.num_users, device=device)
        self.sample_triples = triple_sampler(self.interactions, self.num_items, users)

    def create_lightgcn_case(self) -> Case:
        num_nodes = self.num_users + self.num_items
        num_triples = self.interactions.shape[1]
        model = LightGCN(
            self.interactions, self.num_users, self.num_items, HIDDEN_CHANNELS, NUM_LAYERS
        ).to(self.device)
        pyg_triples = self.sample_triples(num_triples)
        pyg_triples[1:] += self.num_users

        def compute_losses() -> Iterator[Tensor]:
            for triples in self.sample_triples(num_triples).split(LIGHTGCN_BATCH_SIZE, dim=1):
                yield model(triples).mean()

        def create_baseline(
            label: str,
            graph: Tensor,
            edge_weight: Tensor | None = None,
            normalize: bool = False,
            is_compiled: bool = False,
        ) -> Implementation:
            baseline = PygLightGCN(num_nodes, HIDDEN_CHANNELS, NUM_LAYERS, normalize=normalize)
            baseline.to(self.device)
            if is_compiled:
                baseline.compile(dynamic=False)

            def compute_baseline_losses() -> Iterator[Tensor]:
                for user, positive, negative in pyg_triples.split(LIGHTGCN_BATCH_SIZE, dim=1):
                    label_index = torch.stack([user.repeat(2), torch.cat([positive, negative])])
                    positive_rank, negative_rank = baseline(graph, label_index, edge_weight).chunk(
                        2
                    )
                    yield baseline.recommendation_loss(
                        positive_rank, negative_rank, node_id=label_index.unique()
                    )

            run = create_training_run(baseline, compute_baseline_losses, LEARNING_RATE)
            return Implementation(label, "baseline", run)

        # The CSR and compiled baselines normalize the graph once, outside the timed region.
        edge_index = model.graph.edge_index.long()
        edge_weight = torch.bincount(edge_index[1])[edge_index].prod(dim=0).rsqrt()
        run = create_training_run(model, compute_losses, LEARNING_RATE)
        implementations = [
            Implementation("tar_ext", "tar_ext", run),
            create_baseline("PyG", edge_index, normalize=True),
            create_baseline("PyG, CSR", to_torch_csr_tensor(edge_index, edge_weight, num_nodes)),
        ]
        if self.include_compiled:
            implementations.append(
                create_baseline("PyG, compiled", edge_index, edge_weight, is_compiled=True)
            )
        return Case(self.workload_name, "LightGCN epoch", implementations, tolerance=None)

    def create_stable_case(self) -> Case:
        user_group = torch.rand(self.num_users, device=self.device) < 0.5
        objective = StableObjective(Stable(), user_group, train_mask=torch.ones_like(user_group))
        model = StableRecommender(
            self.interactions,
            self.num_users,
            self.num_items,
            HIDDEN_CHANNELS,
            NUM_LAYERS,
            num_envs=objective.num_envs,
        ).to(self.device)
        pyg_triples = self.sample_triples(STABLE_BATCH_SIZE)
        environments = objective.environments[:, pyg_triples[0]]

        def compute_losses() -> Iterator[Tensor]:
            batch = TripleBatch(self.sample_triples(STABLE_BATCH_SIZE))
            return objective.compute_losses(model, batch)

        def create_baseline(label: str, is_compiled: bool) -> Implementation:
            baseline = PygStableRecommender(
                self.interactions, self.num_users, self.num_items, HIDDEN_CHANNELS, NUM_LAYERS
            ).to(self.device)
            if is_compiled:
                baseline.compile(dynamic=False)
            compute_baseline_losses = partial(baseline.compute_losses, pyg_triples, environments)
            run = create_training_run(baseline, compute_baseline_losses, LEARNING_RATE)
            return Implementation(label, "baseline", run)

        run = create_training_run(model, compute_losses, LEARNING_RATE)
        implementations = [
            Implementation("tar_ext", "tar_ext", run),
            create_baseline("MessagePassing", is_compiled=False),
        ]
        if self.include_compiled:
            implementations.append(create_baseline("MessagePassing, compiled", is_compiled=True))
        return Case(self.workload_name, "stable iteration", implementations, tolerance=None)
