// opserve's own format: nested lists by name, whose types come from the model.
#pragma once

#include "tensor_reader.h"
#include "tensor_writer.h"

namespace opserve {

inline py::object fitted(const Port& port, const Tensor& tensor) {
  check_empty_shape(port.title, tensor.shape);
  return tensor.array(port.fit(tensor.shape));
}

inline py::object read_map(Document& document, const Port& port, const Json& map) {
  std::vector<const Json*> values;
  bool is_flat = map.kind == Json::kObject;
  for (const Json* each = map.first; each && is_flat; each = each->next) {
    is_flat = each->kind != Json::kList && each->kind != Json::kObject;
    values.push_back(each);
  }
  if (!is_flat) {
    bad_request("invalid_tensor", port.title, " holds maps, so write each as an object of single values.");
  }
  const Tensor tensor = JsonTensorReader(port, Py_None).stack(values);
  const py::list items = tensor.array(tensor.shape).attr("tolist")();
  py::dict entries;
  for (size_t index = 0; index < values.size(); offer_gil(index++)) {
    const py::str key(document.unquoted(values[index]->key));
    PyObject* typed = port.has_text_keys ? key.inc_ref().ptr() : PyLong_FromUnicodeObject(key.ptr(), 10);
    if (!typed) {
      PyErr_Clear();
      bad_request("invalid_tensor", "The keys of input ", port.shown, " must be whole numbers.");
    }
    entries[owned(typed)] = items[index];
  }
  return entries;
}

inline py::object read_value(Document& document, const Port& port, Json& value, py::handle allocate) {
  const auto read_one = [&](const Json& one) {
    const bool is_map = port.kind == Port::kMap || port.kind == Port::kSequenceOfMaps;
    return is_map ? read_map(document, port, one) : fitted(port, JsonTensorReader(port, allocate).read(one));
  };
  if (port.kind == Port::kTensor || port.kind == Port::kMap) return read_one(value);
  if (value.kind != Json::kList) {
    bad_request("invalid_tensor", port.title, " is a sequence, so it must be a list.");
  }
  intptr_t count = 0;
  for (const Json* item = document.items(value); item; item = item->next) port.check_member_count(++count);
  py::list members;
  for (const Json* item = value.first; item; item = item->next) {
    members.append(read_one(*item));
    offer_gil(--count);
  }
  return members;
}

inline GivenInputs<Json> inputs_by_name(const Interface& interface, Document& document, const Json& object,
                                        bool may_repeat) {
  GivenInputs<Json> given(interface);
  for (Json* each = object.first; each; each = each->next) {
    given.add(document.unquoted(each->key), each, may_repeat);
  }
  for (const Port& port : interface.inputs) {
    // null leaves an optional input out; elsewhere it can only be a scalar NaN.
    if (port.optional && given[port] && given[port]->kind == Json::kNull) given[port] = nullptr;
  }
  given.check_complete();
  return given;
}

inline py::tuple read_output_names(const Interface& interface, Document& document, Json* list) {
  const auto reject = [&] { interface.reject_outputs("\"outputs\" must be a list that names outputs"); };
  if (list && (list->kind != Json::kList || list->is_leaf)) reject();  // a flat list of names is no leaf
  std::vector<std::string_view> names;
  for (const Json* name = list ? list->first : nullptr; name; name = name->next) {
    if (name->kind != Json::kString) reject();
    names.push_back(document.unquoted(name->text));
  }
  return choose_outputs(interface, names);
}

inline py::object decode_plain(const Interface& interface, py::handle body, py::handle, py::handle allocate) {
  const Buffer buffer(body);
  Document document(buffer.text());
  const Json& request = document.object(interface.plain_example);
  const Json* object = document.member(request, "inputs");
  if (!object || object->kind != Json::kObject) {
    bad_request("invalid_inputs", "\"inputs\" must be an object of values by name, as in ",
                interface.plain_example, ".");
  }
  GivenInputs<Json> given = inputs_by_name(interface, document, *object, /*may_repeat=*/false);
  py::dict inputs = given.places();
  for (Json* value = object->first; value; value = value->next) {
    const Port& port = *interface.inputs.find(document.unquoted(value->key));
    if (given[port]) inputs[port.key] = read_value(document, port, *value, allocate);
  }
  const py::tuple outputs = read_output_names(interface, document, document.given(&request, "outputs"));
  return py::make_tuple(inputs, outputs, py::none(), py::none());
}

// An object with a member for each name. `write` writes the value of the name at an index.
template <typename Write>
void write_named(Reply& reply, std::span<PyObject*> names, Write write) {
  reply << '{';
  for (size_t index = 0; index < names.size(); ++index) {
    if (index) reply << ',';
    write_string(reply, text_of(names[index]));
    reply << ':';
    write(index);
  }
  reply << '}';
}

inline void write_outputs(Reply& reply, py::handle outputs, std::span<PyObject*> names) {
  write_named(reply, names, [&](size_t index) { write_value(reply, outputs[py::handle(names[index])]); });
}

inline py::object encode_plain(const Interface& interface, py::handle outputs, py::handle names, py::handle,
                               py::handle, py::handle extra) {
  Reply reply;
  reply << "{\"model\":" << interface.json_name << ",\"version\":" << interface.version << ",\"outputs\":";
  write_outputs(reply, outputs, items_of(names));
  reply << text_of(extra) << '}';
  return py::make_tuple(reply.pieces(), py::none());
}

}  // namespace opserve
