// Lifts the arrays out of a JSON text, so that a general parser sees only the small rest.
#pragma once

#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace opserve {

inline constexpr int kMaxDepth = 64;

// Replaces each outermost array that holds no object by {"\u0000": its index in `spans`}, and quotes
// the bare words NaN and Infinity. What is left may be malformed: the general parser finds that out.
class ArrayCutter {
 public:
  std::string outline;
  std::vector<std::pair<size_t, size_t>> spans;

  // `text` is followed by a zero byte. Arrays that open before `keep_until` stay in the outline.
  ArrayCutter(std::string_view text, size_t keep_until) : text_(text), keep_until_(keep_until) {}

  void cut(size_t outline_limit) {
    outline.reserve(256);
    int depth = 0;
    std::string_view last_string;
    for (size_t at = 0; at < text_.size();) {
      const char c = text_[at];
      size_t next = at + 1;
      if (c == '"') {
        next = string_end(at);
        if (next - at > outline_limit) throw std::length_error("outline");
        last_string = text_.substr(at, next - at);
        outline += last_string;
      } else if (c == '[' && lift_array(at, next, names_a_small_list(last_string))) {
        outline.append("{\"\\u0000\":").append(std::to_string(spans.size() - 1)) += '}';
      } else if (const auto word = bare_word(at); !word.empty()) {
        next = at + word.size();
        outline.append("\"").append(word) += '"';
      } else if (c != ' ' || !outline.ends_with(' ')) {
        depth += (c == '[' || c == '{') - (c == ']' || c == '}');
        check_depth(depth);
        outline += c;
      }
      if (outline.size() > outline_limit) throw std::length_error("outline");
      at = next;
    }
  }

 private:
  std::string_view text_;
  size_t keep_until_;

  static bool names_a_small_list(std::string_view key) { return key == "\"shape\"" || key == "\"outputs\""; }

  static void check_depth(int depth) {
    if (depth > kMaxDepth) throw std::invalid_argument("it is nested more than 64 levels deep");
  }

  std::string_view bare_word(size_t at) const {
    if (const char c = text_[at]; c != 'N' && c != 'I' && c != '-') return {};
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (text_.substr(at).starts_with(word)) return word;
    }
    return {};
  }

  size_t string_end(size_t at) const {
    for (++at; at < text_.size(); ++at) {
      at += std::strcspn(text_.data() + at, "\"\\");
      if (at < text_.size() && text_[at] == '"') return at + 1;
      if (at < text_.size() && text_[at] == '\\') ++at;
    }
    return text_.size();
  }

  // A tensor may have a small list's name, so such a list stays only if it is flat.
  bool lift_array(size_t start, size_t& end, bool stays) {
    if (start < keep_until_ || text_.substr(start).starts_with("[]")) return false;
    int depth = 0;
    size_t at = start;
    while (at < text_.size() && text_[at] != '{') {
      const char c = text_[at];
      at = c == '"' ? string_end(at) : at + 1;
      depth += (c == '[') - (c == ']');
      check_depth(depth);
      stays = stays && depth < 2;
      if (depth == 0) {
        if (stays) return false;
        spans.emplace_back(start, end = at);
        return true;
      }
      at += std::strcspn(text_.data() + at, "[]{\"");
    }
    if (at >= text_.size()) throw std::invalid_argument("it ends inside a list");
    keep_until_ = at;  // no stretch of text is searched twice
    return false;
  }
};

}  // namespace opserve
