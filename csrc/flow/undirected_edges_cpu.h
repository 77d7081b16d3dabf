// Finds the distinct undirected edges of an edge_index in linear time. The work is divided into one
// partition per thread, and the result does not depend on their number.
#pragma once

#include <utility>

#include "common/parallel.h"
#include "common/tensors.h"

namespace tar_ext::flow {

// The upper triangle of the symmetric adjacency matrix, as CSR with unused entries after each row.
// A row lists its neighbors in the order of their first occurrence in edge_index.
class UndirectedEdges {
 public:
  // `edge_index` is [2, num_edges], with values in [0, num_nodes). `edge_id` and `first_edge_id`
  // are empty unless `with_edge_ids` is set.
  UndirectedEdges(const int32_t* edge_index, int64_t num_edges, int64_t num_nodes,
                  bool with_edge_ids, const Tensor& device_ref)
      : num_nodes(num_nodes),
        num_edges(num_edges),
        num_partitions(choose_num_partitions(num_edges, num_nodes)),
        rowptr(num_nodes + 1, device_ref),
        upper_degree(num_nodes, device_ref),
        col(num_edges, device_ref),
        lower_degree(num_partitions * num_nodes, device_ref),
        edge_id(with_edge_ids ? num_edges : 0, device_ref),
        first_edge_id(with_edge_ids ? num_edges : 0, device_ref) {
    const Array<int32_t> scratch(num_partitions * num_nodes, device_ref);
    if (with_edge_ids) {
      build<true>(edge_index, scratch.data());
    } else {
      build<false>(edge_index, scratch.data());
    }
  }

  // Partitions the rows into ranges with about equally many edges.
  int64_t get_first_row(int64_t partition) const {
    if (partition == num_partitions) return num_nodes;
    const int64_t first_entry = num_edges * partition / num_partitions;
    return std::lower_bound(rowptr.data(), rowptr.data() + num_nodes, first_entry) - rowptr.data();
  }

  const int64_t num_nodes;
  const int64_t num_edges;
  const int64_t num_partitions;
  // The neighbors above node i are the `upper_degree[i]` entries of `col` from `rowptr[i]` on.
  const Array<int32_t> rowptr;
  const Array<int32_t> upper_degree;
  const Array<int32_t> col;
  // [num_partitions, num_nodes]: how many of a partition's rows list the node.
  const Array<int32_t> lower_degree;
  // For each entry of `col`, the first column of edge_index that joins its two nodes.
  const Array<int32_t> edge_id;
  // For each column of edge_index, the first column that joins the same two nodes.
  const Array<int32_t> first_edge_id;

 private:
  // Each partition needs two integers per node, so only dense graphs get many partitions.
  static int64_t choose_num_partitions(int64_t num_edges, int64_t num_nodes) {
    const int64_t limit = std::min(num_edges / kGrainSize, 2 + num_edges / (num_nodes + 1));
    return std::clamp<int64_t>(limit, 1, torch::stable::get_num_threads());
  }

  // A stable counting sort of the edges by their lower node, followed by deduplication.
  template <bool WithEdgeIds>
  void build(const int32_t* edge_index, int32_t* scratch) {
    const auto for_each_edge = [&](int64_t partition, auto visit) {
      const int32_t* src = edge_index;
      const int32_t* dst = edge_index + num_edges;
      const int64_t end = num_edges * (partition + 1) / num_partitions;
      for (int64_t edge = num_edges * partition / num_partitions; edge < end; ++edge) {
        visit(int32_t(edge), minimum(src[edge], dst[edge]), maximum(src[edge], dst[edge]));
      }
    };
    parallel_for_tasks(num_partitions, [&](int64_t partition) {
      int32_t* counts = scratch + partition * num_nodes;
      std::fill_n(counts, num_nodes, 0);
      for_each_edge(partition, [=](int32_t, int32_t lower, int32_t) { ++counts[lower]; });
    });
    // An exclusive scan turns the counts into write cursors.
    int32_t total = 0;
    for (int64_t node = 0; node < num_nodes; ++node) {
      rowptr[node] = total;
      for (int64_t partition = 0; partition < num_partitions; ++partition) {
        total += std::exchange(scratch[partition * num_nodes + node], total);
      }
    }
    rowptr[num_nodes] = total;
    parallel_for_tasks(num_partitions, [&](int64_t partition) {
      int32_t* cursors = scratch + partition * num_nodes;
      for_each_edge(partition, [&, cursors](int32_t edge, int32_t lower, int32_t upper) {
        const int32_t entry = cursors[lower]++;
        col[entry] = upper;
        if constexpr (WithEdgeIds) {
          edge_id[entry] = edge;
          first_edge_id[edge] = edge;
        }
      });
    });
    parallel_for_tasks(num_partitions, [&](int64_t partition) {
      remove_duplicates<WithEdgeIds>(partition, scratch + partition * num_nodes);
    });
  }

  // Compacts each row of the partition, removing duplicates and self-loops. `last_entry` is scratch
  // memory for the most recent entry that lists each node.
  template <bool WithEdgeIds>
  void remove_duplicates(int64_t partition, int32_t* last_entry) {
    int32_t* partition_lower_degree = lower_degree.data() + partition * num_nodes;
    std::fill_n(last_entry, num_nodes, -1);
    std::fill_n(partition_lower_degree, num_nodes, 0);
    const int64_t end_row = get_first_row(partition + 1);
    for (int64_t row = get_first_row(partition); row < end_row; ++row) {
      const int32_t begin = rowptr[row];
      const int32_t end = rowptr[row + 1];
      int32_t cursor = begin;
      for (int32_t entry = begin; entry < end; ++entry) {
        const int32_t neighbor = col[entry];
        if (neighbor == row) continue;
        // Branch-free: a duplicate is written too, and the next entry overwrites it.
        const bool is_new = last_entry[neighbor] < begin;
        const int32_t first_occurrence = is_new ? cursor : last_entry[neighbor];
        last_entry[neighbor] = first_occurrence;
        col[cursor] = neighbor;
        if constexpr (WithEdgeIds) {
          const int32_t edge = edge_id[entry];
          edge_id[cursor] = edge;
          first_edge_id[edge] = edge_id[first_occurrence];
        }
        partition_lower_degree[neighbor] += is_new;
        cursor += is_new;
      }
      upper_degree[row] = cursor - begin;
    }
  }
};

}  // namespace tar_ext::flow
