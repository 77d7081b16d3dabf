// The arguments of the SpMM and diffusion kernels. The modules kernels.py in tar_ext/ops/spmm and
// tar_ext/ops/diffusion define the operators' schemas.
//
// The forward pass is an SpMM. The backward pass is an SpMM and an SDDMM on the transposed graph.
#pragma once

#include "spmm/dense_operands.h"

namespace tar_ext::spmm {

template <class scalar_t>
struct SpmmParams {
  CsrGraph graph;
  DenseOperands dense;
  const scalar_t* edge_weight;  // [num_edges, num_heads], or null if all weights are 1
  scalar_t* sddmm_out;          // [num_edges, num_heads], or null if dense.lhs is
  DiffusionHop<scalar_t> hop;
};

// The rows of the graph are destination nodes. `Backend::run` starts the device's kernel.
template <class Backend>
void csr_spmm(const Tensor& rowptr, const Tensor& col, const OptionalTensor& edge_id,
              const Tensor& row_perm, const OptionalTensor& edge_weight, const Tensor& x,
              const Tensor& out) {
  const ArgumentChecker checker("csr_spmm", x);
  DenseOperands dense(checker, x, "x");
  const int64_t num_edges = edge_weight ? edge_weight->numel() / dense.num_heads : col.numel();
  const CsrGraph graph(checker, rowptr, col, edge_id, row_perm, x.size(0), num_edges);
  checker.check_numel(edge_weight, "edge_weight", num_edges * dense.num_heads);
  dense.set_out(checker, out, "out", graph.num_rows());
  dispatch_floating_type(x, [&](auto zero) {
    using scalar_t = decltype(zero);
    const SpmmParams<scalar_t> params{
        /*graph=*/graph,
        /*dense=*/dense,
        /*edge_weight=*/checker.data_ptr<scalar_t>(edge_weight, "edge_weight"),
        /*sddmm_out=*/nullptr,
        /*hop=*/{},
    };
    Backend::run(params, checker);
  });
}

// The rows of the graph are source nodes. Each gradient is optional, and `grad_weight` requires
// `x`.
template <class Backend>
void csr_spmm_backward(const Tensor& rowptr, const Tensor& col, const OptionalTensor& edge_id,
                       const Tensor& row_perm, const Tensor& edge_weight, const OptionalTensor& x,
                       const Tensor& grad_out, const OptionalTensor& grad_weight,
                       const OptionalTensor& grad_x) {
  const ArgumentChecker checker("csr_spmm_backward", grad_out);
  DenseOperands dense(checker, grad_out, "grad_out");
  const int64_t num_edges = edge_weight.numel() / dense.num_heads;
  const CsrGraph graph(checker, rowptr, col, edge_id, row_perm, grad_out.size(0), num_edges);
  checker.check(x || !grad_weight, "expected x, because grad_weight is requested");
  checker.check_equal(edge_weight.numel(), "edge_weight.numel()", num_edges * dense.num_heads);
  checker.check_numel(grad_weight, "grad_weight", num_edges * dense.num_heads);
  if (grad_weight) dense.set_lhs(checker, x, "x", graph.num_rows());
  dense.set_out(checker, grad_x, "grad_x", graph.num_rows());
  dispatch_floating_type(grad_out, [&](auto zero) {
    using scalar_t = decltype(zero);
    const SpmmParams<scalar_t> params{
        /*graph=*/graph,
        /*dense=*/dense,
        /*edge_weight=*/checker.data_ptr<scalar_t>(edge_weight, "edge_weight"),
        /*sddmm_out=*/checker.mutable_data_ptr<scalar_t>(grad_weight, "grad_weight"),
        /*hop=*/{},
    };
    Backend::run(params, checker);
  });
}

// Runs `hops` SpMMs from `x` [N, 1, C] to `out`. `probability` [nnz] is in CSR order. Without it,
// each row averages its entries.
template <class Backend>
void csr_diffuse(const Tensor& rowptr, const Tensor& col, const Tensor& row_perm,
                 const OptionalTensor& probability, const Tensor& x, int64_t hops, double teleport,
                 const Tensor& out) {
  const ArgumentChecker checker("csr_diffuse", x);
  DenseOperands dense(checker, x, "x");
  const CsrGraph graph(checker, rowptr, col, std::nullopt, row_perm, x.size(0), col.numel());
  checker.check_equal(x.size(0), "x.size(0)", graph.num_rows());
  checker.check_equal(dense.num_heads, "x.size(1)", 1);
  checker.check_numel(probability, "probability", graph.nnz());
  checker.check_range(hops, "hops", 1, kMaxSize);
  dense.set_out(checker, out, "out", graph.num_rows());
  dispatch_floating_type(x, [&](auto zero) {
    using scalar_t = decltype(zero);
    const DiffusionHop<scalar_t> hop{
        /*initial=*/checker.data_ptr<scalar_t>(x, "x"),
        /*teleport=*/scalar_t(teleport),
        /*divide_by_degree=*/!probability,
    };
    SpmmParams<scalar_t> params{
        /*graph=*/graph,
        /*dense=*/dense,
        /*edge_weight=*/checker.data_ptr<scalar_t>(probability, "probability"),
        /*sddmm_out=*/nullptr,
        /*hop=*/hop,
    };
    const Array<scalar_t> scratch(hops > 1 ? x.numel() : 0, x);
    for (int64_t remaining_hops = hops; remaining_hops > 0; --remaining_hops) {
      params.dense.out = remaining_hops % 2 == 1 ? dense.out : scratch.data();
      Backend::run(params, checker);
      params.dense.rhs = params.dense.out;
    }
  });
}

}  // namespace tar_ext::spmm
