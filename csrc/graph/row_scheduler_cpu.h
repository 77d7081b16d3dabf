// Distributes the rows of a CsrGraph over the CPU's threads, in blocks that fit in the cache.
#pragma once

#include <functional>
#include <vector>

#include "common/simd.h"
#include "graph/csr_graph.h"

namespace tar_ext {

// Memory for the per-entry values of one block, which the next block reuses.
class BufferPool {
 public:
  // The buffer has arbitrary values, and is padded so that a loop can end with a full vector.
  template <class T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes((count + kLanesOf<T>)*sizeof(T)));
  }

  void release_all() { num_used_ = 0; }

 private:
  void* allocate_bytes(size_t num_bytes);

  std::vector<std::vector<char>> buffers_;
  size_t num_used_ = 0;
};

using BlockVisitor = std::function<void(const CsrGraph& block, BufferPool& buffers)>;

// Calls `visit` for slices of `graph` that cover all rows. A row is never split, so results do not
// depend on the number of threads. `bytes_per_entry` estimates the data that one entry reads.
void for_each_block(const CsrGraph& graph, int64_t bytes_per_entry, const BlockVisitor& visit);

}  // namespace tar_ext
