// One input's elements, from JSON or from the protocol's binary form, into memory that becomes a NumPy array.
#pragma once

#include <array>

#include "element_reader.h"
#include "interface.h"

namespace opserve {

inline constexpr size_t kLargeTensorBytes = 256 << 10;

// Elements in row-major order, with the shape that they arrived in.
struct Tensor {
  py::object dtype, owner;
  const void* data;
  Shape shape;
  bool writeable = true;

  py::object array(const Shape& as) const { return make_array(dtype, as, data, owner, writeable); }

  static Tensor of(py::array array, Shape shape) {
    return {array.dtype(), array, array.data(), std::move(shape)};
  }
};

// `make` gives the string of each index in turn.
template <typename Make>
Tensor string_tensor(const Port& port, Shape shape, Make make) {
  py::array array = array_of(make_array(port.dtype(), {product(shape)}));
  auto** elements = static_cast<PyObject**>(array.mutable_data());
  for (intptr_t index = 0, count = array.size(); index < count; ++index) {
    Py_XSETREF(elements[index], make(index).release().ptr());
    offer_gil(index);
  }
  return Tensor::of(array, std::move(shape));
}

// Values of one shape, which are stacked into a tensor. No function here needs the GIL.
struct JsonValues {
  virtual size_t size() const = 0;
  virtual JsonValue at(size_t index) const = 0;
  virtual std::string title(size_t index) const = 0;  // how a message about one begins
  virtual void check_count(size_t /*elements*/) const {}
};

struct JsonNodes : JsonValues {
  const Port& port;
  std::span<const Json* const> nodes;

  JsonNodes(const Port& port, std::span<const Json* const> nodes) : port(port), nodes(nodes) {}
  size_t size() const override { return nodes.size(); }
  JsonValue at(size_t index) const override { return {nodes[index]->text, nodes[index]->commas}; }
  std::string title(size_t) const override { return port.title; }
};

class JsonTensorReader {
 public:
  // `allocate` is None, or gives a writeable buffer of a size, which a large tensor is read into.
  JsonTensorReader(const Port& port, py::handle allocate) : port_(port), allocate_(allocate) {}

  Tensor read(const Json& value) {
    const Json* only = &value;
    return read(JsonNodes(port_, {&only, 1}), false);
  }

  // Along a new first axis.
  Tensor stack(const JsonValues& values) { return read(values, true); }

 private:
  const Port& port_;
  py::handle allocate_;
  const JsonValues* values_ = nullptr;
  size_t room_ = 0, text_bytes_ = 0;
  size_t current_ = 0;  // the value that a fault is in

  Tensor read(const JsonValues& values, bool stacked) {
    const py::dtype dtype = port_.dtype();
    values_ = &values;
    const size_t count = values.size();
    values.check_count(count);
    without_gil_if_long(count * 8, [&] {
      for (size_t index = 0; index < count; ++index) {
        const JsonValue value = values.at(index);
        room_ += value.commas + 1;
        text_bytes_ += value.text.size() + 4;  // a short one takes longer than its text suggests
        if (value.commas) values.check_count(room_);
      }
    });
    try {
      Tensor tensor;
      if (dtype.kind() == 'O') return read_strings(stacked);
      with_number_type(dtype, [&]<typename T>(T) { tensor = read_numbers<T>(dtype, stacked); });
      return is_half(dtype) ? narrow(tensor, dtype) : tensor;
    } catch (const std::invalid_argument& fault) {
      bad_request("invalid_tensor", values.title(current_), " (", port_.datatype, ") ", fault.what(), ".");
    }
  }

  void blame_element(size_t index, size_t count) { current_ = index / (count / values_->size()); }

  template <typename T>
  Shape read_elements(T* out, bool stacked) {
    Shape shape;
    const size_t count = values_->size();
    size_t odd_one = 0;
    without_gil_if_long(text_bytes_, [&] {
      for (current_ = 0; current_ < count; ++current_) {
        const JsonValue value = values_->at(current_);
        if (value.text[0] == '{') {
          throw std::invalid_argument("must be a value or nested lists, but an object arrived");
        }
        ElementReader<T> reader(value, out);
        out = reader.read();
        if (!current_) {
          shape = std::move(reader.shape);
        } else if (!odd_one && reader.shape != shape) {
          odd_one = current_;
        }
      }
    });
    if (odd_one) {
      bad_request("invalid_shape", values_->title(odd_one), " must have the shape of the first, ", shape, ".");
    }
    if (stacked) shape.insert(shape.begin(), count);
    port_.check_rank(shape.size());
    return shape;
  }

  template <typename T>
  Tensor read_numbers(const py::dtype& dtype, bool stacked) {
    const size_t size = std::max<size_t>(room_, 1) * sizeof(T);
    const bool is_placed = size >= kLargeTensorBytes && !allocate_.is_none();
    py::object owner = is_placed ? allocate_(size) : owned(PyByteArray_FromStringAndSize(nullptr, size));
    const std::string_view room = Buffer(owner, PyBUF_WRITABLE).text();
    if (room.size() < size) throw py::value_error("the buffer is too short");
    T* data = reinterpret_cast<T*>(const_cast<char*>(room.data()));
    return {is_half(dtype) ? py::dtype::of<double>() : dtype, std::move(owner), data,
            read_elements(data, stacked)};
  }

  Tensor narrow(const Tensor& wide, const py::dtype& dtype) {
    // Halfway past the largest value, from where rounding gives infinity. BF16 is rounded by way of FP32.
    const double limit = dtype.kind() == 'f' ? 65520 : 0x1.FEFFFFp127;
    const std::span values(static_cast<const double*>(wide.data), product(wide.shape));
    without_gil_if_long(values.size_bytes(), [&] {
      for (const double& value : values) {
        if (std::abs(value) < limit || !std::isfinite(value)) continue;
        blame_element(&value - values.data(), values.size());
        char text[32];
        const std::string shown(
            text, std::to_chars(text, text + sizeof text, value, std::chars_format::general, 6).ptr);
        throw std::invalid_argument("holds " + shown + ", which is out of range");
      }
    });
    return Tensor::of(array_of(wide.array({intptr_t(values.size())}).attr("astype")(dtype)), wide.shape);
  }

  Tensor read_strings(bool stacked) {
    port_.check_string_count(room_);
    struct Recent {
      std::string_view quoted;
      py::object text;
    };
    std::array<Recent, 32> recent;
    std::vector<std::string_view> places;
    without_gil_if_long(text_bytes_, [&] { places.resize(room_); });
    const Shape shape = read_elements(places.data(), stacked);
    return string_tensor(port_, shape, [&](size_t index) {
      // A column of categories mostly repeats a few short strings.
      const std::string_view quoted = places[index];
      Recent& last = recent[(quoted.size() + 7 * uint8_t(quoted[quoted.size() - 2]) + quoted[1]) % recent.size()];
      if (last.quoted != quoted) last = {quoted, decode_string(quoted)};
      if (last.text) return last.text;
      blame_element(index, product(shape));
      throw std::invalid_argument("is not valid JSON in UTF-8: string " + std::to_string(index) +
                                  " has a bad escape or another encoding");
    });
  }
};

// Each string follows its 4-byte length.
inline Tensor read_binary_strings(const Port& port, const Shape& shape, std::string_view data) {
  const size_t count = product(shape), size = data.size();
  const auto reject = [&] {
    bad_request("invalid_tensor", "The ", size, " bytes of input ", port.shown, " are not the ", count,
                " strings of its shape, each after its 4-byte length.");
  };
  port.check_string_count(count);
  if (size / sizeof(uint32_t) < count) reject();  // before a short body makes a long array
  Tensor tensor = string_tensor(port, shape, [&](size_t index) {
    uint32_t length = 0;
    if (data.size() >= sizeof length) std::memcpy(&length, data.data(), sizeof length);
    if (data.size() < sizeof length + length) reject();
    PyObject* text = PyUnicode_DecodeUTF8(data.data() + sizeof length, length, nullptr);
    if (!text && PyErr_ExceptionMatches(PyExc_UnicodeDecodeError)) {
      PyErr_Clear();
      bad_request("invalid_tensor", "Element ", index, " of input ", port.shown,
                  " is not UTF-8; ONNX strings are text, so send other bytes as base64.");
    }
    data.remove_prefix(sizeof length + length);
    return owned(text);
  });
  if (!data.empty()) reject();
  return tensor;
}

// Little-endian and row-major. Numbers stay where they are, in `owner`.
inline Tensor read_binary(const Port& port, const Shape& shape, std::string_view data, py::handle owner) {
  const py::dtype dtype = port.dtype();
  if (dtype.kind() == 'O') return read_binary_strings(port, shape, data);
  if (const size_t needed = product(shape) * dtype.itemsize(); data.size() != needed) {
    bad_request("invalid_tensor", port.title, " of shape ", shape, " and type ", port.datatype, " takes ",
                needed, " bytes, but ", data.size(), " arrived.");
  }
  if (dtype.kind() != 'b') {
    if (PyBytes_Check(owner.ptr())) return {dtype, borrowed(owner), data.data(), shape, false};
    // While a view of its own exists, the owner can be neither resized nor closed under the array.
    const py::object view = owned(PyMemoryView_FromObject(owner.ptr()));
    return {dtype, view, data.data(), shape, !PyMemoryView_GET_BUFFER(view.ptr())->readonly};
  }
  const py::object bytes =
      make_array(py::dtype::of<uint8_t>(), {intptr_t(data.size())}, data.data(), owner, false);
  return Tensor::of(array_of(bytes.attr("astype")(dtype)), shape);  // any byte but 0 is true
}

}  // namespace opserve
