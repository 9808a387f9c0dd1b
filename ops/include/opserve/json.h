// Declarations and shapes as JSON, for opserve_ops to read.
#pragma once

#include <bit>
#include <cstdio>
#include <string>
#include <utility>

#include "opserve/declaration.h"

namespace opserve::detail {

inline std::string json(int64_t number) { return std::to_string(number); }

// As its bits, which no locale can change and which also cover NaN and the infinities.
inline std::string json(float number) { return json(int64_t{std::bit_cast<uint32_t>(number)}); }

inline std::string json(const std::string& text) {
  std::string quoted = "\"";
  for (const unsigned char c : text) {
    char escape[7];
    if (c < ' ' || c == '"' || c == '\\') {
      quoted.append(escape, std::snprintf(escape, sizeof escape, "\\u%04x", c));
    } else {
      quoted += static_cast<char>(c);
    }
  }
  return quoted + '"';
}

inline std::string json(const Parameter&);
inline std::string json(const Attribute&);
inline std::string json(const Declaration&);
inline std::string json(Type type) { return json(int64_t{type}); }

template <class T>
std::string json(const std::vector<T>& items) {
  std::string list = "[";
  for (const T& item : items) list.append(list.size() > 1 ? "," : "").append(json(item));
  return list + ']';
}

inline std::string object(std::initializer_list<std::pair<const char*, std::string>> fields) {
  std::string text = "{";
  for (const auto& [key, value] : fields) {
    text.append(text.size() > 1 ? ",\"" : "\"").append(key).append("\":").append(value);
  }
  return text + '}';
}

inline std::string json(const Parameter& parameter) {
  return object({{"name", json(parameter.name)},
                 {"types", json(parameter.types)},
                 {"type_like", parameter.type_like ? std::to_string(*parameter.type_like) : "null"},
                 {"doc", json(parameter.doc)}});
}

inline std::string json(const Attribute& attribute) {
  const std::string value = std::visit([](const auto& held) { return json(held); }, attribute.value);
  return object({{"name", json(attribute.name)},
                 {"kind", json(kValueKinds[attribute.value.index()])},
                 {"default", attribute.required ? "null" : value},
                 {"doc", json(attribute.doc)}});
}

inline std::string json(const Declaration& op) {
  return object({{"name", json(op.name)},
                 {"domain", json(op.domain)},
                 {"doc", json(op.doc)},
                 {"inputs", json(op.inputs)},
                 {"outputs", json(op.outputs)},
                 {"attributes", json(op.attributes)},
                 {"rowwise", op.rowwise ? "true" : "false"}});
}

}  // namespace opserve::detail
