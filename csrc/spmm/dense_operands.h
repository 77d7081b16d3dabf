// The dense tensors of a traversal. Its entries (row, col) compute an SpMM, an SDDMM, or both:
//
//   out[row, h, c] = sum over the row's entries of weight[entry, h] * rhs[col, h, c]
//   dot[entry, h]  = sum over c of lhs[row, h, c] * rhs[col, h, c]
//
// SpMM, diffusion and fused attention differ only in the source of the weights and the use of the
// dot products.
#pragma once

#include "common/half.h"
#include "graph/csr_graph.h"

namespace tar_ext::spmm {

struct DenseOperands {
  // `rhs` must be [*, num_heads, num_channels].
  DenseOperands(const ArgumentChecker& checker, const Tensor& rhs_tensor, const char* name)
      : dtype(get_storage_dtype(rhs_tensor)), rhs(checker.data_ptr(rhs_tensor, name, dtype)) {
    checker.check_dim(rhs_tensor, name, 3);
    element_size = rhs_tensor.element_size();
    num_heads = rhs_tensor.size(1);
    num_channels = rhs_tensor.size(2);
    checker.check_range(num_heads, "the number of heads", 1, kMaxSize);
    checker.check_range(num_channels, "the number of channels", 0, kMaxSize);
  }

  void set_lhs(const ArgumentChecker& checker, const OptionalTensor& tensor, const char* name,
               int64_t num_rows) {
    checker.check_numel(tensor, name, num_rows * row_size());
    lhs = checker.data_ptr(tensor, name, dtype);
  }

  void set_out(const ArgumentChecker& checker, const OptionalTensor& tensor, const char* name,
               int64_t num_rows) {
    checker.check_numel(tensor, name, num_rows * row_size());
    out = checker.mutable_data_ptr(tensor, name, dtype);
  }

  TAR_EXT_INLINE int64_t row_size() const { return num_heads * num_channels; }
  int64_t row_bytes() const { return row_size() * element_size; }

  ScalarType dtype;  // of all three tensors
  const void* rhs;
  const void* lhs = nullptr;  // null to skip the SDDMM
  void* out = nullptr;        // null to skip the SpMM
  int64_t element_size;
  int64_t num_heads;
  int64_t num_channels;
};

// Turns an SpMM into one hop of a diffusion: out = (1 - teleport) * mean + teleport * initial.
template <class scalar_t>
struct DiffusionHop {
  const scalar_t* initial = nullptr;  // null for a plain SpMM
  scalar_t teleport = 0;
  bool divide_by_degree = false;  // if false, each row's weights must sum to 1

  // `load_initial()` returns the elements of `initial` that correspond to `sum`.
  template <class V, class LoadInitial>
  TAR_EXT_DEVICE_INLINE V apply(V sum, int degree, const LoadInitial& load_initial) const {
    const V retained = sum * ((1 - teleport) / scalar_t(divide_by_degree ? degree : 1));
    return teleport > 0 ? retained + teleport * load_initial() : retained;
  }
};

}  // namespace tar_ext::spmm
