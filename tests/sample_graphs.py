"""Graphs that cover the boundary cases of the kernels' layouts, and flow inputs for them.

Each generator is named after its graph, as in networkx, and returns `(edge_index, num_nodes)`.
"""

import torch

from tar_ext import Graph


def no_edges(num_nodes):
    return torch.empty(2, 0, dtype=torch.long), num_nodes


def path(num_nodes):
    return torch.stack([torch.arange(num_nodes - 1), torch.arange(1, num_nodes)]), num_nodes


def stars(*degrees):
    """Returns disjoint star graphs, one per degree. Each center precedes its leaves."""
    edge_indices = []
    center = 0
    for degree in degrees:
        leaves = torch.arange(degree) + center + 1
        edge_indices.append(torch.stack([torch.full_like(leaves, center), leaves]))
        center += degree + 1
    return torch.cat(edge_indices, dim=1), center


def power_law(num_nodes, num_edges, seed=0):
    """Returns a graph with skewed degrees, duplicate edges, self-loops and 3 isolated nodes."""
    generator = torch.Generator().manual_seed(seed)
    samples = torch.rand(2, num_edges, generator=generator) ** torch.tensor([[1], [5]])
    return (samples * (num_nodes - 3)).long(), num_nodes


GRAPHS = {
    "no_nodes": lambda: no_edges(0),
    "one_node": lambda: (torch.zeros(2, 1, dtype=torch.long), 1),
    "no_edges": lambda: no_edges(37),
    "path_1408": lambda: path(1408),
    "path_1409": lambda: path(1409),
    "degrees_near_a_warp": lambda: stars(1, 7, 8, 9, 31, 32, 33, 127, 128, 129, 255, 256, 257),
    "degree_over_a_block": lambda: stars(1025),
    "degrees_near_a_block": lambda: stars(1023, 1024, 1025, 2048, 2049, 4097),
    "hubs_of_50000_and_70000": lambda: stars(50_000, 70_000),
    "clique": lambda: (torch.triu_indices(259, 259), 259),
    "small_power_law": lambda: power_law(700, 4000),
    "power_law": lambda: power_law(9001, 40_000),
}
# In float32, the flow's single-block CUDA kernel supports 1,408 nodes and 32,768 CSR entries.
MULTI_BLOCK_GRAPHS = (
    "path_1409",
    "degrees_near_a_block",
    "hubs_of_50000_and_70000",
    "clique",
    "power_law",
)
MASK_TYPES = ("none", "bool", "bool_with_all_losses", "index", "empty")
WEIGHT_TYPES = ("none", "float", "bool", "stored")


def get_expected_variant(graph_name, requested_variant):
    """Returns the float32 flow kernel that runs on a GPU with cooperative launch."""
    if requested_variant == "block" and graph_name in MULTI_BLOCK_GRAPHS:
        return "cooperative"
    return requested_variant


def make_flow_inputs(
    graph_name, mask_type="bool", weight_type="none", dtype=torch.float32, device="cpu"
):
    """Returns a loss, a `Graph`, and the keywords `mask` and `edge_weight`."""
    edge_index, num_nodes = GRAPHS[graph_name]()
    generator = torch.Generator().manual_seed(1)
    loss = torch.empty(num_nodes, dtype=dtype).exponential_(generator=generator)
    bool_mask = torch.rand(num_nodes, generator=generator) < 0.5
    index_mask = torch.randperm(num_nodes, generator=generator)[: num_nodes // 2]
    loss, mask = {
        "none": (loss, None),
        "bool": (loss[bool_mask], bool_mask),
        "bool_with_all_losses": (loss.masked_fill(~bool_mask, torch.nan), bool_mask),
        "index": (loss[index_mask], index_mask),
        "empty": (loss[:0], torch.zeros_like(bool_mask)),
    }[mask_type]
    weight = (3 * torch.rand(edge_index.shape[1], generator=generator)).to(device)
    stored_weight, call_weight = {
        "none": (None, None),
        "float": (None, weight),
        "bool": (None, weight > 1),
        "stored": (weight, None),
    }[weight_type]
    graph = Graph(edge_index.to(device), num_nodes, stored_weight)
    options = {"mask": None if mask is None else mask.to(device), "edge_weight": call_weight}
    return loss.to(device), graph, options
