"""`geometric_reweight`: 10 steps in float32, with half of the nodes labeled."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from tar_ext import Graph, geometric_reweight, native
from tar_ext.ops.flow import cuda
from tar_ext.ops.flow.arguments import validate_flow_args
from tar_ext.ops.self_test import verify_flow

from .flow_baselines import (
    BETA,
    STEP_SIZE,
    MessagePassingStep,
    StepFunction,
    compute_weights,
    run_scatter_step,
    run_segment_step,
    run_undamped_step,
)
from .measure import Case, Implementation
from .workloads import WORKLOAD_SPECS, Workload, load_workload

WORKLOADS = tuple(WORKLOAD_SPECS)
NUM_STEPS = 10
EDGE_DROP_RATE = 0.2

# Up to this many undirected edges, the compiled CPU baseline is fastest as one serial, scalar
# function for all steps.
_MAX_SERIAL_EDGES = 20_000


def create_cases(name: str, device: torch.device, include_compiled: bool) -> Iterator[Case]:
    benchmark = FlowBenchmark(load_workload(name), device, include_compiled)
    yield benchmark.create_all_edges_case()
    yield benchmark.create_edge_mask_case()


class FlowBenchmark:
    """The flow's seeded inputs on one graph, and the cases that run on them."""

    def __init__(self, workload: Workload, device: torch.device, include_compiled: bool) -> None:
        self.workload_name = workload.name
        self.device = device
        self.include_compiled = include_compiled
        generator = torch.Generator().manual_seed(0)
        mask = torch.rand(workload.num_nodes, generator=generator) < 0.5
        self.loss = torch.empty(int(mask.sum())).exponential_(generator=generator).to(device)
        self.mask = mask.to(device)
        self.edge_index = workload.edge_index.to(device)
        self.graph = Graph(self.edge_index, workload.num_nodes)
        self.row, self.col = self.graph.undirected_edges.edge_index
        self.labeled_index = self.mask.nonzero().squeeze(1)
        self.node_zeros = self.loss.new_zeros(workload.num_nodes)
        self.reweight = partial(
            geometric_reweight,
            self.loss,
            mask=self.mask,
            steps=NUM_STEPS,
            beta=BETA,
            step_size=STEP_SIZE,
        )

    def create_all_edges_case(self) -> Case:
        def run_on_new_edge_index() -> Tensor:
            return self.reweight(self.edge_index.detach())  # A new tensor misses the graph cache.

        run_eager = self._bind(run_scatter_step, self.row, self.col)
        run_message_passing = self._bind(MessagePassingStep(), self.row, self.col)
        implementations = [
            Implementation("prepared Graph", "tar_ext", partial(self.reweight, self.graph)),
            Implementation("same edge_index", "tar_ext", partial(self.reweight, self.edge_index)),
            Implementation("new edge_index", "tar_ext", run_on_new_edge_index),
            Implementation("eager PyTorch", "baseline", run_eager),
            Implementation("PyG MessagePassing", "baseline", run_message_passing),
        ]
        if find_spec("torch_scatter"):
            implementations.append(self._create_torch_scatter_baseline())
        if self.include_compiled:
            run_compiled = self._compile(run_scatter_step, self.row, self.col)
            run_undamped = self._compile(run_undamped_step, self.row, self.col)
            implementations += [
                Implementation("torch.compile", "baseline", run_compiled),
                Implementation("compiled, undamped", "informational", run_undamped),
            ]
        if self.device.type == "cuda":
            implementations += self._create_cuda_variants()
        return Case(self.workload_name, "all edges", implementations)

    def create_edge_mask_case(self) -> Case:
        generator = torch.Generator(self.device).manual_seed(0)
        edge_mask = self.graph.sample_edge_mask(EDGE_DROP_RATE, generator)
        # The baselines get the mask per undirected edge. tar_ext reduces it in the timed region.
        undirected_mask = self.graph.undirected_edges.reduce_max(edge_mask.float())

        def run_eager() -> Tensor:
            edge_id = undirected_mask.nonzero().squeeze(1)
            row = self.row.index_select(0, edge_id)
            col = self.col.index_select(0, edge_id)
            return self._bind(run_scatter_step, row, col)()

        run_prepared = partial(self.reweight, self.graph, edge_weight=edge_mask)
        implementations = [
            Implementation("prepared Graph", "tar_ext", run_prepared),
            Implementation("eager PyTorch", "baseline", run_eager),
        ]
        if self.include_compiled:
            run_compiled = self._compile(run_scatter_step, self.row, self.col, undirected_mask)
            implementations.append(Implementation("torch.compile", "baseline", run_compiled))
        return Case(self.workload_name, "edge mask", implementations)

    def _bind(
        self,
        step: StepFunction,
        *edge_tensors: Tensor,
        function: Callable[..., Tensor] = compute_weights,
    ) -> Callable[[], Tensor]:
        """Binds the arguments of `compute_weights`, or of its compiled form `function`."""
        return partial(
            function, step, NUM_STEPS, self.loss, self.labeled_index, self.node_zeros, *edge_tensors
        )

    def _compile(self, step: StepFunction, *edge_tensors: Tensor) -> Callable[[], Tensor]:
        options: dict[str, Any] = {"assert_indirect_indexing": False}
        if self.device.type != "cpu":
            options["triton.cudagraphs"] = True
        elif len(self.row) <= _MAX_SERIAL_EDGES:
            options |= {"cpp.threads": 1, "cpp.simdlen": 1}
        else:
            return self._bind(torch.compile(step, dynamic=False, options=options), *edge_tensors)
        # Each CUDA graph replay copies the inputs that are not marked as static.
        for tensor in (self.labeled_index, self.node_zeros, *edge_tensors):
            torch._dynamo.mark_static_address(tensor)
        compiled_function = torch.compile(compute_weights, dynamic=False, options=options)
        return self._bind(step, *edge_tensors, function=compiled_function)

    def _create_torch_scatter_baseline(self) -> Implementation:
        row, perm = torch.cat([self.row, self.col]).sort(stable=True)
        col = torch.cat([self.col, self.row])[perm]
        rowptr = torch.searchsorted(row, torch.arange(self.graph.num_nodes + 1, device=self.device))
        run = self._bind(run_segment_step, rowptr, row, col)
        return Implementation("torch-scatter", "baseline", run)

    def _create_cuda_variants(self) -> list[Implementation]:
        """Returns one implementation for each kernel variant that supports the graph."""
        if not native.use_kernels(self.device, verify_flow):
            return []
        args = validate_flow_args(
            self.loss, self.graph, mask=self.mask, steps=NUM_STEPS, beta=BETA, step_size=STEP_SIZE
        )

        def run_variant(variant: str) -> Tensor:
            return cuda.launch_kernel(args, self.graph.topology, variant=variant)[0]

        return [
            Implementation(f"{variant} variant", "tar_ext", partial(run_variant, variant))
            for variant in cuda.VARIANTS
            if cuda.launch_kernel(args, self.graph.topology, variant=variant)[1] == variant
        ]
