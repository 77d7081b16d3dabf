// Parallel loops on torch's thread pool. Loop bodies must not throw.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "common/host_device.h"

namespace tar_ext {

// The smallest number of elements that is worth a separate task.
constexpr int kGrainSize = 1 << 13;

// Calls `run(task)` for each task in [0, num_tasks), with work stealing. Each thread first drains
// its static range, which keeps its cache warm across calls, and then steals from the ends of the
// other ranges.
template <class Run>
void parallel_for_tasks(int64_t num_tasks, const Run& run) {
  const int64_t num_threads =
      num_tasks < 2 ? 1 : std::min<int64_t>(num_tasks, torch::stable::get_num_threads());
  if (num_threads == 1) {
    for (int64_t task = 0; task < num_tasks; ++task) run(task);
    return;
  }
  struct alignas(64) TaskQueue {
    std::atomic<int64_t> num_claimed{0};
    std::atomic<int64_t> num_stolen{0};

    // The plain load avoids writing to the cache line of a drained queue.
    bool try_claim(int64_t size) { return num_claimed < size && num_claimed++ < size; }
  };
  std::vector<TaskQueue> queues(num_threads);
  torch::stable::parallel_for(0, num_threads, 1, [&](int64_t thread, int64_t) {
    for (int64_t offset = 0; offset < num_threads; ++offset) {
      const int64_t owner = (thread + offset) % num_threads;
      const int64_t begin = num_tasks * owner / num_threads;
      const int64_t end = num_tasks * (owner + 1) / num_threads;
      TaskQueue& queue = queues[owner];
      int64_t next_local = begin;
      while (queue.try_claim(end - begin)) {
        run(owner == thread ? next_local++ : end - ++queue.num_stolen);
      }
    }
  });
}

// Calls `run(begin, end)` on consecutive chunks of [0, count).
template <class Run>
void parallel_for_chunks(int64_t count, const Run& run) {
  parallel_for_tasks(ceil_div(count, kGrainSize), [&](int64_t chunk) {
    run(chunk * kGrainSize, std::min(count, (chunk + 1) * kGrainSize));
  });
}

// Returns whether `predicate(begin, end)` is true for every chunk of [0, count).
template <class Predicate>
bool all_of_chunks(int64_t count, const Predicate& predicate) {
  std::atomic<bool> result{true};
  parallel_for_chunks(count, [&](int64_t begin, int64_t end) {
    if (!predicate(begin, end)) result.store(false, std::memory_order_relaxed);
  });
  return result;
}

// Returns whether every index lies in [0, bound).
inline bool all_in_range(const int32_t* indices, int64_t count, int64_t bound) {
  return all_of_chunks(count, [=](int64_t begin, int64_t end) {
    uint32_t max_index = 0;
    for (int64_t i = begin; i < end; ++i) max_index = maximum(max_index, uint32_t(indices[i]));
    return max_index < bound;
  });
}

// Returns the sum of `get_term(i)` over [0, count). The order of the additions does not depend on
// the number of threads.
template <class GetTerm>
double deterministic_sum(int64_t count, const GetTerm& get_term) {
  std::vector<double> chunk_sums(ceil_div(count, kGrainSize));
  parallel_for_chunks(count, [&](int64_t begin, int64_t end) {
    // Two accumulators hide the latency of the addition.
    double even_sum = 0;
    double odd_sum = 0;
    int64_t i = begin;
    for (; i + 1 < end; i += 2) {
      even_sum += get_term(i);
      odd_sum += get_term(i + 1);
    }
    if (i < end) even_sum += get_term(i);
    chunk_sums[begin / kGrainSize] = even_sum + odd_sum;
  });
  double total = 0;
  for (double sum : chunk_sums) total += sum;
  return total;
}

}  // namespace tar_ext
