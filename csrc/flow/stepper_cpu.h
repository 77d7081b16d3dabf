// Steps of the flow over the layout of sliced_ell.h. Each row gathers from its neighbors, so the
// result does not depend on the assignment of tasks to threads.
//
// A step is a limiter pass and a flux pass, but the limiters of most nodes stay at 1. The limiter
// pass therefore visits only the groups of kLanes rows that were near their limit in the previous
// step. For the other groups, the flux pass verifies that prediction from the neighbor states that
// it loads anyway. After a misprediction both passes run again on the affected groups, so the
// result always equals that of two full passes.
#pragma once

#include "common/records.h"
#include "flow/arithmetic.h"
#include "flow/sliced_ell.h"

namespace tar_ext::flow {

template <class scalar_t>
class Stepper {
 public:
  // `loss` has one centered value per row. `weight` has one value per entry, or is null.
  // `mean_abs_loss` only predicts which groups need the limiter in the first step.
  Stepper(const SlicedEll& graph, const scalar_t* weight, const Array<scalar_t>& loss,
          double mean_abs_loss, StepParams<scalar_t> params)
      : graph_(graph),
        weight_(weight),
        loss_(loss.data()),
        params_(params),
        prefetch_end_(needs_prefetch() ? graph.nnz - kEntryPrefetchDistance : 0),
        storage_(2 * (graph.num_rows + kLanes), loss.tensor()),
        states_(storage_.data()),
        next_states_(states_ + graph.num_rows + kLanes),
        group_flags_(graph.num_rows / kLanes, kNeedsLimiter | kNeedsFlux),
        segment_sums_(graph.num_segments),
        hub_sums_(graph.num_hub_rows) {
    parallel_for_chunks(graph.num_rows, [&](int64_t begin, int64_t end) {
      const V one = splat<V>(scalar_t{1});
      for (int64_t row = begin; row < end; row += kWidth) {
        store_states(states_ + row, {load<V>(loss_ + row), one, one, one});
      }
    });
    // The padding node has no mass, and its potential is so low that it is never a receiver.
    states_[graph.num_rows] = next_states_[graph.num_rows] = {scalar_t(-1e30), 0, 0, 0};
    if (!weight) predict_first_limiters(mean_abs_loss);
  }

  const NodeState<scalar_t>* get_states() const { return states_; }

  void run_step() {
    prefetch_node_states();
    run_pass<Pass::kLimiter>();
    run_pass<Pass::kFlux>();
    if (misprediction_.exchange(false)) {
      invalidate_neighbor_groups();
      run_pass<Pass::kLimiter>();
      run_pass<Pass::kFlux>();
    }
    for (uint8_t& flags : group_flags_)
      flags = flags & kNearLimit ? kNeedsLimiter | kNeedsFlux : kNeedsFlux;
    std::swap(states_, next_states_);
  }

 private:
  using V = Vector<scalar_t>;
  static constexpr int kWidth = kLanesOf<scalar_t>;  // in float64, a column is two vectors
  static constexpr scalar_t kNearLimitMargin = scalar_t(1.25);
  static constexpr scalar_t kRoundingMargin = scalar_t(1.001);
  // Both distances are in entries. Prefetching a state reads `col`, so its distance is shorter.
  static constexpr int kEntryPrefetchDistance = 512;
  static constexpr int kStatePrefetchDistance = 256;
  static constexpr size_t kL2CacheBytes = 1280 << 10;
  static constexpr size_t kL3CacheBytes = 8 << 20;

  enum class Pass { kLimiter, kFlux };
  enum GroupFlag : uint8_t {
    kNeedsLimiter = 1,
    kHasLimiter = 2,  // the limiter pass has visited the group in this step
    kNeedsFlux = 4,
    kNearLimit = 8,  // the group gets kNeedsLimiter in the next step
  };

  // New densities whose logarithms are deferred: their latencies overlap better in a separate loop.
  struct DensityBuffer {
    static constexpr int kCapacity = 32;
    V density[kCapacity];
    int64_t first_row[kCapacity];
    int size = 0;
  };

  struct PassSums {
    EdgeSums<V> limiter;
    EdgeSums<V> flux;
  };

  template <Pass P>
  static constexpr uint8_t kPendingFlag = P == Pass::kLimiter ? kNeedsLimiter : kNeedsFlux;

  bool states_fit_in(size_t cache_bytes) const {
    return graph_.num_rows * sizeof(NodeState<scalar_t>) <= cache_bytes;
  }

  // With fewer than 8 lanes, prefetching only the entries costs about as much as it saves.
  bool needs_prefetch() const {
    return !states_fit_in(kLanes >= 8 ? kL2CacheBytes : kL3CacheBytes);
  }

  // Defined for groups of regular rows.
  int64_t get_slice(int64_t group) const {
    return graph_.num_segments + group - graph_.num_hub_rows / kLanes;
  }

  // Clears kNeedsLimiter on the groups whose degree is too low to reach the limit at typical
  // losses.
  void predict_first_limiters(double mean_abs_loss) {
    const double sum_per_edge =
        2 * params_.step_size * maximum<double>(params_.beta, 3 * mean_abs_loss);
    for (int64_t group = graph_.num_hub_rows / kLanes; group < graph_.num_rows / kLanes; ++group) {
      const int64_t slice = get_slice(group);
      const int32_t max_degree = graph_.slice_offsets[slice + 1] - graph_.slice_offsets[slice];
      if (max_degree * sum_per_edge < 1) group_flags_[group] = kNeedsFlux;
    }
  }

  template <class RecordAt>
  static TAR_EXT_INLINE NodeState<V> gather_states(const RecordAt& record_at) {
    const RecordVectors<scalar_t> records = gather_records<scalar_t>(record_at);
    return {records.field[0], records.field[1], records.field[2], records.field[3]};
  }

  // A `stride` of 0 broadcasts one row to all lanes.
  TAR_EXT_INLINE NodeState<V> load_states(int64_t first_row, int stride) const {
    return gather_states(
        [=, states = states_](int i) { return &states[first_row + i * stride].potential; });
  }

  static TAR_EXT_INLINE void store_states(NodeState<scalar_t>* target, const NodeState<V>& node) {
    store_records<scalar_t>(&target->potential, {{node.potential, node.density,
                                                  node.outflow_limiter, node.inflow_limiter}});
  }

  // Accumulates a slice's vectors of entries that start at `offset`, `offset + stride`, ...
  template <bool WithLimiter, bool WithFlux, bool Weighted>
  TAR_EXT_INLINE PassSums accumulate_slice(const NodeState<V>& node, int64_t slice, int offset,
                                           int stride) const {
    const scalar_t* records = &states_->potential;
    const int64_t end = graph_.get_slice_begin(slice + 1);
    // GCC would keep the fields of a local PassSums on the stack.
    EdgeSums<V> limiter{};
    EdgeSums<V> flux{};
    for (int64_t entry = graph_.get_slice_begin(slice) + offset; entry < end; entry += stride) {
      const auto record_at = [=, col = graph_.col + entry](int i) {
        return records + size_t{kNumFields / kColScale} * uint32_t(col[i]);
      };
      if (entry < prefetch_end_) {
        // If the gathers miss the L2 cache, these sequential reads stall too without a prefetch.
        prefetch(graph_.col + entry + kEntryPrefetchDistance);
        if constexpr (Weighted) prefetch(weight_ + entry + kEntryPrefetchDistance);
        if (!states_fit_in(kL3CacheBytes)) {
          for (int i = 0; i < kWidth; ++i) prefetch(record_at(kStatePrefetchDistance + i));
        }
      }
      const NodeState<V> neighbor = gather_states(record_at);
      const V weight = Weighted ? load<V>(weight_ + entry) : splat<V>(scalar_t{1});
      if constexpr (WithLimiter) accumulate_limiter_sums(limiter, node, neighbor, weight);
      if constexpr (WithFlux) accumulate_flux(flux, node, neighbor, weight);
    }
    return {limiter, flux};
  }

  // Completes a pass for the vector of rows that starts at `first_row`.
  template <Pass P>
  TAR_EXT_INLINE void store_result(int64_t first_row, const NodeState<V>& node,
                                   const EdgeSums<V>& sums, DensityBuffer& buffer) const {
    if constexpr (P == Pass::kLimiter) {
      // Other threads may be reading these states, but they use only the unchanged fields.
      store_states(states_ + first_row, apply_flux_limiter(node, sums, params_));
    } else {
      prefetch</*ForWriting=*/true>(next_states_ + first_row, kWidth);
      buffer.first_row[buffer.size] = first_row;
      buffer.density[buffer.size++] = compute_next_density(node, sums, params_);
      if (buffer.size == DensityBuffer::kCapacity) flush_densities(buffer);
    }
  }

  void flush_densities(DensityBuffer& buffer) const {
    // Local copies, which the stores cannot alias.
    const scalar_t* loss = loss_;
    const scalar_t beta = params_.beta;
    NodeState<scalar_t>* next_states = next_states_;
    V log_density[DensityBuffer::kCapacity];
    const int size = std::exchange(buffer.size, 0);
    for (int i = 0; i < size; ++i) log_density[i] = vector_log<scalar_t>(buffer.density[i]);
    for (int i = 0; i < size; ++i) {
      const int64_t row = buffer.first_row[i];
      store_states(next_states + row,
                   init_node_state(load<V>(loss + row), buffer.density[i], log_density[i], beta));
    }
  }

  template <Pass P, bool Weighted>
  TAR_EXT_INLINE void process_regular_slice(int64_t slice, int64_t first_row, uint8_t& flags,
                                            DensityBuffer& buffer) {
    constexpr bool kIsFlux = P == Pass::kFlux;
    uint8_t new_flags = kIsFlux ? flags & ~kNeedsFlux : kHasLimiter | kNeedsFlux;
    for (int offset = 0; offset < kLanes; offset += kWidth) {
      const NodeState<V> node = load_states(first_row + offset, 1);
      if (kIsFlux && flags & kHasLimiter) {
        store_result<P>(first_row + offset, node,
                        accumulate_slice<false, true, Weighted>(node, slice, offset, kLanes).flux,
                        buffer);
        continue;
      }
      const PassSums sums = accumulate_slice<true, kIsFlux, Weighted>(node, slice, offset, kLanes);
      store_result<P>(first_row + offset, node, kIsFlux ? sums.flux : sums.limiter, buffer);
      if (!exceeds_limit(node, sums.limiter, kNearLimitMargin)) continue;
      new_flags |= kNearLimit;
      if (kIsFlux && exceeds_limit(node, sums.limiter, kRoundingMargin)) {
        new_flags |= kNeedsLimiter;
        misprediction_.store(true, std::memory_order_relaxed);
      }
    }
    flags = new_flags;
  }

  TAR_EXT_INLINE bool exceeds_limit(const NodeState<V>& node, const EdgeSums<V>& sums,
                                    scalar_t margin) const {
    return any_positive<scalar_t>(compute_limiter_excess(node, sums, params_, margin));
  }

  template <Pass P, bool Weighted>
  void run_task(int64_t task) {
    constexpr bool kIsFlux = P == Pass::kFlux;
    DensityBuffer buffer;
    int64_t slice = graph_.task_offsets[task];
    const int64_t end = graph_.task_offsets[task + 1];
    for (; slice < std::min(end, graph_.num_segments); ++slice) {
      const int64_t row = graph_.segment_row[slice];
      if (!(group_flags_[row / kLanes] & kPendingFlag<P>)) continue;
      const PassSums pass_sums =
          accumulate_slice<!kIsFlux, kIsFlux, Weighted>(load_states(row, 0), slice, 0, kWidth);
      const EdgeSums<V> sums = kIsFlux ? pass_sums.flux : pass_sums.limiter;
      EdgeSums<double> total{};
      for (int i = 0; i < kWidth; ++i) {
        total.outflow += get_lane<scalar_t>(sums.outflow, i);
        total.inflow += get_lane<scalar_t>(sums.inflow, i);
      }
      segment_sums_[slice] = total;
    }
    int64_t first_row = graph_.num_hub_rows + (slice - graph_.num_segments) * kLanes;
    for (; slice < end; ++slice, first_row += kLanes) {
      uint8_t& flags = group_flags_[first_row / kLanes];
      if (flags & kPendingFlag<P>)
        process_regular_slice<P, Weighted>(slice, first_row, flags, buffer);
    }
    flush_densities(buffer);
  }

  // Reduces the segment sums and completes the pass for the hub rows, which always need a limiter.
  template <Pass P>
  void finalize_hubs() {
    std::fill(hub_sums_.begin(), hub_sums_.end(), EdgeSums<double>{});
    for (int64_t segment = 0; segment < graph_.num_segments; ++segment) {
      EdgeSums<double>& total = hub_sums_[graph_.segment_row[segment]];
      total.outflow += segment_sums_[segment].outflow;
      total.inflow += segment_sums_[segment].inflow;
    }
    DensityBuffer buffer;
    for (int64_t first_row = 0; first_row < graph_.num_hub_rows; first_row += kLanes) {
      uint8_t& flags = group_flags_[first_row / kLanes];
      if (!(flags & kPendingFlag<P>)) continue;
      for (int64_t row = first_row; row < first_row + kLanes; row += kWidth) {
        const EdgeSums<double>* sums = &hub_sums_[row];
        store_result<P>(row, load_states(row, 1),
                        {make_vector<scalar_t>([=](int i) { return scalar_t(sums[i].outflow); }),
                         make_vector<scalar_t>([=](int i) { return scalar_t(sums[i].inflow); })},
                        buffer);
      }
      flags =
          P == Pass::kLimiter ? kHasLimiter | kNearLimit | kNeedsFlux : kHasLimiter | kNearLimit;
    }
    flush_densities(buffer);
  }

  template <Pass P>
  void run_pass() {
    parallel_for_tasks(int64_t(graph_.task_offsets.size()) - 1, [&](int64_t task) {
      if (weight_) {
        run_task<P, true>(task);
      } else {
        run_task<P, false>(task);
      }
    });
    finalize_hubs<P>();
  }

  // If cores have separate caches, a sequential read transfers the other cores' new states faster
  // than random gathers do. This helps if the states fit in a cache and each thread gathers most.
  void prefetch_node_states() const {
    constexpr int64_t kMinGathersPerState = 4;
    const int64_t num_threads = torch::stable::get_num_threads();
    const int64_t num_rows = graph_.num_rows;
    if (num_threads == 1 || num_rows < kGrainSize || !states_fit_in(kL3CacheBytes) ||
        graph_.nnz < kMinGathersPerState * num_threads * num_rows) {
      return;
    }
    parallel_for_tasks(num_threads, [&](int64_t) {
      const volatile NodeState<scalar_t>* states = states_;
      for (int64_t row = 0; row < num_rows; row += kCacheLineBytes / sizeof(NodeState<scalar_t>)) {
        [[maybe_unused]] const scalar_t potential = states[row].potential;
      }
    });
  }

  // If a group skipped the limiter pass but needed it, its neighbors read stale limiters.
  void invalidate_neighbor_groups() {
    const auto num_groups = int64_t(group_flags_.size());
    for (int64_t group = graph_.num_hub_rows / kLanes; group < num_groups; ++group) {
      if (!(group_flags_[group] & kNeedsLimiter)) continue;
      const int64_t slice = get_slice(group);
      const int64_t end = graph_.get_slice_begin(slice + 1);
      for (int64_t entry = graph_.get_slice_begin(slice); entry < end; ++entry) {
        const int64_t neighbor_group = graph_.col[entry] / (kColScale * kLanes);
        if (neighbor_group < num_groups) group_flags_[neighbor_group] |= kNeedsFlux;
      }
    }
  }

  const SlicedEll& graph_;
  const scalar_t* weight_;
  const scalar_t* loss_;
  const StepParams<scalar_t> params_;
  const int64_t prefetch_end_;  // entries from this index on do not prefetch
  const Array<NodeState<scalar_t>> storage_;
  NodeState<scalar_t>* states_;
  NodeState<scalar_t>* next_states_;
  std::vector<uint8_t> group_flags_;
  std::vector<EdgeSums<double>> segment_sums_;
  std::vector<EdgeSums<double>> hub_sums_;
  std::atomic<bool> misprediction_{false};
};

}  // namespace tar_ext::flow
