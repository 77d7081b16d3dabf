"""Property tests: random arguments and graphs give the outputs and gradients of PyG's layers."""

import random
from typing import NamedTuple

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn.utils import parametrizations, prune, spectral_norm
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.explain.algorithm.utils import set_masks

from tar_ext.nn import EnvAttentionConv, GCNConv

pytestmark = [
    pytest.mark.requires_pyg_layers,
    pytest.mark.filterwarnings("ignore:Sparse", "ignore:Converting sparse"),
]

NUM_EXAMPLES = 250
PYG_ERRORS = (AssertionError, IndexError, RuntimeError, TypeError, ValueError)
FLOWS = ["source_to_target"] * 3 + ["target_to_source"]
LINEAR_MODIFIERS = [
    lambda lin: prune.l1_unstructured(lin, "weight", 0.4),
    spectral_norm,
    parametrizations.spectral_norm,
    parametrizations.weight_norm,
    lambda lin: lin.register_forward_hook(lambda _, __, out: out.tanh() + out.mean(dim=-2)[None]),
    lambda lin: lin.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2),
]


class Example(NamedTuple):
    options: dict  # the constructor's arguments
    assignments: dict  # the attributes that are assigned after construction
    create_arguments: object  # returns new call arguments, which PyG may modify
    leaves: list
    explained_edge_index: torch.Tensor | None


def sample_tensor(leaves, *shape, low=-1.0):
    leaves.append(torch.empty(shape, dtype=torch.float64).uniform_(low, 2).requires_grad_())
    return leaves[-1]


def sample_edges(rng, size, form):
    """Small sizes make listed self loops, duplicates and isolated nodes frequent."""
    num_edges = rng.choice([0, 1, 5, 12, 25])
    edge_index = torch.stack([torch.randint(count, (num_edges,)) for count in size])
    if form in ("coo", "csr"):
        return edge_index.flip(0).unique(dim=1).flip(0)
    return edge_index


def create_graph(edge_index, size, form, values):
    if form in ("coo", "csr", "duplicate_coo"):
        shape = (size[1], size[0], *values.shape[1:])
        if form == "csr":
            rowptr = torch.searchsorted(edge_index[1].contiguous(), torch.arange(size[1] + 1))
            return torch.sparse_csr_tensor(rowptr, edge_index[0].contiguous(), values, shape)
        matrix = torch.sparse_coo_tensor(edge_index.flip(0), values, shape)
        return matrix.coalesce() if form == "coo" else matrix
    if form == "sized":
        return EdgeIndex(edge_index.contiguous(), sparse_size=size)
    if form == "unsized":
        return EdgeIndex(edge_index.contiguous())
    return edge_index.to(form)


def sample_form(rng):
    return rng.choice([torch.int64] * 4 + [torch.int32, "coo", "csr", "csr", "sized", "unsized"])


def sample_gcn_example(rng):
    options = {
        "in_channels": rng.choice([2, 5]),
        "out_channels": rng.choice([1, 3, 6]),
        "improved": rng.random() < 0.4,
        "cached": rng.random() < 0.2,
        "add_self_loops": rng.choice([None, None, False]),
        "normalize": rng.random() < 0.8,
        "bias": rng.random() < 0.7,
        "flow": rng.choice(FLOWS),
        "aggr": rng.choice(["add"] * 8 + ["sum", "mean", "max"]),
    }
    assignments = {
        name: rng.random() < 0.5
        for name in ("improved", "add_self_loops", "normalize", "cached")
        if rng.random() < 0.1
    }
    leaves = []
    num_nodes = rng.randint(1, 7)
    size = (num_nodes, num_nodes if rng.random() < 0.85 else rng.randint(1, 7))
    form = sample_form(rng)
    batch_shape = rng.choice([(), (), (), (2,), (3, 2)])
    x = sample_tensor(leaves, *batch_shape, num_nodes, options["in_channels"])
    edge_index = sample_edges(rng, size, form)
    values = sample_tensor(leaves, edge_index.shape[1], low=0.5)
    values.data[edge_index[0] == edge_index[1]] *= rng.choice([1, 1, -0.1])
    if rng.random() < 0.5:
        values = values.detach()
    edge_weight = rng.choice([None, None, values, values, values.unsqueeze(1)])

    def create_arguments():
        return x, create_graph(edge_index, size, form, values), edge_weight

    is_explained = form == torch.int64 and rng.random() < 0.2
    return Example(
        options, assignments, create_arguments, leaves, edge_index if is_explained else None
    )


def sample_gat_example(rng):
    edge_dim = rng.choice([None, 1, 3])
    fill_tensor = torch.rand(edge_dim or 1, dtype=torch.float64)
    is_bipartite = rng.random() < 0.3
    options = {
        "in_channels": (4, rng.choice([4, 2])) if is_bipartite else rng.choice([2, 9]),
        "out_channels": rng.choice([1, 3]),
        "heads": rng.choice([1, 2]),
        "concat": rng.random() < 0.6,
        "negative_slope": rng.choice([0.2, 0.0, 1.5, -0.5]),
        "add_self_loops": rng.random() < 0.6,
        "edge_dim": edge_dim,
        "fill_value": rng.choice(["mean", "add", "min", "max", "mul", 0.5, None, fill_tensor]),
        "bias": rng.random() < 0.7,
        "residual": rng.random() < 0.3,
        "flow": rng.choice(FLOWS),
        "aggr": rng.choice(["add"] * 10 + ["mean"]),
    }
    candidates = {"add_self_loops": False, "negative_slope": 0.7, "fill_value": 2, "dropout": 1.0}
    assignments = {name: value for name, value in candidates.items() if rng.random() < 0.05}
    leaves = []
    channels = options["in_channels"] if is_bipartite else [options["in_channels"]] * 2
    x_form = rng.choice(["tensor", "tensor", "same", "pair", "source"])
    size = (rng.randint(1, 7), rng.randint(1, 7))
    x = sample_tensor(leaves, size[0], channels[0])
    if x_form in ("tensor", "same"):
        size = (size[0], size[0])
        x = x if x_form == "tensor" else (x, x)
    else:
        x = (x, sample_tensor(leaves, size[1], channels[1]) if x_form == "pair" else None)
    form = sample_form(rng) if rng.random() < 0.95 else "duplicate_coo"
    edge_index = sample_edges(rng, size, form)
    attr_shape = () if edge_dim in (None, 1) and rng.random() < 0.5 else (edge_dim or 2,)
    values = sample_tensor(leaves, edge_index.shape[1], *attr_shape)
    is_sparse = form in ("coo", "csr", "duplicate_coo")
    edge_attr = values if rng.random() < (0.2 if is_sparse else 0.8) else None
    size_argument = rng.choice([None, None, size, size, (None, size[1]), (size[0], None)])
    return_weights = rng.choice([None, False, True, True])
    if is_sparse and values.dim() > 1:
        return_weights = None  # PyG then returns a matrix whose shape contradicts its values

    def create_arguments():
        # Torch cannot differentiate the other matrices with respect to multidimensional values.
        matrix_values = values if form == "coo" else values.detach()
        graph = create_graph(edge_index, size, form, matrix_values)
        return x, graph, edge_attr, size_argument, return_weights

    is_explained = form == torch.int64 and rng.random() < 0.2
    return Example(
        options, assignments, create_arguments, leaves, edge_index if is_explained else None
    )


def run_example(layer_class, example, seed):
    """Returns the results of two calls, and the gradients of the second one."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layer = layer_class(**example.options).double()
    if layer.bias is not None:
        layer.bias.data.normal_()
    for name, value in example.assignments.items():
        setattr(layer, name, value)
    for lin in layer.children():
        if isinstance(lin, pyg.Linear) and rng.random() < 0.25:
            rng.choice(LINEAR_MODIFIERS)(lin)
    leaves = [*example.leaves, *(value for _, value in sorted(layer.named_parameters()))]
    if example.explained_edge_index is not None:
        edge_index = example.explained_edge_index
        set_masks(layer, sample_tensor(leaves, edge_index.shape[1]), edge_index)

    def call_layer():
        x, graph, *others = example.create_arguments()
        if graph.dtype == torch.int32 and layer_class in (pyg.GCNConv, pyg.GATConv):
            graph = graph.long()  # PyG's gradients for int32 differ from its gradients for int64
        return layer(x, graph, *others)

    first_result = call_layer()
    result = call_layer()
    out, (graph, alpha) = result if isinstance(result, tuple) else (result, (None, torch.zeros(())))
    loss = out.sin().sum() + alpha.square().sum()
    gradients = torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
    return first_result, result, gradients, type(graph).__name__


@pytest.mark.parametrize(
    ("sample_example", "pyg_class", "fused_class"),
    [
        (sample_gcn_example, pyg.GCNConv, GCNConv),
        (sample_gat_example, pyg.GATConv, EnvAttentionConv),
    ],
    ids=["gcn", "attention"],
)
def test_random_arguments_match_pyg(sample_example, pyg_class, fused_class, monkeypatch):
    fallback_seeds = set()
    monkeypatch.setattr(fused_class, "_prepare_fallback", lambda _: fallback_seeds.add(seed))
    compared_seeds = set()
    for seed in range(NUM_EXAMPLES):
        torch.manual_seed(seed)
        example = sample_example(random.Random(seed))
        try:
            *expected, expected_type = run_example(pyg_class, example, seed + 1)
        except PYG_ERRORS:
            continue
        try:
            if isinstance(expected[0], torch.Tensor) and expected[0].isnan().any():
                continue  # a negative degree, which test_gcn_conv.py covers
            *actual, actual_type = run_example(fused_class, example, seed + 1)
            assert actual_type == expected_type
            assert_close(actual[:2], expected[:2])
            for gradient, expected_gradient in zip(actual[2], expected[2], strict=True):
                # PyG's gradient is NaN at a node of degree 0.
                is_defined = expected_gradient.isfinite()
                assert_close(gradient[is_defined], expected_gradient[is_defined])
        except BaseException as error:
            error.add_note(f"seed {seed}: {example.options} {example.assignments}")
            raise
        compared_seeds.add(seed)
    assert len(compared_seeds - fallback_seeds) > 0.35 * NUM_EXAMPLES
