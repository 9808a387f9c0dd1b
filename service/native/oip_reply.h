// A reply in the Open Inference Protocol.
#pragma once

#include "tensor_writer.h"

namespace opserve {

inline py::handle datatypes_by_numpy() {
  static const py::handle table = datatypes("BY_NUMPY").release();
  return table;
}

inline void describe_tensor(Reply& reply, const Port& port, const py::array& array) {
  const py::object datatype = datatypes_by_numpy()[array.dtype()];
  reply << "{\"name\":" << port.json_name << ",\"datatype\":\"" << text_of(items_of(datatype)[0])
        << "\",\"shape\":";
  const intptr_t* sizes = array.shape();
  const intptr_t rank = array.ndim();
  write_nested(reply, sizes, {&rank, 1}, [&](intptr_t size) { reply.number(size); });
}

// Gives the pieces, and the length of the JSON if binary tensors follow it.
inline py::object encode_oip(const Interface& interface, py::handle outputs, py::handle names,
                             py::handle form, py::handle request_id, py::handle extra) {
  if (items_of(form).size() != 2) throw py::type_error("not the form of a reply");
  const py::handle own_id = items_of(form)[0], wanted = items_of(form)[1];
  Reply reply;
  reply << "{\"model_name\":" << interface.json_name << ",\"model_version\":\"" << interface.version
        << "\",\"id\":";
  write_string(reply, text_of(own_id.is_none() ? request_id : own_id));
  reply << ",\"outputs\":[";
  std::vector<py::array> blobs;
  const char* separator = "";
  for (const py::handle name : items_of(names)) {
    py::object value = outputs[name];
    if (value.is_none()) continue;
    const Port& port = interface.output(text_of(name));
    py::object classes = py::int_(0), parameters;
    bool is_binary = false;
    if (!wanted.is_none()) std::tie(is_binary, classes) = wanted[name].cast<std::pair<bool, py::object>>();
    if (!is_array(value) || !port.reshape.is_none() || PyObject_IsTrue(classes.ptr())) {
      std::tie(value, parameters) =
          interface.as_tensor(name, value, classes).cast<std::pair<py::object, py::object>>();
    }
    const std::string_view more = parameters ? text_of(parameters) : "";
    reply << std::exchange(separator, ",");
    describe_tensor(reply, port, array_of(value));
    if (is_binary) {
      reply << ",\"parameters\":{" << more << (more.empty() ? "" : ",") << "\"binary_data_size\":";
      blobs.push_back(dense(value));
      reply.number(binary_size(blobs.back())) << '}';
    } else {
      JsonTensor(value).write_flat(reply << ",\"data\":");
      if (!more.empty()) reply << ",\"parameters\":{" << more << '}';
    }
    reply << '}';
  }
  reply << ']' << text_of(extra) << '}';
  const py::object json_length = blobs.empty() ? py::object(py::none()) : py::int_(reply.size());
  for (const py::array& blob : blobs) write_binary(reply, blob);
  return py::make_tuple(reply.pieces(), json_length);
}

}  // namespace opserve
