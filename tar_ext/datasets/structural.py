"""Partitions whose shift derives from the structure of the graph alone."""

from random import Random

import numpy as np
from torch_geometric.data import Data

from tar_ext.datasets.communities import get_communities
from tar_ext.datasets.node_properties import NODE_PROPERTIES, build_adjacency
from tar_ext.datasets.partition import Partition

STRUCTURAL_SHIFTS = (*NODE_PROPERTIES, "community")
NUM_DOMAINS = 10
# The fractions of labeled nodes in train, id_val, id_test and val. The remainder is the test set.
PROPERTY_FRACTIONS = (0.3, 0.1, 0.1, 0.1)
# The fractions of labeled nodes in val and test, and then in train, id_val and id_test.
COMMUNITY_UNIFORM_FRACTIONS = (0.1, 0.3)
COMMUNITY_BIASED_FRACTIONS = (0.05, 0.025, 0.025)
MAX_RATE_RATIO = 100.0


def make_structural_partition(
    data: Data, shift: str, labeled_index: np.ndarray, rng: Random
) -> tuple[Partition, np.ndarray]:
    """Partitions the nodes `labeled_index` by one of `STRUCTURAL_SHIFTS`.

    Returns:
        The partition, whose indices refer to `labeled_index`, and the domain of each node
        [num_nodes]: its decile of the shifted quantity from the highest, or -1 if it is unlabeled.
    """
    generator = np.random.default_rng(rng.getrandbits(64))
    if shift == "community":
        community_id = get_communities(data).numpy()[labeled_index]
        partition, labeled_domain_id = _partition_by_community(community_id, generator)
    else:
        values = NODE_PROPERTIES[shift](build_adjacency(data))[labeled_index]
        partition, labeled_domain_id = _partition_by_property(values, generator)
    domain_id = np.full(data.num_nodes, -1)
    domain_id[labeled_index] = labeled_domain_id
    return partition, domain_id


def get_domain_names(shift: str) -> list[str]:
    """Returns the name of each domain of one of `STRUCTURAL_SHIFTS`."""
    quantity = "labeling rate" if shift == "community" else shift
    return [f"{quantity} decile {NUM_DOMAINS - index}" for index in range(NUM_DOMAINS)]


def _partition_by_property(
    values: np.ndarray, generator: np.random.Generator
) -> tuple[Partition, np.ndarray]:
    """Trains on the highest `values` and tests on the lowest. Ties are broken at random."""
    num_nodes = len(values)
    order = np.lexsort((generator.permutation(num_nodes), -values))
    boundaries = _compute_boundaries(num_nodes, PROPERTY_FRACTIONS)
    pool, val, test = np.split(order, boundaries[2:])
    train, id_val, id_test = np.split(generator.permutation(pool), boundaries[:2])
    domain_id = np.empty(num_nodes, dtype=np.int64)
    for index, nodes in enumerate([*np.array_split(pool, 5), val, *np.array_split(test, 4)]):
        domain_id[nodes] = index
    partition = Partition(
        train=train,
        id_val=id_val,
        id_test=id_test,
        val=val,
        test=test,
        train_env_id=domain_id[train],
    )
    return partition, domain_id


def _partition_by_community(
    community_id: np.ndarray, generator: np.random.Generator
) -> tuple[Partition, np.ndarray]:
    """Samples val and test uniformly, and the other splits at a random rate per community."""
    num_nodes = len(community_id)
    rate = (MAX_RATE_RATIO ** generator.random(community_id.max() + 1))[community_id]
    val, test, candidates = np.split(
        generator.permutation(num_nodes),
        _compute_boundaries(num_nodes, COMMUNITY_UNIFORM_FRACTIONS),
    )
    # Sequential Poisson sampling: a fixed number of nodes, with probabilities proportional to rate.
    boundaries = _compute_boundaries(num_nodes, COMMUNITY_BIASED_FRACTIONS)
    priority = generator.random(len(candidates)) / rate[candidates]
    pool = candidates[priority.argsort()[: boundaries[-1]]]
    train, id_val, id_test = np.split(generator.permutation(pool), boundaries[:2])
    num_higher_rates = np.searchsorted(np.sort(-rate), -rate)
    domain_id = num_higher_rates * NUM_DOMAINS // num_nodes
    partition = Partition(
        train=train,
        id_val=id_val,
        id_test=id_test,
        val=val,
        test=test,
        train_env_id=domain_id[train],
    )
    return partition, domain_id


def _compute_boundaries(num_nodes: int, fractions: tuple[float, ...]) -> np.ndarray:
    return np.cumsum([round(num_nodes * fraction) for fraction in fractions])
