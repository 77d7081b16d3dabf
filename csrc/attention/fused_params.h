// The arguments of the kernels that fuse the softmax of params.h with an SpMM, and so need no
// per-edge tensor. tar_ext/ops/attention_spmm/kernels.py defines the operators' schemas.
//
//   out[i, h, c] = sum over the edges e from j to i of alpha[e, h] * edge_scale[e, h] * x[j, h, c]
//
// The backward pass recomputes alpha in two traversals, so that every sum is a gather. The first,
// by destination, computes `grad_dst` and `row_stats`. The second, by source, reads `row_stats` and
// computes `grad_src` and `grad_x`.
#pragma once

#include "attention/params.h"
#include "spmm/dense_operands.h"

namespace tar_ext::attention {

// The fields of `row_stats` [num_dst_nodes, kNumRowStats, num_heads].
enum RowStat { kDstLogit, kShift, kNormalizer, kMeanGrad, kNumRowStats };

enum class FusedPass { kForward, kBackwardByDst, kBackwardBySrc };

template <class scalar_t>
struct FusedParams : AttentionParams<scalar_t> {
  spmm::DenseOperands dense;
  const scalar_t* edge_scale;      // may be null
  scalar_t* row_stats = nullptr;   // null in the forward pass
  scalar_t* grad_logit = nullptr;  // grad_dst or grad_src, with a row per row of the graph

  TAR_EXT_INLINE scalar_t* get_row_stat(int64_t dst_node, RowStat stat, int64_t head) const {
    return row_stats + (dst_node * kNumRowStats + stat) * this->num_heads + head;
  }
};

// The arguments that the three operators have in common, validated for one layout.
struct FusedArguments {
  FusedArguments(const ArgumentChecker& checker, const Tensor& rowptr, const Tensor& col,
                 const Tensor& edge_id, const Tensor& row_perm, const OptionalTensor& edge_mask,
                 const OptionalTensor& edge_scale, const Tensor& rhs, const char* rhs_name)
      : checker(checker),
        edge_mask(edge_mask),
        edge_scale(edge_scale),
        dense(checker, rhs, rhs_name),
        // Without per-edge tensors the kernels do not read edge_id.
        graph(checker, rowptr, col, edge_mask || edge_scale ? edge_id : OptionalTensor{}, row_perm,
              rhs.size(0), count_edges(col)) {
    checker.check_numel(edge_scale, "edge_scale", count_edges(col) * dense.num_heads);
  }

  int64_t count_edges(const Tensor& col) const {
    if (edge_mask) return edge_mask->numel();
    return edge_scale ? edge_scale->numel() / dense.num_heads : col.numel();
  }

  // Checks that `tensor` has one value per head and per node, of which there are `num_nodes`.
  void check_node_values(const Tensor& tensor, const char* name, int64_t num_nodes) const {
    checker.check_numel(tensor, name, num_nodes * dense.num_heads);
  }

  template <class scalar_t>
  FusedParams<scalar_t> make_params(const Tensor& src, const OptionalTensor& dst,
                                    double negative_slope) const {
    const AttentionParams<scalar_t> attention{
        /*graph=*/graph,
        /*src=*/checker.data_ptr<scalar_t>(src, "src"),
        /*dst=*/checker.data_ptr<scalar_t>(dst, "dst"),
        /*edge=*/nullptr,
        /*edge_mask=*/checker.data_ptr<bool>(edge_mask, "edge_mask"),
        /*negative_slope=*/scalar_t(negative_slope),
        /*use_sigmoid=*/false,
        /*num_heads=*/dense.num_heads,
    };
    return {attention, dense, checker.data_ptr<scalar_t>(edge_scale, "edge_scale")};
  }

  const ArgumentChecker& checker;
  const OptionalTensor& edge_mask;
  const OptionalTensor& edge_scale;
  spmm::DenseOperands dense;
  CsrGraph graph;
};

// The rows of the graph are destination nodes.
template <class Backend>
void csr_attention_spmm(const Tensor& rowptr, const Tensor& col, const Tensor& edge_id,
                        const Tensor& row_perm, const Tensor& src, const Tensor& dst,
                        const OptionalTensor& edge_mask, const OptionalTensor& edge_scale,
                        double negative_slope, const Tensor& x, const Tensor& out) {
  const ArgumentChecker checker("csr_attention_spmm", x);
  FusedArguments arguments(checker, rowptr, col, edge_id, row_perm, edge_mask, edge_scale, x, "x");
  const int64_t num_rows = arguments.graph.num_rows();
  arguments.check_node_values(src, "src", x.size(0));
  arguments.check_node_values(dst, "dst", num_rows);
  arguments.dense.set_out(checker, out, "out", num_rows);
  dispatch_floating_type(x, [&](auto zero) {
    const auto params = arguments.make_params<decltype(zero)>(src, dst, negative_slope);
    Backend::template run_fused<FusedPass::kForward>(params, checker);
  });
}

// The rows of the graph are destination nodes.
template <class Backend>
void csr_attention_spmm_backward_dst(const Tensor& rowptr, const Tensor& col, const Tensor& edge_id,
                                     const Tensor& row_perm, const Tensor& src, const Tensor& dst,
                                     const OptionalTensor& edge_mask,
                                     const OptionalTensor& edge_scale, double negative_slope,
                                     const Tensor& x, const Tensor& grad_out,
                                     const Tensor& row_stats, const Tensor& grad_dst) {
  const ArgumentChecker checker("csr_attention_spmm_backward_dst", x);
  FusedArguments arguments(checker, rowptr, col, edge_id, row_perm, edge_mask, edge_scale, x, "x");
  const int64_t num_rows = arguments.graph.num_rows();
  arguments.check_node_values(src, "src", x.size(0));
  arguments.check_node_values(dst, "dst", num_rows);
  arguments.check_node_values(row_stats, "row_stats", num_rows * kNumRowStats);
  arguments.check_node_values(grad_dst, "grad_dst", num_rows);
  arguments.dense.set_lhs(checker, grad_out, "grad_out", num_rows);
  dispatch_floating_type(x, [&](auto zero) {
    using scalar_t = decltype(zero);
    auto params = arguments.make_params<scalar_t>(src, dst, negative_slope);
    params.row_stats = checker.mutable_data_ptr<scalar_t>(row_stats, "row_stats");
    params.grad_logit = checker.mutable_data_ptr<scalar_t>(grad_dst, "grad_dst");
    Backend::template run_fused<FusedPass::kBackwardByDst>(params, checker);
  });
}

// The rows of the graph are source nodes. `grad_x` is optional.
template <class Backend>
void csr_attention_spmm_backward_src(const Tensor& rowptr, const Tensor& col, const Tensor& edge_id,
                                     const Tensor& row_perm, const Tensor& src,
                                     const Tensor& row_stats, const OptionalTensor& edge_mask,
                                     const OptionalTensor& edge_scale, double negative_slope,
                                     const Tensor& x, const Tensor& grad_out,
                                     const Tensor& grad_src, const OptionalTensor& grad_x) {
  const ArgumentChecker checker("csr_attention_spmm_backward_src", grad_out);
  FusedArguments arguments(checker, rowptr, col, edge_id, row_perm, edge_mask, edge_scale, grad_out,
                           "grad_out");
  const int64_t num_rows = arguments.graph.num_rows();
  arguments.check_node_values(src, "src", num_rows);
  arguments.check_node_values(row_stats, "row_stats", grad_out.size(0) * kNumRowStats);
  arguments.check_node_values(grad_src, "grad_src", num_rows);
  arguments.dense.set_lhs(checker, x, "x", num_rows);
  arguments.dense.set_out(checker, grad_x, "grad_x", num_rows);
  dispatch_floating_type(grad_out, [&](auto zero) {
    using scalar_t = decltype(zero);
    auto params = arguments.make_params<scalar_t>(src, std::nullopt, negative_slope);
    params.row_stats = checker.mutable_data_ptr<scalar_t>(row_stats, "row_stats");
    params.grad_logit = checker.mutable_data_ptr<scalar_t>(grad_src, "grad_src");
    Backend::template run_fused<FusedPass::kBackwardBySrc>(params, checker);
  });
}

}  // namespace tar_ext::attention
