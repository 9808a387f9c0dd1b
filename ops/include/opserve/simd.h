// One portable binary, with each hot loop compiled once for each instruction set.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <string_view>

namespace opserve {

enum class Simd { baseline, avx2, avx512 };
constexpr const char* kSimdNames[] = {"baseline", "avx2", "avx512"};

inline Simd widest_simd() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Simd::baseline;
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  return avx512 ? Simd::avx512 : Simd::avx2;
#else
  return Simd::baseline;  // on Arm, that includes NEON
#endif
}

// The widest set that the processor has, unless OPSERVE_SIMD names a narrower one.
inline Simd chosen_simd() {
  static const Simd chosen = [] {
    const char* limit = std::getenv("OPSERVE_SIMD");
    const auto named = std::ranges::find(kSimdNames, std::string_view(limit ? limit : ""));
    return std::min(widest_simd(), static_cast<Simd>(named - kSimdNames));
  }();
  return chosen;
}

#ifdef __x86_64__
// `flatten` inlines the body, and all that it calls, so that they take on the wrapper's instruction set.
template <class Body>
[[gnu::flatten, gnu::target("avx2,fma")]] void with_avx2(const Body& body) {
  body();
}

template <class Body>
[[gnu::flatten, gnu::target("avx512bw,avx512dq,avx512vl,fma")]] void with_avx512(const Body& body) {
  body();
}
#endif

template <class Body>
void with_simd(const Body& body) {
#ifdef __x86_64__
  if (chosen_simd() == Simd::avx512) return with_avx512(body);
  if (chosen_simd() == Simd::avx2) return with_avx2(body);
#endif
  body();
}

}  // namespace opserve
