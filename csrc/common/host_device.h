// Elementwise helpers for scalars and SIMD vectors, callable from host and device code.
#pragma once

#include <cmath>

#if defined(__CUDACC__)
#define TAR_EXT_INLINE __host__ __device__ __forceinline__
#elif defined(__GNUC__)
#define TAR_EXT_INLINE inline __attribute__((always_inline))
#else
#define TAR_EXT_INLINE inline
#endif

// For code that calls device-only functions when nvcc compiles it.
#ifdef __CUDACC__
#define TAR_EXT_DEVICE_INLINE __device__ __forceinline__
#else
#define TAR_EXT_DEVICE_INLINE TAR_EXT_INLINE
#endif

// For lambdas in inner loops, which GCC does not inline otherwise.
#if defined(__GNUC__) && !defined(__CUDACC__)
#define TAR_EXT_INLINE_LAMBDA __attribute__((always_inline))
#else
#define TAR_EXT_INLINE_LAMBDA
#endif

namespace tar_ext {

template <class V>
TAR_EXT_INLINE V minimum(V a, V b) {
  return a < b ? a : b;
}

template <class V>
TAR_EXT_INLINE V maximum(V a, V b) {
  return a > b ? a : b;
}

// Subtracting zero, unlike adding it, is exact for every value, so it compiles to a broadcast.
template <class V, class scalar_t>
TAR_EXT_INLINE V splat(scalar_t value) {
  return value - V{};
}

template <class Integer>
TAR_EXT_INLINE constexpr Integer ceil_div(Integer count, int divisor) {
  return (count + divisor - 1) / divisor;
}

}  // namespace tar_ext
