// Converts four-field records between array-of-structures layout in memory and one SIMD vector per
// field. One load per record and a transpose are faster than gather instructions, which load once
// per field.
#pragma once

#include "common/simd.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace tar_ext {

constexpr int kNumFields = 4;

template <class T>
struct RecordVectors {
  Vector<T> field[kNumFields];
};

#if TAR_EXT_LANES > 1
namespace quads {  // A quad is a 128-bit group of four floats. Shuffles within one are cheap.

template <int Count>
using Floats = Vector<float, Count>;
template <int Count>
using Indices = std::make_integer_sequence<int, Count>;

// Selects the lanes `Index...` from the concatenation of `a` and `b`.
template <int... Index, class V>
TAR_EXT_INLINE Floats<sizeof...(Index)> shuffle(V a, V b) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, Index...);
#else
  constexpr int count = sizeof(V) / sizeof(float);
  return Floats<sizeof...(Index)>{(Index < count ? a : b)[Index % count]...};
#endif
}

template <int First, class V, int... Lane>
TAR_EXT_INLINE auto slice_lanes(V a, V b, std::integer_sequence<int, Lane...>) {
  return shuffle<(First + Lane)...>(a, b);
}

template <int A, int B, int C, int D, int... Lane>
TAR_EXT_INLINE auto shuffle_quads(Floats<kLanes> a, Floats<kLanes> b,
                                  std::integer_sequence<int, Lane...>) {
  constexpr int kSelectors[] = {A, B, C, D};
  return shuffle<(Lane / 4 * 4 + kSelectors[Lane % 4] % 4 + kSelectors[Lane % 4] / 4 * kLanes)...>(
      a, b);
}

// In every quad, selects lanes A, B, C and D of the eight that `a` and `b` have there.
template <int A, int B, int C, int D>
TAR_EXT_INLINE Floats<kLanes> shuffle_quads(Floats<kLanes> a, Floats<kLanes> b) {
  return shuffle_quads<A, B, C, D>(a, b, Indices<kLanes>{});
}

// Loads the records `first`, `first + 4`, ..., one in each quad.
template <int Count = kLanes, class RecordAt>
TAR_EXT_INLINE Floats<Count> load_strided(const RecordAt& record_at, int first) {
  if constexpr (Count == 4) {
    return load<Floats<4>>(record_at(first));
#ifdef __AVX2__
  } else if constexpr (Count == 8) {  // GCC does not emit this insert from memory otherwise
    return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(record_at(first))),
                                _mm_loadu_ps(record_at(first + 4)), 1);
#endif
#ifdef __AVX512F__
  } else if constexpr (Count == 16) {  // avoids the shuffle that would concatenate two halves
    __m512 vector = _mm512_castps128_ps512(_mm_loadu_ps(record_at(first)));
    vector = _mm512_insertf32x4(vector, _mm_loadu_ps(record_at(first + 4)), 1);
    vector = _mm512_insertf32x4(vector, _mm_loadu_ps(record_at(first + 8)), 2);
    return _mm512_insertf32x4(vector, _mm_loadu_ps(record_at(first + 12)), 3);
#endif
  } else {
    return slice_lanes<0>(load_strided<Count / 2>(record_at, first),
                          load_strided<Count / 2>(record_at, first + Count / 2), Indices<Count>{});
  }
}

// Stores the quads as every fourth record, starting at `target`.
template <int Count = kLanes>
TAR_EXT_INLINE void store_strided(float* target, Floats<Count> vector) {
  if constexpr (Count == 4) {
    store(target, vector);
  } else {
    constexpr int half = Count / 2;
    store_strided<half>(target, slice_lanes<0>(vector, vector, Indices<half>{}));
    store_strided<half>(target + half * kNumFields,
                        slice_lanes<half>(vector, vector, Indices<half>{}));
  }
}

TAR_EXT_INLINE RecordVectors<float> transpose(const RecordVectors<float>& rows) {
  const auto& [a, b, c, d] = rows.field;
  const auto ab_low = shuffle_quads<0, 4, 1, 5>(a, b), ab_high = shuffle_quads<2, 6, 3, 7>(a, b);
  const auto cd_low = shuffle_quads<0, 4, 1, 5>(c, d), cd_high = shuffle_quads<2, 6, 3, 7>(c, d);
  return {{shuffle_quads<0, 1, 4, 5>(ab_low, cd_low), shuffle_quads<2, 3, 6, 7>(ab_low, cd_low),
           shuffle_quads<0, 1, 4, 5>(ab_high, cd_high),
           shuffle_quads<2, 3, 6, 7>(ab_high, cd_high)}};
}

}  // namespace quads
#endif

// Lane `i` of the result holds the record at `record_at(i)`.
template <class T, class RecordAt>
TAR_EXT_INLINE RecordVectors<T> gather_records(const RecordAt& record_at) {
#if TAR_EXT_LANES > 1
  if constexpr (std::is_same_v<T, float>) {
    using quads::load_strided;
    return quads::transpose({{load_strided(record_at, 0), load_strided(record_at, 1),
                              load_strided(record_at, 2), load_strided(record_at, 3)}});
  }
#endif
  const auto gather_field = [&](int field) {
    return make_vector<T>([&](int i) { return record_at(i)[field]; });
  };
  return {{gather_field(0), gather_field(1), gather_field(2), gather_field(3)}};
}

// Stores one record per lane, contiguously.
template <class T>
TAR_EXT_INLINE void store_records(T* target, const RecordVectors<T>& records) {
#if TAR_EXT_LANES > 1
  if constexpr (std::is_same_v<T, float>) {
    const RecordVectors<float> rows = quads::transpose(records);
    for (int i = 0; i < 4; ++i) quads::store_strided(target + i * kNumFields, rows.field[i]);
    return;
  }
#endif
  for (int i = 0; i < kLanesOf<T>; ++i) {
    for (int field = 0; field < kNumFields; ++field) {
      target[i * kNumFields + field] = get_lane<T>(records.field[field], i);
    }
  }
}

}  // namespace tar_ext
