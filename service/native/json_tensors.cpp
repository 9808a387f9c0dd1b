// The module opserve.codecs._json_tensors; its stub beside the Python sources describes the functions.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "array_cutter.h"
#include "number_reader.h"

namespace py = pybind11;

namespace {

// Giving up the GIL costs more than reading a short text.
template <typename Work>
void off_the_gil_if_long(std::string_view text, Work work) {
  std::optional<py::gil_scoped_release> released;
  if (text.size() > 256 * 1024) released.emplace();
  work();
}

py::tuple cut_arrays(const py::bytes& body, size_t keep_until, size_t outline_limit) {
  const std::string_view text = body;
  opserve::ArrayCutter cutter(text, keep_until);
  try {
    off_the_gil_if_long(text, [&] { cutter.cut(outline_limit); });
  } catch (const std::length_error&) {
    throw std::overflow_error("the outline is too long");
  }
  return py::make_tuple(py::bytes(cutter.outline), cutter.spans);
}

template <typename T>
py::array read_as(std::string_view text) {
  const ptrdiff_t room = std::count(text.begin(), text.end(), ',') + 1;
  py::array_t<T> flat(room);
  opserve::NumberReader<T> reader(text, flat.mutable_data());
  off_the_gil_if_long(text, [&] { reader.read(); });
  if (reader.shape.size() == 1 && reader.shape[0] == room) return flat;
  return py::array_t<T>(reader.shape, flat.data(), flat);
}

py::array read_numbers(const py::bytes& body, size_t start, size_t stop, int onnx_type) {
  const auto text = std::string_view(body).substr(start, stop - start);
  switch (onnx_type) {
    case 1: return read_as<float>(text);
    case 2: return read_as<uint8_t>(text);
    case 3: return read_as<int8_t>(text);
    case 4: return read_as<uint16_t>(text);
    case 5: return read_as<int16_t>(text);
    case 6: return read_as<int32_t>(text);
    case 7: return read_as<int64_t>(text);
    case 9: return read_as<bool>(text);
    case 12: return read_as<uint32_t>(text);
    case 13: return read_as<uint64_t>(text);
    default: return read_as<double>(text);
  }
}

}  // namespace

PYBIND11_MODULE(_json_tensors, module) {
  module.def("cut_arrays", &cut_arrays);
  module.def("read_numbers", &read_numbers);
}
