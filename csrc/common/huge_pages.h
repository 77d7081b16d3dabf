// Transparent huge pages for large outputs.
#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace tar_ext {

// Asks Linux to back memory that has not been written yet with 2 MB pages, as NumPy does for its
// arrays. The allocator maps each large tensor anew, and with 4 kB pages the page faults of the
// first write can take longer than the kernel. Later gathers also miss the TLB less often.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t num_bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePageBytes = 1 << 21;
  // Below this size, glibc reuses memory that is already mapped.
  constexpr int64_t kMinBytes = 1 << 22;
  if (data == nullptr || num_bytes < kMinBytes) return;
  const uintptr_t begin = (uintptr_t(data) + kHugePageBytes - 1) & ~(kHugePageBytes - 1);
  const uintptr_t end = (uintptr_t(data) + num_bytes) & ~(kHugePageBytes - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // a failure is harmless
#endif
}

}  // namespace tar_ext
