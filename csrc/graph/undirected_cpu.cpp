// Numbers the distinct undirected edges of an edge_index in sorted order, in linear time.
#include <numeric>

#include "common/parallel.h"
#include "common/tensors.h"

namespace tar_ext {
namespace {

// Flags the first entry of each upper node. Edge ids are below kMaxSize, so this bit is free.
constexpr int32_t kStartsGroup = 1 << 30;
static_assert(kMaxSize <= kStartsGroup);

struct Entry {
  int32_t lower;
  int32_t edge;
};

// The state of one lower node while its upper neighbors are visited in ascending order.
struct Row {
  int32_t last_group;
  int32_t count;
};

// Returns the rank of each edge among the U distinct pairs (lower node, upper node), and U. The
// rank of a self loop is U.
std::tuple<Tensor, int64_t> rank_undirected_edges(const Tensor& edge_index, int64_t num_nodes) {
  const ArgumentChecker checker("rank_undirected_edges", edge_index);
  checker.check_dim(edge_index, "edge_index", 2);
  checker.check_equal(edge_index.size(0), "edge_index.size(0)", 2);
  const int64_t num_edges = edge_index.size(1);
  checker.check_range(num_edges, "edge_index.size(1)", 0, kMaxSize);
  checker.check_range(num_nodes, "num_nodes", 0, kMaxSize);
  const int32_t* src = checker.data_ptr<int32_t>(edge_index, "edge_index");
  const int32_t* dst = src + num_edges;
  checker.check(all_in_range(src, 2 * num_edges, num_nodes),
                "expected every value of edge_index to be in [0, num_nodes)");

  // All self loops become the pair (num_nodes, 0), which sorts last.
  const auto get_lower = [=](int64_t edge) {
    return src[edge] == dst[edge] ? int32_t(num_nodes) : minimum(src[edge], dst[edge]);
  };
  const auto get_upper = [=](int64_t edge) {
    return src[edge] == dst[edge] ? 0 : maximum(src[edge], dst[edge]);
  };

  // A counting sort by the upper node. Filling it backwards moves `rowptr` from ends to starts.
  const Array<int32_t> rowptr(num_nodes + 1, edge_index);
  std::fill_n(rowptr.data(), num_nodes + 1, 0);
  for (int64_t edge = 0; edge < num_edges; ++edge) ++rowptr[get_upper(edge)];
  std::partial_sum(rowptr.data(), rowptr.data() + num_nodes + 1, rowptr.data());
  const Array<Entry> entries(num_edges, edge_index);
  for (int64_t edge = num_edges - 1; edge >= 0; --edge) {
    entries[--rowptr[get_upper(edge)]] = {get_lower(edge), int32_t(edge)};
  }
  // The flags replace a loop over the nodes, whose short trip counts would be mispredicted.
  for (int64_t node = 0; node < num_nodes && rowptr[node] < num_edges; ++node) {
    entries[rowptr[node]].edge |= kStartsGroup;
  }

  // Each lower node now meets its neighbors in ascending order, which gives the rank in its row.
  const Array<Row> rows(num_nodes + 1, edge_index);
  std::fill_n(rows.data(), num_nodes + 1, Row{-1, 0});
  const Array<int32_t> rank(num_edges, edge_index);
  int32_t group = 0;
  for (int64_t index = 0; index < num_edges; ++index) {
    const Entry entry = entries[index];
    group += (entry.edge & kStartsGroup) != 0;
    const Row row = rows[entry.lower];
    const int32_t count = row.count + (row.last_group != group);
    rows[entry.lower] = {group, count};
    rank[entry.edge & ~kStartsGroup] = count - 1;
  }

  int32_t* row_offset = rowptr.data();
  row_offset[0] = 0;
  for (int64_t node = 0; node < num_nodes; ++node) {
    row_offset[node + 1] = row_offset[node] + rows[node].count;
  }
  parallel_for_chunks(num_edges, [&](int64_t begin, int64_t end) {
    for (int64_t edge = begin; edge < end; ++edge) rank[edge] += row_offset[get_lower(edge)];
  });
  return {rank.tensor(), row_offset[num_nodes]};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tar_ext, m) {
  m.def("rank_undirected_edges(Tensor edge_index, int num_nodes) -> (Tensor rank, int count)");
}

STABLE_TORCH_LIBRARY_IMPL(tar_ext, CPU, m) {
  m.impl("rank_undirected_edges", TORCH_BOX(&rank_undirected_edges));
}

}  // namespace tar_ext
