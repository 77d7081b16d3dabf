// The arguments of the attention kernels. tar_ext/ops/attention/kernels.py defines the operators'
// schemas. The rows of the graph are destination nodes.
//
//   logit[e, h] = src[col, h] + dst[row, h] + edge[e, h]
//   alpha       = softmax of leaky_relu(logit) over the row, or sigmoid(logit)
//
// alpha is 0 for an edge whose `edge_mask` is false.
#pragma once

#include "graph/csr_graph.h"

namespace tar_ext::attention {

// The inputs of both passes.
template <class scalar_t>
struct AttentionParams {
  CsrGraph graph;
  const scalar_t* src;
  const scalar_t* dst;
  const scalar_t* edge;   // may be null
  const bool* edge_mask;  // may be null
  scalar_t negative_slope;
  bool use_sigmoid;
  int64_t num_heads;

  TAR_EXT_INLINE bool is_active(int64_t edge_id) const { return !edge_mask || edge_mask[edge_id]; }
};

template <class scalar_t>
struct ForwardPass {
  scalar_t* alpha;
};

// The gradient of `src` is the sum of `grad_edge` by source node, which the caller computes.
template <class scalar_t>
struct BackwardPass {
  const scalar_t* alpha;
  const scalar_t* grad_alpha;
  scalar_t* grad_dst;
  scalar_t* grad_edge;
};

// Validates the inputs of both passes, and the shape [num_edges, num_heads] of `alpha`.
template <class scalar_t>
AttentionParams<scalar_t> make_params(const ArgumentChecker& checker, const Tensor& rowptr,
                                      const Tensor& col, const Tensor& edge_id,
                                      const Tensor& row_perm, const Tensor& src, const Tensor& dst,
                                      const OptionalTensor& edge, const OptionalTensor& edge_mask,
                                      double negative_slope, bool use_sigmoid,
                                      const Tensor& alpha) {
  checker.check_dim(src, "src", 2);
  checker.check_dim(alpha, "alpha", 2);
  const int64_t num_heads = src.size(1);
  const int64_t num_edges = alpha.size(0);
  const CsrGraph graph(checker, rowptr, col, edge_id, row_perm, src.size(0), num_edges);
  checker.check_equal(alpha.size(1), "alpha.size(1)", num_heads);
  checker.check_equal(dst.numel(), "dst.numel()", graph.num_rows() * num_heads);
  checker.check_numel(edge, "edge", num_edges * num_heads);
  checker.check_numel(edge_mask, "edge_mask", num_edges);
  return {
      /*graph=*/graph,
      /*src=*/checker.data_ptr<scalar_t>(src, "src"),
      /*dst=*/checker.data_ptr<scalar_t>(dst, "dst"),
      /*edge=*/checker.data_ptr<scalar_t>(edge, "edge"),
      /*edge_mask=*/checker.data_ptr<bool>(edge_mask, "edge_mask"),
      /*negative_slope=*/scalar_t(negative_slope),
      /*use_sigmoid=*/use_sigmoid,
      /*num_heads=*/num_heads,
  };
}

// `Backend::run` starts the device's kernel.
template <class Backend>
void csr_edge_attention(const Tensor& rowptr, const Tensor& col, const Tensor& edge_id,
                        const Tensor& row_perm, const Tensor& src, const Tensor& dst,
                        const OptionalTensor& edge, const OptionalTensor& edge_mask,
                        double negative_slope, bool use_sigmoid, const Tensor& alpha) {
  const ArgumentChecker checker("csr_edge_attention", src);
  dispatch_floating_type(src, [&](auto zero) {
    using scalar_t = decltype(zero);
    const auto params = make_params<scalar_t>(checker, rowptr, col, edge_id, row_perm, src, dst,
                                              edge, edge_mask, negative_slope, use_sigmoid, alpha);
    const ForwardPass<scalar_t> pass{/*alpha=*/checker.mutable_data_ptr<scalar_t>(alpha, "alpha")};
    Backend::run(params, pass, checker);
  });
}

template <class Backend>
void csr_edge_attention_backward(const Tensor& rowptr, const Tensor& col, const Tensor& edge_id,
                                 const Tensor& row_perm, const Tensor& src, const Tensor& dst,
                                 const OptionalTensor& edge, const OptionalTensor& edge_mask,
                                 double negative_slope, bool use_sigmoid, const Tensor& alpha,
                                 const Tensor& grad_alpha, const Tensor& grad_dst,
                                 const Tensor& grad_edge) {
  const ArgumentChecker checker("csr_edge_attention_backward", src);
  dispatch_floating_type(src, [&](auto zero) {
    using scalar_t = decltype(zero);
    const auto params = make_params<scalar_t>(checker, rowptr, col, edge_id, row_perm, src, dst,
                                              edge, edge_mask, negative_slope, use_sigmoid, alpha);
    checker.check_equal(grad_alpha.numel(), "grad_alpha.numel()", alpha.numel());
    checker.check_equal(grad_dst.numel(), "grad_dst.numel()", dst.numel());
    checker.check_equal(grad_edge.numel(), "grad_edge.numel()", alpha.numel());
    const BackwardPass<scalar_t> pass{
        /*alpha=*/checker.data_ptr<scalar_t>(alpha, "alpha"),
        /*grad_alpha=*/checker.data_ptr<scalar_t>(grad_alpha, "grad_alpha"),
        /*grad_dst=*/checker.mutable_data_ptr<scalar_t>(grad_dst, "grad_dst"),
        /*grad_edge=*/checker.mutable_data_ptr<scalar_t>(grad_edge, "grad_edge"),
    };
    Backend::run(params, pass, checker);
  });
}

}  // namespace tar_ext::attention
