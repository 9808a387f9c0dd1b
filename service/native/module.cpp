// The module opserve.codecs._compiled; its stub beside the Python sources describes the functions.
#include "arrays.h"
#include "counters.h"
#include "http_headers.h"
#include "oip_reply.h"
#include "oip_request.h"
#include "predict.h"
#include "rows.h"

namespace opserve {
namespace {

constexpr const char* kInterface = "opserve.Interface";

py::object compile_interface(py::handle interface) {
  return py::capsule(new Interface(interface), kInterface,
                     [](void* compiled) { delete static_cast<Interface*>(compiled); });
}

py::object read_json_tensor(py::handle port, py::handle text) {
  const Buffer buffer(text);
  const Document document(buffer.text());
  if (!document.root) throw py::value_error("the text is empty");
  const Tensor tensor = JsonTensorReader(Port(port), Py_None).read(*document.root);
  return tensor.array(tensor.shape);
}

py::object read_binary_tensor(py::handle port, py::handle sizes, py::handle data) {
  Shape shape;
  double extent = 1;
  for (const py::handle size : sizes) {
    shape.push_back(integer_of(size));
    extent *= std::max<intptr_t>(shape.back(), 1);
  }
  if (extent > 0x1p40 || std::ranges::any_of(shape, [](intptr_t size) { return size < 0; })) {
    throw py::value_error("not a shape");
  }
  return read_binary(Port(port), shape, Buffer(data).text(), data).array(shape);
}

py::object write_json(py::handle value) {
  Reply reply;
  write_value(reply, value);
  return py::bytes().attr("join")(reply.pieces());
}

py::object write_binary_tensor(py::handle array) {
  Reply reply;
  write_binary(reply, dense(array));
  return py::bytes().attr("join")(reply.pieces());
}

// A comment in a tensor's list first shows as a faulty element, so the cause is looked for afterwards. Only
// the start of the body is searched, since that holds the GIL.
template <auto kDecode>
py::object explaining_slips(const Interface& interface, py::handle body, py::handle json_length,
                            py::handle allocate) {
  constexpr size_t kSearchedBytes = 64 << 10;
  try {
    return kDecode(interface, body, json_length, allocate);
  } catch (Refusal& refusal) {
    const std::string_view code = refusal.code;
    if (code != "invalid_json" && code != "invalid_tensor") throw;
    const size_t length = json_length.is_none() ? kSearchedBytes : integer_of(json_length);
    const py::object start = bytes_of(Buffer(body).text().substr(0, std::min(length, kSearchedBytes)));
    const py::object message = py::module_::import("opserve.codecs.json_errors").attr("explain_slip")(start);
    if (!message.is_none()) refusal.message = text_of(message);
    throw;
  }
}

// A function's argument, as whichever of the two types its parameter has.
struct Argument {
  PyObject* object;
  operator py::handle() const { return object; }
  operator const Interface&() const {
    const void* interface = PyCapsule_GetPointer(object, kInterface);
    if (!interface) throw py::error_already_set();
    return *static_cast<const Interface*>(interface);
  }
};

template <typename... Parameters>
py::object apply(py::object (*function)(Parameters...), PyObject* const* arguments, size_t count) {
  if (count != sizeof...(Parameters)) throw py::type_error("wrong number of arguments");
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return function(Argument{arguments[kIndex]}.operator Parameters()...);
  }(std::index_sequence_for<Parameters...>{});
}

// pybind11's own dispatch takes longer than most of these functions do.
template <auto kFunction>
PyObject* call(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  try {
    try {
      return apply(kFunction, arguments, count).release().ptr();
    } catch (const Refusal& refusal) {
      const py::object kind = py::module_::import("opserve.errors").attr(refusal.kind);
      PyErr_SetObject(kind.ptr(), kind(refusal.message, py::arg("code") = refusal.code).ptr());
    }
  } catch (...) {
    py::detail::try_translate_exceptions();
  }
  return nullptr;
}

#define METHOD(name, work) \
  {#name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call<work>)), METH_FASTCALL, nullptr}
#define FUNCTION(name) METHOD(name, name)
#define DECODER(name) METHOD(name, explaining_slips<name>)

PyMethodDef functions[] = {
    FUNCTION(compile_interface), FUNCTION(check_arrays),
    DECODER(decode_oip),         FUNCTION(encode_oip),
    DECODER(decode_plain),       FUNCTION(encode_plain),
    DECODER(decode_predict),     FUNCTION(encode_predict),
    FUNCTION(read_json_tensor),  FUNCTION(read_binary_tensor),
    FUNCTION(write_json),        FUNCTION(write_binary_tensor),
    FUNCTION(size_in_bytes),     FUNCTION(row_key),
    FUNCTION(copy_rows),         FUNCTION(cut_rows),
    FUNCTION(count_stages),      FUNCTION(add_field),
    FUNCTION(begin_head),        FUNCTION(add_url),
    FUNCTION(read_usual_head),   FUNCTION(is_safe_id),
    FUNCTION(reply_head),        {},
};

}  // namespace
}  // namespace opserve

PYBIND11_MODULE(_compiled, module) {
  // Done now, because a first use on two threads at once could deadlock on the GIL.
  opserve::Numpy::get();
  opserve::call_orjson("dumps", pybind11::none());
  opserve::datatypes_by_numpy();
  if (PyModule_AddFunctions(module.ptr(), opserve::functions)) throw pybind11::error_already_set();
}
