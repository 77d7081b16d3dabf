// Directed edges in CSR form with sorted rows, as built by tar_ext/graph/csr.py.
#pragma once

#include "common/host_device.h"
#include "common/tensors.h"

namespace tar_ext {

// Rows are stored by descending degree. The row of rank r belongs to node row_perm[r], and has the
// entries from rowptr[r] to rowptr[r + 1]. For each entry, `col` is the edge's other endpoint and
// `edge_id` is its row in per-edge tensors. Without `edge_id`, those tensors are in CSR order.
//
// The accessors clamp every index, so a corrupt layout cannot cause an out-of-bounds access.
class CsrGraph {
 public:
  // `num_cols` and `num_edges` are the row counts of the tensors that `col` and `edge_id` index.
  CsrGraph(const ArgumentChecker& checker, const Tensor& rowptr, const Tensor& col,
           const OptionalTensor& edge_id, const Tensor& row_perm, int64_t num_cols,
           int64_t num_edges)
      : rowptr_(checker.data_ptr<int32_t>(rowptr, "rowptr")),
        col_(checker.data_ptr<int32_t>(col, "col")),
        edge_id_(checker.data_ptr<int32_t>(edge_id, "edge_id")),
        row_perm_(checker.data_ptr<int32_t>(row_perm, "row_perm")),
        num_rows_(rowptr.numel() - 1),
        nnz_(col.numel()),
        total_rows_(num_rows_),
        total_nnz_(nnz_),
        num_cols_(num_cols),
        num_edges_(num_edges) {
    constexpr int64_t kMaxNnz = 2 * kMaxSize;   // the edges and the added self loops
    const int64_t min_size = nnz_ > 0 ? 1 : 0;  // clamping requires one valid index
    checker.check_range(nnz_, "col.numel()", 0, kMaxNnz);
    checker.check_range(num_rows_, "rowptr.numel() - 1", min_size, kMaxSize);
    checker.check_range(num_cols_, "the number of rows that col indexes", min_size, kMaxNnz);
    checker.check_range(num_edges_, "the number of rows of per-edge tensors",
                        edge_id ? min_size : nnz_, edge_id ? kMaxNnz : nnz_);
    checker.check_numel(edge_id, "edge_id", nnz_);
    checker.check_equal(row_perm.numel(), "row_perm.numel()", num_rows_);
  }

  // Returns the rows of ranks [begin, end), with their ranks and entries renumbered from 0.
  CsrGraph slice(int64_t begin, int64_t end) const {
    CsrGraph result = *this;
    const int64_t offset = rowptr(begin);
    result.rowptr_ += begin;
    result.row_perm_ += begin;
    result.col_ += offset;
    if (edge_id_) result.edge_id_ += offset;
    result.first_entry_ += offset;
    result.num_rows_ = end - begin;
    result.nnz_ = maximum<int64_t>(rowptr(end) - offset, 0);
    return result;
  }

  TAR_EXT_INLINE int64_t num_rows() const { return num_rows_; }
  TAR_EXT_INLINE int64_t nnz() const { return nnz_; }
  bool has_edge_id() const { return edge_id_ != nullptr; }
  // The number of entries that precede and follow a slice. `col` may read those that follow.
  int64_t first_entry() const { return first_entry_; }
  int64_t num_later_entries() const { return total_nnz_ - first_entry_ - nnz_; }

  TAR_EXT_INLINE int64_t rowptr(int64_t rank) const {
    return clamp(uint32_t(rowptr_[rank]) - uint32_t(first_entry_), nnz_);
  }
  TAR_EXT_INLINE int64_t col(int64_t entry) const { return clamp(col_[entry], num_cols_ - 1); }
  TAR_EXT_INLINE int64_t edge_id(int64_t entry) const {
    return edge_id_ ? clamp(edge_id_[entry], num_edges_ - 1) : first_entry_ + entry;
  }
  TAR_EXT_INLINE int64_t row_perm(int64_t rank) const {
    return clamp(row_perm_[rank], total_rows_ - 1);
  }

 private:
  // A negative index becomes a large unsigned value, so one comparison covers both bounds.
  static TAR_EXT_INLINE int64_t clamp(uint32_t index, int64_t max_index) {
    return minimum(index, uint32_t(max_index));
  }

  const int32_t* rowptr_;
  const int32_t* col_;
  const int32_t* edge_id_;
  const int32_t* row_perm_;
  int64_t num_rows_;
  int64_t nnz_;
  int64_t first_entry_ = 0;
  int64_t total_rows_;
  int64_t total_nnz_;
  int64_t num_cols_;
  int64_t num_edges_;
};

}  // namespace tar_ext
