// The storage types of dense operands. Half precision is computed in float32.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <type_traits>

#include "common/tensors.h"

namespace tar_ext {

using torch::headeronly::BFloat16;
using torch::headeronly::Half;

template <class storage_t>
using opmath_t = std::conditional_t<std::is_same_v<storage_t, double>, double, float>;

// Returns the dtype of `tensor` if it is a storage type. Any other dtype then fails the check for
// float32.
inline ScalarType get_storage_dtype(const Tensor& tensor) {
  const bool is_supported =
      has_dtype<double>(tensor) || has_dtype<Half>(tensor) || has_dtype<BFloat16>(tensor);
  return is_supported ? tensor.scalar_type() : ScalarType::Float;
}

// Calls `run` with a zero of the storage type `dtype`, whose opmath_t must be scalar_t.
template <class scalar_t, class Run>
void dispatch_storage_type([[maybe_unused]] ScalarType dtype, const Run& run) {
  if constexpr (std::is_same_v<scalar_t, float>) {
    if (dtype == ScalarType::Half) return run(Half{});
    if (dtype == ScalarType::BFloat16) return run(BFloat16{});
  }
  run(scalar_t{});
}

}  // namespace tar_ext
