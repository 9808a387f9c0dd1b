// FP32 to and from decimal text. A double has 29 bits to spare, so plain arithmetic settles nearly every
// number at about twice the speed of the standard library, which is left with those that are too close to
// call.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace opserve {

inline constexpr int kLargestPower = 48;
inline const auto kPowersOfTen = [] {
  std::array<double, 2 * kLargestPower + 1> powers{};
  for (int power = -kLargestPower; power <= kLargestPower; ++power) {
    powers[power + kLargestPower] = std::pow(10.0, power);
  }
  return powers;
}();

// Appends the digits at `at` to `value`, eight at a time where it can. Too many of them wrap around.
inline void read_digits(const char*& at, const char* end, uint64_t& value) {
  static_assert(std::endian::native == std::endian::little);
  for (uint64_t word; end - at >= 8; at += 8) {
    std::memcpy(&word, at, 8);
    word ^= 0x3030303030303030;
    if ((word | (word + 0x7676767676767676)) & 0x8080808080808080) break;
    word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FF;
    word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFF;
    value = value * 100'000'000 + uint32_t(word * 10'000 + (word >> 32));
  }
  for (; at < end && unsigned(*at - '0') < 10; ++at) value = value * 10 + (*at - '0');
}

// Reads a number such as -12.345 as rounding it to a double and then to a float would. False for any other.
inline bool read_usual_float(const char*& start, const char* end, float& value) {
  const bool negative = *start == '-';
  const char* const first = start + negative;
  const char* at = first;
  uint64_t digits = 0;
  for (; at < end && unsigned(*at - '0') < 10; ++at) digits = digits * 10 + (*at - '0');
  ptrdiff_t length = at - first, decimals = 0;
  if (at < end && *at == '.') {
    const char* const point = ++at;
    if (length == 1 && !digits) {
      while (at < end && *at == '0') ++at;
      length = point - at;
    }
    read_digits(at, end, digits);
    length += decimals = at - point;
  }
  if (length > 18 || decimals > 30 || (at < end && (*at | ' ') == 'e')) return false;
  const double near = double(int64_t(digits)) * kPowersOfTen[kLargestPower - decimals];
  const uint64_t spare_bits = std::bit_cast<uint64_t>(near) & ((1 << 29) - 1);
  if (spare_bits - ((1 << 28) - 8) <= 16) return false;  // about halfway between two floats
  value = std::bit_cast<float>(std::bit_cast<uint32_t>(float(near)) | uint32_t(negative) << 31);
  start = at;
  return true;
}

struct Decimal {
  uint64_t digits;
  int exponent;
};

template <typename Float>
Decimal shortest_by_library(Float positive) {
  char text[32];
  const char* end = std::to_chars(text, text + sizeof text, positive, std::chars_format::scientific).ptr;
  const char* at = text + (text[1] == '.' ? 2 : 1);
  const char* const point = at;
  Decimal decimal{uint64_t(text[0] - '0'), 0};
  read_digits(at, end, decimal.digits);
  std::from_chars(at + 1 + (at[1] == '+'), end, decimal.exponent);
  decimal.exponent -= int(at - point);
  return decimal;
}

// The fewest digits that read back as this number, and of those the nearest.
inline Decimal shortest(double positive) { return shortest_by_library(positive); }

inline Decimal shortest(float positive) {
  const uint32_t bits = std::bit_cast<uint32_t>(positive);
  if (!(bits >> 23) || !(bits << 9)) {
    return shortest_by_library(positive);  // its neighbours are not evenly spaced
  }
  // Scaled so that the neighbours are 1 to 10 away. At most one multiple of ten then reads back as this
  // float.
  const int spacing = int(bits >> 23) - 150, exponent = (spacing * 78913) >> 18;  // times log10(2)
  const double scale = kPowersOfTen[kLargestPower - exponent], scaled = positive * scale;
  const double reach = std::bit_cast<double>(uint64_t(1022 + spacing) << 52) * scale;
  const int32_t tens = int32_t(scaled * 0.1 + 0.5), ones = int32_t(scaled + 0.5);
  const double margin = reach - std::abs(scaled - 10.0 * tens);
  if (std::abs(margin) < 1e-6 || std::abs(scaled - ones) > 0.5 - 1e-6) return shortest_by_library(positive);
  Decimal decimal{uint64_t(margin > 0 ? tens : ones), exponent + (margin > 0)};
  for (; decimal.digits % 10 == 0; decimal.digits /= 10) ++decimal.exponent;
  return decimal;
}

inline constexpr size_t kLongestNumber = 64;  // with room for the whole blocks that `write_float` copies

// NaN and the infinities become strings, which every client tried reads correctly.
template <typename Float>
char* write_float(char* at, Float value) {
  const auto put = [&](std::string_view word) { return std::copy(word.begin(), word.end(), at); };
  if (!std::isfinite(value)) return put(value > 0 ? "\"Infinity\"" : value < 0 ? "\"-Infinity\"" : "\"NaN\"");
  *at = '-';
  at += std::signbit(value);
  if (value == 0) return put("0.0");
  constexpr bool kSingle = sizeof(Float) == 4;
  using Digits = std::conditional_t<kSingle, uint32_t, uint64_t>;
  const auto [digits, exponent] = shortest(std::abs(value));
  char text[48] = {};
  const int length = int(std::to_chars(text, text + 20, Digits(digits)).ptr - text),
            point = length + exponent;
  const auto copy = [&](char* to, int from) { std::memcpy(to, text + from, 24); };
  if (point <= 0 && point > (kSingle ? -6 : -5)) {
    put("0.000000");
    copy(at + 2 - point, 0);
    return at + 2 - point + length;
  }
  const bool has_exponent = point <= 0 || point > (kSingle ? 13 : 16);
  const int before = has_exponent ? 1 : point;
  copy(at, 0);
  if (!has_exponent && exponent >= 0) {
    at = std::fill_n(at + length, exponent, '0');
    return put(".0");
  }
  at[before] = '.';
  copy(at + before + 1, before);
  at += length + (length > 1);
  if (!has_exponent) return at;
  at = put(point > 0 ? "e+" : "e");
  return std::to_chars(at, at + 5, point - 1).ptr;
}

}  // namespace opserve
