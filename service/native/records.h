// A list of objects, each with one row of every input. It is read in one pass, which notes only where each
// wanted value lies, so that its memory and time are close to those of the same values as columns.
#pragma once

#include "tensor_reader.h"

namespace opserve {

inline constexpr size_t kMaxIgnoredFields = 10'000;

class Records : public ListReader {
 public:
  // `noun` is what messages call one of them.
  Records(const Interface& interface, std::string_view body, std::string_view key, const char* noun)
      : ListReader(key), interface_(interface), body_(body), noun_(noun) {}

  size_t count() const { return count_; }

  void read(Document& document) override {
    columns_.assign(interface_.fields.size(), {});
    count_ = wanted_fields_ = 0;
    do {
      ++document.at_;
      if (document.peek() != '{') {
        bad_request("invalid_inputs", noun_, " ", count_, " must be an object of values by field.");
      }
      read_record(document);
      check_size(++count_ * wanted_fields_);
    } while (document.peek() == ',');
    document.close(']');
  }

  py::dict inputs(py::handle allocate) {
    columns_.resize(interface_.fields.size());
    py::dict inputs;
    for (const Port& port : interface_.inputs) {
      const auto is_sent = [&](size_t field) { return !columns_[field].cells.empty(); };
      const bool is_matrix = !port.columns.empty() && (std::ranges::any_of(port.columns, is_sent) ||
                                                       std::ranges::none_of(port.own_field, is_sent));
      const std::vector<size_t>& fields = is_matrix ? port.columns : port.own_field;
      for (const size_t field : fields) columns_[field].is_used = true;
      if (port.optional && std::ranges::none_of(fields, [&](size_t field) { return has_value(field); })) continue;
      if (!port.records_fault.empty() && (is_matrix || port.kind != Port::kTensor)) {
        bad_request(port.kind == Port::kTensor ? "invalid_settings" : "unsupported_type", port.records_fault);
      }
      const Cells cells(*this, port, fields);
      const Tensor tensor = JsonTensorReader(port, allocate).stack(cells);
      Shape shape = tensor.shape;
      if (is_matrix && shape.size() > 1) bad_request("invalid_shape", cells.title(0), " must be one value.");
      if (is_matrix) shape = {intptr_t(count_), intptr_t(fields.size())};
      inputs[port.key] = tensor.array(port.fit(shape));
    }
    return inputs;
  }

  // The fields that no input took, as a JSON list.
  py::object ignored(bool only_unknown = false) const {
    std::string text = "[";
    const auto add = [&](std::string_view key) { text.append(text.size() > 1 ? "," : "").append(key); };
    for (const std::string_view key : unknown_keys_) add(key);
    for (const Column& column : columns_) {
      if (!only_unknown && !column.is_used && !column.cells.empty()) add(column.key);
    }
    return bytes_of(text + "]");
  }

 private:
  struct Place {
    uint32_t start = 0, size = 0;  // in the body, which has at most 4 GiB; no size: the field is absent
  };
  struct Column {
    std::vector<Place> cells;
    std::string_view key;  // as it was last sent, with the quotes
    bool is_used = false;
  };
  struct Member {
    std::string_view key;
    intptr_t field = -1;
  };

  // The values of one input, record by record.
  class Cells : public JsonValues {
   public:
    Cells(const Records& records, const Port& port, const std::vector<size_t>& fields)
        : records_(records), port_(port), fields_(fields), kind_(port.dtype().kind()) {}

    size_t size() const override { return records_.count_ * fields_.size(); }

    JsonValue at(size_t index) const override {
      const auto [record, field] = locate(index);
      std::string_view text = records_.text_at(record, field);
      if (text.empty() || is_null(text)) text = filled(record, field, text.empty());
      if (text[0] == '[') return {text, commas_in(text)};
      if (kind_ != 'O' && (text == "true" || text == "false")) return {text[0] == 't' ? "1" : "0", 0};
      return {text, 0};
    }

    std::string title(size_t index) const override {
      const auto [record, field] = locate(index);
      return records_.title(record, field);
    }

    void check_count(size_t elements) const override { records_.check_size(elements / 2); }

   private:
    const Records& records_;
    const Port& port_;
    const std::vector<size_t>& fields_;
    const char kind_;

    std::pair<size_t, size_t> locate(size_t index) const {
      if (fields_.size() == 1) return {index, fields_[0]};
      return {index / fields_.size(), fields_[index % fields_.size()]};
    }

    std::string_view filled(size_t record, size_t field, bool is_absent) const {
      if (const std::string& fill = records_.interface_.fields[field].fill; !fill.empty()) return fill;
      // Alone, this record would get the input's default, so among others it must not get NaN.
      if (port_.optional && (is_absent || fields_.size() == 1)) {
        bad_request("invalid_inputs", records_.title(record, field), " has no value; give it in all or in none.");
      }
      if (is_absent) records_.reject_absent(record, field, port_);
      if (kind_ == 'f' || kind_ == 'V') return "NaN";
      bad_request("invalid_tensor", records_.title(record, field), " is null, which ", port_.datatype,
                  " cannot hold; send a value, or give it one in the model's fill setting.");
    }
  };

  const Interface& interface_;
  const std::string_view body_;
  const char* const noun_;
  size_t count_ = 0, wanted_fields_ = 0;
  std::vector<Column> columns_;
  std::vector<Member> last_members_;  // nearly always, the next record has the same
  std::unordered_map<std::string_view, intptr_t> other_keys_;
  std::vector<std::string_view> unknown_keys_;

  // Python writes pandas' missing values as a bare NaN, in columns of text too.
  static bool is_null(std::string_view text) { return text == "null" || text == "NaN"; }

  static size_t commas_in(std::string_view list) {
    size_t commas = 0;
    for (const char *at = list.data(), *end = at + list.size(); at && at < end;) {
      commas += *at == ',';
      at = *at == '"' ? string_end(at, end) : at + 1;
    }
    return commas;
  }

  // Absent fields take no room in the body, so they could otherwise take any amount of it here.
  void check_size(size_t values) const {
    if (values > body_.size() / 4 + (4 << 20)) {
      too_large("The records leave too many fields to be filled; send the values, or split the request.");
    }
  }

  std::string_view text_at(size_t record, size_t field) const {
    const std::vector<Place>& cells = columns_[field].cells;
    if (record >= cells.size()) return {};
    return {body_.data() + cells[record].start, cells[record].size};
  }

  bool has_value(size_t field) const {
    for (size_t record = 0; record < columns_[field].cells.size(); ++record) {
      if (const std::string_view text = text_at(record, field); !text.empty() && !is_null(text)) return true;
    }
    return !interface_.fields[field].fill.empty();
  }

  std::string title(size_t record, size_t field) const {
    return noun_ + (" " + words_of(record)) + ": field " + interface_.fields[field].shown;
  }

  [[noreturn]] void reject_absent(size_t record, size_t field, const Port& port) const {
    py::gil_scoped_acquire held;
    const py::object remedy =
        interface_.record_fields.attr("remedy_for_absent")(field, port.key, call_orjson("loads", ignored(true)));
    bad_request("invalid_inputs", title(record, field), " is absent; ", text_of(remedy));
  }

  void read_record(Document& document) {
    ++document.at_;
    for (size_t position = 0; position || document.peek() != '}'; ++position, ++document.at_) {
      const Member member = read_key(document, position);
      if (document.peek() != ':') document.reject("a colon is missing");
      ++document.at_;
      const std::string_view value = document.pass_value(/*is_read_later=*/member.field >= 0);
      if (member.field >= 0) note(member, value);
      if (document.peek() != ',') break;
    }
    document.close('}');
  }

  Member read_key(Document& document, size_t position) {
    document.peek();
    const bool is_known = position < last_members_.size();
    if (is_known && document.skip(last_members_[position].key)) return last_members_[position];
    const std::string_view key = document.parse_string();
    if (key.empty()) document.reject("a name in double quotes is missing");
    const Member member{key, field_named(key)};
    if (is_known) last_members_[position] = member;
    if (!is_known && position < kMaxIgnoredFields) last_members_.push_back(member);
    return member;
  }

  intptr_t field_named(std::string_view key) {
    const auto& exact = interface_.fields_by_json_name;
    if (const auto found = exact.find(key); found != exact.end()) return found->second;
    if (const auto found = other_keys_.find(key); found != other_keys_.end()) return found->second;
    if (other_keys_.size() == kMaxIgnoredFields) {
      too_large("The records have more than 10,000 fields that the model does not take; leave them out.");
    }
    py::gil_scoped_acquire held;
    const py::object found = interface_.record_fields.attr("find")(call_orjson("loads", bytes_of(key)));
    if (found.is_none()) unknown_keys_.push_back(key);
    return other_keys_[key] = found.is_none() ? -1 : integer_of(found);
  }

  // Of two values under one key the later counts, as in other readers.
  void note(const Member& member, std::string_view value) {
    Column& column = columns_[member.field];
    const Place place{uint32_t(value.data() - body_.data()), uint32_t(value.size())};
    if (column.cells.empty()) check_size(count_ * ++wanted_fields_);
    if (column.cells.size() > count_) {
      if (column.key != member.key) {
        bad_request("invalid_inputs", title(count_, member.field), " is given as both ", excerpt(column.key, 80),
                    " and ", excerpt(member.key, 80), "; leave one out.");
      }
      column.cells.pop_back();
    }
    if (column.cells.size() < count_) column.cells.resize(count_);
    column.cells.push_back(place);
    column.key = member.key;
  }
};

}  // namespace opserve
