// The integer part of Int8MatMul, once for each instruction set. All give the same sums.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "opserve/simd.h"

namespace opserve::int8 {

// A panel of weights is [width / kGroup, kColumns, kGroup]: the order in which VNNI multiplies them.
constexpr int64_t kColumns = 32, kGroup = 4, kStride = kColumns * kGroup;
constexpr int kRows = 8;
constexpr int kZeroPoint = 128;

// Up to kRows rows, with values from -127 to 127, and one panel.
struct Tile {
  const int8_t* rows;
  const int32_t* row_sums;
  const uint8_t* panel;
  int64_t width;
};

using Sums = int32_t[kRows][kColumns];
using Product = void (*)(const Tile&, int count, Sums&);

inline void multiply_anywhere(const Tile& tile, int count, Sums& sums) {
  for (int row = 0; row < count; ++row) {
    std::fill_n(sums[row], kColumns, -kZeroPoint * tile.row_sums[row]);
    for (int64_t first = 0; first < tile.width; first += kGroup) {
      const int8_t* x = tile.rows + row * tile.width + first;
      const uint8_t* w = tile.panel + first * kColumns;
#pragma omp simd
      for (int64_t column = 0; column < kColumns; ++column) {
        const int64_t at = column * kGroup;
        sums[row][column] += x[0] * w[at] + x[1] * w[at + 1] + x[2] * w[at + 2] + x[3] * w[at + 3];
      }
    }
  }
}

#ifdef __x86_64__
inline int32_t group_at(const int8_t* values) {
  int32_t group;
  std::memcpy(&group, values, sizeof group);
  return group;
}

// AVX2 adds two products in 16 bits, and saturates. So the weight's sign moves to the other factor, which
// bounds the pair by 2 * 128 * 127.
template <int Rows = kRows>
[[gnu::target("avx2")]] void multiply_avx2(const Tile& tile, int count, Sums& sums) {
  if constexpr (Rows > 1) {
    if (count < Rows) return multiply_avx2<Rows - 1>(tile, count, sums);
  }
  const __m256i ones = _mm256_set1_epi16(1), zero_point = _mm256_set1_epi8(-kZeroPoint);
  for (int64_t column = 0; column < kColumns; column += 8) {
    __m256i totals[Rows] = {};
    for (int64_t first = 0; first < tile.width; first += kGroup) {
      const auto* stored = reinterpret_cast<const __m256i*>(tile.panel + first * kColumns + column * kGroup);
      const __m256i weights = _mm256_xor_si256(_mm256_loadu_si256(stored), zero_point);
      const __m256i sizes = _mm256_abs_epi8(weights);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const __m256i x = _mm256_set1_epi32(group_at(tile.rows + row * tile.width + first));
        const __m256i pairs = _mm256_maddubs_epi16(sizes, _mm256_sign_epi8(x, weights));
        totals[row] = _mm256_add_epi32(totals[row], _mm256_madd_epi16(pairs, ones));
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(sums[row] + column), totals[row]);
    }
  }
}

template <int Rows = kRows>
[[gnu::target("avx512f,avx512vnni")]] void multiply_vnni(const Tile& tile, int count, Sums& sums) {
  if constexpr (Rows > 1) {
    if (count < Rows) return multiply_vnni<Rows - 1>(tile, count, sums);
  }
  constexpr uintptr_t kAhead = 2048;  // bytes: a large model's weights come from memory on every run
  __m512i left[Rows], right[Rows];
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) left[row] = right[row] = _mm512_set1_epi32(-kZeroPoint * tile.row_sums[row]);
#pragma GCC unroll 1
  for (int64_t first = 0; first < tile.width; first += kGroup) {
    const uint8_t* w = tile.panel + first * kColumns;
    const __m512i left_weights = _mm512_loadu_si512(w), right_weights = _mm512_loadu_si512(w + kStride / 2);
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(w) + kAhead));
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(w) + kAhead + kStride / 2));
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      const __m512i x = _mm512_set1_epi32(group_at(tile.rows + row * tile.width + first));
      left[row] = _mm512_dpbusd_epi32(left[row], left_weights, x);
      right[row] = _mm512_dpbusd_epi32(right[row], right_weights, x);
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    _mm512_storeu_si512(sums[row], left[row]);
    _mm512_storeu_si512(sums[row] + kColumns / 2, right[row]);
  }
}
#endif

inline Product chosen_product() {
#ifdef __x86_64__
  if (chosen_simd() == Simd::avx512 && __builtin_cpu_supports("avx512vnni")) return multiply_vnni<>;
  if (chosen_simd() != Simd::baseline) return multiply_avx2<>;
#endif
  return multiply_anywhere;
}

}  // namespace opserve::int8
