// The inner loops of SpMM and SDDMM on the CPU. Each processes one tile of channels for a block.
#pragma once

#include "common/half_simd.h"
#include "spmm/block_multiplier_cpu.h"

namespace tar_ext::spmm {

// The position of a tile in a dense row. Its last vector may overlap the previous one, or the
// previous tile, so that any channel count needs neither masks nor a scalar loop.
struct TileOffsets {
  int64_t first;
  int64_t last;  // of the last vector, relative to `first`
};

template <class scalar_t>
struct Tile {
  // `weights` and `dots` point to the first entry's value for the tile's head.
  void (*run_spmm)(CsrGraph block, DenseOperands dense, TileOffsets offsets,
                   const scalar_t* weights, DiffusionHop<scalar_t> hop);
  void (*run_sddmm)(CsrGraph block, DenseOperands dense, TileOffsets offsets, scalar_t* dots);
  TileOffsets offsets;  // within a head
};

// Finds the tile of each entry in `dense.rhs`. TileKernels describes the template parameters.
template <class storage_t, int Lanes, int Count, bool IsSpmv>
struct TileReader {
  static constexpr int kTileBytes = Count * Lanes * sizeof(storage_t);
  // In entries. It keeps about the same number of cache lines in flight for every tile size.
  static constexpr int kPrefetchDistance = kTileBytes > 2 * kCacheLineBytes ? 12 : 24;

  TileReader(const CsrGraph& block, const DenseOperands& dense, TileOffsets offsets)
      : data(static_cast<const storage_t*>(dense.rhs) + offsets.first),
        row_size(IsSpmv ? 1 : dense.row_size()),
        last_element(offsets.last + Lanes - 1),
        distance(minimum<int64_t>(kPrefetchDistance, block.num_later_entries())) {}

  // Also prefetches the tile of a later entry.
  TAR_EXT_INLINE const storage_t* get_row(const CsrGraph& block, int64_t entry) const {
    if constexpr (kTileBytes >= kCacheLineBytes / 2) {
      const storage_t* later_row = data + block.col(entry + distance) * row_size;
      prefetch(later_row, (Count - 1) * Lanes);
      prefetch(later_row + last_element);
    }
    return data + block.col(entry) * row_size;
  }

  const storage_t* data;
  int64_t row_size;
  int64_t last_element;
  int64_t distance;
};

// The kernels of a tile of `Count` vectors of `Lanes` channels. Arguments are passed by value, so
// that stores cannot alias them. `IsSpmv` states that a dense row has one element.
template <class storage_t, int Lanes, int Count, bool IsSpmv = false>
class TileKernels {
 public:
  using scalar_t = opmath_t<storage_t>;

  static void run_spmm(CsrGraph block, DenseOperands dense, TileOffsets offsets,
                       const scalar_t* weights, DiffusionHop<scalar_t> hop) {
    static constexpr scalar_t kOne = 1;
    if (IsSpmv && !weights) {
      multiply(block, dense, offsets, hop, [](int64_t) { return kOne; });
    } else {
      const int64_t stride = IsSpmv ? 1 : weights ? dense.num_heads : 0;
      const scalar_t* values = weights ? weights : &kOne;
      multiply(block, dense, offsets, hop, [=](int64_t entry) { return values[entry * stride]; });
    }
  }

  // Adds the tile's part of each dot product to `dots`.
  static void run_sddmm(CsrGraph block, DenseOperands dense, TileOffsets offsets, scalar_t* dots) {
    const Reader reader(block, dense, offsets);
    const auto* lhs = static_cast<const storage_t*>(dense.lhs) + offsets.first;
    scalar_t lane_indices[Lanes];
    for (int lane = 0; lane < Lanes; ++lane) lane_indices[lane] = lane;
    const auto is_repeated = load<V>(lane_indices) < scalar_t((Count - 1) * Lanes - offsets.last);
    for (int64_t rank = 0; rank < block.num_rows(); ++rank) {
      const storage_t* lhs_row = lhs + block.row_perm(rank) * reader.row_size;
      V factors[Count];
      for (int v = 0; v < Count; ++v) factors[v] = load_vector(lhs_row, offsets, v);
      factors[Count - 1] = is_repeated ? V{} : factors[Count - 1];
      const int64_t end = block.rowptr(rank + 1);
      for (int64_t entry = block.rowptr(rank); entry < end; ++entry) {
        const storage_t* rhs_row = reader.get_row(block, entry);
        V sum = factors[0] * load_vector(rhs_row, offsets, 0);
        for (int v = 1; v < Count; ++v) sum += factors[v] * load_vector(rhs_row, offsets, v);
        dots[entry * dense.num_heads] += sum_lanes<scalar_t>(sum);
      }
    }
  }

 private:
  using V = Vector<scalar_t, Lanes>;
  using Reader = TileReader<storage_t, Lanes, Count, IsSpmv>;

  // Independent sums hide the latency of the addition in narrow tiles.
  static constexpr int kUnrollFactor = IsSpmv ? 4 : Count == 1 && Lanes > 1 ? 2 : 1;

  static TAR_EXT_INLINE int64_t get_offset(TileOffsets offsets, int v) {
    return v == Count - 1 && Lanes > 1 ? offsets.last : v * Lanes;
  }

  static TAR_EXT_INLINE V load_vector(const storage_t* row, TileOffsets offsets, int v) {
    return load_converted<V>(row + get_offset(offsets, v));
  }

  template <class GetWeight>
  static TAR_EXT_INLINE void multiply(const CsrGraph& block, const DenseOperands& dense,
                                      TileOffsets offsets, const DiffusionHop<scalar_t>& hop,
                                      const GetWeight& get_weight) {
    const Reader reader(block, dense, offsets);
    int64_t end = block.rowptr(0);
    for (int64_t rank = 0; rank < block.num_rows(); ++rank) {
      const int64_t begin = end;
      end = block.rowptr(rank + 1);
      V sums[kUnrollFactor][Count] = {};
      const auto accumulate = [&](int k, int64_t entry) TAR_EXT_INLINE_LAMBDA {
        const storage_t* rhs_row = reader.get_row(block, entry);
        const scalar_t weight = get_weight(entry);
        for (int v = 0; v < Count; ++v) sums[k][v] += weight * load_vector(rhs_row, offsets, v);
      };
      int64_t entry = begin;
      for (; entry + kUnrollFactor <= end; entry += kUnrollFactor) {
        for (int k = 0; k < kUnrollFactor; ++k) accumulate(k, entry + k);
      }
      for (int k = 0; k < kUnrollFactor - 1; ++k) {
        if (entry + k < end) accumulate(k, entry + k);
      }
      const int64_t row_offset = block.row_perm(rank) * reader.row_size + offsets.first;
      for (int v = 0; v < Count; ++v) {
        const int64_t offset = row_offset + get_offset(offsets, v);
        V sum = sums[0][v];
        for (int k = 1; k < kUnrollFactor; ++k) sum += sums[k][v];
        if (std::is_same_v<storage_t, scalar_t> && hop.initial) {
          sum = hop.apply(sum, int(end - begin), [&] { return load<V>(hop.initial + offset); });
        }
        store_converted(static_cast<storage_t*>(dense.out) + offset, sum);
      }
    }
  }
};

}  // namespace tar_ext::spmm
