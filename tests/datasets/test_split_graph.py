from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data

from tar_ext.datasets import split_graph
from tar_ext.datasets.partition import make_concept_partition
from tar_ext.datasets.splits import count_neighbors
from tar_ext.datasets.task import MASKS
from tar_ext.errors import InputError


def make_graph(seed=0, num_domains=8, num_nodes=300):
    rng = np.random.default_rng(seed)
    domain = rng.choice(num_domains, num_nodes, p=rng.dirichlet(np.full(num_domains, 5)))
    return Data(
        edge_index=torch.from_numpy(rng.integers(num_nodes, size=(2, 3 * num_nodes))),
        y=torch.from_numpy(rng.integers(-1, 3, num_nodes)),
        time=torch.from_numpy(domain),
        num_nodes=num_nodes,
    )


@given(st.integers(0, 999), st.integers(2, 200), st.sampled_from(["covariate", "concept"]))
def test_split_graph_assigns_each_labeled_node_once(seed, num_domains, shift):
    original = make_graph(seed, num_domains)
    data = split_graph(original, "time", shift)
    assert torch.equal(sum(data[mask].long() for mask in MASKS), (data.y >= 0).long())
    assert torch.equal(data.env_id >= 0, data.train_mask)
    assert data.env_id[data.train_mask].bincount().min() > 0
    assert "train_mask" not in original


@given(st.integers(0, 999), st.integers(3, 200), st.booleans())
def test_split_graph_covariate_keeps_domains_intact(seed, num_domains, descending):
    data = split_graph(make_graph(seed, num_domains), "time", descending=descending)
    time = -data.time if descending else data.time
    in_distribution_mask = data.train_mask | data.id_val_mask | data.id_test_mask
    env_times = [time[data.env_id == env] for env in range(data.env_id.max() + 1)]
    assert len(env_times) <= 10
    assert all(env_times[i].max() < env_times[i + 1].min() for i in range(len(env_times) - 1))
    assert time[in_distribution_mask].max() < time[data.val_mask].min()
    assert time[data.val_mask].max() < time[data.test_mask].min()


def partition_concept_reference(domain, y, rng):
    """The concept rule as a loop. Returns the nodes of the four passes, and the rest."""
    remaining = list(range(len(y)))
    selections = []
    for direction, rate, bias in [(1, 0.4, 0.95), (-1, 0.6, 0.95), (1, 0.5, 0.9), (1, 1, 0.85)]:
        selected = []
        for value in np.unique(domain):
            domain_sign = 1 if (domain < value).sum() < len(y) / 2 else -1
            last_node = {}
            selected_alignments = set()
            for node in (node for node in remaining if domain[node] == value):
                aligned = direction * domain_sign * (y[node] - y.mean()) > 0
                u, v = rng.random(), rng.random()
                last_node[aligned] = node
                if u < rate and (v < bias if aligned else v > bias):
                    selected.append(node)
                    selected_alignments.add(aligned)
            if len(last_node) == 2 and len(selected_alignments) == 1:
                selected.append(last_node[not selected_alignments.pop()])
        remaining = [node for node in remaining if node not in selected]
        selections.append(selected)
    return selections, remaining


@given(st.integers(0, 999), st.integers(2, 60))
def test_make_concept_partition_matches_reference(seed, num_domains):
    data = make_graph(seed, num_domains, num_nodes=120)
    domain = data.time.numpy()
    y = data.y.numpy() + 1
    partition = make_concept_partition(domain, y, Random(seed))
    (first, test, *others), val = partition_concept_reference(domain, y, Random(seed))
    assert partition.test.tolist() == test
    assert sorted(partition.val) == val
    for env, nodes in enumerate([first, *others]):
        assert set(partition.train[partition.train_env_id == env]) <= set(nodes)


def test_split_graph_halves_second_of_two_domains():
    data = split_graph(Data(y=torch.arange(40) % 2, num_nodes=40), ["east", "west"] * 20)
    assert (data.val_mask | data.test_mask).tolist() == [False, True] * 20
    assert data.val_mask.sum() == data.test_mask.sum()


def test_split_graph_orders_dates():
    data = make_graph()
    by_date = split_graph(data, np.datetime64("2020-01-01") + data.time.numpy().astype("m8[D]"))
    assert torch.equal(by_date.train_mask, split_graph(data, "time").train_mask)


def test_split_graph_by_degree_trains_on_highest():
    edge_index = torch.tensor([[0, 0, 1, 2, 2], [1, 1, 0, 2, 0]], dtype=torch.int32)
    assert count_neighbors(Data(edge_index=edge_index, num_nodes=4)).tolist() == [2, 1, 1, 0]
    data = split_graph(make_graph())
    degree = count_neighbors(data)
    assert degree[data.train_mask].min() > degree[data.test_mask].max()


def test_split_graph_without_shift_is_seeded():
    data = Data(y=torch.arange(100.0).view(-1, 1) % 2, edge_index=torch.zeros(2, 0), num_nodes=100)
    first, second = (split_graph(data, shift="none", seed=seed) for seed in (1, 2))
    assert [int(first[mask].sum()) for mask in MASKS] == [60, 20, 20, 20, 20]
    assert not torch.equal(first.train_mask, second.train_mask)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "year"}, "by must be 'degree' or one of .* got 'year'"),
        ({"by": [1, 2]}, r"by must have shape \[300\]"),
        ({"by": [1.0, float("nan")] * 150}, "no value for node 1"),
        ({"by": ["a", None] * 150}, "no value for node 1"),
        ({"by": [5] * 300}, "two domains"),
        ({"shift": "label"}, "shift= must be .* got 'label'"),
        ({"train_share": 0.9}, "train_share"),
        ({"bias": (0.9,)}, "bias"),
    ],
)
def test_split_graph_invalid_argument_raises(options, message):
    with pytest.raises(InputError, match=message):
        split_graph(make_graph(), **options)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0.5, 1], "integer class indices, but got 0.5"),
        ([-1, -1], "no labeled"),
        ([0, 1], "too few"),
        ([[0, 1]] * 2, "shape"),
    ],
)
def test_split_graph_invalid_labels_raises(y, message):
    with pytest.raises(InputError, match=message):
        split_graph(Data(y=torch.tensor(y), num_nodes=2), [0, 1])
