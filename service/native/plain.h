// opserve's own format: nested lists by name, or records, whose types come from the model.
#pragma once

#include "record_writer.h"
#include "records.h"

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
  const Tensor tensor = JsonTensorReader(port, Py_None).stack(JsonNodes(port, values));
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

inline GivenInputs<Json> inputs_by_name(const Interface& interface, Document& document, const Json& object) {
  GivenInputs<Json> given(interface);
  for (Json* each = object.first; each; each = each->next) {
    given.add(document.unquoted(each->key), each);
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
  Records records(interface, buffer.text(), "records", "Record");
  Document document(buffer.text(), &records);
  const Json& request = document.object(interface.plain_example);
  const auto wanted = [&] { return read_output_names(interface, document, document.given(&request, "outputs")); };
  const Json* object = document.member(request, "inputs");
  if (const Json* list = object ? nullptr : document.member(request, "records")) {
    if (!list->is_read && (list->kind != Json::kList || list->is_something() || records.count())) {
      bad_request("invalid_inputs", "\"records\" must be a list of objects, each with a row's values by field.");
    }
    const py::dict inputs = records.inputs(allocate);
    return py::make_tuple(inputs, wanted(), py::none(), py::make_tuple(records.count(), records.ignored()));
  }
  if (!object || object->kind != Json::kObject) {
    bad_request("invalid_inputs", "\"inputs\" must be an object of values by name, as in ",
                interface.plain_example, ".");
  }
  GivenInputs<Json> given = inputs_by_name(interface, document, *object);
  py::dict inputs = given.places();
  for (Json* value = object->first; value; value = value->next) {
    const Port& port = *interface.inputs.find(document.unquoted(value->key));
    if (given[port]) inputs[port.key] = read_value(document, port, *value, allocate);
  }
  return py::make_tuple(inputs, wanted(), py::none(), py::none());
}

inline void write_outputs(Reply& reply, py::handle outputs, std::span<PyObject*> names) {
  reply << '{';
  for (PyObject* const& name : names) {
    if (&name != names.data()) reply << ',';
    write_string(reply, text_of(name));
    write_value(reply << ':', outputs[py::handle(name)]);
  }
  reply << '}';
}

// `form` is None, or the number of records and the fields that were ignored.
inline py::object encode_plain(const Interface& interface, py::handle outputs, py::handle names, py::handle form,
                               py::handle, py::handle extra) {
  Reply reply;
  reply << "{\"model\":" << interface.json_name << ",\"version\":" << interface.version;
  if (form.is_none()) {
    write_outputs(reply << ",\"outputs\":", outputs, items_of(names));
  } else {
    const auto parts = items_of(form);
    write_records(reply << ",\"records\":", interface, outputs, items_of(names), integer_of(parts[0]), true);
    reply << ",\"ignored\":" << text_of(parts[1]);
  }
  reply << text_of(extra) << '}';
  return py::make_tuple(reply.pieces(), py::none());
}

}  // namespace opserve
