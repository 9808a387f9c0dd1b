// The few ways in which this module touches Python and NumPy.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <optional>
#include <span>

#include "errors.h"

namespace opserve {

namespace py = pybind11;
using Numpy = py::detail::npy_api;  // py::array's own constructors allocate several times for each array

inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object borrowed(py::handle object) { return py::reinterpret_borrow<py::object>(object); }

inline std::string_view text_of(py::handle text) {
  if (PyBytes_Check(text.ptr())) return {PyBytes_AS_STRING(text.ptr()), size_t(PyBytes_GET_SIZE(text.ptr()))};
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (!data) throw py::error_already_set();
  return {data, size_t(size)};
}

inline py::object bytes_of(std::string_view text) {
  return owned(PyBytes_FromStringAndSize(text.data(), text.size()));
}

inline intptr_t integer_of(py::handle number) {
  const intptr_t value = PyLong_AsSsize_t(number.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

// The items of a list or a tuple that nobody changes meanwhile.
inline std::span<PyObject*> items_of(py::handle items) {
  if (!PyList_Check(items.ptr()) && !PyTuple_Check(items.ptr())) {
    throw py::type_error("expected a list or a tuple");
  }
  return {PySequence_Fast_ITEMS(items.ptr()), size_t(PySequence_Fast_GET_SIZE(items.ptr()))};
}

inline py::dict dict_of(py::handle object) {
  if (!PyDict_Check(object.ptr())) throw py::type_error("expected a dict");
  return py::reinterpret_borrow<py::dict>(object);
}

// Any object that exposes contiguous bytes.
class Buffer {
 public:
  explicit Buffer(py::handle object, int flags = PyBUF_SIMPLE) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags)) throw py::error_already_set();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view_); }
  std::string_view text() const { return {static_cast<const char*>(view_.buf), size_t(view_.len)}; }

 private:
  Py_buffer view_;
};

// Runs `work`, which touches no Python object. Giving up the GIL costs more than a short stretch of work.
template <typename Work>
void without_gil_if_long(size_t bytes, Work work) {
  std::optional<py::gil_scoped_release> released;
  if (bytes > 256 * 1024) released.emplace();
  work();
}

// For a long loop that makes Python objects: the event loop gets its turn if it has asked for one.
inline void offer_gil(size_t turn) {
  if (turn % 256 == 255) py::gil_scoped_release released;
}

inline bool is_array(py::handle object) { return Py_TYPE(object.ptr()) == Numpy::get().PyArray_Type_; }

// One that is too large becomes the largest number, which no data can match.
inline intptr_t product(std::span<const intptr_t> sizes) {
  intptr_t count = 1;
  for (const intptr_t size : sizes) {
    if (__builtin_mul_overflow(count, size, &count)) count = INTPTR_MAX;
  }
  return count;
}

// A C-ordered array over `data`, which `owner` keeps alive. With no data, the array has its own.
inline py::object make_array(py::handle dtype, const Shape& shape, const void* data = nullptr,
                             py::handle owner = {}, bool writeable = true) {
  const Numpy& numpy = Numpy::get();
  const int flags = data && writeable ? Numpy::NPY_ARRAY_WRITEABLE_ : 0;
  py::object array =
      owned(numpy.PyArray_NewFromDescr_(numpy.PyArray_Type_, dtype.inc_ref().ptr(), int(shape.size()),
                                        shape.data(), nullptr, const_cast<void*>(data), flags, nullptr));
  if (data && numpy.PyArray_SetBaseObject_(array.ptr(), owner.inc_ref().ptr())) throw py::error_already_set();
  return array;
}

inline py::array array_of(py::handle object) {
  if (!is_array(object)) throw py::type_error("expected a NumPy array");
  return py::reinterpret_borrow<py::array>(object);
}

inline std::span<const intptr_t> shape_of(const py::array& array) {
  return {array.shape(), size_t(array.ndim())};
}

// The array itself, or a copy if it is strided or unaligned.
inline py::array dense(py::handle object) {
  constexpr int kDense = Numpy::NPY_ARRAY_C_CONTIGUOUS_ | Numpy::NPY_ARRAY_ALIGNED_;
  py::array array = array_of(object);
  return (array.flags() & kDense) == kDense ? array : array_of(array.attr("copy")());
}

inline bool holds_objects(const py::array& array) { return array.dtype().kind() == 'O'; }

inline std::span<PyObject* const> objects_of(const py::array& dense_array) {
  return {static_cast<PyObject* const*>(dense_array.data()), size_t(dense_array.size())};
}

// Strings with escapes are left to the library.
inline py::object call_orjson(const char* function, py::handle argument) {
  static const py::handle orjson = py::module_::import("orjson").release();
  return orjson.attr(function)(argument);
}

}  // namespace opserve
