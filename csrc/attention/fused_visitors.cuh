// Fused attention on a GPU: the `Visitor`s of spmm/tile_traversal.cuh for its three passes.
#pragma once

#include "attention/arithmetic.h"
#include "attention/fused_params.h"
#include "spmm/tile_traversal.cuh"

namespace tar_ext::attention {

using spmm::kNoEdge;
using spmm::ThreadItems;
using spmm::TileThread;

template <class scalar_t>
__device__ scalar_t load_edge_scale(const FusedParams<scalar_t>& params, int64_t edge, int head) {
  return params.edge_scale ? params.edge_scale[edge * params.num_heads + head] : 1;
}

// The passes whose rows are destination nodes. The softmax is online: each thread keeps its sums
// relative to the largest score that it has seen, and rescales them when that changes.
template <class scalar_t, bool IsBackward>
class DstVisitor {
 public:
  using Params = FusedParams<scalar_t>;
  static constexpr bool kWithSpmm = !IsBackward;
  static constexpr bool kWithSddmm = IsBackward;
  static constexpr bool kWithDiffusion = false;

  struct Entry {
    scalar_t src_logit;
    scalar_t scale;
    bool is_active;
  };

  __device__ DstVisitor(const Params& params, const TileThread& thread)
      : params_(params),
        thread_(thread),
        dst_logit_(params.dst[thread.row * params.num_heads + thread.head]) {}

  __device__ Entry load(int64_t col, int64_t edge) const {
    return {
        /*src_logit=*/params_.src[col * params_.num_heads + thread_.head],
        /*scale=*/load_edge_scale(params_, edge, thread_.head),
        /*is_active=*/params_.is_active(edge),
    };
  }

  __device__ scalar_t process(const Entry& entry, int64_t, scalar_t dot,
                              ThreadItems<scalar_t>& sums) {
    const scalar_t logit = entry.src_logit + dst_logit_;
    const scalar_t score = compute_score(params_, logit, entry.is_active);
    const scalar_t shift = rescale(maximum(max_score_, score), sums);
    const scalar_t weight = std::exp(score - shift);
    totals_[kWeight] += weight;
    if constexpr (IsBackward) {
      const scalar_t sloped_weight = scale_by_slope(logit, weight, params_.negative_slope);
      totals_[kGrad] += weight * entry.scale * dot;
      totals_[kSlopedWeight] += sloped_weight;
      totals_[kSlopedGrad] += sloped_weight * entry.scale * dot;
    }
    return weight * entry.scale;
  }

  __device__ void reduce(const ThreadGroup& group, ThreadItems<scalar_t>& sums) {
    const scalar_t shift = rescale(group.reduce_max(max_score_), sums);
    group.reduce_sum_in_place(totals_);
    const scalar_t normalizer = compute_normalizer<scalar_t>(totals_[kWeight]);
    if constexpr (IsBackward) {
      store_backward_results(shift, normalizer, /*should_store=*/group.subgroup() == 0);
    } else {
      group.reduce_sum_in_place(sums);
      for (scalar_t& sum : sums) sum *= normalizer;
    }
  }

 private:
  // Sums over the entries of exp(score - shift), times grad_alpha and the leaky ReLU's slope.
  enum Total { kWeight, kGrad, kSlopedWeight, kSlopedGrad };

  // Returns the new shift.
  __device__ scalar_t rescale(scalar_t max_score, ThreadItems<scalar_t>& sums) {
    const scalar_t shift = compute_shift<scalar_t>(max_score);
    const scalar_t factor = std::exp(max_score_ - shift);
    for (scalar_t& total : totals_) total *= factor;
    for (scalar_t& sum : sums) sum *= factor;
    max_score_ = max_score;
    return shift;
  }

  // Both gradients are linear in the dot products, so threads and tiles add their parts.
  __device__ void store_backward_results(scalar_t shift, scalar_t normalizer,
                                         bool should_store) const {
    const auto get_stat = [&](RowStat stat) {
      return params_.get_row_stat(thread_.row, stat, thread_.head);
    };
    const scalar_t mean_grad = totals_[kGrad] * normalizer;
    const scalar_t grad_dst =
        (totals_[kSlopedGrad] - mean_grad * totals_[kSlopedWeight]) * normalizer;
    thread_.accumulate(mean_grad, get_stat(kMeanGrad), 0, should_store);
    thread_.accumulate(grad_dst, params_.grad_logit, thread_.row * params_.num_heads + thread_.head,
                       should_store);
    if (should_store && thread_.has_head && thread_.lane_in_head == 0) {
      *get_stat(kDstLogit) = dst_logit_;
      *get_stat(kShift) = shift;
      *get_stat(kNormalizer) = normalizer;
    }
  }

  const Params& params_;
  TileThread thread_;
  scalar_t dst_logit_;
  scalar_t max_score_ = -INFINITY;
  scalar_t totals_[IsBackward ? 4 : 1] = {};
};

// The backward pass whose rows are source nodes.
template <class scalar_t>
class SrcVisitor {
 public:
  using Params = FusedParams<scalar_t>;
  static constexpr bool kWithSpmm = true;
  static constexpr bool kWithSddmm = true;
  static constexpr bool kWithDiffusion = false;

  struct Entry {
    scalar_t stats[kNumRowStats];
    scalar_t scale;
    bool is_active;
  };

  __device__ SrcVisitor(const Params& params, const TileThread& thread)
      : params_(params),
        thread_(thread),
        src_logit_(params.src[thread.row * params.num_heads + thread.head]) {}

  __device__ Entry load(int64_t col, int64_t edge) const {
    Entry entry;
    for (int stat = 0; stat < kNumRowStats; ++stat) {
      entry.stats[stat] = *params_.get_row_stat(col, RowStat(stat), thread_.head);
    }
    entry.scale = load_edge_scale(params_, edge, thread_.head);
    entry.is_active = params_.is_active(edge);
    return entry;
  }

  __device__ scalar_t process(const Entry& entry, int64_t, scalar_t dot, ThreadItems<scalar_t>&) {
    const scalar_t logit = src_logit_ + entry.stats[kDstLogit];
    const scalar_t score = compute_score(params_, logit, entry.is_active);
    const scalar_t alpha = std::exp(score - entry.stats[kShift]) * entry.stats[kNormalizer];
    // Threads and tiles add their parts of the gradient, so only one subtracts the mean.
    const bool is_first_part = thread_.is_first_tile && thread_.lane_in_head == 0;
    const scalar_t mean_grad = is_first_part ? entry.stats[kMeanGrad] : 0;
    grad_src_ += compute_grad_logit(params_, logit, alpha, entry.scale * dot, mean_grad);
    return alpha * entry.scale;
  }

  __device__ void reduce(const ThreadGroup& group, ThreadItems<scalar_t>& sums) const {
    thread_.accumulate(group.reduce_sum(grad_src_), params_.grad_logit,
                       thread_.row * params_.num_heads + thread_.head,
                       /*should_store=*/group.subgroup() == 0);
    if (params_.dense.out) group.reduce_sum_in_place(sums);
  }

 private:
  const Params& params_;
  TileThread thread_;
  scalar_t src_logit_;
  scalar_t grad_src_ = 0;
};

}  // namespace tar_ext::attention
