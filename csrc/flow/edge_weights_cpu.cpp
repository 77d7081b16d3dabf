// Gathers per-edge values into the entry order of sliced_ell.h. An undirected edge gets the maximum
// over the columns of edge_index that join its two nodes.
#include "common/parallel.h"
#include "flow/sliced_ell.h"

namespace tar_ext::flow {
namespace {

// Returns a copy of `values` in which each first occurrence holds the maximum over its duplicates.
template <class T>
Array<T> reduce_max_over_duplicates(const ArgumentChecker& checker, const T* values,
                                    int64_t num_edges, const Tensor& duplicate_edges) {
  const int32_t* indices = checker.data_ptr<int32_t>(duplicate_edges, "duplicate_edges");
  const int64_t num_indices = duplicate_edges.numel();
  checker.check(all_in_range(indices, num_indices, num_edges),
                "duplicate_edges is corrupt: it has an index that is out of range");
  const Array<T> result(num_edges, checker.device_ref());
  T* maxima = result.data();
  std::copy_n(values, num_edges, maxima);
  for (int64_t i = 0; i + 1 < num_indices; i += 2) {
    const int32_t duplicate = indices[i];
    const int32_t first = indices[i + 1];
    maxima[first] = maximum(maxima[first], values[duplicate]);
  }
  return result;
}

// Returns `transform(entry, value of the entry's undirected edge)` for each entry.
template <class output_t, class T, class Transform>
Tensor gather_edge_values(const ArgumentChecker& checker, const T* values, int64_t num_edges,
                          const Tensor& duplicate_edges, const Tensor& edge_id_tensor,
                          const Transform& transform) {
  const Array<T> maxima = reduce_max_over_duplicates(checker, values, num_edges, duplicate_edges);
  const int32_t* edge_id = checker.data_ptr<int32_t>(edge_id_tensor, "edge_id");
  const int64_t nnz = edge_id_tensor.numel();
  const Array<output_t> result(nnz, checker.device_ref());
  const T* input = maxima.data();
  output_t* output = result.data();
  // Each chunk is validated just before its use, while it is in the cache.
  const bool is_valid = all_of_chunks(nnz, [=](int64_t begin, int64_t end) {
    if (!all_in_range(edge_id + begin, end - begin, num_edges)) return false;
    for (int64_t entry = begin; entry < end; ++entry) {
      output[entry] = transform(entry, input[edge_id[entry]]);
    }
    return true;
  });
  checker.check(is_valid, "edge_id is corrupt: it has an index that is out of range");
  return result.tensor();
}

// Returns a copy of `col` in which the entries of masked edges refer to the padding node.
Tensor mask_sliced_ell(const Tensor& edge_mask, const Tensor& duplicate_edges,
                       const Tensor& edge_id, const Tensor& col_tensor, int64_t num_nodes) {
  const ArgumentChecker checker("mask_sliced_ell", col_tensor);
  checker.check_equal(edge_id.numel(), "edge_id.numel()", col_tensor.numel());
  checker.check_range(num_nodes, "num_nodes", 0, kMaxSize);
  const auto* mask =
      reinterpret_cast<const uint8_t*>(checker.data_ptr<bool>(edge_mask, "edge_mask"));
  const int32_t* col = checker.data_ptr<int32_t>(col_tensor, "col");
  const int32_t padding = get_padding_col(num_nodes);
  // A branch-free select, because a branch on a random mask is often mispredicted.
  const auto select_col = [=](int64_t entry, uint8_t is_enabled) {
    return padding ^ ((col[entry] ^ padding) & -int32_t{is_enabled != 0});
  };
  return gather_edge_values<int32_t>(checker, mask, edge_mask.numel(), duplicate_edges, edge_id,
                                     select_col);
}

// Returns the weight of each entry.
Tensor gather_edge_weights(const Tensor& edge_weight, const Tensor& duplicate_edges,
                           const Tensor& edge_id) {
  const ArgumentChecker checker("gather_edge_weights", edge_id);
  return dispatch_floating_type(edge_weight, [&](auto zero) {
    using scalar_t = decltype(zero);
    const scalar_t* values = checker.data_ptr<scalar_t>(edge_weight, "edge_weight");
    return gather_edge_values<scalar_t>(checker, values, edge_weight.numel(), duplicate_edges,
                                        edge_id, [](int64_t, scalar_t value) { return value; });
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tar_ext, m) {
  m.def(
      "mask_sliced_ell(Tensor edge_mask, Tensor duplicate_edges, Tensor edge_id, Tensor col, "
      "int num_nodes) -> Tensor");
  m.def(
      "gather_edge_weights(Tensor edge_weight, Tensor duplicate_edges, Tensor edge_id) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(tar_ext, CPU, m) {
  m.impl("mask_sliced_ell", TORCH_BOX(&mask_sliced_ell));
  m.impl("gather_edge_weights", TORCH_BOX(&gather_edge_weights));
}

}  // namespace tar_ext::flow
