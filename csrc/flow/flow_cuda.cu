// The three kernel variants that run the phases of phases.cuh, and the operator that selects one.
#include <cooperative_groups.h>

#include <vector>

#include "common/launch.cuh"
#include "flow/phases.cuh"

namespace tar_ext::flow {
namespace {

// In order of preference, which is the order of VARIANTS in tar_ext.ops.flow.cuda.
enum Variant : int64_t { kBlock, kCooperative, kPasses };

// The largest workspace that fits in the 48 kB of shared memory that every GPU has.
template <class scalar_t>
constexpr int kMaxBlockNodes = sizeof(scalar_t) == 4 ? 1408 : 736;
// With more entries, a single block is slower than a grid with its barriers.
constexpr int kMaxBlockNnz = 32768;

// One block, with the workspace in shared memory.
template <class scalar_t>
__global__ void __launch_bounds__(kBlockSize, 1) block_kernel(const FlowParams<scalar_t> params) {
  __shared__ NodeState<scalar_t> node_states[kMaxBlockNodes<scalar_t>];
  __shared__ CompactState<scalar_t> compact_states[kMaxBlockNodes<scalar_t>];
  __shared__ scalar_t centered_loss[kMaxBlockNodes<scalar_t>];
  __shared__ int32_t loss_index[kMaxBlockNodes<scalar_t>];
  __shared__ BlockPartials block_partials;
  for (int phase = 0; phase < params.count_phases(); ++phase) {
    run_phase(params,
              Workspace<scalar_t>{node_states, compact_states, centered_loss, loss_index,
                                  &block_partials},
              phase);
    __syncthreads();
  }
}

// One launch, with a grid barrier between phases.
template <class scalar_t>
__global__ void __launch_bounds__(kBlockSize, 1)
    cooperative_kernel(const FlowParams<scalar_t> params, const Workspace<scalar_t> workspace) {
  for (int phase = 0; phase < params.count_phases(); ++phase) {
    if (phase > 0) cooperative_groups::this_grid().sync();
    run_phase(params, workspace, phase);
  }
}

// One launch per phase.
template <class scalar_t>
__global__ void __launch_bounds__(kBlockSize, 1)
    pass_kernel(const FlowParams<scalar_t> params, const Workspace<scalar_t> workspace, int phase) {
  run_phase(params, workspace, phase);
}

// At most one block per SM, so that all are resident. Fewer blocks make a barrier cheaper.
template <class scalar_t>
int choose_grid_size(const Launcher& launcher, const TieredCsr<scalar_t>& csr) {
  int64_t num_useful_blocks = csr.tier_end[0] + 1;
  for (int tier = 1; tier < kNumTiers; ++tier) {
    num_useful_blocks += csr.count_warp_tasks(tier) / (kBlockSize / kWarpSize);
  }
  // load_block_partial needs one thread per block.
  const int max_blocks = minimum(launcher.get_sm_count(), kBlockSize);
  return int(minimum<int64_t>(num_useful_blocks, max_blocks));
}

// Launches and returns the first variant, from `preferred` on, that the graph and device support.
template <class scalar_t>
Variant launch_variant(const Launcher& launcher, const FlowParams<scalar_t>& params,
                       const Tensor& device_ref, int64_t preferred) {
  const TieredCsr<scalar_t>& csr = params.csr;
  if (preferred <= kBlock && csr.num_nodes <= kMaxBlockNodes<scalar_t> && csr.nnz <= kMaxBlockNnz) {
    launcher.launch(block_kernel<scalar_t>, 1, kBlockSize, params);
    return kBlock;
  }
  const int num_blocks = choose_grid_size(launcher, csr);
  const Array<NodeState<scalar_t>> node_states(csr.num_nodes, device_ref);
  const Array<CompactState<scalar_t>> compact_states(csr.num_nodes, device_ref);
  const Array<scalar_t> centered_loss(csr.num_nodes, device_ref);
  const Array<int32_t> loss_index(csr.num_nodes, device_ref);
  const Array<BlockPartials> block_partials(num_blocks, device_ref);
  const Workspace<scalar_t> workspace{node_states.data(), compact_states.data(),
                                      centered_loss.data(), loss_index.data(),
                                      block_partials.data()};
  if (preferred <= kCooperative &&
      launcher.launch_cooperative(cooperative_kernel<scalar_t>, num_blocks, kBlockSize, params,
                                  workspace)) {
    return kCooperative;
  }
  for (int phase = 0; phase < params.count_phases(); ++phase) {
    launcher.launch(pass_kernel<scalar_t>, num_blocks, kBlockSize, params, workspace, phase);
  }
  return kPasses;
}

template <class scalar_t>
TieredCsr<scalar_t> make_tiered_csr(const ArgumentChecker& checker, int64_t num_nodes,
                                    const Tensor& rowptr, const Tensor& col,
                                    const std::vector<int64_t>& tier_end,
                                    const OptionalTensor& weight) {
  checker.check_numel(rowptr, "rowptr", num_nodes + 1);
  checker.check_range(col.numel(), "col.numel()", 0, 2 * kMaxSize);
  checker.check_numel(weight, "weight", col.numel());
  checker.check_equal(tier_end.size(), "len(tier_end)", kNumTiers);
  checker.check_equal(tier_end.back(), "tier_end[-1]", num_nodes);
  TieredCsr<scalar_t> csr{};
  csr.rowptr = checker.data_ptr<int32_t>(rowptr, "rowptr");
  csr.col = checker.data_ptr<int32_t>(col, "col");
  csr.weight = checker.data_ptr<scalar_t>(weight, "weight");
  csr.num_nodes = int(num_nodes);
  csr.nnz = int(col.numel());
  for (int tier = 0; tier < kNumTiers; ++tier) {
    const int64_t tier_begin = tier == 0 ? 0 : tier_end[tier - 1];
    checker.check_range(tier_end[tier], "each tier_end", tier_begin, num_nodes);
    csr.tier_end[tier] = int(tier_end[tier]);
  }
  return csr;
}

// Returns the output, and the variant that computed it.
std::tuple<Tensor, int64_t> flow_tiered_csr(const Tensor& loss, const OptionalTensor& mask,
                                            const Tensor& node_perm, const Tensor& rowptr,
                                            const Tensor& col, const std::vector<int64_t>& tier_end,
                                            const OptionalTensor& weight, int64_t steps,
                                            double beta, double step_size, bool all_nodes,
                                            int64_t variant) {
  const ArgumentChecker checker("flow_tiered_csr", loss);
  const int64_t num_nodes = node_perm.numel();
  const int64_t num_losses = loss.numel();
  const bool has_bool_mask = mask && has_dtype<bool>(*mask);
  checker.check_range(num_nodes, "node_perm.numel()", 0, kMaxSize);
  checker.check_range(num_losses, "loss.numel()", 0, kMaxSize);
  checker.check_range(steps, "steps", 0, kMaxSize);
  checker.check_numel(mask, "mask", has_bool_mask ? num_nodes : num_losses);
  if (!mask) checker.check_equal(num_losses, "loss.numel()", num_nodes);
  const Launcher launcher(loss);
  return dispatch_floating_type(loss, [&](auto zero) -> std::tuple<Tensor, int64_t> {
    using scalar_t = decltype(zero);
    const Array<scalar_t> out(all_nodes ? num_nodes : num_losses, loss);
    FlowParams<scalar_t> params{};
    params.csr = make_tiered_csr<scalar_t>(checker, num_nodes, rowptr, col, tier_end, weight);
    params.node_perm = checker.data_ptr<int32_t>(node_perm, "node_perm");
    params.loss = checker.data_ptr<scalar_t>(loss, "loss");
    params.num_losses = int(num_losses);
    if (has_bool_mask) {
      params.bool_mask = reinterpret_cast<const uint8_t*>(checker.data_ptr<bool>(mask, "mask"));
    } else {
      params.index_mask = checker.data_ptr<int64_t>(mask, "mask");
    }
    params.step_params = {scalar_t(beta), scalar_t(step_size)};
    params.num_steps = int(steps);
    params.all_nodes = all_nodes;
    params.out = out.data();
    return {out.tensor(), launch_variant(launcher, params, loss, variant)};
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tar_ext, m) {
  m.def(
      "flow_tiered_csr(Tensor loss, Tensor? mask, Tensor node_perm, Tensor rowptr, Tensor col, "
      "int[] tier_end, Tensor? weight, int steps, float beta, float step_size, bool all_nodes, "
      "int variant) -> (Tensor, int)");
}

STABLE_TORCH_LIBRARY_IMPL(tar_ext, TAR_EXT_GPU_KEY, m) {
  m.impl("flow_tiered_csr", TORCH_BOX(&flow_tiered_csr));
}

}  // namespace tar_ext::flow
