// KServe's v1 format: `instances` in and `predictions` out, one for each row.
#pragma once

#include "plain.h"

namespace opserve {

// Each instance is an object with one row of every input.
inline py::dict read_columns(const Interface& interface, Document& document, const Json& instances,
                             py::handle allocate) {
  std::vector<std::vector<const Json*>> columns(interface.inputs.size());
  size_t count = 0;
  for (const Json* instance = instances.first; instance; instance = instance->next, offer_gil(count++)) {
    GivenInputs<Json> given = inputs_by_name(interface, document, *instance, /*may_repeat=*/true);
    for (size_t index = 0; index < columns.size(); ++index) {
      if (const Json* value = given[interface.inputs[index]]) columns[index].push_back(value);
    }
  }
  py::dict inputs;
  for (size_t index = 0; index < columns.size(); ++index) {
    const Port& port = interface.inputs[index];
    if (columns[index].empty()) continue;
    if (columns[index].size() != count) {
      bad_request("invalid_inputs", port.title, " must be given in all instances or in none.");
    }
    inputs[port.key] = py::none();  // holds its place in the model's order
  }
  for (const Json* member = instances.first->first; member; member = member->next) {
    const Port& port = *interface.inputs.find(document.unquoted(member->key));
    const auto& column = columns[&port - interface.inputs.data()];
    if (column.empty() || column[0] != member) continue;  // it is null, or given again later
    if (port.kind != Port::kTensor) {
      bad_request("unsupported_type", port.title, " is not a tensor with rows; use /models/", interface.name,
                  "/infer.");
    }
    const Tensor tensor = JsonTensorReader(port, allocate).stack(column);
    inputs[port.key] = tensor.array(port.fit(tensor.shape));
  }
  return inputs;
}

inline py::object decode_predict(const Interface& interface, py::handle body, py::handle,
                                 py::handle allocate) {
  constexpr std::string_view kExample = "{\"instances\": [...]}";
  const Buffer buffer(body);
  Document document(buffer.text());
  Json* instances = document.given(&document.object(kExample), "instances");
  if (!instances || instances->kind == Json::kObject) {
    bad_request("invalid_inputs", "The body must list its rows, as in ", kExample, ".");
  }
  bool has_objects = instances->first;
  for (const Json* each = instances->first; each; each = each->next) {
    has_objects &= each->kind == Json::kObject;
  }
  py::dict inputs;
  if (has_objects) {
    inputs = read_columns(interface, document, *instances, allocate);
  } else if (const Port* port = interface.only_input) {
    inputs[port->key] = read_value(document, *port, *instances, allocate);
  } else {
    bad_request("invalid_inputs", "Each instance must be an object with the model's inputs: ",
                interface.inputs.listed([](auto& p) { return p.name; }), ".");
  }
  return py::make_tuple(inputs, interface.all_outputs, py::none(), py::none());
}

inline intptr_t row_count(py::handle value) {
  const bool has_rows = PyList_Check(value.ptr()) || (is_array(value) && array_of(value).ndim());
  return has_rows ? intptr_t(py::len(value)) : -1;
}

// One output as it is; several as an object for each row, or as one if their rows differ.
inline void write_predictions(Reply& reply, py::handle outputs, std::span<PyObject*> names) {
  std::vector<py::object> values;
  for (const py::handle name : names) values.push_back(outputs[name]);
  if (values.size() == 1) return write_value(reply, values[0]);
  const intptr_t count = values.empty() ? -1 : row_count(values[0]);
  if (count < 0 ||
      !std::ranges::all_of(values, [&](py::handle value) { return row_count(value) == count; })) {
    return write_outputs(reply, outputs, names);
  }
  std::vector<std::optional<JsonTensor>> tensors;
  for (const py::handle value : values) {
    tensors.push_back(is_array(value) ? std::optional(JsonTensor(value)) : std::nullopt);
  }
  reply << '[';
  for (intptr_t row = 0; row < count; offer_gil(row++)) {
    if (row) reply << ',';
    write_named(reply, names, [&](size_t index) {
      if (tensors[index]) return tensors[index]->write_row(reply, row);
      write_value(reply, items_of(values[index])[row]);
    });
  }
  reply << ']';
}

inline py::object encode_predict(const Interface&, py::handle outputs, py::handle names, py::handle,
                                 py::handle, py::handle extra) {
  Reply reply;
  write_predictions(reply << "{\"predictions\":", outputs, items_of(names));
  reply << text_of(extra) << '}';
  return py::make_tuple(reply.pieces(), py::none());
}

}  // namespace opserve
