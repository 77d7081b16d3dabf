"""The CSR layout, against a worked example and between its two implementations."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from sample_graphs import GRAPHS
from tar_ext.graph import Topology
from tar_ext.graph.csr import AdjacencySpec, build_csr, expand_ranges
from tar_ext.graph.topology import rank_undirected_edges


@pytest.mark.parametrize(
    ("sort_by", "add_self_loops", "rowptr", "col", "edge_id"),
    [
        ("dst", False, [0, 2, 4, 4], [2, 2, 1, 0], [0, 3, 1, 2]),
        ("src", False, [0, 1, 2, 4], [1, 1, 0, 0], [2, 1, 0, 3]),
        ("dst", True, [0, 3, 5, 6], [2, 2, 0, 0, 1, 2], [0, 3, 4, 2, 5, 6]),
    ],
)
def test_build_csr_matches_worked_example(backend, sort_by, add_self_loops, rowptr, col, edge_id):
    # Edge 1 is a self loop, and edge 3 duplicates edge 0.
    topology = Topology(torch.tensor([[2, 1, 0, 2], [0, 1, 1, 0]]), 3)
    csr = build_csr(topology, sort_by, AdjacencySpec(3, 3, add_self_loops), sort_rows=False)
    assert csr.rowptr.tolist() == rowptr
    assert csr.col.tolist() == col
    assert csr.edge_id.tolist() == edge_id


@pytest.mark.parametrize("graph_name", GRAPHS)
def test_build_csr_counting_sort_matches_torch_sort(graph_name, monkeypatch):
    edge_index, num_nodes = GRAPHS[graph_name]()
    topology = Topology(edge_index, num_nodes)
    for num_dst_nodes, add_self_loops, sort_by in itertools.product(
        (num_nodes, num_nodes + 2), (False, True), ("src", "dst")
    ):
        spec = AdjacencySpec(num_nodes, num_dst_nodes, add_self_loops)
        monkeypatch.setenv("TAR_EXT_BACKEND", "native")
        actual = build_csr(topology, sort_by, spec, sort_rows=False)
        monkeypatch.setenv("TAR_EXT_BACKEND", "reference")
        expected = build_csr(topology, sort_by, spec, sort_rows=False)
        assert_close(actual.rowptr, expected.rowptr)
        assert_close(actual.col, expected.col)
        assert_close(actual.edge_id, expected.edge_id)


@pytest.mark.parametrize("graph_name", GRAPHS)
def test_build_csr_with_sorted_rows_permutes_rows(backend, graph_name):
    edge_index, num_nodes = GRAPHS[graph_name]()
    topology = Topology(edge_index, num_nodes)
    spec = AdjacencySpec(num_nodes, num_nodes + 2, add_self_loops=True)
    unsorted = build_csr(topology, "dst", spec, sort_rows=False)
    actual = build_csr(topology, "dst", spec, sort_rows=True)
    row_perm = actual.row_perm.long()
    _, entries = expand_ranges(unsorted.rowptr[row_perm], unsorted.rowptr[row_perm + 1])
    assert_close(actual.row_perm.sort().values, unsorted.row_perm)
    assert_close(actual.rowptr.diff(), unsorted.rowptr.diff()[row_perm])
    assert_close(actual.col, unsorted.col[entries])
    assert_close(actual.edge_id, unsorted.edge_id[entries])
    # The CPU kernel sorts windows of 4096 rows, and does not order rows of 255 entries or more.
    assert (actual.rowptr.diff()[:4096].clamp(max=255).diff() <= 0).all()


def test_expand_ranges_concatenates_ranges():
    segment_id, index = expand_ranges(torch.tensor([5, 2, 0]), torch.tensor([7, 2, 3]))
    assert segment_id.tolist() == [0, 0, 2, 2, 2]
    assert index.tolist() == [5, 6, 0, 1, 2]


@pytest.mark.parametrize("graph_name", GRAPHS)
def test_rank_undirected_edges_matches_sorted_unique_pairs(graph_name):
    topology = Topology(*GRAPHS[graph_name]())
    rank, count = rank_undirected_edges(topology)
    expected = topology.undirected_edges
    assert count == expected.edge_index.shape[1]
    assert_close(rank.long(), expected.inverse_index)
