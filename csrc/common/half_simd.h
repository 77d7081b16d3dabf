// Loads and stores that convert between a storage type and a vector V of its opmath_t.
#pragma once

#include "common/half.h"
#include "common/simd.h"

namespace tar_ext {

template <class V, class storage_t>
TAR_EXT_INLINE V load_converted(const storage_t* source) {
  if constexpr (sizeof(storage_t) > 2) {
    return load<V>(source);
#if TAR_EXT_LANES > 1
  } else if constexpr (sizeof(V) > sizeof(float)) {
    constexpr int kCount = sizeof(V) / sizeof(float);
    using Bits = Vector<uint32_t, kCount>;
    const Bits bits = __builtin_convertvector(load<Vector<uint16_t, kCount>>(source), Bits) << 16;
    if constexpr (std::is_same_v<storage_t, BFloat16>) return load<V>(&bits);
    // The multiplication corrects the exponent's bias, and normalizes subnormal numbers.
    const Bits magnitude = (bits << 1) >> 4;
    const V scaled = load<V>(&magnitude) * 0x1p112f;
    const Bits special_exponent = scaled >= 0x1p16f ? Bits{} + 0x7f800000 : Bits{};  // inf or NaN
    const Bits result = load<Bits>(&scaled) | special_exponent | (bits & 0x80000000);
    return load<V>(&result);
#endif
  } else {
    return float(*source);
  }
}

// Rounds to the nearest value, and ties to even.
template <class V, class storage_t>
TAR_EXT_INLINE void store_converted(storage_t* target, V value) {
  if constexpr (sizeof(storage_t) > 2) {
    store(target, value);
#if TAR_EXT_LANES > 1
  } else if constexpr (sizeof(V) > sizeof(float)) {
    constexpr int kCount = sizeof(V) / sizeof(float);
    using Bits = Vector<uint32_t, kCount>;
    const Bits bits = load<Bits>(&value);
    Bits result;
    if constexpr (std::is_same_v<storage_t, BFloat16>) {
      result = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    } else {
      // Adding a power of two that is 2^13 times the value's makes the FPU round at float16's last
      // bit, which leaves the mantissa in the sum's low bits.
      const Bits magnitude_bits = bits & 0x7fffffff;
      const V magnitude = minimum(load<V>(&magnitude_bits), splat<V>(0x1p16f));
      const V normal = maximum(magnitude, splat<V>(0x1p-14f));
      const Bits exponent = load<Bits>(&normal) & 0x7f800000;
      const V sum = magnitude + load<V>(&exponent) * 0x1p13f;
      result = (exponent >> 13) - (113 << 10) + (load<Bits>(&sum) & 0xfff);
      result |= (bits >> 16) & 0x8000;
    }
    result = value == value ? result : Bits{} + 0x7fff;  // NaN in both formats
    store(target, __builtin_convertvector(result, Vector<uint16_t, kCount>));
#endif
  } else {
    *target = storage_t(value);
  }
}

}  // namespace tar_ext
