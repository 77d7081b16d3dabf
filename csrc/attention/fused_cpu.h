// Fused attention on the CPU. The per-entry values of one block of rows stay in the cache, where
// loops over all its entries and heads fill every SIMD lane for any number of heads.
#pragma once

#include "attention/arithmetic.h"
#include "attention/fused_params.h"
#include "spmm/block_multiplier_cpu.h"

namespace tar_ext::attention {

// Per-entry buffers are [block.nnz(), num_heads].
template <class scalar_t>
class FusedBlock {
 public:
  FusedBlock(const FusedParams<scalar_t>& params, const spmm::BlockMultiplier<scalar_t>& multiplier,
             const CsrGraph& block, BufferPool& buffers)
      : params_(params),
        multiplier_(multiplier),
        buffers_(buffers),
        size_(block.nnz() * params.num_heads),
        logit_(buffers.allocate<scalar_t>(size_)),
        alpha_(buffers.allocate<scalar_t>(size_)) {
    params_.graph = block;
    if (params.edge_scale) edge_scale_ = multiplier.gather_edges(block, params.edge_scale, buffers);
  }

  void run_forward() const {
    compute_softmax();
    multiplier_.run_spmm(params_.graph, apply_edge_scale(alpha_));
  }

  void run_backward_by_dst() const {
    compute_softmax();
    const scalar_t* grad_alpha = compute_grad_alpha();
    scalar_t* mean_grad = buffers_.allocate<scalar_t>(size_);
    const scalar_t* alpha = alpha_;
    for_each_row([=](auto zero, const Params& params, const Row& row) TAR_EXT_INLINE_LAMBDA {
      using V = decltype(zero);
      V sum = zero;
      for (int64_t i = row.begin; i < row.end; i += params.num_heads) {
        sum += load<V>(alpha + i) * load<V>(grad_alpha + i);
      }
      for (int64_t i = row.begin; i < row.end; i += params.num_heads) store(mean_grad + i, sum);
      store(params.get_row_stat(row.node, kMeanGrad, row.head), sum);
    });
    sum_grad_logits(grad_alpha, mean_grad);
  }

  void run_backward_by_src() const {
    scalar_t* normalizer = buffers_.allocate<scalar_t>(size_);
    scalar_t* mean_grad = buffers_.allocate<scalar_t>(size_);
    scalar_t* logits = logit_;
    scalar_t* alpha = alpha_;
    for_each_row([=](auto zero, const Params& params, const Row& row) TAR_EXT_INLINE_LAMBDA {
      using V = decltype(zero);
      const V src_logit = load<V>(params.src + row.node * params.num_heads + row.head);
      int64_t entry = row.first_entry;
      for (int64_t i = row.begin; i < row.end; i += params.num_heads, ++entry) {
        const int64_t dst_node = params.graph.col(entry);
        const auto load_stat = [&](RowStat stat) TAR_EXT_INLINE_LAMBDA {
          return load<V>(params.get_row_stat(dst_node, stat, row.head));
        };
        const V logit = src_logit + load_stat(kDstLogit);
        store(logits + i, logit);
        store(alpha + i,
              compute_score(params, logit, is_active(params, entry)) - load_stat(kShift));
        store(normalizer + i, load_stat(kNormalizer));
        store(mean_grad + i, load_stat(kMeanGrad));
      }
    });
    exponentiate(alpha);
    multiply(alpha, normalizer);
    sum_grad_logits(compute_grad_alpha(), mean_grad);
    if (params_.dense.out) multiplier_.run_spmm(params_.graph, apply_edge_scale(alpha));
  }

 private:
  using Params = FusedParams<scalar_t>;
  using FullVector = Vector<scalar_t>;
  static constexpr int kStep = kLanesOf<scalar_t>;

  // The heads from `head` on, of one row. `begin` and `end` are indices into per-entry buffers.
  struct Row {
    int64_t node;
    int64_t head;
    int64_t first_entry;
    int64_t begin;
    int64_t end;
  };

  // Calls `visit(zero_vector, params, row)` to cover all rows and heads.
  template <class Visit>
  void for_each_row(const Visit& shared_visit) const {
    // Local copies, which stores cannot alias.
    const Params params = params_;
    const Visit visit = shared_visit;
    for_each_vector<scalar_t>(params.num_heads, [&](auto zero, int64_t head) TAR_EXT_INLINE_LAMBDA {
      for (int64_t rank = 0; rank < params.graph.num_rows(); ++rank) {
        const Row row{
            /*node=*/params.graph.row_perm(rank),
            /*head=*/head,
            /*first_entry=*/params.graph.rowptr(rank),
            /*begin=*/params.graph.rowptr(rank) * params.num_heads + head,
            /*end=*/params.graph.rowptr(rank + 1) * params.num_heads + head,
        };
        visit(zero, params, row);
      }
    });
  }

  static TAR_EXT_INLINE bool is_active(const Params& params, int64_t entry) {
    return !params.edge_mask || params.is_active(params.graph.edge_id(entry));
  }

  void exponentiate(scalar_t* values) const {
    const int64_t size = size_;
    for (int64_t i = 0; i < size; i += kStep) {
      store(values + i, vector_exp<scalar_t>(load<FullVector>(values + i)));
    }
  }

  void multiply(scalar_t* values, const scalar_t* factors) const {
    const int64_t size = size_;
    for (int64_t i = 0; i < size; i += kStep) {
      store(values + i, load<FullVector>(values + i) * load<FullVector>(factors + i));
    }
  }

  scalar_t* apply_edge_scale(scalar_t* values) const {
    if (edge_scale_) multiply(values, edge_scale_);
    return values;
  }

  scalar_t* compute_grad_alpha() const {
    return apply_edge_scale(multiplier_.run_sddmm(params_.graph, buffers_));
  }

  // Fills `logit_` and `alpha_` for rows that are destination nodes, and their `row_stats` if any.
  void compute_softmax() const {
    scalar_t* logits = logit_;
    scalar_t* alpha = alpha_;
    for_each_row([=](auto zero, const Params& params, const Row& row) TAR_EXT_INLINE_LAMBDA {
      using V = decltype(zero);
      const V dst_logit = load<V>(params.dst + row.node * params.num_heads + row.head);
      V max_score = splat<V>(scalar_t(-INFINITY));
      int64_t entry = row.first_entry;
      for (int64_t i = row.begin; i < row.end; i += params.num_heads, ++entry) {
        const int64_t src_index = params.graph.col(entry) * params.num_heads + row.head;
        const V logit = load<V>(params.src + src_index) + dst_logit;
        const V score = compute_score(params, logit, is_active(params, entry));
        store(logits + i, logit);
        store(alpha + i, score);
        max_score = maximum(max_score, score);
      }
      const V shift = compute_shift<scalar_t>(max_score);
      for (int64_t i = row.begin; i < row.end; i += params.num_heads) {
        store(alpha + i, load<V>(alpha + i) - shift);
      }
      if (!params.row_stats) return;
      store(params.get_row_stat(row.node, kDstLogit, row.head), dst_logit);
      store(params.get_row_stat(row.node, kShift, row.head), shift);
    });
    exponentiate(alpha);
    for_each_row([=](auto zero, const Params& params, const Row& row) TAR_EXT_INLINE_LAMBDA {
      using V = decltype(zero);
      const V normalizer = compute_normalizer<scalar_t>(sum_row<V>(params, row, alpha));
      for (int64_t i = row.begin; i < row.end; i += params.num_heads) {
        store(alpha + i, load<V>(alpha + i) * normalizer);
      }
      if (params.row_stats) store(params.get_row_stat(row.node, kNormalizer, row.head), normalizer);
    });
  }

  template <class V>
  static TAR_EXT_INLINE V sum_row(const Params& params, const Row& row, const scalar_t* values) {
    V sum{};
    for (int64_t i = row.begin; i < row.end; i += params.num_heads) sum += load<V>(values + i);
    return sum;
  }

  // Writes each row's sum of the logits' gradients to `grad_logit`. Overwrites `logit_`.
  void sum_grad_logits(const scalar_t* grad_alpha, const scalar_t* mean_grad) const {
    scalar_t* values = logit_;
    for (int64_t i = 0; i < size_; i += kStep) {
      store(values + i,
            compute_grad_logit(params_, load<FullVector>(values + i), load<FullVector>(alpha_ + i),
                               load<FullVector>(grad_alpha + i), load<FullVector>(mean_grad + i)));
    }
    for_each_row([=](auto zero, const Params& params, const Row& row) TAR_EXT_INLINE_LAMBDA {
      store(params.grad_logit + row.node * params.num_heads + row.head,
            sum_row<decltype(zero)>(params, row, values));
    });
  }

  Params params_;  // with the block as its graph
  const spmm::BlockMultiplier<scalar_t>& multiplier_;
  BufferPool& buffers_;
  int64_t size_;
  scalar_t* logit_;
  scalar_t* alpha_;
  const scalar_t* edge_scale_ = nullptr;
};

}  // namespace tar_ext::attention
