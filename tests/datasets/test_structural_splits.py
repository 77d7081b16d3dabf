"""Node properties, communities and the splits by them, against networkx and PyG."""

import random

import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.transforms import NodePropertySplit
from torch_geometric.utils import from_networkx

from tar_ext.datasets import (
    communities,
    get_communities,
    load_benchmark,
    node_properties,
    split_graph,
)
from tar_ext.datasets.node_properties import NODE_PROPERTIES, build_adjacency
from tar_ext.datasets.structural import STRUCTURAL_SHIFTS
from tar_ext.datasets.task import MASKS
from tar_ext.errors import InputError


def make_data(graph):
    data = from_networkx(graph)
    return Data(edge_index=data.edge_index, y=torch.arange(len(graph)) % 3, num_nodes=len(graph))


def count_mask_nodes(data):
    return [int(data[name].sum()) for name in MASKS]


@pytest.fixture(scope="module")
def graph():
    """A power-law component, a second component, and two isolated nodes."""
    parts = [nx.powerlaw_cluster_graph(290, 3, 0.5, seed=0), nx.wheel_graph(8), nx.empty_graph(2)]
    return nx.disjoint_union_all(parts)


def test_node_properties_match_networkx(graph, monkeypatch):
    monkeypatch.setattr(node_properties, "BLOCK_ROWS", 64)
    adjacency = build_adjacency(make_data(graph))
    pagerank = nx.pagerank(graph, tol=1e-14, max_iter=1000)
    center = max(pagerank, key=pagerank.get)
    locality = nx.pagerank(graph, personalization={center: 1}, tol=1e-14, max_iter=1000)
    locality |= dict.fromkeys(range(290, 300), -np.inf)
    expected = {"popularity": pagerank, "locality": locality, "density": nx.clustering(graph)}
    for name, compute_property in NODE_PROPERTIES.items():
        assert compute_property(adjacency) == pytest.approx(list(expected[name].values()), rel=1e-5)


@pytest.mark.parametrize("shift", NODE_PROPERTIES)
def test_property_split_matches_pyg_except_for_ties(graph, shift):
    data = split_graph(make_data(graph), shift=shift)
    expected = NodePropertySplit(shift, [0.3, 0.1, 0.1, 0.1, 0.4])(make_data(graph))
    assert count_mask_nodes(data) == [90, 30, 30, 30, 120]
    values = NODE_PROPERTIES[shift](build_adjacency(data))
    for actual_mask, expected_mask in [
        (data.val_mask, expected.ood_val_mask),
        (data.test_mask, expected.ood_test_mask),
    ]:
        assert np.sort(values[actual_mask]) == pytest.approx(np.sort(values[expected_mask]), 1e-3)
    assert data.domain_id.bincount().tolist() == [30] * 10
    assert data.env_id[data.train_mask].unique().tolist() == [0, 1, 2, 3, 4]


def test_locality_split_orders_remote_nodes_by_distance():
    data = split_graph(make_data(nx.path_graph(1000)), shift="locality")
    assert data.test_mask.nonzero().flatten().tolist() == list(range(600, 1000))


@pytest.mark.parametrize("shift", STRUCTURAL_SHIFTS)
def test_structural_split_partitions_labeled_nodes_by_seed_only(graph, shift):
    data = make_data(graph)
    data.y[::4] = -1
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    numpy_state = np.random.get_state()[1].copy()

    first, repeated, other = (split_graph(data, shift=shift, seed=seed) for seed in (-1, -1, 2))

    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    assert np.array_equal(np.random.get_state()[1], numpy_state)
    assert all(torch.equal(first[name], repeated[name]) for name in MASKS)
    assert not torch.equal(first.train_mask, other.train_mask)
    mask_count = sum(first[name].long() for name in MASKS)
    assert (mask_count <= (data.y >= 0)).all()
    assert torch.equal(first.env_id >= 0, first.train_mask)
    assert "train_mask" not in data


@pytest.mark.parametrize("shift", STRUCTURAL_SHIFTS)
def test_structural_split_accepts_graph_without_edges(shift):
    assert min(count_mask_nodes(split_graph(make_data(nx.empty_graph(40)), shift=shift))) > 0


@pytest.mark.parametrize("shift", STRUCTURAL_SHIFTS)
def test_structural_split_invalid_argument_raises(shift):
    data = make_data(nx.path_graph(3))
    with pytest.raises(InputError, match="too few to split"):
        split_graph(data, shift=shift)
    with pytest.raises(InputError, match="omit by"):
        split_graph(data, "y", shift)


def test_community_split_biases_only_training_distribution():
    # 1,000 disjoint stars of 40 nodes, so each decile has 100 communities.
    nodes = torch.arange(40_000)
    data = Data(edge_index=torch.stack([nodes, nodes // 40 * 40]), y=nodes % 2, num_nodes=40_000)
    data = split_graph(data, shift="community")
    assert count_mask_nodes(data) == [2000, 1000, 1000, 4000, 12_000]
    assert (data.domain_id.view(-1, 40).diff() == 0).all()

    def compute_decile_fractions(mask):
        return (data.domain_id[mask].bincount() / mask.sum()).tolist()

    rates = 100 ** -(np.arange(10) / 10)
    for mask in (data.train_mask, data.id_val_mask | data.id_test_mask):
        assert compute_decile_fractions(mask) == pytest.approx(rates / rates.sum(), abs=0.03)
    for mask in (data.val_mask, data.test_mask):
        assert compute_decile_fractions(mask) == pytest.approx([0.1] * 10, abs=0.015)


@pytest.mark.parametrize(
    "make_graph",
    [
        nx.karate_club_graph,
        lambda: nx.powerlaw_cluster_graph(1000, 3, 0.5, seed=0),
        lambda: nx.planted_partition_graph(10, 50, 0.2, 0.01, seed=0),
        lambda: nx.grid_2d_graph(25, 25),
        lambda: nx.complete_bipartite_graph(20, 20),
        lambda: nx.star_graph(50),
    ],
)
def test_get_communities_reaches_networkx_modularity(make_graph):
    graph = nx.Graph(nx.convert_node_labels_to_integers(make_graph()).edges)
    graph = nx.convert_node_labels_to_integers(graph)
    community_id = get_communities(make_data(graph)).numpy()
    actual = [np.flatnonzero(community_id == index) for index in range(community_id.max() + 1)]
    assert min(map(len, actual)) > 0
    expected = nx.community.louvain_communities(graph, seed=0)
    assert nx.community.modularity(graph, actual) > nx.community.modularity(graph, expected) - 0.015


def test_get_communities_ignores_direction_duplicates_and_self_loops(graph):
    data = make_data(graph)
    directed = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]
    edge_index = torch.cat([directed, directed[:, :50], torch.arange(300).repeat(2, 1)], dim=1)
    actual = get_communities(Data(edge_index=edge_index.int(), num_nodes=300))
    assert torch.equal(actual, get_communities(data))
    assert actual.bincount()[actual[-2:]].tolist() == [1, 1]


def test_get_communities_caches_by_edges_num_nodes_and_seed(monkeypatch):
    task = load_benchmark("cbas")
    expected = get_communities(task)
    monkeypatch.setattr(communities, "detect_communities", lambda *_: np.array([-1]))
    edge_index = task.data.edge_index
    assert torch.equal(get_communities(task.data.clone()), expected)
    assert get_communities(task, seed=1).tolist() == [-1]
    assert get_communities(Data(edge_index=edge_index, num_nodes=701)).tolist() == [-1]
    assert get_communities(Data(edge_index=edge_index[:, 2:], num_nodes=700)).tolist() == [-1]


@pytest.mark.parametrize("shift", ["covariate", "concept", *STRUCTURAL_SHIFTS, "none"])
def test_load_benchmark_samples_split_by_seed(shift):
    default = load_benchmark("cbas", shift)
    task = load_benchmark("cbas", shift, split_seed=1)
    assert (task.name, task.shift) == ("cbas", shift)
    assert not torch.equal(task.data.train_mask, default.data.train_mask)
    assert torch.equal(task.data.edge_index, default.data.edge_index)
    assert task.data.domain_id.max() < len(task.domain_names)
    assert not task.comparable
    assert default.comparable == (shift in ("covariate", "concept"))
