// The elementwise steps of tar_ext/nn/dropout.py. torch does not vectorize operations that mix
// dtypes, and takes several times as long for them.
#include "common/parallel.h"
#include "common/tensors.h"

namespace tar_ext::dropout {
namespace {

// Sets `mask` to `samples >= threshold`.
void threshold_samples(const Tensor& samples, int64_t threshold, const Tensor& mask) {
  const ArgumentChecker checker("threshold_samples", samples);
  const int64_t count = samples.numel();
  checker.check_numel(mask, "mask", count);
  checker.check_range(threshold, "threshold", INT16_MIN, INT16_MAX);
  const int16_t* sample_data = checker.data_ptr<int16_t>(samples, "samples");
  uint8_t* mask_data = checker.mutable_data_ptr<uint8_t>(mask, "mask");
  for (int64_t i = 0; i < count; ++i) mask_data[i] = sample_data[i] >= int16_t(threshold);
}

// Sets `out` to `x * mask * scale`, after a ReLU on `x` if requested. `out` may be `x`.
void masked_scale(const Tensor& x, const Tensor& mask, double scale, bool apply_relu,
                  const Tensor& out) {
  const ArgumentChecker checker("masked_scale", x);
  checker.check_numel(mask, "mask", x.numel());
  checker.check_numel(out, "out", x.numel());
  const float* x_data = checker.data_ptr<float>(x, "x");
  const uint8_t* mask_data = checker.data_ptr<uint8_t>(mask, "mask");
  float* out_data = checker.mutable_data_ptr<float>(out, "out");
  parallel_for_chunks(x.numel(), [=](int64_t begin, int64_t end) {
    const float min_value = apply_relu ? 0 : -INFINITY;
    const float factor = float(scale);
    for (int64_t i = begin; i < end; ++i) {
      out_data[i] = mask_data[i] * factor * maximum(min_value, x_data[i]);  // NaN propagates
    }
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tar_ext, m) {
  m.def("threshold_samples(Tensor samples, int threshold, Tensor(a!) mask) -> ()");
  m.def("masked_scale(Tensor x, Tensor mask, float scale, bool apply_relu, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(tar_ext, CPU, m) {
  m.impl("threshold_samples", TORCH_BOX(&threshold_samples));
  m.impl("masked_scale", TORCH_BOX(&masked_scale));
}

}  // namespace tar_ext::dropout
