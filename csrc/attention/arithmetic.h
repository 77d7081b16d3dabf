// The arithmetic of the attention operators, shared by the CPU and CUDA kernels.
#pragma once

#include "attention/params.h"

namespace tar_ext::attention {

// In these functions V is a scalar or a SIMD vector.

// Multiplies `value` by the slope of the leaky ReLU at `logit`.
template <class V, class scalar_t>
TAR_EXT_INLINE V scale_by_slope(V logit, V value, scalar_t negative_slope) {
  return logit > V{} ? value : negative_slope * value;
}

// Returns the argument of the softmax, which is minus infinity for a masked edge.
template <class V, class scalar_t>
TAR_EXT_INLINE V compute_score(const AttentionParams<scalar_t>& params, V logit, bool is_active) {
  if (!is_active) return splat<V>(scalar_t(-INFINITY));
  // Unlike scale_by_slope, this form has no branch for scalars.
  return maximum(V{}, logit) + params.negative_slope * minimum(V{}, logit);
}

// Returns the value to subtract from a row's scores, which avoids NaN if all edges are masked.
template <class scalar_t, class V>
TAR_EXT_INLINE V compute_shift(V max_score) {
  return max_score > splat<V>(scalar_t(-INFINITY)) ? max_score : V{};
}

// Returns the factor that normalizes a row. `exp_sum` is at least 1, unless all edges are masked.
template <class scalar_t, class V>
TAR_EXT_INLINE V compute_normalizer(V exp_sum) {
  return scalar_t{1} / maximum(splat<V>(scalar_t{1}), exp_sum);
}

// `mean_grad` is the row's mean of `grad_alpha`, weighted by `alpha`.
template <class V, class scalar_t>
TAR_EXT_INLINE V compute_grad_logit(const AttentionParams<scalar_t>& params, V logit, V alpha,
                                    V grad_alpha, V mean_grad) {
  return scale_by_slope(logit, alpha * (grad_alpha - mean_grad), params.negative_slope);
}

// Processes one row of the edge attention operator for the heads from `first_head` on that fit in a
// V, a scalar or a SIMD vector.
//
// `Group` describes the threads of the row. Its subgroups process the entries round-robin, and
// `reduce_sum` and `reduce_max` combine their results. It also provides `load`, `store`, `exp`,
// `prefetch_entry` and `kUnrollFactor`.
template <class V, class scalar_t, class Group>
class RowProcessor {
 public:
  TAR_EXT_DEVICE_INLINE RowProcessor(const AttentionParams<scalar_t>& params, Group group,
                                     int64_t rank, int64_t first_head)
      : params_(params),
        group_(group),
        row_(params.graph.row_perm(rank)),
        first_head_(first_head),
        begin_(int(params.graph.rowptr(rank)) + group.subgroup()),
        end_(int(params.graph.rowptr(rank + 1))),
        dst_logit_(load(params.dst, row_)) {}

  TAR_EXT_DEVICE_INLINE void run(const ForwardPass<scalar_t>& pass) const {
    if (params_.use_sigmoid) {
      compute_sigmoid(pass);
    } else {
      compute_softmax(pass);
    }
  }

  TAR_EXT_DEVICE_INLINE void run(const BackwardPass<scalar_t>& pass) const {
    V mean_grad{};  // the mean of grad_alpha, weighted by alpha
    for_each_entry(
        [&](int entry, int64_t edge) TAR_EXT_INLINE_LAMBDA {
          Group::prefetch_entry(params_, pass, entry);
          return load(pass.alpha, edge) * load(pass.grad_alpha, edge);
        },
        [&](int64_t, V product) TAR_EXT_INLINE_LAMBDA { mean_grad += product; });
    mean_grad = group_.reduce_sum(mean_grad);

    V grad_dst{};
    for_each_entry(
        [&](int entry, int64_t edge) TAR_EXT_INLINE_LAMBDA {
          const V alpha = load(pass.alpha, edge);
          const V grad_alpha = load(pass.grad_alpha, edge);
          return params_.use_sigmoid ? alpha * (scalar_t{1} - alpha) * grad_alpha
                                     : compute_grad_logit(params_, compute_logit(entry, edge),
                                                          alpha, grad_alpha, mean_grad);
        },
        [&](int64_t edge, V grad_logit) TAR_EXT_INLINE_LAMBDA {
          store(pass.grad_edge, edge, grad_logit);
          grad_dst += grad_logit;
        });
    grad_dst = group_.reduce_sum(grad_dst);
    if (group_.subgroup() == 0) store(pass.grad_dst, row_, grad_dst);
  }

 private:
  // `data` is [*, num_heads].
  TAR_EXT_DEVICE_INLINE V load(const scalar_t* data, int64_t index) const {
    return Group::template load<V>(data + index * params_.num_heads + first_head_);
  }
  TAR_EXT_DEVICE_INLINE void store(scalar_t* data, int64_t index, V value) const {
    Group::store(data + index * params_.num_heads + first_head_, value);
  }

  TAR_EXT_DEVICE_INLINE V compute_logit(int64_t entry, int64_t edge) const {
    const V node_logit = load(params_.src, params_.graph.col(entry)) + dst_logit_;
    return params_.edge ? node_logit + load(params_.edge, edge) : node_logit;
  }

  // Calls `consume(edge, fetch(entry, edge))` for the entries of this subgroup. Only `consume` may
  // store, so that the loads of kUnrollFactor fetches can overlap.
  template <class Fetch, class Consume>
  TAR_EXT_DEVICE_INLINE void for_each_entry(const Fetch& fetch, const Consume& consume) const {
    constexpr int kUnrollFactor = Group::kUnrollFactor;
    const int stride = group_.num_subgroups();
    for (int first_entry = begin_; first_entry < end_; first_entry += kUnrollFactor * stride) {
      int64_t edges[kUnrollFactor];
      V values[kUnrollFactor];
      for (int k = 0; k < kUnrollFactor; ++k) {
        const int entry = minimum(first_entry + k * stride, end_ - 1);
        edges[k] = params_.graph.edge_id(entry);
        values[k] = fetch(entry, edges[k]);
      }
      for (int k = 0; k < kUnrollFactor; ++k) {
        if (first_entry + k * stride < end_) consume(edges[k], values[k]);
      }
    }
  }

  // Three passes over the row, with `alpha` as the buffer for intermediate values.
  TAR_EXT_DEVICE_INLINE void compute_softmax(const ForwardPass<scalar_t>& pass) const {
    const auto load_alpha = [&](int, int64_t edge)
                                TAR_EXT_INLINE_LAMBDA { return load(pass.alpha, edge); };

    V max_score = splat<V>(scalar_t(-INFINITY));
    for_each_entry(
        [&](int entry, int64_t edge) TAR_EXT_INLINE_LAMBDA {
          Group::prefetch_entry(params_, pass, entry);
          return compute_score(params_, compute_logit(entry, edge), params_.is_active(edge));
        },
        [&](int64_t edge, V score) TAR_EXT_INLINE_LAMBDA {
          store(pass.alpha, edge, score);
          max_score = maximum(max_score, score);
        });
    const V shift = compute_shift<scalar_t>(group_.reduce_max(max_score));

    V exp_sum{};
    for_each_entry(load_alpha, [&](int64_t edge, V score) TAR_EXT_INLINE_LAMBDA {
      const V exp_score = Group::exp(score - shift);
      store(pass.alpha, edge, exp_score);
      exp_sum += exp_score;
    });

    const V normalizer = compute_normalizer<scalar_t>(group_.reduce_sum(exp_sum));
    for_each_entry(load_alpha, [&](int64_t edge, V exp_score) TAR_EXT_INLINE_LAMBDA {
      store(pass.alpha, edge, exp_score * normalizer);
    });
  }

  TAR_EXT_DEVICE_INLINE void compute_sigmoid(const ForwardPass<scalar_t>& pass) const {
    for_each_entry(
        [&](int entry, int64_t edge) TAR_EXT_INLINE_LAMBDA {
          Group::prefetch_entry(params_, pass, entry);
          return compute_logit(entry, edge);
        },
        [&](int64_t edge, V logit) TAR_EXT_INLINE_LAMBDA {
          const V exp_neg_abs = Group::exp(minimum(logit, -logit));  // cannot overflow
          const V numerator = logit > V{} ? splat<V>(scalar_t{1}) : exp_neg_abs;
          const V sigmoid = numerator / (scalar_t{1} + exp_neg_abs);
          store(pass.alpha, edge, params_.is_active(edge) ? sigmoid : V{});
        });
  }

  const AttentionParams<scalar_t>& params_;
  Group group_;
  int64_t row_;
  int64_t first_head_;
  int begin_;
  int end_;
  V dst_logit_;
};

}  // namespace tar_ext::attention
