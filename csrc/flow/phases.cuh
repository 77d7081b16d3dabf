// The flow on a GPU, from losses to weights, as phases that grid-wide barriers separate:
// reduce_inputs, scatter_losses, a limiter pass and a flux pass per step, reduce_densities and
// write_weights.
#pragma once

#include <cstdio>

#include "flow/tiered_csr.cuh"

namespace tar_ext::flow {

constexpr double kMaxEdgeWeight = 1e6;  // equals MAX_EDGE_WEIGHT in tar_ext.checks

template <class scalar_t>
struct FlowParams {
  TieredCsr<scalar_t> csr;
  const int32_t* node_perm;  // the CSR row of each node
  const scalar_t* loss;
  int num_losses;
  const uint8_t* bool_mask;   // [num_nodes], or null
  const int64_t* index_mask;  // [num_losses], or null
  StepParams<scalar_t> step_params;
  int num_steps;
  bool all_nodes;  // whether `out` has every node's density instead of a weight per loss
  scalar_t* out;

  TAR_EXT_INLINE int count_phases() const { return 2 * num_steps + 4; }
  // Whether `loss` has an entry for every node, of which `bool_mask` selects some.
  __device__ bool masks_losses() const { return bool_mask && num_losses == csr.num_nodes; }
  __device__ int get_row(int node) const { return csr.clamp_row(node_perm[node]); }
};

// One block's partial sums.
struct BlockPartials {
  // Written by reduce_inputs.
  double loss_sum;
  double mask_count;
  double invalid_weight_count;
  // Written by reduce_densities.
  double density_sum;
  double labeled_count;
};

// `block_partials` has one element per block, and the other arrays have one per row.
template <class scalar_t>
struct Workspace {
  NodeState<scalar_t>* node_states;
  CompactState<scalar_t>* compact_states;
  scalar_t* centered_loss;
  int32_t* loss_index;  // the row's index in FlowParams::loss, or -1 if it is unlabeled
  BlockPartials* block_partials;
};

__device__ __forceinline__ int get_global_thread_index() {
  return blockIdx.x * kBlockSize + threadIdx.x;
}
__device__ __forceinline__ int get_grid_stride() { return gridDim.x * kBlockSize; }

// Each block has a contiguous range of nodes, so that it can compute a prefix sum of the mask.
__device__ __forceinline__ int get_first_node(int block, int num_nodes) {
  return minimum(num_nodes, block * ceil_div(num_nodes, gridDim.x));
}

// Thread b returns `field` of block b, and the remaining threads return 0.
template <class scalar_t>
__device__ __forceinline__ double load_block_partial(const Workspace<scalar_t>& workspace,
                                                     double BlockPartials::* field) {
  return threadIdx.x < gridDim.x ? workspace.block_partials[threadIdx.x].*field : 0;
}

// Initializes the workspace, sums the labeled losses, and counts the mask and the invalid weights.
template <class scalar_t>
__device__ __forceinline__ void reduce_inputs(const FlowParams<scalar_t>& params,
                                              const Workspace<scalar_t>& workspace) {
  double sums[3] = {};
  auto& [loss_sum, mask_count, invalid_weight_count] = sums;
  const int end = get_first_node(blockIdx.x + 1, params.csr.num_nodes);
  for (int node = get_first_node(blockIdx.x, params.csr.num_nodes) + threadIdx.x; node < end;
       node += kBlockSize) {
    workspace.compact_states[node] = {0, 1};
    workspace.centered_loss[node] = 0;
    workspace.loss_index[node] = -1;
    if (params.bool_mask && params.bool_mask[node]) mask_count += 1;
  }
  for (int i = get_global_thread_index(); i < params.num_losses; i += get_grid_stride()) {
    if (!params.masks_losses() || params.bool_mask[i]) {
      loss_sum += params.loss[i] * kLossScale;
    } else {
      params.out[i] = 0;
    }
  }
  for (int i = get_global_thread_index(); params.csr.weight && i < params.csr.nnz;
       i += get_grid_stride()) {
    if (!(params.csr.weight[i] >= 0 && params.csr.weight[i] <= scalar_t(kMaxEdgeWeight))) {
      invalid_weight_count += 1;
    }
  }
  block_reduce_sum(sums);
  if (threadIdx.x == 0) {
    workspace.block_partials[blockIdx.x] = {loss_sum, mask_count, invalid_weight_count, 0, 0};
  }
}

// Writes each labeled node's centered loss to its row. An invalid mask labels too few rows, which
// write_weights detects.
template <class scalar_t>
__device__ __forceinline__ void scatter_losses(const FlowParams<scalar_t>& params,
                                               const Workspace<scalar_t>& workspace) {
  const double partial_mask_count = load_block_partial(workspace, &BlockPartials::mask_count);
  double sums[3] = {load_block_partial(workspace, &BlockPartials::loss_sum), partial_mask_count,
                    threadIdx.x < blockIdx.x ? partial_mask_count : 0};
  block_reduce_sum(sums);
  const auto [loss_sum, mask_count, block_offset] = sums;
  const double mean = loss_sum /
                      maximum(params.bool_mask ? mask_count : double(params.num_losses), 1.0) /
                      kLossScale;
  const auto assign_loss = [&](int node, int loss_index) {
    const int row = params.get_row(node);
    if (atomicExch(&workspace.loss_index[row], loss_index) >= 0) return;  // a duplicate index
    workspace.compact_states[row].potential = workspace.centered_loss[row] =
        center_loss(params.loss[loss_index], mean);
  };
  if (!params.bool_mask) {
    for (int i = get_global_thread_index(); i < params.num_losses; i += get_grid_stride()) {
      const int64_t node = params.index_mask ? params.index_mask[i] : i;
      if (node >= 0 && node < params.csr.num_nodes) assign_loss(int(node), i);
    }
    return;
  }
  int running_total = int(block_offset);
  const int end = get_first_node(blockIdx.x + 1, params.csr.num_nodes);
  for (int begin = get_first_node(blockIdx.x, params.csr.num_nodes); begin < end;
       begin += kBlockSize) {
    const int node = begin + threadIdx.x;
    const bool is_labeled = node < end && params.bool_mask[node];
    const int loss_index =
        params.masks_losses() ? node : block_exclusive_scan(is_labeled, running_total);
    if (is_labeled && loss_index < params.num_losses) assign_loss(node, loss_index);
  }
}

// Sums the densities that the output contains, and counts the labeled rows.
template <class scalar_t>
__device__ __forceinline__ void reduce_densities(const FlowParams<scalar_t>& params,
                                                 const Workspace<scalar_t>& workspace) {
  double sums[2] = {};
  auto& [density_sum, labeled_count] = sums;
  for (int row = get_global_thread_index(); row < params.csr.num_nodes; row += get_grid_stride()) {
    const bool is_labeled = workspace.loss_index[row] >= 0;
    if (is_labeled) labeled_count += 1;
    if (is_labeled || params.all_nodes) density_sum += workspace.compact_states[row].density;
  }
  block_reduce_sum(sums);
  if (threadIdx.x == 0) {
    workspace.block_partials[blockIdx.x].density_sum = density_sum;
    workspace.block_partials[blockIdx.x].labeled_count = labeled_count;
  }
}

// Writes the normalized densities, or NaN if an input is invalid.
template <class scalar_t>
__device__ __forceinline__ void write_weights(const FlowParams<scalar_t>& params,
                                              const Workspace<scalar_t>& workspace) {
  double sums[5] = {load_block_partial(workspace, &BlockPartials::loss_sum),
                    load_block_partial(workspace, &BlockPartials::mask_count),
                    load_block_partial(workspace, &BlockPartials::invalid_weight_count),
                    load_block_partial(workspace, &BlockPartials::density_sum),
                    load_block_partial(workspace, &BlockPartials::labeled_count)};
  block_reduce_sum(sums);
  const auto [loss_sum, mask_count, invalid_weight_count, density_sum, labeled_count] = sums;
  const bool is_mask_valid = (!params.bool_mask || labeled_count == mask_count) &&
                             (params.masks_losses() || labeled_count == params.num_losses);
  // An exception would need a host synchronization, and a trap would invalidate the CUDA context.
  if (!is_mask_valid || invalid_weight_count > 0) {
    const int out_size = params.all_nodes ? params.csr.num_nodes : params.num_losses;
    for (int i = get_global_thread_index(); i < out_size; i += get_grid_stride())
      params.out[i] = NAN;
    if (get_global_thread_index() == 0) {
      printf("tar_ext: the weights are NaN, because %s\n",
             is_mask_valid ? "edge_weight has a value that is negative, above 1e6 or NaN"
                           : "mask has a duplicate or out-of-range index, or does not match loss");
    }
    return;
  }
  const double scale = std::isfinite(loss_sum) ? 1 / density_sum : NAN;
  for (int i = get_global_thread_index(); i < params.csr.num_nodes; i += get_grid_stride()) {
    const int row = params.all_nodes ? params.get_row(i) : i;
    const int out_index = params.all_nodes ? i : workspace.loss_index[i];
    if (out_index >= 0)
      params.out[out_index] = scalar_t(workspace.compact_states[row].density * scale);
  }
}

template <class scalar_t>
__device__ __forceinline__ void run_phase(const FlowParams<scalar_t>& params,
                                          const Workspace<scalar_t>& workspace, int phase) {
  if (phase == 0) {
    reduce_inputs(params, workspace);
  } else if (phase == 1) {
    scatter_losses(params, workspace);
  } else if (phase == params.count_phases() - 2) {
    reduce_densities(params, workspace);
  } else if (phase == params.count_phases() - 1) {
    write_weights(params, workspace);
  } else if (phase % 2 == 0) {
    run_pass(params.csr, LimiterPass<scalar_t>{workspace.compact_states, workspace.node_states,
                                               params.step_params});
  } else {
    run_pass(params.csr, FluxPass<scalar_t>{workspace.node_states, workspace.compact_states,
                                            params.step_params, workspace.centered_loss});
  }
}

}  // namespace tar_ext::flow
