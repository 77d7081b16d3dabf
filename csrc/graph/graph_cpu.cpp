// Comparison and COO-to-CSR conversion of edge indices, and the row scheduler.
#include <numeric>

#include "common/huge_pages.h"
#include "common/parallel.h"
#include "common/simd.h"
#include "common/tensors.h"
#include "graph/row_scheduler_cpu.h"

namespace tar_ext {
namespace {

template <class index_t>
bool are_equal(const index_t* indices, const int32_t* cached_indices, int64_t count) {
  return all_of_chunks(count, [=](int64_t begin, int64_t end) {
    index_t differing_bits = 0;
    for (int64_t i = begin; i < end; ++i) differing_bits |= indices[i] ^ cached_indices[i];
    return differing_bits == 0;
  });
}

// Compares an int32 or int64 `edge_index` with an int32 copy. torch.equal would first convert the
// copy to int64, and takes as long as the flow itself.
bool equal_edge_index(const Tensor& edge_index, const Tensor& cached) {
  const ArgumentChecker checker("equal_edge_index", cached);
  const int64_t count = cached.numel();
  const int32_t* cached_indices = checker.data_ptr<int32_t>(cached, "cached");
  if (edge_index.numel() != count) return false;
  if (has_dtype<int32_t>(edge_index)) {
    return are_equal(checker.data_ptr<int32_t>(edge_index, "edge_index"), cached_indices, count);
  }
  return are_equal(checker.data_ptr<int64_t>(edge_index, "edge_index"), cached_indices, count);
}

// Lists the rows by descending degree within windows, which makes the trip counts of the kernels'
// loops predictable and preserves the locality of the node order.
void sort_rows_by_degree(const int32_t* degree, int64_t num_rows, int32_t* row_perm) {
  constexpr int kWindowSize = 4096;
  constexpr int kMaxDegree = 255;  // longer rows count as equal
  const auto get_bucket = [=](int64_t row) {
    return kMaxDegree - minimum(degree[row], kMaxDegree);
  };
  for (int64_t begin = 0; begin < num_rows; begin += kWindowSize) {
    const int64_t end = minimum(begin + kWindowSize, num_rows);
    int32_t cursors[kMaxDegree + 2] = {int32_t(begin)};
    for (int64_t row = begin; row < end; ++row) ++cursors[get_bucket(row) + 1];
    std::partial_sum(std::begin(cursors), std::end(cursors), cursors);
    for (int64_t row = begin; row < end; ++row) row_perm[cursors[get_bucket(row)]++] = int32_t(row);
  }
}

// Builds the layout of csr_graph.h with a stable counting sort on `edge_index[sort_dim]`. With
// `remove_self_loops` the listed self loops are omitted. A self loop is then appended for each of
// the first `num_added_loops` nodes. Without `sort_rows`, `row_perm` is the identity.
std::tuple<Tensor, Tensor, Tensor, Tensor> coo_to_csr(const Tensor& edge_index, int64_t sort_dim,
                                                      int64_t num_rows, bool remove_self_loops,
                                                      int64_t num_added_loops, bool sort_rows) {
  const ArgumentChecker checker("coo_to_csr", edge_index);
  checker.check_dim(edge_index, "edge_index", 2);
  checker.check_equal(edge_index.size(0), "edge_index.size(0)", 2);
  const int64_t num_edges = edge_index.size(1);
  checker.check_range(num_edges, "edge_index.size(1)", 0, kMaxSize);
  checker.check_range(sort_dim, "sort_dim", 0, 1);
  checker.check_range(num_rows, "num_rows", 0, kMaxSize);
  checker.check_range(num_added_loops, "num_added_loops", 0, num_rows);
  const int32_t* indices = checker.data_ptr<int32_t>(edge_index, "edge_index");
  const int32_t* coo_row = indices + sort_dim * num_edges;
  const int32_t* coo_col = indices + (1 - sort_dim) * num_edges;
  checker.check(all_in_range(coo_row, num_edges, num_rows),
                "expected every value of edge_index[sort_dim] to be in [0, num_rows)");

  // Calls `visit(row, col, edge_id)` in descending order of edge_id.
  const auto for_each_edge_reversed = [=](auto visit) {
    for (int64_t node = num_added_loops - 1; node >= 0; --node) visit(node, node, num_edges + node);
    for (int64_t edge = num_edges - 1; edge >= 0; --edge) {
      if (remove_self_loops && coo_row[edge] == coo_col[edge]) continue;
      visit(coo_row[edge], coo_col[edge], edge);
    }
  };

  // `cursor` first holds the degree of each row, and then its end. Filling the rows backwards moves
  // it to their start.
  const Array<int32_t> cursor_array(num_rows, edge_index);
  int32_t* cursor = cursor_array.data();
  std::fill_n(cursor, num_rows, 0);
  for_each_edge_reversed([=](int64_t row, int64_t, int64_t) { ++cursor[row]; });
  const Array<int32_t> row_perm(num_rows, edge_index);
  if (sort_rows) {
    sort_rows_by_degree(cursor, num_rows, row_perm.data());
  } else {
    std::iota(row_perm.data(), row_perm.data() + num_rows, 0);
  }
  const Array<int32_t> rowptr(num_rows + 1, edge_index);
  rowptr[0] = 0;
  for (int64_t rank = 0; rank < num_rows; ++rank) {
    rowptr[rank + 1] = rowptr[rank] + cursor[row_perm[rank]];
    cursor[row_perm[rank]] = rowptr[rank + 1];
  }

  const int64_t nnz = rowptr[num_rows];
  const Array<int32_t> col(nnz, edge_index);
  const Array<int32_t> edge_id(nnz, edge_index);
  for_each_edge_reversed([&](int64_t row, int64_t neighbor, int64_t edge) {
    const int32_t entry = --cursor[row];
    col[entry] = int32_t(neighbor);
    edge_id[entry] = int32_t(edge);
  });
  return {rowptr.tensor(), col.tensor(), edge_id.tensor(), row_perm.tensor()};
}

// The number of float32 lanes in a SIMD vector.
int64_t cpu_lanes() { return kLanes; }

void advise_tensor_huge_pages(const Tensor& tensor) {
  const ArgumentChecker checker("advise_huge_pages", tensor);
  advise_huge_pages(checker.mutable_data_ptr(tensor, "tensor", tensor.scalar_type()),
                    tensor.numel() * tensor.element_size());
}

// Returns the first rank in [low, high] that at least `num_items` rows and entries precede.
int64_t find_rank(const CsrGraph& graph, int64_t num_items, int64_t low, int64_t high) {
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (graph.rowptr(middle) + middle < num_items) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return high;
}

}  // namespace

void* BufferPool::allocate_bytes(size_t num_bytes) {
  if (num_used_ == buffers_.size()) buffers_.emplace_back();
  std::vector<char>& buffer = buffers_[num_used_++];
  if (buffer.size() < num_bytes) buffer.resize(num_bytes);
  return buffer.data();
}

void for_each_block(const CsrGraph& graph, int64_t bytes_per_entry, const BlockVisitor& visit) {
  // Sizes are in items, which are rows plus entries. A block's data should fit in the L2 cache.
  constexpr int64_t kBlockBytes = 1 << 18;
  constexpr int64_t kMinBlockSize = 1 << 8;
  constexpr int64_t kMaxBlockSize = 1 << 13;
  constexpr int64_t kMaxTasks = 1 << 8;
  constexpr int64_t kMinBlocksPerTask = 2;
  const int64_t block_size =
      std::clamp(kBlockBytes / maximum<int64_t>(bytes_per_entry, 1), kMinBlockSize, kMaxBlockSize);
  const int64_t num_items = graph.nnz() + graph.num_rows();
  const int64_t num_tasks =
      std::clamp<int64_t>(num_items / (kMinBlocksPerTask * block_size), 1, kMaxTasks);
  const auto find_first_rank = [&](int64_t task) {
    if (task == num_tasks) return graph.num_rows();
    return find_rank(graph, num_items * task / num_tasks, 0, graph.num_rows());
  };
  parallel_for_tasks(num_tasks, [&](int64_t task) {
    BufferPool buffers;
    const int64_t task_end = find_first_rank(task + 1);
    for (int64_t begin = find_first_rank(task); begin < task_end;) {
      const int64_t end = find_rank(graph, graph.rowptr(begin) + begin + block_size, begin + 1,
                                    minimum(begin + block_size, task_end));
      buffers.release_all();
      visit(graph.slice(begin, end), buffers);
      begin = end;
    }
  });
}

STABLE_TORCH_LIBRARY_FRAGMENT(tar_ext, m) {
  m.def("equal_edge_index(Tensor edge_index, Tensor cached) -> bool");
  m.def(
      "coo_to_csr(Tensor edge_index, int sort_dim, int num_rows, bool remove_self_loops, "
      "int num_added_loops, bool sort_rows) -> "
      "(Tensor rowptr, Tensor col, Tensor edge_id, Tensor row_perm)");
  m.def("advise_huge_pages(Tensor(a!) tensor) -> ()");
  m.def("cpu_lanes() -> int");
}

STABLE_TORCH_LIBRARY_IMPL(tar_ext, CPU, m) {
  m.impl("equal_edge_index", TORCH_BOX(&equal_edge_index));
  m.impl("coo_to_csr", TORCH_BOX(&coo_to_csr));
  m.impl("advise_huge_pages", TORCH_BOX(&advise_tensor_huge_pages));
}

STABLE_TORCH_LIBRARY_IMPL(tar_ext, CompositeExplicitAutograd, m) {
  m.impl("cpu_lanes", TORCH_BOX(&cpu_lanes));
}

}  // namespace tar_ext
