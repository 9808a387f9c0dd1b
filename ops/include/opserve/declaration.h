// What an op says about itself, and the attribute values of one of its nodes.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "opserve/tensor.h"

namespace opserve {

struct Parameter {
  std::string name;
  std::vector<Type> types = {};          // for an output, exactly one
  std::optional<size_t> type_like = {};  // instead of `types`: the type of that input
  std::string doc = {};
  bool optional = false;  // only for Python ops
};

using Ints = std::vector<int64_t>;
using Floats = std::vector<float>;
using Value = std::variant<int64_t, float, std::string, Ints, Floats>;
constexpr const char* kValueKinds[] = {"INT", "FLOAT", "STRING", "INTS", "FLOATS"};

struct Attribute {
  std::string name;
  Value value;  // the default, which also gives the type
  bool required = false;
  std::string doc = {};
};

struct Declaration {
  std::string name;
  std::string domain = "user";
  std::string doc = {};
  std::vector<Parameter> inputs;
  std::vector<Parameter> outputs;
  std::vector<Attribute> attributes = {};
  bool rowwise = false;  // row i of every output depends only on row i of the inputs
};

// Every declared attribute is present, with its declared type.
struct Attributes {
  std::map<std::string, Value> values;

  template <class T>
  const T& get(const std::string& name) const {
    return std::get<T>(values.at(name));
  }
};

namespace detail {

template <class Sequence, class Getter>
std::optional<Value> read_sequence(const Getter& get, const OrtKernelInfo* node, const char* name) {
  size_t size = 0;
  if (!succeeded(get(node, name, nullptr, &size))) return {};
  Sequence values(size, 0);
  if (size) check(get(node, name, values.data(), &size));
  if constexpr (std::is_same_v<Sequence, std::string>) values.pop_back();  // the terminator
  return values;
}

// The runtime reports a wrong type as it does a missing attribute, and a list of the wrong type as an
// empty one, so each type is tried in turn.
inline std::optional<Value> read_attribute(const OrtKernelInfo* node, const Attribute& declared) {
  const char* name = declared.name.c_str();
  if (int64_t value; succeeded(ort::KernelInfoGetAttribute_int64(node, name, &value))) return value;
  if (float value; succeeded(ort::KernelInfoGetAttribute_float(node, name, &value))) return value;
  if (auto text = read_sequence<std::string>(ort::KernelInfoGetAttribute_string, node, name)) return text;
  const auto ints = read_sequence<Ints>(ort::KernelInfoGetAttributeArray_int64, node, name);
  const auto floats = read_sequence<Floats>(ort::KernelInfoGetAttributeArray_float, node, name);
  if (ints && !std::get<Ints>(*ints).empty()) return ints;
  if (floats && !std::get<Floats>(*floats).empty()) return floats;
  return std::holds_alternative<Ints>(declared.value) ? ints : floats;
}

}  // namespace detail

inline Attributes read_attributes(const Declaration& op, const OrtKernelInfo* node) {
  Attributes attributes;
  for (const Attribute& declared : op.attributes) {
    const std::optional<Value> given = detail::read_attribute(node, declared);
    if (given ? given->index() != declared.value.index() : declared.required) {
      throw Error("attribute '" + declared.name + "' must be given as " + kValueKinds[declared.value.index()]);
    }
    attributes.values[declared.name] = given.value_or(declared.value);
  }
  return attributes;
}

}  // namespace opserve
