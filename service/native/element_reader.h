// Reads a nested JSON array straight into one element type, with no detour that could round an integer.
#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "float_text.h"
#include "json_document.h"

namespace opserve {

struct JsonValue {
  std::string_view text;
  size_t commas;  // outside its strings
};

// Throws std::invalid_argument with a phrase that can follow the tensor's name. A string is read as its place
// in the text, with the quotes.
template <typename T>
class ElementReader {
 public:
  Shape shape;

  // `out` has room for one element more than `value` has commas.
  ElementReader(const JsonValue& value, T* out)
      : at_(value.text.data()), end_(at_ + value.text.size()), out_(out), out_end_(out + value.commas + 1) {}

  // Gives the place after the last element.
  T* read() {
    read_value(0);
    if (peek(); at_ != end_) reject("is not valid JSON");
    return out_;
  }

 private:
  const char* at_;
  const char* const end_;
  T* out_;
  T* const out_end_;
  bool rank_known_ = false;

  char peek() {
    while (at_ < end_ && is_space(*at_)) ++at_;
    return at_ < end_ ? *at_ : '\0';
  }

  bool skip(std::string_view word) {
    const bool found = std::string_view(at_, end_).starts_with(word);
    if (found) at_ += word.size();
    return found;
  }

  [[noreturn]] void reject(const std::string& why) const {
    const std::string token = excerpt({at_, end_}, 32);
    throw std::invalid_argument("holds " + token.substr(0, token.find_first_of(",]", 1)) + ", which " + why);
  }

  [[noreturn]] static void reject_ragged() {
    throw std::invalid_argument("is ragged: its lists differ in length or depth, so pad them to one shape");
  }

  void read_value(size_t depth) {
    if (peek() == '[') return read_list(depth);
    if (depth != shape.size()) reject_ragged();
    rank_known_ = true;
    if (out_ == out_end_) reject("is not valid JSON");
    const T element = read_element();
    *out_++ = element;
  }

  void read_list(size_t depth) {
    if (depth == shape.size()) {
      if (rank_known_) reject_ragged();
      shape.push_back(-1);
    }
    ++at_;
    ptrdiff_t length = 0;
    if (peek() != ']') {
      for (;; ++at_) {
        read_value(depth + 1);
        ++length;
        if (peek() != ',') break;
      }
      if (peek() != ']') reject("is not valid JSON here: a comma or a closing bracket is missing");
    }
    ++at_;
    rank_known_ = true;
    if (shape[depth] >= 0 && shape[depth] != length) reject_ragged();
    shape[depth] = length;
  }

  T read_element() {
    if constexpr (std::is_same_v<T, std::string_view>) {
      return read_string();
    } else if constexpr (std::is_same_v<T, bool>) {
      return read_bool();
    } else if constexpr (std::is_integral_v<T>) {
      return read_integer();
    } else {
      return starts_number() ? read_float() : read_special();
    }
  }

  bool starts_number() const {
    const char* digit = at_ + (at_ < end_ && *at_ == '-');
    return digit < end_ && is_digit(*digit);
  }

  // Leaves `at_` on the number, for the message of whoever rejects it.
  double parse_double(const char*& stop) const {
    const double value = nearest_double(at_, end_, stop);
    if (std::isinf(value)) reject("is out of range");
    return value;
  }

  std::string_view read_string() {
    const char* stop = peek() == '"' ? string_end(at_, end_) : nullptr;
    if (!stop) reject("is not a string");
    return {std::exchange(at_, stop), stop};
  }

  bool read_bool() {
    if (skip("true")) return true;
    if (skip("false")) return false;
    const char* stop = nullptr;
    const double value = starts_number() ? parse_double(stop) : -1;
    if (value != 0 && value != 1) reject("is neither true nor false");
    at_ = stop;
    return value == 1;
  }

  T read_float() {
    if constexpr (std::is_same_v<T, float>) {
      if (float value; read_usual_float(at_, end_, value)) return value;
    }
    const char* stop = nullptr;
    const T value = static_cast<T>(parse_double(stop));
    if (std::isinf(value)) reject("is out of range");
    at_ = stop;
    return value;
  }

  T read_special() {
    using limits = std::numeric_limits<T>;
    if (skip("null") || skip("NaN") || skip("\"NaN\"")) return limits::quiet_NaN();
    if (skip("Infinity") || skip("\"Infinity\"")) return limits::infinity();
    if (skip("-Infinity") || skip("\"-Infinity\"")) return -limits::infinity();
    reject("is not a number");
  }

  T read_integer() {
    if (!starts_number()) reject("is not a whole number");
    T value = 0;
    auto [stop, error] = std::from_chars(at_, end_, value);
    if (stop < end_ && *stop == '.') stop = std::find_if(stop + 1, end_, [](char c) { return c != '0'; });
    const bool goes_on = stop < end_ && ((*stop >= '1' && *stop <= '9') || *stop == 'e' || *stop == 'E');
    if (error != std::errc{} || goes_on) {
      const double written = parse_double(stop);
      if (written != std::trunc(written)) reject("is not a whole number");
      using limits = std::numeric_limits<T>;
      if (written <= -0x1p63 || written < static_cast<double>(limits::min()) ||
          written >= std::ldexp(1.0, limits::digits)) {
        reject("is out of range");
      }
      if (std::abs(written) >= 0x1p53) reject("is too large to be exact as a decimal: write all its digits");
      value = static_cast<T>(written);
    }
    at_ = stop;
    return value;
  }
};

}  // namespace opserve
