"""Calls each CPU kernel directly, with one argument changed at a time.

Every change must raise, except those in `ACCEPTED_MUTATIONS`, and none may crash the process.
"""

import pytest
import torch

import tar_ext.ops.attention
import tar_ext.ops.attention_spmm
import tar_ext.ops.diffusion
import tar_ext.ops.spmm  # noqa: F401  (these modules define their kernels' schemas)
from sample_graphs import power_law
from tar_ext import Graph
from tar_ext.graph.csr import AdjacencySpec, build_csr
from tar_ext.ops.flow import cpu

NUM_NODES = 1000
NUM_EDGES = 6000
NUM_HEADS = 2
NUM_CHANNELS = 5

RESIZED = {"shorter", "longer"}
ANY_SIZE = {"empty", "scalar", *RESIZED}
# The graph's last nodes are isolated, so an incremented edge_index is still in range.
VALID_INDICES = {"reversed", "incremented"}
ANY_INDICES = {"negative_index", "huge_index", *VALID_INDICES}
NON_NEGATIVE = {"zero", "decremented", "incremented"}

# These describe another graph, in which all indices are still in range.
SLICED_ELL_MUTATIONS = {
    "node_perm": {"reversed"},
    "segment_row": {"longer", "reversed"},
    "col": {"reversed"},
    "steps": NON_NEGATIVE,
}
# The kernels clamp CSR indices instead of checking them.
CSR_MUTATIONS = dict.fromkeys(["rowptr", "col", "edge_id", "row_perm"], ANY_INDICES)
ATTENTION_MUTATIONS = {
    **CSR_MUTATIONS,
    "src": RESIZED,
    "dst": {"flattened"},
    "edge": {"none", "flattened"},
    "edge_mask": {"none"},
}
FUSED_MUTATIONS = {
    **CSR_MUTATIONS,
    "src": {"flattened"},
    "edge_mask": {"none"},
    "edge_scale": {"none", "flattened"},
}
# For each case and argument, the mutations after which the call is still valid.
ACCEPTED_MUTATIONS = {
    "build_sliced_ell": {"edge_index": VALID_INDICES, "num_nodes": {"decremented", "incremented"}},
    "flow_sliced_ell/bool_mask": {**SLICED_ELL_MUTATIONS, "mask": {"none"}, "weight": {"none"}},
    "flow_sliced_ell/index_mask": {
        **SLICED_ELL_MUTATIONS,
        "node_perm": {"reversed", *RESIZED},
        "loss": {"float64"},
        "mask": VALID_INDICES,
    },
    "mask_sliced_ell": {
        "duplicate_edges": ANY_SIZE | VALID_INDICES,
        "edge_id": {"reversed"},
        "edge_mask": {"longer"},
        "col": ANY_INDICES,  # only copied; flow_sliced_ell checks the result
        "num_nodes": NON_NEGATIVE,
    },
    "gather_edge_weights": {
        "duplicate_edges": ANY_SIZE | VALID_INDICES,
        "edge_id": {"reversed", *ANY_SIZE},
        "edge_weight": {"longer", "float64"},
    },
    # A different size or value is not an error: the result is False.
    "equal_edge_index": {
        "edge_index": {"none", "flattened", *ANY_SIZE, *ANY_INDICES},
        "cached": {"flattened", *ANY_SIZE, *ANY_INDICES},
    },
    "rank_undirected_edges": {
        "edge_index": VALID_INDICES,
        "num_nodes": {"decremented", "incremented"},
    },
    "coo_to_csr": {
        "edge_index": VALID_INDICES,
        "sort_dim": {"zero", "decremented"},
        "num_rows": {"incremented"},
        "num_added_loops": {"zero", "decremented"},
    },
    "threshold_samples": {"threshold": {"negative", *NON_NEGATIVE}},
    "masked_scale": {},
    "csr_spmm": {
        **CSR_MUTATIONS,
        "edge_weight": {"none", "flattened", *RESIZED},
        "x": RESIZED,
        "out": {"flattened"},
    },
    "csr_spmm_backward": {
        **CSR_MUTATIONS,
        "edge_weight": {"flattened"},
        "x": {"flattened"},
        "grad_out": RESIZED,
        "grad_weight": {"none", "flattened"},
        "grad_x": {"none", "flattened"},
    },
    "csr_diffuse": {
        **dict.fromkeys(["rowptr", "col", "row_perm"], ANY_INDICES),
        "probability": {"none"},
        "hops": {"decremented", "incremented"},
        "out": {"flattened"},
    },
    "csr_attention_spmm": {**FUSED_MUTATIONS, "dst": {"flattened"}, "out": {"flattened"}},
    "csr_attention_spmm_backward_dst": {
        **FUSED_MUTATIONS,
        **{name: {"flattened"} for name in ("dst", "grad_out", "row_stats", "grad_dst")},
    },
    "csr_attention_spmm_backward_src": {
        **FUSED_MUTATIONS,
        **{name: {"flattened"} for name in ("x", "row_stats", "grad_src")},
        "grad_x": {"none", "flattened"},
    },
    "csr_edge_attention": ATTENTION_MUTATIONS,
    "csr_edge_attention_backward": {
        **ATTENTION_MUTATIONS,
        "grad_alpha": {"flattened"},
        "grad_dst": {"flattened"},
        "grad_edge": {"flattened"},
    },
}


@pytest.fixture(scope="module")
def valid_calls(cpu_library):
    """Maps each case name, `operator` or `operator/variant`, to valid keyword arguments."""
    generator = torch.Generator().manual_seed(0)

    def sample(*shape):
        return torch.rand(shape, generator=generator)

    edge_index, _ = power_law(NUM_NODES, NUM_EDGES)
    edge_index[0, :1000] = 0  # makes node 0 a hub
    topology = Graph(edge_index, NUM_NODES).topology
    ell = cpu.build_layout(topology, with_edge_ids=True)
    edge_maps = {"duplicate_edges": ell.duplicate_edges, "edge_id": ell.edge_id}
    flow_args = {
        "node_perm": ell.node_perm,
        "segment_row": ell.segment_row,
        "slice_offsets": ell.slice_offsets,
        "col": ell.col,
        "steps": 3,
        "beta": 0.1,
        "step_size": 0.1,
        "all_nodes": False,
    }
    spec = AdjacencySpec(NUM_NODES, NUM_NODES, add_self_loops=True)
    csr = build_csr(topology, "dst", spec, sort_rows=True)._asdict()
    edge_shape = (NUM_EDGES + NUM_NODES, NUM_HEADS)
    node_shape = (NUM_NODES, NUM_HEADS)
    feature_shape = (NUM_NODES, NUM_HEADS, NUM_CHANNELS)
    attention_args = {
        **csr,
        "src": sample(*node_shape),
        "dst": sample(*node_shape),
        "edge": sample(*edge_shape),
        "edge_mask": sample(NUM_EDGES + NUM_NODES) > 0.5,
        "negative_slope": 0.2,
        "use_sigmoid": False,
        "alpha": sample(*edge_shape),
    }
    fused_args = {
        **csr,
        "src": sample(*node_shape),
        "edge_mask": attention_args["edge_mask"],
        "edge_scale": sample(*edge_shape),
        "negative_slope": 0.2,
        "x": sample(*feature_shape),
    }
    fused_backward_args = {
        **fused_args,
        "grad_out": sample(*feature_shape),
        "row_stats": sample(NUM_NODES, 4, NUM_HEADS),
    }
    return {
        "build_sliced_ell": {
            "edge_index": topology.edge_index,
            "num_nodes": NUM_NODES,
            "with_edge_ids": True,
        },
        "flow_sliced_ell/bool_mask": {
            **flow_args,
            "loss": sample(NUM_NODES),
            "mask": sample(NUM_NODES) > 0.5,
            "weight": sample(len(ell.col)),
        },
        "flow_sliced_ell/index_mask": {
            **flow_args,
            "loss": sample(9),
            "mask": torch.arange(9),
            "weight": None,
        },
        "mask_sliced_ell": {
            **edge_maps,
            "edge_mask": sample(NUM_EDGES) > 0.5,
            "col": ell.col,
            "num_nodes": NUM_NODES,
        },
        "gather_edge_weights": {**edge_maps, "edge_weight": sample(NUM_EDGES)},
        "equal_edge_index": {"edge_index": edge_index, "cached": topology.edge_index},
        "rank_undirected_edges": {"edge_index": topology.edge_index, "num_nodes": NUM_NODES},
        "coo_to_csr": {
            "edge_index": topology.edge_index,
            "sort_dim": 1,
            "num_rows": NUM_NODES,
            "remove_self_loops": True,
            "num_added_loops": NUM_NODES,
            "sort_rows": True,
        },
        "threshold_samples": {
            "samples": torch.arange(9, dtype=torch.int16),
            "threshold": 4,
            "mask": torch.ones(9, dtype=torch.uint8),
        },
        "masked_scale": {
            "x": sample(9),
            "mask": torch.ones(9, dtype=torch.uint8),
            "scale": 2.0,
            "apply_relu": True,
            "out": sample(9),
        },
        "csr_spmm": {
            **csr,
            "edge_weight": sample(*edge_shape),
            "x": sample(*feature_shape),
            "out": sample(*feature_shape),
        },
        "csr_spmm_backward": {
            **csr,
            "edge_weight": sample(*edge_shape),
            "x": sample(*feature_shape),
            "grad_out": sample(*feature_shape),
            "grad_weight": sample(*edge_shape),
            "grad_x": sample(*feature_shape),
        },
        "csr_diffuse": {
            **{name: csr[name] for name in ("rowptr", "col", "row_perm")},
            "probability": sample(len(csr["col"])),
            "x": sample(NUM_NODES, 1, NUM_CHANNELS),
            "hops": 2,
            "teleport": 0.3,
            "out": sample(NUM_NODES, 1, NUM_CHANNELS),
        },
        "csr_attention_spmm": {
            **fused_args,
            "dst": sample(*node_shape),
            "out": sample(*feature_shape),
        },
        "csr_attention_spmm_backward_dst": {
            **fused_backward_args,
            "dst": sample(*node_shape),
            "grad_dst": sample(*node_shape),
        },
        "csr_attention_spmm_backward_src": {
            **fused_backward_args,
            "grad_src": sample(*node_shape),
            "grad_x": sample(*feature_shape),
        },
        "csr_edge_attention": attention_args,
        "csr_edge_attention_backward": {
            **attention_args,
            "grad_alpha": sample(*edge_shape),
            "grad_dst": sample(*node_shape),
            "grad_edge": sample(*edge_shape),
        },
    }


def generate_mutations(value):
    """Yields `(mutation name, changed value)`."""
    if value is None:
        yield "wrong_size", torch.rand(3)
    elif type(value) is int:
        yield "negative", -1
        yield "very_negative", -(2**40)
        yield "zero", 0
        yield "decremented", value - 1
        yield "incremented", value + 1
    elif isinstance(value, torch.Tensor):
        yield "none", None
        yield "empty", value[:0]
        yield "scalar", value.new_zeros(())
        yield "shorter", value[:-1]
        yield "longer", torch.cat([value, value])
        if value.dim() > 1:
            yield "flattened", value.flatten()
        if value.dtype != torch.float64:
            yield "float64", value.double()
        if value.dtype in (torch.int32, torch.int64):
            middle = torch.tensor(value.numel() // 2)
            yield "reversed", value.flip(0)
            yield "incremented", value + 1
            yield "negative_index", value.put(middle, value.new_tensor(-1))
            yield "huge_index", value.put(middle, value.new_tensor(2**31 - 1))


def call_operator(case, arguments):
    operator_name = case.partition("/")[0]
    return getattr(torch.ops.tar_ext, operator_name).default(**arguments)


@pytest.mark.parametrize("case", ACCEPTED_MUTATIONS)
def test_kernel_accepts_only_listed_mutations(valid_calls, case):
    arguments = valid_calls[case]
    call_operator(case, arguments)
    accepted = {}
    for name, value in arguments.items():
        for mutation, changed_value in generate_mutations(value):
            try:
                call_operator(case, arguments | {name: changed_value})
            except RuntimeError:
                continue
            accepted.setdefault(name, set()).add(mutation)
    assert accepted == ACCEPTED_MUTATIONS[case]


@pytest.mark.parametrize("case", ACCEPTED_MUTATIONS)
def test_kernel_wrong_dtype_or_strides_raises(valid_calls, case):
    arguments = valid_calls[case]
    operator_name = case.partition("/")[0]
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor):
            continue
        prefix = rf"tar_ext::{operator_name}: expected {name} to be a contiguous \w+ tensor"
        with pytest.raises(RuntimeError, match=f"{prefix} on cpu, but got a contiguous Char"):
            call_operator(case, arguments | {name: value.to(torch.int8)})
        strided = torch.stack([value, value], dim=-1)[..., 0]
        with pytest.raises(RuntimeError, match=f"{prefix} on cpu, but got a non-contiguous"):
            call_operator(case, arguments | {name: strided})
