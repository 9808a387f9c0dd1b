// Adds answered requests to the tables of opserve/inference/statistics.py.
#pragma once

#include <algorithm>

#include "python.h"

namespace opserve {

template <typename T>
std::span<T> table_of(py::handle object) {
  py::array array = array_of(object);
  if (array.itemsize() != sizeof(T) || !(array.flags() & Numpy::NPY_ARRAY_C_CONTIGUOUS_)) {
    throw py::type_error("not a table");
  }
  return {static_cast<T*>(array.mutable_data()), size_t(array.size())};
}

inline py::object count_stages(py::handle tables, py::handle requests, py::handle turn) {
  const auto parts = items_of(tables);
  if (parts.size() != 4) throw py::value_error("expected four tables");
  const auto bounds = table_of<double>(parts[0]), totals = table_of<double>(parts[2]),
             recent = table_of<double>(parts[3]);
  const auto buckets = table_of<int64_t>(parts[1]);
  const size_t count = totals.size(), width = bounds.size() + 1;
  if (!count || buckets.size() != count * width || recent.size() < count) {
    throw py::value_error("the tables do not match");
  }
  size_t next = integer_of(turn);
  for (const py::handle request : items_of(requests)) {
    const auto stages = items_of(request);
    if (stages.size() != count) throw py::value_error("the stages do not match the tables");
    const size_t row = next++ % (recent.size() / count);
    for (size_t stage = 0; stage < count; ++stage) {
      const double seconds = PyFloat_AsDouble(stages[stage]);
      ++buckets[stage * width + (std::ranges::lower_bound(bounds, seconds) - bounds.begin())];
      totals[stage] += seconds;
      recent[row * count + stage] = seconds;
    }
  }
  if (PyErr_Occurred()) throw py::error_already_set();
  return py::none();
}

}  // namespace opserve
