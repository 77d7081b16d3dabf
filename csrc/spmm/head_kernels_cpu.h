// The inner loops for 8 heads of 8 float32 channels, the usual shape of a GAT layer. Tiles of one
// head would hold a single vector, and spend most of their time on indices and horizontal sums.
#pragma once

#include "common/records.h"
#include "spmm/tile_kernels_cpu.h"

#if TAR_EXT_LANES >= 8
#define TAR_EXT_HEAD_KERNELS

namespace tar_ext::spmm {

// The interface of TileKernels, for a tile in which each vector is one head.
class HeadKernels {
 public:
  static constexpr int kSize = 8;  // the number of heads, and of channels per head

  // A diffusion has one head, so it never uses this kernel.
  static void run_spmm(CsrGraph block, DenseOperands dense, TileOffsets offsets,
                       const float* weights, DiffusionHop<float>) {
    static constexpr float kOnes[kSize] = {1, 1, 1, 1, 1, 1, 1, 1};
    const int64_t stride = weights ? dense.num_heads : 0;
    if (!weights) weights = kOnes;
    const Reader reader(block, dense, offsets);
    float* out = static_cast<float*>(dense.out) + offsets.first;
    for (int64_t rank = 0; rank < block.num_rows(); ++rank) {
      V sums[kSize] = {};
      const int64_t end = block.rowptr(rank + 1);
      for (int64_t entry = block.rowptr(rank); entry < end; ++entry) {
        const float* rhs_row = reader.get_row(block, entry);
        for (int head = 0; head < kSize; ++head) {
          sums[head] += weights[entry * stride + head] * load<V>(rhs_row + head * kSize);
        }
      }
      float* out_row = out + block.row_perm(rank) * reader.row_size;
      for (int head = 0; head < kSize; ++head) store(out_row + head * kSize, sums[head]);
    }
  }

  static void run_sddmm(CsrGraph block, DenseOperands dense, TileOffsets offsets, float* dots) {
    const Reader reader(block, dense, offsets);
    const float* lhs = static_cast<const float*>(dense.lhs) + offsets.first;
    for (int64_t rank = 0; rank < block.num_rows(); ++rank) {
      const float* lhs_row = lhs + block.row_perm(rank) * reader.row_size;
      const int64_t end = block.rowptr(rank + 1);
      for (int64_t entry = block.rowptr(rank); entry < end; ++entry) {
        const float* rhs_row = reader.get_row(block, entry);
        V products[kSize];
        for (int head = 0; head < kSize; ++head) {
          products[head] = load<V>(lhs_row + head * kSize) * load<V>(rhs_row + head * kSize);
        }
        store(dots + entry * dense.num_heads, sum_each_vector(products));
      }
    }
  }

 private:
  using V = Vector<float, kSize>;
  using Reader = TileReader<float, kSize, kSize, /*IsSpmv=*/false>;

  // Adds adjacent lanes, and packs the sums of `a` and `b` into each half of the result.
  static TAR_EXT_INLINE V add_pairs(V a, V b) {
    return quads::shuffle<0, 2, 8, 10, 4, 6, 12, 14>(a, b) +
           quads::shuffle<1, 3, 9, 11, 5, 7, 13, 15>(a, b);
  }

  // Lane i of the result is the sum of the lanes of vectors[i].
  static TAR_EXT_INLINE V sum_each_vector(const V (&vectors)[kSize]) {
    const V low = add_pairs(add_pairs(vectors[0], vectors[1]), add_pairs(vectors[2], vectors[3]));
    const V high = add_pairs(add_pairs(vectors[4], vectors[5]), add_pairs(vectors[6], vectors[7]));
    return quads::shuffle<0, 1, 2, 3, 12, 13, 14, 15>(low, high) +
           quads::shuffle<4, 5, 6, 7, 8, 9, 10, 11>(low, high);
  }
};

}  // namespace tar_ext::spmm

#endif
