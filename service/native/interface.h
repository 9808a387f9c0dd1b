// A model version's inputs and outputs, and the checks against them that every format shares.
#pragma once

#include <unordered_map>

#include "python.h"

namespace opserve {

inline constexpr size_t kMaxRank = 32;
inline constexpr size_t kMaxStrings = 2'000'000;  // a Python string takes tens of times its text's memory
inline constexpr intptr_t kMaxEmptyLists = 100'000;
inline constexpr intptr_t kMaxMembers = 100'000;

inline bool is_half(const py::dtype& dtype) {
  return dtype.itemsize() == 2 && (dtype.kind() == 'f' || dtype.kind() == 'V');
}

// Calls `work` with a value of the C++ type for a NumPy number. FP16 and BF16 count as doubles.
template <typename Work>
void with_number_type(const py::dtype& dtype, Work work) {
  const char kind = dtype.kind();
  const auto size = dtype.itemsize();
  if (kind == 'f' && size == 4) return work(float{});
  if ((kind == 'f' && size == 8) || is_half(dtype)) return work(double{});
  if (kind == 'b') return work(bool{});
  if (kind != 'i' && kind != 'u') {
    throw py::type_error("JSON cannot carry the type " + std::string(py::str(dtype)));
  }
  if (size == 1) return kind == 'i' ? work(int8_t{}) : work(uint8_t{});
  if (size == 2) return kind == 'i' ? work(int16_t{}) : work(uint16_t{});
  if (size == 4) return kind == 'i' ? work(int32_t{}) : work(uint32_t{});
  return kind == 'i' ? work(int64_t{}) : work(uint64_t{});
}

inline std::string quoted(std::string_view name) {
  const py::object text = owned(PyUnicode_DecodeUTF8(name.data(), name.size(), "replace"));
  return std::string(text_of(py::repr(text[py::slice(0, 200, 1)])));
}

// An empty tensor counts as no bytes against any other limit, though each of its rows costs time.
inline void check_empty_shape(std::string_view what, std::span<const intptr_t> shape) {
  const auto zero = std::ranges::find(shape, 0);
  if (zero != shape.end() && product({shape.begin(), zero}) > kMaxEmptyLists) {
    too_large(what, " of shape ", Shape(shape.begin(), shape.end()),
              " is more than 100,000 empty lists; split the request.");
  }
}

inline py::dict datatypes(const char* table) {
  return py::module_::import("opserve_ops.datatypes").attr(table);
}

struct Port {
  enum Kind { kTensor, kSequence, kMap, kSequenceOfMaps } kind;
  py::object key;                             // its name
  std::string name, json_name, shown, title;  // as in: x, "x", 'x', Input 'x'
  std::string datatype;
  bool optional, has_text_keys;
  std::optional<Shape> declared;  // with -1 for a free size
  std::string declared_text;
  py::object reshape = py::none();  // from the shape that a Triton configuration shows, or to it
  // For records: the fields that an input is made of, or why there are none; whether all get an output whole.
  std::vector<size_t> own_field, columns;
  std::string records_fault;
  bool is_shared = false;

  // From an opserve.codecs.signature.Port.
  explicit Port(py::handle port)
      : key(port.attr("name")), name(text_of(key)), datatype(py::str(port.attr("datatype"))) {
    kind = kind_named(text_of(port.attr("kind")));
    json_name = text_of(call_orjson("dumps", key));
    shown = text_of(py::repr(key));
    title = "Input " + shown;
    optional = port.attr("optional").cast<bool>();
    has_text_keys = py::object(port.attr("key_datatype")).equal(py::str("BYTES"));
    if (const py::dict known = datatypes("DATATYPES"); known.contains(datatype)) {
      dtype_ = known[datatype.c_str()].attr("numpy");
    }
    if (port.attr("shape").is_none()) return;
    declared.emplace();
    for (const py::handle size : port.attr("shape")) {
      declared_text.append(declared->empty() ? "" : ", ")
          .append(size.is_none() ? "any" : std::string(py::str(size)));
      declared->push_back(PyLong_Check(size.ptr()) ? integer_of(size) : -1);
    }
  }

  py::dtype dtype() const {
    if (!dtype_) {
      bad_request("unsupported_type", title, " has the type ", datatype,
                  ", which requests cannot carry; give the model an input of another type and a Cast.");
    }
    return py::reinterpret_borrow<py::dtype>(dtype_);
  }

  [[noreturn]] void reject_datatype(std::string_view arrived) const {
    bad_request("invalid_datatype", title, " must have the datatype ", datatype, ", but ", arrived,
                " arrived.");
  }

  void check_rank(size_t rank) const {
    if (rank > kMaxRank) too_large(title, " has more than ", kMaxRank, " dimensions; merge some of them.");
  }

  void check_string_count(size_t count) const {
    if (count > kMaxStrings) too_large(title, " has more than 2,000,000 strings; split the request.");
  }

  void check_member_count(intptr_t count) const {
    if (count > kMaxMembers) {
      too_large(title, " is a sequence of more than 100,000 members; split the request.");
    }
  }

  // The shape in which the model takes a tensor that arrived in `shape`.
  // Clients disagree on whether a column is [N] or [N, 1], and a scalar [] or [1], so either form does.
  Shape fit(Shape shape) const {
    if (!declared || fits(shape)) return shape;
    Shape other = shape;
    other.push_back(1);
    if (shape.size() <= 1 && fits(other)) return other;
    if (!shape.empty() && shape.size() <= 2 && shape.back() == 1) {
      other.resize(shape.size() - 1);
      if (fits(other)) return other;
    }
    if (!product(shape)) {  // an empty JSON list cannot show the dimensions inside it
      other = shape;
      for (size_t axis = shape.size(); axis < declared->size(); ++axis) {
        other.push_back(std::max<intptr_t>((*declared)[axis], 0));
      }
      if (fits(other)) return other;
    }
    other = shape;
    other.insert(other.begin(), 1);
    bad_request("invalid_shape", title, " must have the shape [", declared_text, "], but ", shape, " arrived",
                fits(other) ? "; wrap it in one more list for the batch." : ".");
  }

 private:
  py::object dtype_;

  static Kind kind_named(std::string_view name) {
    if (name == "tensor") return kTensor;
    if (name == "sequence") return kSequence;
    return name == "map" ? kMap : kSequenceOfMaps;
  }

  bool fits(const Shape& shape) const {
    return std::ranges::equal(*declared, shape,
                              [](intptr_t want, intptr_t size) { return want == size || want < 0; });
  }
};

class Ports : public std::vector<Port> {
 public:
  Ports(py::handle ports, py::handle reshapes) {
    for (const py::handle port : ports) {
      emplace_back(port);
      back().reshape = reshapes.attr("get")(back().key);
    }
    for (const Port& port : *this) by_name_[port.name] = &port;
  }
  Ports(const Ports&) = delete;

  const Port* find(std::string_view name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? nullptr : found->second;
  }

  // `describe` gives what the list says of a port, or nothing to leave it out.
  template <typename Describe>
  std::string listed(Describe describe) const {
    std::string text;
    for (const Port& port : *this) {
      if (const std::string entry = describe(port); !entry.empty()) {
        text.append(text.empty() ? "" : ", ").append(entry);
      }
    }
    return text;
  }

 private:
  std::unordered_map<std::string_view, const Port*> by_name_;
};

struct Field {
  std::string json_name, shown;
  std::string fill;  // as JSON; empty if it has none
};

struct Interface {
  Ports inputs, outputs;
  std::string name, json_name, version, plain_example;
  py::tuple all_outputs, listed_outputs;
  py::object as_tensor;
  const Port* only_input = nullptr;
  py::object record_fields;  // an opserve.codecs.fields.Fields
  std::vector<Field> fields;
  std::unordered_map<std::string_view, size_t> fields_by_json_name;

  // From an opserve.codecs.interface.Interface.
  explicit Interface(py::handle given)
      : inputs(given.attr("signature").attr("inputs"), given.attr("input_reshapes")),
        outputs(given.attr("signature").attr("outputs"), given.attr("output_reshapes")),
        name(py::str(given.attr("name"))),
        json_name(text_of(call_orjson("dumps", given.attr("name")))),
        version(py::str(given.attr("version"))),
        listed_outputs(given.attr("listed_outputs")),
        as_tensor(given.attr("as_tensor")) {
    py::list names;
    for (const Port& port : outputs) names.append(port.key);
    all_outputs = py::tuple(names);
    if (listed_outputs.empty()) listed_outputs = all_outputs;
    const auto required = std::ranges::count(inputs, false, &Port::optional);
    // The one required input, or else the only input: false sorts before true.
    if (required == 1 || inputs.size() == 1) {
      only_input = &*std::ranges::min_element(inputs, {}, &Port::optional);
    }
    const auto example_of = [](const Port& port) { return port.optional ? "" : port.json_name + ": [...]"; };
    plain_example = "{\"inputs\": {" + inputs.listed(example_of) + "}}";
    add_fields(given.attr("fields"));
    for (Port& port : outputs) port.is_shared = given.attr("shared_outputs").contains(port.key);
  }

  void add_fields(py::object given) {
    for (const py::handle field : given.attr("names")) {
      const py::object fill = given.attr("fill_as_json")(fields.size());
      fields.push_back({std::string(text_of(call_orjson("dumps", field))), std::string(text_of(py::repr(field))),
                        std::string(text_of(fill))});
    }
    for (const Field& field : fields) fields_by_json_name[field.json_name] = &field - fields.data();
    for (Port& port : inputs) {
      for (const py::handle field : given.attr("own_field")(port.key)) port.own_field.push_back(integer_of(field));
      for (const py::handle field : given.attr("columns_of")(port.key)) port.columns.push_back(integer_of(field));
      port.records_fault = text_of(given.attr("fault")(port.key));
    }
    record_fields = std::move(given);
  }

  const Port& output(std::string_view wanted) const {
    if (const Port* port = outputs.find(wanted)) return *port;
    reject_outputs("Output " + quoted(wanted) + " is unknown");
  }

  [[noreturn]] void reject_outputs(std::string_view fault) const {
    bad_request("invalid_outputs", fault, "; the model's outputs are ",
                outputs.listed([](auto& p) { return p.shown; }), ".");
  }

  [[noreturn]] void reject_inputs(std::string_view fault) const {
    const std::string names =
        inputs.listed([](auto& p) { return p.shown + (p.optional ? " (optional)" : ""); });
    bad_request("invalid_inputs", fault, "; the model's inputs are: ", names.empty() ? "none" : names, ".");
  }
};

// What a request gives for each input, in the model's order, so that equal requests look equal to the
// scheduler.
template <typename Value>
class GivenInputs {
 public:
  explicit GivenInputs(const Interface& interface)
      : interface_(interface), values_(interface.inputs.size()) {}

  Value*& operator[](const Port& port) { return values_[&port - interface_.inputs.data()]; }

  const Port& add(std::string_view name, Value* value) {
    const Port* port = interface_.inputs.find(name);
    if (!port || (*this)[*port]) {
      interface_.reject_inputs("Input " + quoted(name) + (port ? " is repeated" : " is unknown"));
    }
    (*this)[*port] = value;
    return *port;
  }

  // A dict that keeps the model's order when it is filled in the request's.
  py::dict places() {
    py::dict inputs;
    for (const Port& port : interface_.inputs) {
      if (values_.size() > 1 && (*this)[port]) inputs[port.key] = py::none();
    }
    return inputs;
  }

  void check_complete() {
    const auto is_missing = [&](const Port& port) { return !port.optional && !(*this)[port]; };
    if (std::ranges::none_of(interface_.inputs, is_missing)) return;
    const auto name_if_missing = [&](const Port& port) { return is_missing(port) ? port.shown : ""; };
    interface_.reject_inputs("No value came for " + interface_.inputs.listed(name_if_missing));
  }

 private:
  const Interface& interface_;
  std::vector<Value*> values_;
};

// The outputs of these names, each once. No name means all of them.
inline py::tuple choose_outputs(const Interface& interface, std::span<const std::string_view> names) {
  if (names.empty()) return interface.all_outputs;
  py::dict chosen;
  for (const std::string_view name : names) chosen[interface.output(name).key] = py::none();
  return py::tuple(chosen);
}

}  // namespace opserve
