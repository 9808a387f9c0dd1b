// A JSON body as a tree in which a list of numbers or strings is one leaf, so that no node is made for an
// element. A leaf is checked only when it is read, since only then is its type known.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstring>
#include <memory_resource>

#include "python.h"

namespace opserve {

inline constexpr int kMaxDepth = 64;
inline constexpr size_t kMaxOutlineBytes = 8 << 20;  // outside the leaves: nodes take many times their text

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

// The text of a JSON string, given with its quotes. Null if its escapes or its UTF-8 are broken.
inline py::object decode_string(std::string_view quoted) {
  const std::string_view inner = quoted.substr(1, quoted.size() - 2);
  try {
    if (needs_no_escape(inner)) return owned(PyUnicode_DecodeUTF8(inner.data(), inner.size(), nullptr));
    return call_orjson("loads", bytes_of(quoted));
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_ValueError)) throw;
    return {};
  }
}

struct Json {
  enum Kind { kNull, kTrue, kFalse, kNumber, kString, kList, kObject } kind = kNull;
  bool is_leaf = false;   // a list whose items have no nodes yet
  std::string_view key;   // in its object, with the quotes
  std::string_view text;  // as it was sent
  size_t commas = 0;      // in a leaf, outside its strings
  Json* first = nullptr;
  Json* next = nullptr;

  std::optional<uint64_t> whole_number() const {
    uint64_t value = 0;
    const char* end = text.data() + text.size();
    const auto result = std::from_chars(text.data(), end, value);
    return kind == kNumber && result.ec == std::errc{} && result.ptr == end ? std::optional(value)
                                                                            : std::nullopt;
  }

  // Not null, false, zero or empty.
  bool is_something() const {
    if (kind == kList || kind == kObject) return is_leaf || first;
    if (kind == kNumber) return text.find_first_not_of("-0.") != text.npos;
    return kind == kTrue || (kind == kString && text.size() > 2);
  }
};

class Document {
 public:
  Json* root = nullptr;  // null for an empty body

  explicit Document(std::string_view text) {
    if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
    without_gil_if_long(text.size(), [&] {
      at_ = text.data(), end_ = at_ + text.size();
      if (peek(); at_ == end_) return;
      root = parse_value(0);
      if (peek(); at_ != end_) reject("there is more after its end");
    });
  }

  Json& object(std::string_view example) const {
    if (!root || root->kind != Json::kObject) {
      bad_request("invalid_json", "The body must be a JSON object such as ", example, ".");
    }
    return *root;
  }

  // The first item of a list; `next` leads to the others.
  Json* items(Json& list) {
    if (std::exchange(list.is_leaf, false)) {
      at_ = list.text.data(), end_ = at_ + list.text.size();
      without_gil_if_long(list.text.size(), [&] { parse_members(list, ']', 0); });
    }
    return list.first;
  }

  // What a key or a string says, given with its quotes.
  std::string_view unquoted(std::string_view quoted) {
    const std::string_view inner = quoted.substr(1, quoted.size() - 2);
    if (std::ranges::none_of(inner, [](signed char c) { return c < ' ' || c == '\\'; })) return inner;
    const py::object decoded = decode_string(quoted);
    if (!decoded) reject_near("a string has a bad escape or another encoding", quoted);
    const std::string_view text = text_of(decoded);
    return {static_cast<char*>(std::memcpy(pool_.allocate(text.size() + 1, 1), text.data(), text.size())),
            text.size()};
  }

  // The last member of that name, as in other readers. Null if it is absent.
  Json* member(const Json& object, std::string_view key) {
    Json* found = nullptr;
    for (Json* each = object.first; each; each = each->next) {
      const bool may_match =
          each->key.size() >= key.size() + 2 && (each->key[1] == key[0] || each->key[1] == '\\');
      if (may_match && unquoted(each->key) == key) found = each;
    }
    return found;
  }

  // As `member`, but a JSON null counts as absent.
  Json* given(const Json* object, std::string_view key) {
    Json* found = object ? member(*object, key) : nullptr;
    return found && found->kind != Json::kNull ? found : nullptr;
  }

 private:
  const char* at_ = nullptr;
  const char* end_ = nullptr;
  size_t outline_bytes_ = 0;
  std::byte room_[2048];
  std::pmr::monotonic_buffer_resource pool_{room_, sizeof room_};

  [[noreturn]] static void reject_near(const char* why, std::string_view rest) {
    const std::string where = rest.empty() ? "" : " near '" + excerpt(rest, 20) + "'";
    bad_request("invalid_json", "The body is not valid JSON in UTF-8: ", why, where, ".");
  }

  [[noreturn]] void reject(const char* why) const {
    reject_near(at_ < end_ ? why : "it ends too soon", {at_, end_});
  }

  char peek() {
    while (at_ < end_ && is_space(*at_)) ++at_;
    return at_ < end_ ? *at_ : '\0';
  }

  bool skip(std::string_view word) {
    const bool found = std::string_view(at_, end_).starts_with(word);
    if (found) at_ += word.size();
    return found;
  }

  static void check_depth(int depth) {
    if (depth > kMaxDepth)
      bad_request("invalid_json", "The body is not usable JSON: it is nested more than 64 levels deep.");
  }

  void count_outline(size_t bytes) {
    if ((outline_bytes_ += bytes) > kMaxOutlineBytes) {
      too_large("The JSON has more than ", kMaxOutlineBytes >> 20,
                " MiB outside its tensors' lists; send each tensor as one list, or split the request.");
    }
  }

  std::string_view parse_string() {
    const char* start = at_;
    if (!(at_ = string_end(at_, end_))) reject_near("it ends inside a string", {start, end_});
    return {start, at_};
  }

  Json* parse_value(int depth) {
    Json& value = *new (pool_.allocate(sizeof(Json), alignof(Json))) Json;
    const char opening = peek();
    const char* start = at_;
    if (opening == '{') {
      value.kind = Json::kObject;
      parse_members(value, '}', depth + 1);
    } else if (opening == '[') {
      value.kind = Json::kList;
      ++at_;
      value.is_leaf = peek() != '{' && peek() != ']';
      at_ = start;
      value.is_leaf ? skip_leaf(value) : parse_members(value, ']', depth + 1);
    } else {
      value.kind = parse_scalar(opening);
      count_outline(at_ - start);
    }
    count_outline(3);
    value.text = {start, at_};
    return &value;
  }

  Json::Kind parse_scalar(char opening) {
    if (opening == '"') return parse_string(), Json::kString;
    if (is_digit(opening) || (opening == '-' && at_ + 1 < end_ && is_digit(at_[1]))) {
      double ignored;
      const char* stop = std::find_if_not(at_ + 1, end_, is_digit);
      const bool goes_on = stop < end_ && (*stop == '.' || (*stop | ' ') == 'e');
      at_ = goes_on ? std::from_chars(at_, end_, ignored).ptr : stop;
      return Json::kNumber;
    }
    if (skip("null")) return Json::kNull;
    if (skip("true")) return Json::kTrue;
    if (skip("false")) return Json::kFalse;
    if (skip("NaN") || skip("Infinity") || skip("-Infinity")) return Json::kNumber;
    reject("a value is missing");
  }

  void parse_members(Json& parent, char closing, int depth) {
    check_depth(depth);
    ++at_;
    for (Json** link = &parent.first; parent.first || peek() != closing; ++at_) {
      std::string_view key;
      if (closing == '}') {
        if (peek() != '"') reject("a name in double quotes is missing");
        count_outline((key = parse_string()).size());
        if (peek() != ':') reject("a colon is missing");
        ++at_;
      }
      (*link = parse_value(depth))->key = key;
      link = &(*link)->next;
      if (peek() != ',') break;
    }
    if (peek() != closing) reject("a comma or a closing bracket is missing");
    ++at_;
  }

  // Most of a large body passes through here, so it goes by blocks that the compiler turns into vector code.
  void skip_leaf(Json& leaf) {
    constexpr ptrdiff_t kBlock = 32;
    for (int depth = 0; at_ < end_;) {
      const char* stop = end_ - at_ > kBlock ? at_ + kBlock : end_;
      while (at_ < stop) {
        const char c = *at_;
        if (c == '"') {
          parse_string();
          continue;
        }
        ++at_;
        leaf.commas += c == ',';
        if (c == '[') check_depth(++depth);
        if (c == ']' && --depth == 0) return;
      }
      for (; end_ - at_ >= kBlock; at_ += kBlock) {
        unsigned char commas = 0, marks = 0;
        for (ptrdiff_t i = 0; i < kBlock; ++i) {
          commas += at_[i] == ',';
          marks |= (at_[i] == '[') | (at_[i] == ']') | (at_[i] == '"');
        }
        if (marks) break;
        leaf.commas += commas;
      }
    }
    bad_request("invalid_json", "The body is not usable JSON: it ends inside a list.");
  }
};

}  // namespace opserve
