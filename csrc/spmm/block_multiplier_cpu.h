// The SpMM and SDDMM of one block of rows on the CPU. spmm_cpu.cpp has the definitions.
#pragma once

#include <vector>

#include "graph/row_scheduler_cpu.h"
#include "spmm/dense_operands.h"

namespace tar_ext::spmm {

// Consecutive channels of one head, whose sums fit in registers.
template <class scalar_t>
struct Tile;

// The per-entry arrays of this class are [block.nnz(), num_heads], in CSR order.
template <class scalar_t>
class BlockMultiplier {
 public:
  BlockMultiplier(const DenseOperands& dense, int64_t num_rows);
  ~BlockMultiplier();

  // Writes the block's rows of `dense.out`. `weights` is null if all weights are 1.
  void run_spmm(const CsrGraph& block, const scalar_t* weights,
                const DiffusionHop<scalar_t>& hop = {}) const;

  // Returns the block's dot products.
  scalar_t* run_sddmm(const CsrGraph& block, BufferPool& buffers) const;

  // Returns the block's rows of the per-edge tensor `edge_values` [num_edges, num_heads].
  const scalar_t* gather_edges(const CsrGraph& block, const scalar_t* edge_values,
                               BufferPool& buffers) const;

 private:
  DenseOperands dense_;
  std::vector<Tile<scalar_t>> tiles_;
  int heads_per_tile_ = 1;
};

extern template class BlockMultiplier<float>;
extern template class BlockMultiplier<double>;

}  // namespace tar_ext::spmm
