// Deterministic warp and block collectives. Every thread of the warp or block must call them.
#pragma once

#include <cuda_runtime.h>

#include "common/host_device.h"

namespace tar_ext {

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = 0xffffffffu;

// Returns the sum over each aligned group of `width` lanes. `width` must be a power of two.
template <class T>
__device__ __forceinline__ T warp_reduce_sum(T value, int width) {
  for (int offset = width / 2; offset > 0; offset /= 2) {
    value += __shfl_xor_sync(kFullMask, value, offset);
  }
  return value;
}

// Replaces each value by its sum over the block.
template <int Count>
__device__ __forceinline__ void block_reduce_sum(double (&values)[Count]) {
  __shared__ double warp_sums[Count][kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  const unsigned warp = threadIdx.x / kWarpSize;
  for (int i = 0; i < Count; ++i) {
    const double sum = warp_reduce_sum(values[i], kWarpSize);
    if (lane == 0) warp_sums[i][warp] = sum;
  }
  __syncthreads();
  for (int i = 0; i < Count; ++i) {
    values[i] =
        warp_reduce_sum(lane < blockDim.x / kWarpSize ? warp_sums[i][lane] : 0.0, kWarpSize);
  }
  __syncthreads();  // the next call overwrites warp_sums
}

// Returns `running_total` plus the number of lower threads whose `flag` is set, and adds the
// block's count to `running_total`.
__device__ __forceinline__ int block_exclusive_scan(bool flag, int& running_total) {
  __shared__ int warp_counts[kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  const unsigned warp = threadIdx.x / kWarpSize;
  const unsigned ballot = __ballot_sync(kFullMask, flag);
  if (lane == 0) warp_counts[warp] = __popc(ballot);
  __syncthreads();
  const int count = lane < blockDim.x / kWarpSize ? warp_counts[lane] : 0;
  const int prefix_sum = running_total + warp_reduce_sum(lane < warp ? count : 0, kWarpSize) +
                         __popc(ballot & ((1u << lane) - 1));
  running_total += warp_reduce_sum(count, kWarpSize);
  __syncthreads();  // the next call overwrites warp_counts
  return prefix_sum;
}

}  // namespace tar_ext
