// The GPU layout of the undirected graph, and the two passes of a step over it.
//
// The graph is a symmetric CSR matrix whose rows are sorted by descending degree and divided into
// tiers. Depending on its tier, a row is processed by a block, or by 32, 8, 2 or 1 lanes of a warp.
// Each row gathers from its neighbors and writes only its own state, so the passes need no atomics
// and no per-edge temporaries.
#pragma once

#include "common/collectives.cuh"
#include "flow/arithmetic.h"

namespace tar_ext::flow {

constexpr int kBlockSize = 1024;
constexpr int kNumTiers = 5;

// Defined for the tiers after the first, which is the hub tier.
TAR_EXT_INLINE constexpr int get_rows_per_warp(int tier) {
  return tier == 4 ? kWarpSize : 1 << 2 * (tier - 1);
}

template <class scalar_t>
struct TieredCsr {
  const int32_t* rowptr;
  const int32_t* col;
  const scalar_t* weight;  // [nnz], or null if all weights are 1
  int num_nodes;
  int nnz;
  int tier_end[kNumTiers];  // one past the last row of each tier

  TAR_EXT_INLINE int count_warp_tasks(int tier) const {
    return ceil_div(tier_end[tier] - tier_end[tier - 1], get_rows_per_warp(tier));
  }

  // Indices are clamped, because an out-of-bounds access would invalidate the CUDA context.
  __device__ int get_row_begin(int row) const { return minimum<unsigned>(rowptr[row], nnz); }
  __device__ int clamp_row(int row) const { return minimum<unsigned>(row, num_nodes - 1); }
};

// The part of a NodeState that the limiter pass reads.
template <class scalar_t>
struct alignas(2 * sizeof(scalar_t)) CompactState {
  scalar_t potential;
  scalar_t density;
};

template <class scalar_t>
struct LimiterPass {
  const CompactState<scalar_t>* input;
  NodeState<scalar_t>* output;
  StepParams<scalar_t> step_params;

  __device__ NodeState<scalar_t> load_state(int row) const {
    const CompactState<scalar_t> state = input[row];
    return {state.potential, state.density, 1, 1};
  }
  __device__ static void accumulate(EdgeSums<scalar_t>& sums, NodeState<scalar_t> node,
                                    NodeState<scalar_t> neighbor, scalar_t weight) {
    accumulate_limiter_sums(sums, node, neighbor, weight);
  }
  __device__ void store_result(int row, NodeState<scalar_t> node, EdgeSums<scalar_t> sums) const {
    output[row] = apply_flux_limiter(node, sums, step_params);
  }
};

template <class scalar_t>
struct FluxPass {
  const NodeState<scalar_t>* input;
  CompactState<scalar_t>* output;
  StepParams<scalar_t> step_params;
  const scalar_t* loss;

  __device__ NodeState<scalar_t> load_state(int row) const { return input[row]; }
  __device__ static void accumulate(EdgeSums<scalar_t>& sums, NodeState<scalar_t> node,
                                    NodeState<scalar_t> neighbor, scalar_t weight) {
    accumulate_flux(sums, node, neighbor, weight);
  }
  __device__ void store_result(int row, NodeState<scalar_t> node, EdgeSums<scalar_t> flux) const {
    const scalar_t density = compute_next_density(node, flux, step_params);
    output[row] = {
        init_node_state(loss[row], density, std::log(density), step_params.beta).potential,
        density};
  }
};

// Accumulates the entries `begin`, `begin + stride`, ... below `end`. The loop is unrolled to
// overlap the latency of its loads. An entry past `end` loads the row itself, with weight 0.
template <class scalar_t, class Pass>
__device__ __forceinline__ EdgeSums<scalar_t> accumulate_entries(const TieredCsr<scalar_t>& csr,
                                                                 const Pass& pass, int row,
                                                                 NodeState<scalar_t> node,
                                                                 int begin, int end, int stride) {
  constexpr int kUnrollFactor = 16 / sizeof(scalar_t);
  EdgeSums<scalar_t> sums{};
  for (; begin < end; begin += kUnrollFactor * stride) {
    NodeState<scalar_t> neighbors[kUnrollFactor];
    scalar_t weights[kUnrollFactor];
#pragma unroll
    for (int i = 0; i < kUnrollFactor; ++i) {
      const int entry = begin + i * stride;
      neighbors[i] = pass.load_state(entry < end ? csr.clamp_row(csr.col[entry]) : row);
      weights[i] = entry >= end ? 0 : csr.weight ? csr.weight[entry] : 1;
    }
#pragma unroll
    for (int i = 0; i < kUnrollFactor; ++i) Pass::accumulate(sums, node, neighbors[i], weights[i]);
  }
  return sums;
}

// Processes the hub tier with one block per row.
template <class scalar_t, class Pass>
__device__ __forceinline__ void run_pass_on_hubs(const TieredCsr<scalar_t>& csr, const Pass& pass) {
  // Segment sums are added in float64, which bounds the rounding error of the largest hubs.
  constexpr int kSegmentSize = 64 * kBlockSize;
  for (int row = blockIdx.x; row < csr.tier_end[0]; row += gridDim.x) {
    const NodeState<scalar_t> node = pass.load_state(row);
    double totals[2] = {};
    for (int begin = csr.get_row_begin(row), end = csr.get_row_begin(row + 1); begin < end;
         begin += kSegmentSize) {
      const EdgeSums<scalar_t> sums =
          accumulate_entries(csr, pass, row, node, begin + threadIdx.x,
                             minimum(begin + kSegmentSize, end), kBlockSize);
      totals[0] += sums.outflow;
      totals[1] += sums.inflow;
    }
    block_reduce_sum(totals);
    if (threadIdx.x == 0) pass.store_result(row, node, {scalar_t(totals[0]), scalar_t(totals[1])});
  }
}

template <class scalar_t, class Pass>
__device__ __forceinline__ void run_pass(const TieredCsr<scalar_t>& csr, const Pass& pass) {
  run_pass_on_hubs(csr, pass);
  // Warp tasks are assigned round-robin from the last block, because the first ones have the hubs.
  const int lane = threadIdx.x % kWarpSize;
  const int num_warps = gridDim.x * (kBlockSize / kWarpSize);
  int task = (threadIdx.x / kWarpSize + 1) * gridDim.x - 1 - blockIdx.x;
#pragma unroll
  for (int tier = 1; tier < kNumTiers; ++tier) {
    const int lanes_per_row = kWarpSize / get_rows_per_warp(tier);
    const int num_tasks = csr.count_warp_tasks(tier);
    for (; task < num_tasks; task += num_warps) {
      const int row =
          csr.tier_end[tier - 1] + task * get_rows_per_warp(tier) + lane / lanes_per_row;
      const bool is_active = row < csr.tier_end[tier];
      NodeState<scalar_t> node{};
      EdgeSums<scalar_t> sums{};
      if (is_active) {
        node = pass.load_state(row);
        sums =
            accumulate_entries(csr, pass, row, node, csr.get_row_begin(row) + lane % lanes_per_row,
                               csr.get_row_begin(row + 1), lanes_per_row);
      }
      sums = {warp_reduce_sum(sums.outflow, lanes_per_row),
              warp_reduce_sum(sums.inflow, lanes_per_row)};
      if (is_active && lane % lanes_per_row == 0) pass.store_result(row, node, sums);
    }
    task -= num_tasks;
  }
}

}  // namespace tar_ext::flow
