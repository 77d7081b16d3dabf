// The traversal of dense_operands.h on a GPU. The lanes of a subgroup cover a tile of heads and
// channels. A `Visitor` supplies the weights and receives the dot products:
//
//   Visitor(params, thread)            starts one tile of one row;
//   Entry load(col, edge)              issues the loads of one entry, and must not store;
//   process(entry, edge, dot, sums)    returns the entry's weight. `dot` is this thread's part of
//   the
//                                      dot product, and `edge` is kNoEdge past the end of the row;
//   reduce(group, sums)                combines the subgroups' sums, and stores other results.
//
// All threads of the group call `process` and `reduce` equally often, so both may use collectives.
#pragma once

#include "graph/row_scheduler.cuh"
#include "spmm/dense_operands.h"

namespace tar_ext::spmm {

// Each thread accumulates 32 bytes of one head.
template <class scalar_t>
constexpr int kItemsPerThread = 32 / sizeof(scalar_t);
template <class scalar_t>
using ThreadItems = scalar_t[kItemsPerThread<scalar_t>];
// The number of entries whose loads each thread issues before it uses any of them.
constexpr int kUnrollFactor = 2;
constexpr int kNoEdge = -1;

// The assignment of a subgroup's lanes. Both fields are powers of two.
struct TileShape {
  int num_heads;
  int lanes_per_head;
};

// A thread's position within one tile of one row.
struct TileThread {
  int64_t row;
  int degree;
  int head;       // clamped to the last head
  bool has_head;  // false if the tile extends past the last head
  int lane_in_head;
  int lanes_per_head;
  bool is_first_tile;  // of the head's channels

  // Adds the sum of `value` over the head's lanes to the result of the previous tiles. Every thread
  // of the warp must call it, and only those with `should_store` write.
  template <class scalar_t>
  __device__ void accumulate(scalar_t value, scalar_t* data, int64_t index,
                             bool should_store) const {
    value = warp_reduce_sum(value, lanes_per_head);
    if (should_store && has_head && lane_in_head == 0) {
      data[index] = is_first_tile ? value : data[index] + value;
    }
  }
};

// The channels of one head that a thread owns, as strided vectors of `VectorSize` elements.
template <class storage_t, int VectorSize>
struct ChannelSlice {
  using scalar_t = opmath_t<storage_t>;
  static constexpr int kNumVectors = kItemsPerThread<scalar_t> / VectorSize;

  int64_t row_size;
  int64_t offset;          // of the first vector within a dense row
  int stride;              // between vectors, in elements
  int remaining_channels;  // from the first vector to the end of the head

  struct alignas(VectorSize * sizeof(storage_t)) AlignedVector {
    storage_t values[VectorSize];
  };

  // Loads zeros past the end of the head, and everywhere unless `is_valid`.
  __device__ void load(ThreadItems<scalar_t>& items, const void* data, int64_t row,
                       bool is_valid) const {
    const int64_t first = row * row_size + offset;
#pragma unroll
    for (int v = 0; v < kNumVectors; ++v) {
      AlignedVector vector{};
      if (is_valid && v * stride < remaining_channels) {
        vector = *reinterpret_cast<const AlignedVector*>(static_cast<const storage_t*>(data) +
                                                         first + v * stride);
      }
      for (int i = 0; i < VectorSize; ++i) items[v * VectorSize + i] = scalar_t(vector.values[i]);
    }
  }

  __device__ void store(const ThreadItems<scalar_t>& items, void* data, int64_t row) const {
    const int64_t first = row * row_size + offset;
#pragma unroll
    for (int v = 0; v < kNumVectors && v * stride < remaining_channels; ++v) {
      AlignedVector vector;
      for (int i = 0; i < VectorSize; ++i) vector.values[i] = storage_t(items[v * VectorSize + i]);
      *reinterpret_cast<AlignedVector*>(static_cast<storage_t*>(data) + first + v * stride) =
          vector;
    }
  }
};

// Processes all entries of one row for the tile that starts at `first_head` and `first_channel`.
template <class Visitor, class storage_t, int VectorSize>
__device__ __forceinline__ void process_tile(const typename Visitor::Params& params,
                                             TileShape shape, const ThreadGroup& group,
                                             int64_t rank, int first_head, int first_channel) {
  using scalar_t = opmath_t<storage_t>;
  constexpr int kItems = kItemsPerThread<scalar_t>;
  const CsrGraph& graph = params.graph;
  const DenseOperands& dense = params.dense;
  const int begin = int(graph.rowptr(rank));
  const int end = int(graph.rowptr(rank + 1));
  const int head = first_head + divide_by_power_of_two(group.lane(), shape.lanes_per_head);
  const TileThread thread{
      /*row=*/graph.row_perm(rank),
      /*degree=*/end - begin,
      /*head=*/minimum(head, int(dense.num_heads) - 1),
      /*has_head=*/head < dense.num_heads,
      /*lane_in_head=*/group.lane() & (shape.lanes_per_head - 1),
      /*lanes_per_head=*/shape.lanes_per_head,
      /*is_first_tile=*/first_channel == 0,
  };
  const int channel = first_channel + thread.lane_in_head * VectorSize;
  const ChannelSlice<storage_t, VectorSize> slice{
      /*row_size=*/dense.row_size(),
      /*offset=*/head * dense.num_channels + channel,
      /*stride=*/shape.lanes_per_head * VectorSize,
      /*remaining_channels=*/thread.has_head ? int(dense.num_channels) - channel : 0,
  };
  Visitor visitor(params, thread);
  scalar_t sums[kItems] = {};
  scalar_t lhs[kItems];
  if constexpr (Visitor::kWithSddmm) slice.load(lhs, dense.lhs, thread.row, true);

  const int num_subgroups = group.num_subgroups();
  const int subgroup = group.subgroup();
  const int entries_per_iteration = kUnrollFactor * num_subgroups;

  // The indices are loaded one iteration ahead, so that an iteration has one memory latency.
  int next_cols[kUnrollFactor];
  int next_edges[kUnrollFactor];
  const auto load_indices = [&](int first_entry) {
#pragma unroll
    for (int k = 0; k < kUnrollFactor; ++k) {
      const int entry = first_entry + k * num_subgroups + subgroup;
      next_cols[k] = entry < end ? int(graph.col(entry)) : 0;
      next_edges[k] = entry < end ? int(graph.edge_id(entry)) : kNoEdge;
    }
  };
  load_indices(begin);
  for (int first_entry = begin; first_entry < end; first_entry += entries_per_iteration) {
    scalar_t values[kUnrollFactor][kItems];
    typename Visitor::Entry entries[kUnrollFactor] = {};
    int edges[kUnrollFactor];
#pragma unroll
    for (int k = 0; k < kUnrollFactor; ++k) {
      edges[k] = next_edges[k];
      slice.load(values[k], dense.rhs, next_cols[k], edges[k] != kNoEdge);
      if (edges[k] != kNoEdge) entries[k] = visitor.load(next_cols[k], edges[k]);
    }
    load_indices(first_entry + entries_per_iteration);
#pragma unroll
    for (int k = 0; k < kUnrollFactor; ++k) {
      scalar_t dot = 0;
      if constexpr (Visitor::kWithSddmm) {
        for (int i = 0; i < kItems; ++i) dot += lhs[i] * values[k][i];
      }
      const scalar_t weight = visitor.process(entries[k], edges[k], dot, sums);
      for (int i = 0; i < kItems; ++i) sums[i] += weight * values[k][i];
    }
  }
  visitor.reduce(group, sums);
  if (!Visitor::kWithSpmm || !dense.out || subgroup != 0) return;
  if constexpr (Visitor::kWithDiffusion && std::is_same_v<storage_t, scalar_t>) {
    if (params.hop.initial) {
      scalar_t initial[kItems];
      slice.load(initial, params.hop.initial, thread.row, params.hop.teleport > 0);
      for (int i = 0; i < kItems; ++i) {
        sums[i] = params.hop.apply(sums[i], thread.degree, [&] { return initial[i]; });
      }
    }
  }
  slice.store(sums, dense.out, thread.row);
}

template <class storage_t, int VectorSize, class Visitor>
__global__ void __launch_bounds__(kRowBlockSize, 1)
    tile_kernel(const typename Visitor::Params params, TileShape shape) {
  const int lanes_per_entry = shape.num_heads * shape.lanes_per_head;
  for_each_row(params.graph, lanes_per_entry, [&](const ThreadGroup& group, int64_t rank) {
    for (int head = 0; head < params.dense.num_heads; head += shape.num_heads) {
      int channel = 0;
      do {  // runs once for num_channels == 0, because the visitor's results must still be written
        process_tile<Visitor, storage_t, VectorSize>(params, shape, group, rank, head, channel);
        channel += shape.lanes_per_head * kItemsPerThread<opmath_t<storage_t>>;
      } while (channel < params.dense.num_channels);
    }
  });
}

// Returns the smallest tile that covers a dense row, up to one warp.
inline TileShape select_tile_shape(const DenseOperands& dense, int items_per_thread) {
  TileShape shape{/*num_heads=*/1, /*lanes_per_head=*/1};
  while (shape.lanes_per_head < kWarpSize &&
         shape.lanes_per_head * items_per_thread < dense.num_channels) {
    shape.lanes_per_head *= 2;
  }
  while (shape.num_heads * shape.lanes_per_head < kWarpSize && shape.num_heads < dense.num_heads) {
    shape.num_heads *= 2;
  }
  return shape;
}

// Returns the kernel with the widest loads that the channel count and the addresses allow: 16
// bytes, 8 bytes for float32, or one element. float64 always loads one element.
template <class Visitor, class storage_t,
          int VectorSize = sizeof(storage_t) == 8 ? 1 : 16 / sizeof(storage_t)>
auto select_tile_kernel(const DenseOperands& dense) {
  if constexpr (VectorSize > 1) {
    const auto address_bits = uintptr_t(dense.rhs) | uintptr_t(dense.lhs) | uintptr_t(dense.out) |
                              uintptr_t(dense.num_channels * sizeof(storage_t));
    if (address_bits % (VectorSize * sizeof(storage_t)) != 0) {
      return select_tile_kernel<Visitor, storage_t, VectorSize == 4 ? 2 : 1>(dense);
    }
  }
  return tile_kernel<storage_t, VectorSize, Visitor>;
}

template <class Visitor, class scalar_t>
void launch_tile_kernel(const typename Visitor::Params& params, const ArgumentChecker& checker) {
  dispatch_storage_type<scalar_t>(params.dense.dtype, [&](auto zero) {
    launch_row_kernel(select_tile_kernel<Visitor, decltype(zero)>(params.dense), params.graph,
                      checker, params, select_tile_shape(params.dense, kItemsPerThread<scalar_t>));
  });
}

}  // namespace tar_ext::spmm
