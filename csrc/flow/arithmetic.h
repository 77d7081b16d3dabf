// The per-node and per-edge arithmetic of one flux-limited step. docs/flow.md has the equations.
// V is a scalar in a CUDA thread, and a SIMD vector with one node per lane on the CPU.
#pragma once

#include "common/host_device.h"

namespace tar_ext::flow {

// These equal MIN_DENSITY and MAX_CENTERED_LOSS in tar_ext.ops.flow.reference.
constexpr double kMinDensity = 1e-30;
constexpr double kMaxCenteredLoss = 1e15;

// Losses are multiplied by this before they are summed, so that a float64 sum cannot overflow.
constexpr double kLossScale = 1.0 / (1 << 30);

template <class scalar_t>
struct StepParams {
  scalar_t beta;
  scalar_t step_size;
};

// The values of a node that its neighbors read.
template <class V>
struct alignas(4 * sizeof(V)) NodeState {
  V potential;
  V density;
  V outflow_limiter;
  V inflow_limiter;
};

// The two sums that a pass accumulates over a node's edges.
template <class V>
struct EdgeSums {
  V outflow;
  V inflow;
};

template <class V>
TAR_EXT_INLINE V compute_potential_difference(const NodeState<V>& node,
                                              const NodeState<V>& neighbor) {
  return neighbor.potential - node.potential;
}

// Limiter pass: adds w * v to `outflow` if the node is the edge's donor, and w * u_donor to
// `inflow` for every edge.
template <class V>
TAR_EXT_INLINE void accumulate_limiter_sums(EdgeSums<V>& sums, const NodeState<V>& node,
                                            const NodeState<V>& neighbor, V weight) {
  sums.outflow += weight * maximum(compute_potential_difference(node, neighbor), V{});
  sums.inflow += weight * (compute_potential_difference(node, neighbor) > V{} ? node.density
                                                                              : neighbor.density);
}

// Returns a positive value where `margin * sums` would make a limiter less than 1. This needs no
// division, so it is much cheaper than `apply_flux_limiter`.
template <class V, class scalar_t>
TAR_EXT_INLINE V compute_limiter_excess(const NodeState<V>& node, const EdgeSums<V>& sums,
                                        StepParams<scalar_t> params, scalar_t margin) {
  const scalar_t scale = 2 * params.step_size * margin;
  return maximum(scale * sums.outflow - scalar_t{1},
                 scale * params.beta * sums.inflow - node.density);
}

// Returns `node` with the limiters that follow from the sums of the limiter pass.
template <class V, class scalar_t>
TAR_EXT_INLINE NodeState<V> apply_flux_limiter(const NodeState<V>& node, const EdgeSums<V>& sums,
                                               StepParams<scalar_t> params) {
  const V one = splat<V>(scalar_t{1});
  // 1 / max(1, 2 S), rearranged so that a tiny density cannot overflow S.
  const V inflow_limiter =
      node.density / maximum(node.density, 2 * params.step_size * params.beta * sums.inflow);
  const V outflow_limiter =
      minimum(inflow_limiter, one / maximum(one, 2 * params.step_size * sums.outflow));
  return {node.potential, node.density, outflow_limiter, inflow_limiter};
}

// Flux pass: adds the fraction of the node's mass that leaves to `outflow`, and the mass that
// arrives to `inflow`, both per unit of step size.
template <class V>
TAR_EXT_INLINE void accumulate_flux(EdgeSums<V>& flux, const NodeState<V>& node,
                                    const NodeState<V>& neighbor, V weight) {
  const V positive_part = maximum(compute_potential_difference(node, neighbor), V{});
  const V negative_part = positive_part - compute_potential_difference(node, neighbor);
  flux.outflow += minimum(node.outflow_limiter, neighbor.inflow_limiter) * (weight * positive_part);
  flux.inflow += minimum(neighbor.outflow_limiter, node.inflow_limiter) * neighbor.density *
                 (weight * negative_part);
}

template <class V, class scalar_t>
TAR_EXT_INLINE V compute_next_density(const NodeState<V>& node, const EdgeSums<V>& flux,
                                      StepParams<scalar_t> params) {
  const V change = params.step_size * (flux.inflow - flux.outflow * node.density);
  return maximum(node.density + change, splat<V>(scalar_t(kMinDensity)));
}

// Returns a node's state before the limiter pass, with both limiters at 1.
template <class V, class scalar_t>
TAR_EXT_INLINE NodeState<V> init_node_state(V loss, V density, V log_density, scalar_t beta) {
  return {loss - beta * log_density, density, splat<V>(scalar_t{1}), splat<V>(scalar_t{1})};
}

template <class scalar_t>
TAR_EXT_INLINE scalar_t center_loss(scalar_t loss, double mean) {
  return scalar_t(minimum(maximum(loss - mean, -kMaxCenteredLoss), kMaxCenteredLoss));
}

}  // namespace tar_ext::flow
