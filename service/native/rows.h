// Requests' rows into a batch, and a batch's rows back to its requests. opserve/ipc/merging.py says when.
#pragma once

#include <cstring>

#include "python.h"

namespace opserve {

inline constexpr size_t kObjectOverhead =
    56;  // what Python spends on a string or a number, besides its content
inline constexpr size_t kMaxSharedBytes =
    1 << 20;  // larger unbatched inputs cost more to compare than merging saves

inline size_t size_of(py::handle value) {
  size_t total = 0;
  if (is_array(value)) {
    const py::array array = array_of(value);
    if (!holds_objects(array)) return array.nbytes();
    const py::array strings = dense(array);
    for (PyObject* text : objects_of(strings)) total += sizeof text + kObjectOverhead + py::len(text);
  } else if (PyList_Check(value.ptr()) || PyDict_Check(value.ptr())) {
    for (const py::handle item : value) total += size_of(item);
  } else {
    total = kObjectOverhead;
  }
  return total;
}

inline py::object size_in_bytes(py::handle values) {
  size_t total = 0;
  for (const auto item : dict_of(values)) total += size_of(item.second);
  return py::int_(total);
}

inline bool is_in(py::handle names, py::handle name) {
  const int found = PySequence_Contains(names.ptr(), name.ptr());
  if (found < 0) throw py::error_already_set();
  return found;
}

inline py::object row_key(py::handle inputs, py::handle batched, py::handle padded, py::handle length_class) {
  std::string key;
  key.reserve(96);
  const auto add_number = [&](intptr_t number) {
    key.append(reinterpret_cast<const char*>(&number), sizeof number);
  };
  const auto add_text = [&](std::string_view text) {
    add_number(text.size());
    key.append(text);
  };
  const auto alone = []() -> py::object { return py::make_tuple(py::none(), 0); };
  const intptr_t length = integer_of(length_class);
  add_number(length);
  intptr_t rows = 0;
  size_t found = 0;
  for (const auto [name, value] : dict_of(inputs)) {
    if (!is_array(value)) return alone();
    const py::array array = array_of(value);
    auto shape = shape_of(array);
    add_text(text_of(name));
    if (is_in(batched, name)) {
      if (shape.empty() || (found++ && shape[0] != rows)) return alone();
      rows = shape[0];
      const bool is_padded = length && shape.size() > 1 && is_in(padded, name);
      shape = shape.subspan(is_padded ? 2 : 1);
    } else if (size_of(array) > kMaxSharedBytes) {
      return alone();
    } else if (const py::array shared = dense(array); holds_objects(shared)) {
      add_number(shared.size());
      for (PyObject* text : objects_of(shared)) add_text(text_of(text));
    } else {
      add_text({static_cast<const char*>(shared.data()), size_t(shared.nbytes())});
    }
    add_number(shape.size());
    for (const intptr_t size : shape) add_number(size);
  }
  if (!rows || found != py::len(batched)) return alone();
  return py::make_tuple(bytes_of(key), rows);
}

inline py::object copy_rows(py::handle arrays, py::handle memory, py::handle offset) {
  const Buffer buffer(memory, PyBUF_WRITABLE);
  std::string_view room = buffer.text().substr(integer_of(offset));
  for (const py::handle each : items_of(arrays)) {
    const py::array array =
        array_of(each).flags() & Numpy::NPY_ARRAY_C_CONTIGUOUS_ ? array_of(each) : dense(each);
    const size_t size = array.nbytes();
    if (size > room.size() || holds_objects(array)) throw py::value_error("the rows do not fit");
    std::memcpy(const_cast<char*>(room.data()), array.data(), size);
    room.remove_prefix(size);
  }
  return py::none();
}

inline py::object cut_rows(py::handle outputs, py::handle shared, py::handle start, py::handle stop) {
  const py::object rows = owned(PySlice_New(start.ptr(), stop.ptr(), nullptr));
  py::dict own;
  for (const auto [name, value] : dict_of(outputs)) {
    own[name] = is_in(shared, name) ? borrowed(value) : owned(PyObject_GetItem(value.ptr(), rows.ptr()));
  }
  return own;
}

}  // namespace opserve
