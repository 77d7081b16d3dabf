from unittest import mock

import networkx
import torch
from hypothesis import given
from hypothesis import strategies as st

from sample_graphs import power_law
from tar_ext import Graph
from tar_ext.graph.nearest import link_nearest_labeled
from tar_ext.testing import generate_preferential_attachment_graph, measure_peak_bytes


@given(
    st.integers(4, 40),
    st.integers(0, 80),
    st.integers(1, 5),
    st.integers(0, 99),
    st.sampled_from([3, 1000]),
)
def test_link_nearest_labeled_matches_networkx(
    num_nodes, num_edges, num_neighbors, seed, chunk_size
):
    edge_index, _ = power_law(num_nodes, num_edges, seed)
    perm = torch.randperm(num_nodes, generator=torch.Generator().manual_seed(seed))
    labeled_index = perm[: num_nodes // 2]
    network = networkx.Graph(edge_index.t().tolist())
    network.add_nodes_from(range(num_nodes))
    expected = set()
    for src in labeled_index.tolist():
        distance = networkx.single_source_shortest_path_length(network, src)
        reachable = [dst for dst in labeled_index.tolist() if dst != src and dst in distance]
        nearest = sorted((distance[dst], dst) for dst in reachable)[:num_neighbors]
        expected |= {(src, dst) for _, dst in nearest}
    with mock.patch("tar_ext.graph.nearest.CHUNK_SIZE", chunk_size):
        actual = link_nearest_labeled(Graph(edge_index, num_nodes), labeled_index, num_neighbors)
    assert set(map(tuple, actual.edge_index.t().tolist())) == expected


def test_link_nearest_labeled_memory_is_proportional_to_links():
    graph = Graph(*generate_preferential_attachment_graph(3000, 5))
    labeled_index = torch.arange(0, 3000, 2)

    def measure_bytes_per_link(num_neighbors):
        peak_bytes = measure_peak_bytes(
            lambda: link_nearest_labeled(graph, labeled_index, num_neighbors), graph.device
        )
        return peak_bytes / (len(labeled_index) * num_neighbors)

    assert measure_bytes_per_link(100) < min(150, measure_bytes_per_link(10))
