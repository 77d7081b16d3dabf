// Distributes the rows of a CsrGraph over a GPU: a thread block for each hub, and a warp for each
// other row. Rows start in order of descending degree, so that no long row delays the end.
#pragma once

#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "graph/csr_graph.h"

namespace tar_ext {

constexpr int kRowBlockSize = 256;

__device__ __forceinline__ int divide_by_power_of_two(int dividend, int divisor) {
  return dividend >> __popc(divisor - 1);
}

// The warp or block that processes one row. It is divided into subgroups of `lanes_per_entry`
// threads, a power of two, and each subgroup processes one entry at a time.
class ThreadGroup {
 public:
  __device__ ThreadGroup(bool is_block, int lanes_per_entry)
      : is_block_(is_block), lanes_per_entry_(lanes_per_entry) {}

  // The thread's index within its subgroup.
  __device__ int lane() const { return threadIdx.x & (lanes_per_entry_ - 1); }
  __device__ int subgroup() const {
    return divide_by_power_of_two(threadIdx.x & (size() - 1), lanes_per_entry_);
  }
  __device__ int num_subgroups() const { return divide_by_power_of_two(size(), lanes_per_entry_); }

  // The reductions combine equal lanes of all subgroups, in a fixed order. Every thread of the
  // group must call them, and receives the result.
  template <class scalar_t, int Count>
  __device__ void reduce_sum_in_place(scalar_t (&values)[Count]) const {
    reduce(values, [](scalar_t a, scalar_t b) { return a + b; });
  }
  template <class scalar_t>
  __device__ scalar_t reduce_sum(scalar_t value) const {
    scalar_t values[] = {value};
    reduce_sum_in_place(values);
    return values[0];
  }
  template <class scalar_t>
  __device__ scalar_t reduce_max(scalar_t value) const {
    scalar_t values[] = {value};
    reduce(values, [](scalar_t a, scalar_t b) { return maximum(a, b); });
    return values[0];
  }

 private:
  __device__ int size() const { return is_block_ ? kRowBlockSize : kWarpSize; }

  template <class scalar_t, int Count, class Combine>
  __device__ void reduce(scalar_t (&values)[Count], Combine combine) const {
    for (int offset = kWarpSize / 2; offset >= lanes_per_entry_; offset /= 2) {
      for (scalar_t& value : values) {
        value = combine(value, __shfl_xor_sync(kFullMask, value, offset));
      }
    }
    if (!is_block_) return;
    __shared__ scalar_t partials[Count][kRowBlockSize];
    for (int i = 0; i < Count; ++i) partials[i][threadIdx.x] = values[i];
    __syncthreads();
    for (int i = 0; i < Count; ++i) values[i] = partials[i][lane()];
#pragma unroll 1
    for (int warp_start = kWarpSize; warp_start < kRowBlockSize; warp_start += kWarpSize) {
      for (int i = 0; i < Count; ++i) {
        values[i] = combine(values[i], partials[i][warp_start + lane()]);
      }
    }
    __syncthreads();  // the next call overwrites partials
  }

  bool is_block_;
  int lanes_per_entry_;
};

// Calls `visit(group, rank)` for each row. The kernel must be started by `launch_row_kernel`.
template <class Visit>
__device__ __forceinline__ void for_each_row(const CsrGraph& graph, int lanes_per_entry,
                                             const Visit& visit) {
  constexpr int kHubThreshold = 2048;  // in entries times lanes_per_entry
  constexpr int kWarpsPerBlock = kRowBlockSize / kWarpSize;
  // Pass 0 processes the hubs, which are the first rows, and pass 1 the other rows. The loop
  // is not unrolled, so that `visit` is instantiated once.
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    const bool is_hub_pass = pass == 0;
    const ThreadGroup group(is_hub_pass, lanes_per_entry);
    const int num_groups = is_hub_pass ? gridDim.x : gridDim.x * kWarpsPerBlock;
    const int first_rank =
        is_hub_pass ? blockIdx.x : blockIdx.x * kWarpsPerBlock + threadIdx.x / kWarpSize;
    for (int rank = first_rank; rank < graph.num_rows(); rank += num_groups) {
      const int64_t degree = graph.rowptr(rank + 1) - graph.rowptr(rank);
      const bool is_hub = degree * lanes_per_entry > kHubThreshold;
      if (is_hub_pass && !is_hub) break;
      if (is_hub == is_hub_pass) visit(group, rank);
    }
  }
}

template <class... Parameters, class... Arguments>
void launch_row_kernel(void (*kernel)(Parameters...), const CsrGraph& graph,
                       const ArgumentChecker& checker, Arguments... arguments) {
  // At least a warp per row, and up to a block per row if few rows have many entries.
  const int64_t num_threads =
      maximum(graph.num_rows() * kWarpSize, minimum(graph.num_rows() * kRowBlockSize, graph.nnz()));
  Launcher(checker.device_ref())
      .launch_grid_stride(kernel, num_threads, kRowBlockSize, arguments...);
}

}  // namespace tar_ext
