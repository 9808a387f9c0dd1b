// KServe's v1 format: `instances` in and `predictions` out, one for each row.
#pragma once

#include "plain.h"

namespace opserve {

inline py::object decode_predict(const Interface& interface, py::handle body, py::handle,
                                 py::handle allocate) {
  constexpr std::string_view kExample = "{\"instances\": [...]}";
  const Buffer buffer(body);
  Records records(interface, buffer.text(), "instances", "Instance");
  Document document(buffer.text(), &records);
  Json* instances = document.given(&document.object(kExample), "instances");
  if (!instances || instances->kind == Json::kObject) {
    bad_request("invalid_inputs", "The body must list its rows, as in ", kExample, ".");
  }
  py::dict inputs;
  py::object ignored = py::none();
  if (instances->is_read) {
    inputs = records.inputs(allocate);
    ignored = records.ignored();
  } else if (const Port* port = interface.only_input) {
    inputs[port->key] = read_value(document, *port, *instances, allocate);
  } else {
    bad_request("invalid_inputs", "Each instance must be an object with the model's inputs: ",
                interface.inputs.listed([](auto& p) { return p.name; }), ".");
  }
  return py::make_tuple(inputs, interface.all_outputs, py::none(), ignored);
}

// One output as it is; several as an object for each row, or as one if their rows differ.
inline void write_predictions(Reply& reply, const Interface& interface, py::handle outputs, std::span<PyObject*> names) {
  std::vector<py::object> values;
  for (const py::handle name : names) values.push_back(outputs[name]);
  if (values.size() == 1) return write_value(reply, values[0]);
  const intptr_t count = values.empty() ? -1 : row_count(values[0]);
  if (count < 0 ||
      !std::ranges::all_of(values, [&](py::handle value) { return row_count(value) == count; })) {
    return write_outputs(reply, outputs, names);
  }
  write_records(reply, interface, outputs, names, count, false);
}

inline py::object encode_predict(const Interface& interface, py::handle outputs, py::handle names,
                                 py::handle ignored, py::handle, py::handle extra) {
  Reply reply;
  write_predictions(reply << "{\"predictions\":", interface, outputs, items_of(names));
  if (!ignored.is_none() && text_of(ignored) != "[]") reply << ",\"ignored\":" << text_of(ignored);
  reply << text_of(extra) << '}';
  return py::make_tuple(reply.pieces(), py::none());
}

}  // namespace opserve
