// A request whose tensors are NumPy arrays already, held to the same checks as one that came as bytes.
#pragma once

#include "interface.h"

namespace opserve {

inline py::object check_array(const Port& port, py::handle value) {
  if (!is_array(value)) bad_request("invalid_tensor", port.title, " must be a NumPy array.");
  const py::array array = dense(value);
  if (!array.dtype().equal(port.dtype())) port.reject_datatype(std::string(py::str(array.dtype())));
  if (holds_objects(array) &&
      !std::ranges::all_of(objects_of(array), [](PyObject* text) { return PyUnicode_Check(text); })) {
    bad_request("invalid_tensor", port.title, " must hold only str.");
  }
  const auto shape = shape_of(array);
  port.check_rank(shape.size());
  if (holds_objects(array)) port.check_string_count(array.size());
  check_empty_shape(port.title, shape);
  return make_array(array.dtype(), port.fit({shape.begin(), shape.end()}), array.data(), array,
                    array.writeable());
}

// Gives the inputs as the model takes them, and the outputs' names. The runtime checks maps itself.
inline py::object check_arrays(const Interface& interface, py::handle values, py::handle output_names) {
  GivenInputs<PyObject> given(interface);
  for (const auto [name, value] : dict_of(values)) given.add(text_of(name), value.ptr());
  given.check_complete();
  py::dict inputs;
  for (const Port& port : interface.inputs) {
    const py::handle value = given[port];
    if (!value) continue;
    if (port.kind != Port::kSequence) {
      inputs[port.key] = port.kind == Port::kTensor ? check_array(port, value) : borrowed(value);
      continue;
    }
    if (!PyList_Check(value.ptr())) {
      bad_request("invalid_tensor", port.title, " is a sequence, so it must be a list.");
    }
    port.check_member_count(py::len(value));
    py::list members;
    for (const py::handle member : value) members.append(check_array(port, member));
    inputs[port.key] = members;
  }
  std::vector<std::string_view> names;
  for (const py::handle name : items_of(output_names)) names.push_back(text_of(name));
  return py::make_tuple(inputs, choose_outputs(interface, names));
}

}  // namespace opserve
