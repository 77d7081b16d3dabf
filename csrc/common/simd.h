// SIMD vectors of the target instruction set's width, built on the compiler's vector extensions.
// Without those extensions a vector has one lane.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "common/host_device.h"

#ifndef TAR_EXT_LANES
#if !defined(__GNUC__)
#define TAR_EXT_LANES 1
#elif defined(__AVX512F__)
#define TAR_EXT_LANES 16
#elif defined(__AVX2__)
#define TAR_EXT_LANES 8
#else
#define TAR_EXT_LANES 4
#endif
#endif

namespace tar_ext {

// The number of float32 lanes in a vector.
constexpr int kLanes = TAR_EXT_LANES;

template <class T>
constexpr int kLanesOf = kLanes == 1 ? 1 : kLanes * int{sizeof(float)} / int{sizeof(T)};

template <class T, int Count>
struct VectorOf {
#if TAR_EXT_LANES > 1
  typedef T type __attribute__((vector_size(Count * sizeof(T))));
#endif
};

template <class T>
struct VectorOf<T, 1> {
  using type = T;
};

template <class T, int Count = kLanesOf<T>>
using Vector = typename VectorOf<T, Count>::type;

// Calls `visit(zero_vector, index)` to cover [begin, end) with as few vectors as possible:
// full-width ones, then narrower ones down to 16 bytes, then scalars.
template <class T, int Count = kLanesOf<T>, class Visit>
TAR_EXT_INLINE void for_each_vector(int64_t end, const Visit& visit, int64_t begin = 0) {
  for (; begin + Count <= end; begin += Count) visit(Vector<T, Count>{}, begin);
  if constexpr (Count > 1) {
    constexpr int kNarrowerCount = Count * sizeof(T) > 16 ? Count / 2 : 1;
    if (begin < end) for_each_vector<T, kNarrowerCount>(end, visit, begin);
  }
}

template <class V>
TAR_EXT_INLINE V load(const void* source) {
  V value;
  std::memcpy(&value, source, sizeof(V));
  return value;
}

template <class V>
TAR_EXT_INLINE void store(void* target, const V& value) {
  std::memcpy(target, &value, sizeof(V));
}

constexpr int kCacheLineBytes = 64;

template <bool ForWriting = false, class T>
TAR_EXT_INLINE void prefetch([[maybe_unused]] const T* data, [[maybe_unused]] int64_t count = 1) {
#ifdef __GNUC__
  for (int64_t byte = 0; byte < count * int64_t{sizeof(T)}; byte += kCacheLineBytes) {
    __builtin_prefetch(reinterpret_cast<const char*>(data) + byte, ForWriting);
  }
#endif
}

template <class T>
TAR_EXT_INLINE T get_lane(const Vector<T>& vector, int index) {
  return load<T>(reinterpret_cast<const char*>(&vector) + index * sizeof(T));
}

template <class T, class Generator, int... Lane>
TAR_EXT_INLINE Vector<T> make_vector(const Generator& generate,
                                     std::integer_sequence<int, Lane...>) {
  return Vector<T>{generate(Lane)...};
}

// Returns the vector whose lane i is `generate(i)`.
template <class T, class Generator>
TAR_EXT_INLINE Vector<T> make_vector(const Generator& generate) {
  return make_vector<T>(generate, std::make_integer_sequence<int, kLanesOf<T>>{});
}

template <class T>
TAR_EXT_INLINE bool any_positive(Vector<T> vector) {
#if TAR_EXT_LANES == 1
  return vector > 0;
#else
  const auto positive = vector > 0;
  uint64_t words[sizeof(vector) / sizeof(uint64_t)];
  uint64_t any = 0;
  store(words, positive);
  for (uint64_t word : words) any |= word;
  return any != 0;
#endif
}

template <class T, class V>
TAR_EXT_INLINE T sum_lanes(V vector) {
  constexpr int count = sizeof(V) / sizeof(T);
  if constexpr (count == 1) {
    return vector;
  } else {
    Vector<T, count / 2> halves[2];
    store(halves, vector);
    return sum_lanes<T>(halves[0] + halves[1]);
  }
}

// Computes e^x for x <= 0, for a scalar or a vector of any width. NaN propagates.
template <class T, class V>
TAR_EXT_INLINE V vector_exp(V x) {
  constexpr int count = sizeof(V) / sizeof(T);
  if constexpr (count == 1) {
    return std::exp(x);
#if TAR_EXT_LANES > 1
  } else if constexpr (std::is_same_v<T, float>) {
    // x = n log 2 + r with |r| < 0.35, where eight terms of the series reach float precision.
    // Adding kRound leaves the integer n in the low bits. log 2 is split so that n times its
    // first part is exact.
    constexpr float kRound = 3 << 22;
    constexpr float kUnderflow = -87;
    const V rounded = x * 1.44269504f + kRound;
    const V n = rounded - kRound;
    const V r = x - n * (355.f / 512) + n * 2.12194440e-4f;
    const V z = r * r;
    const V low = (1.f + r) + z * (1.f / 2 + r * (1.f / 6));
    const V high = (1.f / 24 + r * (1.f / 120)) + z * (1.f / 720 + r * (1.f / 5040));
    const auto power = (load<Vector<uint32_t, count>>(&rounded) + 127) << 23;
    return x < kUnderflow ? V{} : (low + z * z * high) * load<V>(&power);
#endif
  } else {
    for (int i = 0; i < count; ++i) x[i] = std::exp(x[i]);
    return x;
  }
}

// Computes the logarithm of positive, normal numbers.
template <class T>
TAR_EXT_INLINE Vector<T> vector_log(Vector<T> x) {
#if TAR_EXT_LANES > 1
  if constexpr (std::is_same_v<T, float>) {
    // x = 2^e m with m in [1/sqrt 2, sqrt 2); then log m = 2 atanh s for s = (m - 1) / (m + 1),
    // and |s| < 0.172 lets five terms of the series reach float precision.
    constexpr int32_t kSqrtHalfBits = 0x3f3504f3;
    constexpr int32_t kMantissaBits = 23;
    const auto bits = load<Vector<int32_t>>(&x) - kSqrtHalfBits;
    const Vector<int32_t> mantissa = (bits & ((1 << kMantissaBits) - 1)) + kSqrtHalfBits;
    const auto e = __builtin_convertvector(bits >> kMantissaBits, Vector<float>);
    const auto m = load<Vector<float>>(&mantissa);
    const auto s = (m - 1.f) / (m + 1.f);
    const auto z = s * s;
    const auto series = (2.f + z * (2.f / 3)) + z * z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9)));
    return s * series + e * 0.69314718f;
  }
#endif
  return make_vector<T>([&](int index) { return std::log(get_lane<T>(x, index)); });
}

}  // namespace tar_ext
