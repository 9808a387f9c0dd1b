// What is wrong with a request. It holds no Python object, so it can be thrown without the GIL.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace opserve {

using Shape = std::vector<intptr_t>;

struct Refusal {
  const char* kind;  // a class in opserve.errors
  const char* code;
  std::string message;
};

inline std::string words_of(std::string_view text) { return std::string(text); }

template <typename Number>
  requires std::is_integral_v<Number>
std::string words_of(Number number) {
  return std::to_string(number);
}

inline std::string words_of(const Shape& shape) {
  std::string text = "[";
  for (const intptr_t size : shape) text.append(text.size() > 1 ? ", " : "").append(std::to_string(size));
  return text + "]";
}

template <typename... Parts>
[[noreturn, gnu::cold]] void bad_request(const char* code, const Parts&... parts) {
  throw Refusal{"BadRequest", code, (words_of(parts) + ...)};
}

template <typename... Parts>
[[noreturn, gnu::cold]] void too_large(const Parts&... parts) {
  throw Refusal{"TooLarge", "too_large", (words_of(parts) + ...)};
}

// The start of what a client sent, fit for a message.
inline std::string excerpt(std::string_view text, size_t length) {
  std::string shown;
  for (const char c : text.substr(0, length)) shown += c >= ' ' && c <= '~' ? c : '?';
  return shown;
}

}  // namespace opserve
