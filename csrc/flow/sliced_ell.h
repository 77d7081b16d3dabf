// The CPU layout of the undirected graph: sliced ELLPACK (SELL-C-sigma) with split hub rows.
//
// `node_perm` maps each node to a row. `col` stores the rows' neighbors in columns of kLanes
// entries, so that a column is one SIMD vector. Consecutive columns form a slice:
//   - a segment is a slice that holds part of one hub row, across all lanes;
//   - a regular slice holds kLanes consecutive rows, one row per lane.
// Hubs are the first rows, and segments are the first slices. Padding entries and the entries of
// masked edges refer to the padding node, which follows the last row and exchanges no mass.
#pragma once

#include "common/parallel.h"
#include "common/simd.h"
#include "common/tensors.h"

namespace tar_ext::flow {

// `col` stores 2 * row, because x86 addressing scales an index by at most 8 and a float32 NodeState
// has 16 bytes.
constexpr int kColScale = 2;

inline int64_t round_up_to_lanes(int64_t count) { return ceil_div(count, kLanes) * kLanes; }

// Returns the value in `col` that refers to the padding node.
inline int32_t get_padding_col(int64_t num_nodes) {
  return int32_t(kColScale * round_up_to_lanes(num_nodes));
}

// A validated view of the layout, with its slices partitioned into tasks of about equal cost.
struct SlicedEll {
  SlicedEll(const ArgumentChecker& checker, int64_t num_nodes, const Tensor& segment_row_tensor,
            const Tensor& slice_offsets_tensor, const Tensor& col_tensor)
      : num_rows(round_up_to_lanes(num_nodes)),
        num_segments(segment_row_tensor.numel()),
        num_slices(slice_offsets_tensor.numel() - 1),
        num_hub_rows(num_rows - (num_slices - num_segments) * kLanes),
        nnz(col_tensor.numel()),
        segment_row(checker.data_ptr<int32_t>(segment_row_tensor, "segment_row")),
        slice_offsets(checker.data_ptr<int32_t>(slice_offsets_tensor, "slice_offsets")),
        col(checker.data_ptr<int32_t>(col_tensor, "col")) {
    checker.check_range(num_slices - num_segments, "the number of regular slices", 0,
                        num_rows / kLanes);
    checker.check_equal(slice_offsets[0], "slice_offsets[0]", 0);
    checker.check_equal(nnz, "col.numel()", get_slice_begin(num_slices));
    checker.check(all_in_range(segment_row, num_segments, num_hub_rows),
                  "segment_row is corrupt: it has an index that is not a hub row");
    checker.check(all_in_range(col, nnz, kColScale * num_rows + 1),
                  "col is corrupt: it has an index that is out of range");
    checker.check(std::is_sorted(slice_offsets, slice_offsets + num_slices + 1),
                  "slice_offsets is corrupt: it is not sorted");
    partition_slices();
  }

  // Returns the index in `col` of the slice's first entry.
  TAR_EXT_INLINE int64_t get_slice_begin(int64_t slice) const {
    return int64_t{slice_offsets[slice]} * kLanes;
  }

  int64_t num_rows;  // including the rows that pad the last slice
  int64_t num_segments;
  int64_t num_slices;  // including the segments
  int64_t num_hub_rows;
  int64_t nnz;                        // including the padding entries
  const int32_t* segment_row;         // [num_segments], the hub row of each segment
  const int32_t* slice_offsets;       // [num_slices + 1], in columns
  const int32_t* col;                 // [nnz]
  std::vector<int64_t> task_offsets;  // each task's first slice, followed by num_slices

 private:
  void partition_slices() {
    // Costs are in columns.
    constexpr int kSliceOverhead = 4;
    constexpr int kTaskCost = kGrainSize / kLanes;
    int64_t cost = kTaskCost;
    for (int64_t slice = 0; slice < num_slices; ++slice) {
      if (cost >= kTaskCost) {
        task_offsets.push_back(slice);
        cost = 0;
      }
      cost += int64_t{slice_offsets[slice + 1]} - slice_offsets[slice] + kSliceOverhead;
    }
    task_offsets.push_back(num_slices);
  }
};

}  // namespace tar_ext::flow
