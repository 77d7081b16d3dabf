// The flow on the CPU, from losses to weights in one operator.
#include <limits>

#include "flow/stepper_cpu.h"

namespace tar_ext::flow {
namespace {

// The rows of the nodes that a mask selects, in the order of their losses.
class MaskedNodes {
 public:
  // Without a mask, all nodes are selected.
  MaskedNodes(const ArgumentChecker& checker, int64_t num_losses, const OptionalTensor& mask,
              const Tensor& node_perm)
      : size_(num_losses),
        rows_(checker.data_ptr<int32_t>(node_perm, "node_perm")),
        storage_(mask ? 2 * (num_losses + 1) : 0, node_perm) {
    const int64_t num_nodes = node_perm.numel();
    checker.check(all_in_range(rows_, num_nodes, num_nodes),
                  "node_perm is corrupt: it has an index that is out of range");
    if (!mask) {
      checker.check_equal(num_losses, "loss.numel()", num_nodes);
    } else if (has_dtype<bool>(*mask)) {
      checker.check_equal(mask->numel(), "mask.numel()", num_nodes);
      apply_bool_mask(checker, *mask, num_nodes);
    } else {
      checker.check_equal(mask->numel(), "mask.numel()", num_losses);
      apply_index_mask(checker, *mask, num_nodes);
    }
  }

  int64_t size() const { return size_; }
  int32_t get_row(int64_t i) const { return rows_[i]; }
  int64_t get_loss_index(int64_t i) const { return loss_index_ ? loss_index_[i] : i; }

 private:
  void apply_bool_mask(const ArgumentChecker& checker, const Tensor& mask_tensor,
                       int64_t num_nodes) {
    const auto* mask =
        reinterpret_cast<const uint8_t*>(checker.data_ptr<bool>(mask_tensor, "mask"));
    const int64_t num_losses = size_;
    int32_t num_selected = 0;
    for (int64_t node = 0; node < num_nodes; ++node) num_selected += mask[node] != 0;
    if (num_losses != num_nodes) checker.check_equal(num_losses, "loss.numel()", num_selected);
    int32_t* selected_rows = storage_.data();
    int32_t* selected_nodes = selected_rows + num_losses + 1;
    int64_t cursor = 0;
    for (int32_t node = 0; node < num_nodes; ++node) {  // branch-free, since masks are often random
      selected_nodes[cursor] = node;
      cursor += mask[node] != 0;
    }
    for (int64_t i = 0; i < num_selected; ++i) selected_rows[i] = rows_[selected_nodes[i]];
    size_ = num_selected;
    rows_ = selected_rows;
    if (num_losses == num_nodes) loss_index_ = selected_nodes;
  }

  void apply_index_mask(const ArgumentChecker& checker, const Tensor& mask_tensor,
                        int64_t num_nodes) {
    const int64_t* mask = checker.data_ptr<int64_t>(mask_tensor, "mask");
    std::vector<uint8_t> is_selected(num_nodes);
    for (int64_t i = 0; i < size_; ++i) {
      const int64_t node = mask[i];
      checker.check_range(node, "each index in mask", 0, num_nodes - 1);
      checker.check(!is_selected[node], "mask has a duplicate index");
      is_selected[node] = 1;
      storage_[i] = rows_[node];
    }
    rows_ = storage_.data();
  }

  int64_t size_;
  const int32_t* rows_;
  const int32_t* loss_index_ = nullptr;  // null unless a boolean mask selects from per-node losses
  Array<int32_t> storage_;
};

// Writes the densities of `nodes`, normalized to sum to `target_sum`.
template <class scalar_t>
void write_weights(const NodeState<scalar_t>* states, const MaskedNodes& nodes, double target_sum,
                   scalar_t* out) {
  const double density_sum = deterministic_sum(nodes.size(), [&](int64_t i) {
    const scalar_t density = states[nodes.get_row(i)].density;
    out[nodes.get_loss_index(i)] = density;
    return density;
  });
  const double scale = target_sum / density_sum;
  parallel_for_chunks(nodes.size(), [&, scale](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) out[nodes.get_loss_index(i)] *= scale;
  });
}

template <class scalar_t>
Tensor run_flow(const ArgumentChecker& checker, const Tensor& loss_tensor,
                const OptionalTensor& mask, const Tensor& node_perm, const SlicedEll& graph,
                const scalar_t* weight, int64_t num_steps, StepParams<scalar_t> params,
                bool all_nodes) {
  const scalar_t* loss = checker.data_ptr<scalar_t>(loss_tensor, "loss");
  const MaskedNodes labeled(checker, loss_tensor.numel(), mask, node_perm);
  const double scaled_loss_sum = deterministic_sum(
      labeled.size(), [&](int64_t i) { return loss[labeled.get_loss_index(i)] * kLossScale; });
  const double divisor = maximum<double>(labeled.size(), 1);
  const double mean = scaled_loss_sum / divisor / kLossScale;
  const bool is_finite = std::isfinite(scaled_loss_sum);

  const Array<scalar_t> row_loss(graph.num_rows, loss_tensor);
  std::fill_n(row_loss.data(), graph.num_rows, scalar_t{0});
  const double abs_deviation_sum = deterministic_sum(labeled.size(), [&](int64_t i) {
    const scalar_t centered_loss = center_loss(loss[labeled.get_loss_index(i)], mean);
    row_loss[labeled.get_row(i)] = centered_loss;
    return std::abs(centered_loss);
  });
  Stepper<scalar_t> stepper(graph, weight, row_loss, abs_deviation_sum / divisor, params);
  for (int64_t step = 0; is_finite && step < num_steps; ++step) stepper.run_step();

  const int64_t out_size = all_nodes ? node_perm.numel() : loss_tensor.numel();
  const Array<scalar_t> out(out_size, loss_tensor);
  const double target_sum = is_finite ? 1 : std::numeric_limits<double>::quiet_NaN();
  if (all_nodes) {
    const MaskedNodes unmasked(checker, out_size, std::nullopt, node_perm);
    write_weights(stepper.get_states(), unmasked, target_sum, out.data());
  } else {
    if (labeled.size() < out_size) std::fill_n(out.data(), out_size, scalar_t{0});
    write_weights(stepper.get_states(), labeled, target_sum, out.data());
  }
  return out.tensor();
}

Tensor flow_sliced_ell(const Tensor& loss, const OptionalTensor& mask, const Tensor& node_perm,
                       const Tensor& segment_row, const Tensor& slice_offsets, const Tensor& col,
                       const OptionalTensor& weight, int64_t steps, double beta, double step_size,
                       bool all_nodes) {
  const ArgumentChecker checker("flow_sliced_ell", loss);
  checker.check_range(node_perm.numel(), "node_perm.numel()", 0, kMaxSize);
  checker.check_range(steps, "steps", 0, kMaxSize);
  const SlicedEll graph(checker, node_perm.numel(), segment_row, slice_offsets, col);
  checker.check_numel(weight, "weight", graph.nnz);
  return dispatch_floating_type(loss, [&](auto zero) {
    using scalar_t = decltype(zero);
    return run_flow<scalar_t>(checker, loss, mask, node_perm, graph,
                              checker.data_ptr<scalar_t>(weight, "weight"), steps,
                              {scalar_t(beta), scalar_t(step_size)}, all_nodes);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tar_ext, m) {
  m.def(
      "flow_sliced_ell(Tensor loss, Tensor? mask, Tensor node_perm, Tensor segment_row, "
      "Tensor slice_offsets, Tensor col, Tensor? weight, int steps, float beta, float step_size, "
      "bool all_nodes) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(tar_ext, CPU, m) {
  m.impl("flow_sliced_ell", TORCH_BOX(&flow_sliced_ell));
}

}  // namespace tar_ext::flow
