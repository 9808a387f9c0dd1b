// Finds and checks JSON's strings and numbers. Nothing here needs the GIL.
#pragma once

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>

namespace opserve {

inline bool is_space(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }
inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

// Just past the string that opens at `at`, or null if the text ends first.
inline const char* string_end(const char* at, const char* end) {
  for (const char* quote = at;
       (quote = static_cast<const char*>(std::memchr(quote + 1, '"', end - quote - 1)));) {
    const char* slashes = quote;
    while (slashes[-1] == '\\' && slashes - 1 > at) --slashes;
    if ((quote - slashes) % 2 == 0) return quote + 1;
  }
  return nullptr;
}

// Whether these characters are the same inside a JSON string and outside it.
inline bool needs_no_escape(std::string_view text) {
  unsigned char special = 0;
  for (const unsigned char c : text) special |= (c < ' ') | (c == '\\') | (c == '"');
  return !special;
}

// Takes four hexadecimal digits off the front of `text`. -1 if they are not there.
inline int take_code_unit(std::string_view& text) {
  uint16_t unit = 0;
  if (text.size() < 4 || std::from_chars(text.data(), text.data() + 4, unit, 16).ptr != text.data() + 4) {
    return -1;
  }
  text.remove_prefix(4);
  return unit;
}

// Takes an escape off the front of `text`. False if it is unknown, or half of a surrogate pair.
inline bool take_escape(std::string_view& text) {
  if (text.size() < 2) return false;
  const char letter = text[1];
  text.remove_prefix(2);
  if (letter != 'u') return std::string_view("\"\\/bfnrt").find(letter) != text.npos;
  const int unit = take_code_unit(text);
  if (unit < 0xD800 || unit > 0xDFFF) return unit >= 0;
  if (unit > 0xDBFF || !text.starts_with("\\u")) return false;
  text.remove_prefix(2);
  const int low = take_code_unit(text);
  return low >= 0xDC00 && low <= 0xDFFF;
}

// Takes a character of two to four bytes off the front of `text`. False if it is not UTF-8.
inline bool take_wide_character(std::string_view& text) {
  constexpr uint32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};  // by length: a longer form is invalid
  const unsigned char lead = text[0];
  const size_t length = std::countl_one(lead);
  if (length < 2 || length > 4 || length > text.size()) return false;
  uint32_t code = lead & (0x7F >> length);
  for (const unsigned char c : text.substr(1, length - 1)) {
    if ((c & 0xC0) != 0x80) return false;
    code = code << 6 | (c & 0x3F);
  }
  text.remove_prefix(length);
  return code >= kSmallest[length] && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
}

// Whether this may stand between a string's quotes.
inline bool is_valid_string(std::string_view text) {
  while (!text.empty()) {
    const unsigned char c = text[0];
    if (c == '\\') {
      if (!take_escape(text)) return false;
    } else if (c >= 0x80) {
      if (!take_wide_character(text)) return false;
    } else {
      if (c < ' ') return false;
      text.remove_prefix(1);
    }
  }
  return true;
}

// The nearest double: infinite for a number that is too large. `stop` is set to just past the number.
inline double nearest_double(const char* at, const char* end, const char*& stop) {
  double value = 0;
  const auto result = std::from_chars(at, end, value);
  stop = result.ptr;
  if (result.ec == std::errc{}) return value;
  // It is too large or too small, and from_chars does not say which.
  return std::strtod(std::string(at, stop).c_str(), nullptr);
}

// Just past the number at `start`, or null if JSON does not allow it or a double cannot hold it.
inline const char* number_end(const char* start, const char* end) {
  const char* const digits = start + (*start == '-');
  const char* stop = std::find_if_not(digits, end, is_digit);
  if (stop == digits || (*digits == '0' && stop - digits > 1)) return nullptr;
  const char next = stop < end ? *stop : '\0';
  if (next == '.' && (stop + 1 == end || !is_digit(stop[1]))) return nullptr;
  const bool is_short_integer = next != '.' && next != 'e' && next != 'E' && stop - digits <= 20;
  return is_short_integer || std::isfinite(nearest_double(start, end, stop)) ? stop : nullptr;
}

}  // namespace opserve
