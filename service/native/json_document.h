// A JSON body as a tree in which a list of numbers or strings is one leaf, so that no node is made for an
// element. A leaf is checked only when it is read, since only then is its type known. All the rest is checked
// at once.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstring>
#include <memory_resource>
#include <utility>

#include "json_scalars.h"
#include "python.h"

namespace opserve {

inline constexpr int kMaxDepth = 64;
inline constexpr size_t kLeafBytes = 12;  // what a leaf of any length counts as, against the next limit
inline constexpr size_t kMaxOutlineBytes = 8 << 20;  // outside the leaves: nodes take many times their text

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
  bool is_read = false;   // a list that a ListReader has taken
  std::string_view key;   // in its object, with the quotes
  std::string_view text;  // as it was sent
  size_t commas = 0;      // in a list, outside its strings and objects
  Json* first = nullptr;
  Json* next = nullptr;

  template <typename Integer = uint64_t>
  std::optional<Integer> whole_number() const {
    Integer value = 0;
    const char* end = text.data() + text.size();
    const auto result = std::from_chars(text.data(), end, value);
    if (kind != kNumber || result.ec != std::errc{} || result.ptr != end) return {};
    return value;
  }

  // Not null, false, zero or empty.
  bool is_something() const {
    if (kind == kList || kind == kObject) return is_leaf || first;
    if (kind == kNumber) {
      const char* stop = nullptr;
      return nearest_double(text.data(), text.data() + text.size(), stop) != 0;
    }
    return kind == kTrue || (kind == kString && text.size() > 2);
  }
};

class Document;

// Reads the list of objects that a body has under `key` in the parser's place, so that it gets no nodes.
struct ListReader {
  const std::string_view key;

  explicit ListReader(std::string_view key) : key(key) {}
  virtual void read(Document& document) = 0;  // from its opening bracket to just past its closing one
};

class Document {
  friend class Records;

 public:
  Json* root = nullptr;  // null for an empty body

  explicit Document(std::string_view text, ListReader* reader = nullptr) : reader_(reader) {
    if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
    without_gil_if_long(text.size(), [&] {
      start_on(text);
      if (peek(); at_ == end_) return;
      parse_value(*(root = new_node()), 0);
      if (peek(); at_ != end_) reject("there is more after its end");
    });
  }

  Json& object(std::string_view example) const {
    if (!root) bad_request("invalid_json", "The body is empty; send a JSON object such as ", example, ".");
    if (root->kind != Json::kObject) {
      bad_request("invalid_json", "The body must be a JSON object such as ", example, ".");
    }
    return *root;
  }

  // The first item of a list; `next` leads to the others.
  Json* items(Json& list) {
    if (std::exchange(list.is_leaf, false)) {
      start_on(list.text);
      without_gil_if_long(list.text.size(), [&] { parse_members(list, ']', 0); });
    }
    return list.first;
  }

  // What a key or a string says, given with its quotes.
  std::string_view unquoted(std::string_view quoted) {
    const std::string_view inner = quoted.substr(1, quoted.size() - 2);
    if (std::ranges::count(inner, '\\') == 0) return inner;
    const py::object decoded = call_orjson("loads", bytes_of(quoted));
    const std::string_view text = text_of(decoded);
    char* kept = static_cast<char*>(pool_.allocate(text.size() + 1, 1));
    return {kept, std::ranges::copy(text, kept).out};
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
  ListReader* const reader_;
  bool keeps_nodes_ = true;
  const char* at_ = nullptr;
  const char* end_ = nullptr;
  const char* next_object_ =
      nullptr;  // a list that opens before this holds an object, or lies in one that does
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

  void start_on(std::string_view text) {
    at_ = next_object_ = text.data();
    end_ = at_ + text.size();
    outline_bytes_ = 0;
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
    if (depth > kMaxDepth) too_large("The JSON is nested more than ", kMaxDepth, " levels deep; flatten it.");
  }

  void count_outline(size_t bytes) {
    if (keeps_nodes_ && (outline_bytes_ += bytes) > kMaxOutlineBytes) {
      too_large("The JSON has more than ", kMaxOutlineBytes >> 20,
                " MiB outside its tensors' lists; send each tensor as one list, or split the request.");
    }
  }

  std::string_view skip_string() {
    const char* start = at_;
    if (!(at_ = string_end(at_, end_))) reject_near("it ends inside a string", {start, end_});
    return {start, at_};
  }

  // With its quotes. The bare words that Python writes for NaN and the infinities count as strings. Empty if
  // something else comes next.
  std::string_view parse_string() {
    if (peek() == '"') {
      const std::string_view quoted = skip_string();
      if (is_valid_string(quoted.substr(1, quoted.size() - 2))) return quoted;
      reject_near("a string has a bad escape or another encoding", quoted);
    }
    if (skip("NaN")) return "\"NaN\"";
    if (skip("Infinity")) return "\"Infinity\"";
    if (skip("-Infinity")) return "\"-Infinity\"";
    return {};
  }

  Json* new_node() { return new (pool_.allocate(sizeof(Json), alignof(Json))) Json; }

  void parse_value(Json& value, int depth) {
    const char opening = peek();
    if (opening != '{' && opening != '[') {
      parse_scalar(value);
      return count_outline(value.text.size());
    }
    const char* start = at_;
    value.kind = opening == '{' ? Json::kObject : Json::kList;
    value.is_read = depth == 1 && opening == '[' && is_for_reader(value.key);
    value.is_leaf = opening == '[' && !value.is_read && skip_if_leaf(value, depth);
    if (value.is_read) {
      keeps_nodes_ = false;
      reader_->read(*this);
      keeps_nodes_ = true;
    } else if (value.is_leaf) {
      count_outline(kLeafBytes);
    } else {
      at_ = start;
      parse_members(value, opening == '{' ? '}' : ']', depth + 1);
    }
    value.text = {start, at_};
  }

  bool is_for_reader(std::string_view key) {
    if (!reader_ || key.empty()) return false;
    const char* first = std::find_if_not(at_ + 1, end_, is_space);
    if (first == end_ || *first != '{') return false;
    py::gil_scoped_acquire held;
    return unquoted(key) == reader_->key;
  }

  // The text of a record's value. Like a leaf, one that `is_read_later` is checked only then.
  std::string_view pass_value(bool is_read_later) {
    const char first = peek();
    const char* start = at_;
    if (is_read_later && first == '"') return skip_string();
    if (is_read_later && is_digit(first)) {
      at_ = std::find_if(at_, end_, [](char c) { return c == ',' || c == '}' || c <= ' '; });
    } else {
      Json value;
      parse_value(value, 3);
    }
    return {start, at_};
  }

  void close(char bracket) {
    if (peek() != bracket) reject("a comma or a closing bracket is missing");
    ++at_;
  }

  void parse_scalar(Json& value) {
    const char* start = at_;
    if (const char* stop = at_ < end_ ? number_end(at_, end_) : nullptr) {
      at_ = stop;
      value.kind = Json::kNumber;
      value.text = {start, stop};
      if (value.text == "-0") value.text = "0";  // it is an integer, and those have one zero
    } else if (value.text = parse_string(); !value.text.empty()) {
      value.kind = Json::kString;
    } else if (skip("null") || skip("true") || skip("false")) {
      value.kind = *start == 'n' ? Json::kNull : *start == 't' ? Json::kTrue : Json::kFalse;
      value.text = {start, at_};
    } else {
      reject("a value is missing or malformed");
    }
  }

  void parse_members(Json& parent, char closing, int depth) {
    check_depth(depth);
    ++at_;
    count_outline(2);
    size_t commas = 0;
    const bool is_empty = peek() == closing;
    for (Json** link = &parent.first; !is_empty; ++at_) {
      std::string_view key;
      if (closing == '}') {
        key = parse_string();
        if (key.empty()) reject("a name in double quotes is missing");
        if (peek() != ':') reject("a colon is missing");
        ++at_;
        count_outline(key.size() + 1);
      }
      Json unkept;
      Json* value = keeps_nodes_ ? *link = new_node() : &unkept;
      value->key = key;
      parse_value(*value, depth);
      if (keeps_nodes_) link = &value->next;
      commas += value->commas;
      if (peek() != ',') break;
      ++commas;
      count_outline(1);
    }
    close(closing);
    if (closing == ']') parent.commas = commas;
  }

  // False for a list whose items need nodes: one that is empty or holds an object, and the flat lists of
  // sizes and names that the formats have. A tensor may have the name of such a list.
  bool skip_if_leaf(Json& list, int outer_depth) {
    const char* start = at_++;
    if (start < next_object_ || peek() == ']') return false;
    at_ = start;
    const int depth = skip_list(list, outer_depth);
    if (depth == 0) next_object_ = at_;  // so that no stretch of text is searched twice
    const bool names_a_short_list = list.key == "\"shape\"" || list.key == "\"outputs\"";
    return depth > (names_a_short_list ? 1 : 0);
  }

  // Counts the list's commas and gives its depth, or stops at its first object and gives 0.
  // Most of a large body passes through here, so it goes by blocks that the compiler turns into vector code.
  int skip_list(Json& leaf, int outer_depth) {
    constexpr ptrdiff_t kBlock = 32;
    for (int depth = 0, deepest = 0; at_ < end_;) {
      const char* stop = end_ - at_ > kBlock ? at_ + kBlock : end_;
      while (at_ < stop) {
        const char c = *at_;
        if (c == '"') {
          skip_string();
          continue;
        }
        if (c == '{') return 0;
        ++at_;
        leaf.commas += c == ',';
        if (c == '[' && ++depth > deepest) check_depth(outer_depth + (deepest = depth));
        if (c == ']' && --depth == 0) return deepest;
      }
      for (; end_ - at_ >= kBlock; at_ += kBlock) {
        unsigned char commas = 0, marks = 0;
        for (ptrdiff_t i = 0; i < kBlock; ++i) {
          commas += at_[i] == ',';
          marks |= ((at_[i] | ' ') == '{') | (at_[i] == ']') | (at_[i] == '"');  // the first matches [ too
        }
        if (marks) break;
        leaf.commas += commas;
      }
    }
    bad_request("invalid_json", "The body is not usable JSON: it ends inside a list.");
  }
};

}  // namespace opserve
