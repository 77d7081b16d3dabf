// Builds the layout of sliced_ell.h from an edge_index in linear time.
#include <numeric>

#include "flow/sliced_ell.h"
#include "flow/undirected_edges_cpu.h"

namespace tar_ext::flow {
namespace {

// A longer row would leave the other lanes of its slice idle, so it is laid out as a hub.
constexpr int kMaxRegularDegree = 256;
constexpr int kMaxSegmentColumns = 256;
// Rows are sorted by degree only within a window, which preserves the locality of the node order.
// With a power of two, the highest-degree nodes of all windows would map to the same cache sets.
constexpr int kSortWindow = 4096 - 208;

// A stable counting sort of at most kSortWindow nodes by descending degree.
void sort_window(const int32_t* degree, int32_t* window, int64_t size) {
  int32_t nodes[kSortWindow];
  int32_t cursors[kMaxRegularDegree + 2] = {};
  std::copy_n(window, size, nodes);
  for (int i = 0; i < size; ++i) ++cursors[kMaxRegularDegree - degree[nodes[i]] + 1];
  std::partial_sum(std::begin(cursors), std::end(cursors), cursors);
  for (int i = 0; i < size; ++i) window[cursors[kMaxRegularDegree - degree[nodes[i]]]++] = nodes[i];
}

// Writes the node of each row to `row_node`. Returns the number of hub rows, which is the number of
// hubs rounded up to a full vector.
int64_t assign_rows(const int32_t* degree, int64_t num_nodes, int32_t* row_node) {
  const auto is_hub = [](int32_t node_degree) { return node_degree > kMaxRegularDegree; };
  const int64_t num_hubs = std::count_if(degree, degree + num_nodes, is_hub);
  int64_t next_hub_row = 0;
  int64_t next_regular_row = num_hubs;
  for (int32_t node = 0; node < num_nodes; ++node) {
    row_node[is_hub(degree[node]) ? next_hub_row++ : next_regular_row++] = node;
  }
  const int64_t num_hub_rows = std::min(num_nodes, round_up_to_lanes(num_hubs));
  parallel_for_tasks(ceil_div(num_nodes - num_hub_rows, kSortWindow), [&](int64_t window) {
    const int64_t begin = num_hub_rows + window * kSortWindow;
    sort_window(degree, row_node + begin, std::min<int64_t>(kSortWindow, num_nodes - begin));
  });
  return num_hub_rows;
}

// Returns a flat list of (edge, first edge that joins the same nodes), for each duplicate edge.
Tensor list_duplicate_edges(const Array<int32_t>& first_edge_id) {
  const int64_t num_edges = first_edge_id.tensor().numel();
  int64_t size = 0;
  for (int32_t edge = 0; edge < num_edges; ++edge) size += first_edge_id[edge] != edge ? 2 : 0;
  const Array<int32_t> duplicate_edges(size, first_edge_id.tensor());
  int64_t cursor = 0;
  for (int32_t edge = 0; cursor < size; ++edge) {  // branch-free compaction
    duplicate_edges[cursor] = edge;
    duplicate_edges[cursor + 1] = first_edge_id[edge];
    cursor += first_edge_id[edge] != edge ? 2 : 0;
  }
  return duplicate_edges.tensor();
}

struct SliceTable {
  std::vector<int32_t> slice_offsets{0};
  std::vector<int32_t> segment_row;
};

// Sizes the slices. To save memory, overwrites each node's degree with the index in `col` of its
// first entry. That index can exceed the range of int32, so it must be read as uint32.
SliceTable allocate_slices(const int32_t* row_node, int64_t num_nodes, int64_t num_hub_rows,
                           int32_t* degree) {
  SliceTable table;
  std::vector<int32_t>& offsets = table.slice_offsets;
  const auto get_next_entry = [&] { return uint32_t(offsets.back()) * kLanes; };
  for (int32_t row = 0; row < num_hub_rows; ++row) {
    int32_t remaining_columns = ceil_div(degree[row_node[row]], kLanes);
    degree[row_node[row]] = get_next_entry();
    for (; remaining_columns > 0; remaining_columns -= kMaxSegmentColumns) {
      table.segment_row.push_back(row);
      offsets.push_back(offsets.back() + minimum(remaining_columns, kMaxSegmentColumns));
    }
  }
  for (int64_t first_row = num_hub_rows; first_row < num_nodes; first_row += kLanes) {
    const int32_t num_columns = degree[row_node[first_row]];  // the slice's longest row
    for (int lane = 0; lane < kLanes && first_row + lane < num_nodes; ++lane) {
      degree[row_node[first_row + lane]] = get_next_entry() + lane;
    }
    offsets.push_back(offsets.back() + num_columns);
  }
  return table;
}

Array<int32_t> compute_degree(const UndirectedEdges& edges) {
  const int64_t num_nodes = edges.num_nodes;
  const Array<int32_t> degree(num_nodes, edges.col.tensor());
  std::copy_n(edges.upper_degree.data(), num_nodes, degree.data());
  for (int64_t partition = 0; partition < edges.num_partitions; ++partition) {
    for (int64_t node = 0; node < num_nodes; ++node) {
      degree[node] += edges.lower_degree[partition * num_nodes + node];
    }
  }
  return degree;
}

Tensor copy_to_tensor(const std::vector<int32_t>& values, const Tensor& device_ref) {
  const Array<int32_t> array(values.size(), device_ref);
  std::copy(values.begin(), values.end(), array.data());
  return array.tensor();
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> build_sliced_ell(
    const Tensor& edge_index, int64_t num_nodes, bool with_edge_ids) {
  const ArgumentChecker checker("build_sliced_ell", edge_index);
  checker.check_dim(edge_index, "edge_index", 2);
  checker.check_equal(edge_index.size(0), "edge_index.size(0)", 2);
  const int64_t num_edges = edge_index.size(1);
  checker.check_range(num_edges, "edge_index.size(1)", 0, kMaxSize);
  checker.check_range(num_nodes, "num_nodes", 0, kMaxSize);
  const int32_t* endpoints = checker.data_ptr<int32_t>(edge_index, "edge_index");
  checker.check(all_in_range(endpoints, 2 * num_edges, num_nodes),
                "edge_index has a node index that is out of range for num_nodes");

  const UndirectedEdges edges(endpoints, num_edges, num_nodes, with_edge_ids, edge_index);
  const Array<int32_t> degree = compute_degree(edges);
  const Array<int32_t> row_node(num_nodes, edge_index);
  const int64_t num_hub_rows = assign_rows(degree.data(), num_nodes, row_node.data());
  const SliceTable table = allocate_slices(row_node.data(), num_nodes, num_hub_rows, degree.data());
  const auto* first_entry = reinterpret_cast<const uint32_t*>(degree.data());

  // A row lists its upper neighbors, and then its lower neighbors by partition. An exclusive scan
  // turns `lower_degree` into one write cursor per partition and node.
  auto* cursors = reinterpret_cast<uint32_t*>(edges.lower_degree.data());
  const auto get_stride = [=](int64_t row) -> uint32_t { return row < num_hub_rows ? 1 : kLanes; };
  const Array<int32_t> node_perm(num_nodes, edge_index);
  parallel_for_chunks(num_nodes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int32_t node = row_node[row];
      node_perm[node] = int32_t(row);
      uint32_t next_entry = first_entry[node] + edges.upper_degree[node] * get_stride(row);
      for (int64_t partition = 0; partition < edges.num_partitions; ++partition) {
        next_entry +=
            std::exchange(cursors[partition * num_nodes + node], next_entry) * get_stride(row);
      }
    }
  });

  const int64_t nnz = int64_t{table.slice_offsets.back()} * kLanes;
  const Array<int32_t> col(nnz, edge_index);
  const Array<int32_t> edge_id(with_edge_ids ? nnz : 0, edge_index);
  parallel_for_chunks(nnz, [&](int64_t begin, int64_t end) {
    std::fill(col.data() + begin, col.data() + end, get_padding_col(num_nodes));
    if (with_edge_ids) std::fill(edge_id.data() + begin, edge_id.data() + end, 0);
  });
  parallel_for_tasks(edges.num_partitions, [&](int64_t partition) {
    uint32_t* partition_cursors = cursors + partition * num_nodes;
    const int64_t end_node = edges.get_first_row(partition + 1);
    for (int64_t lower = edges.get_first_row(partition); lower < end_node; ++lower) {
      const int32_t lower_row = node_perm[lower];
      const int32_t end = edges.rowptr[lower] + edges.upper_degree[lower];
      uint32_t lower_entry = first_entry[lower];
      for (int32_t i = edges.rowptr[lower]; i < end; ++i) {
        const int32_t upper = edges.col[i];
        const int32_t upper_row = node_perm[upper];
        const uint32_t upper_entry = partition_cursors[upper];
        partition_cursors[upper] = upper_entry + get_stride(upper_row);
        col[lower_entry] = kColScale * upper_row;
        col[upper_entry] = kColScale * lower_row;
        if (with_edge_ids) edge_id[lower_entry] = edge_id[upper_entry] = edges.edge_id[i];
        lower_entry += get_stride(lower_row);
      }
    }
  });
  return {node_perm.tensor(),
          copy_to_tensor(table.segment_row, edge_index),
          copy_to_tensor(table.slice_offsets, edge_index),
          col.tensor(),
          edge_id.tensor(),
          list_duplicate_edges(edges.first_edge_id)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tar_ext, m) {
  m.def(
      "build_sliced_ell(Tensor edge_index, int num_nodes, bool with_edge_ids) -> "
      "(Tensor node_perm, Tensor segment_row, Tensor slice_offsets, Tensor col, Tensor edge_id, "
      "Tensor duplicate_edges)");
}

STABLE_TORCH_LIBRARY_IMPL(tar_ext, CPU, m) {
  m.impl("build_sliced_ell", TORCH_BOX(&build_sliced_ell));
}

}  // namespace tar_ext::flow
