// Outputs to the bytes of a reply.
#pragma once

#include <memory>

#include "float_text.h"
#include "interface.h"
#include "json_document.h"

namespace opserve {

// A reply as a list of pieces, so that a long one is never copied or allocated whole. It may be written
// without the GIL.
class Reply {
 public:
  static constexpr size_t kPieceBytes = 256 << 10;

  Reply& operator<<(std::string_view text) {
    while (text.size() > size_t(end_ - at_)) {
      const size_t part = end_ - at_;
      at_ = std::copy_n(text.data(), part, at_);
      text.remove_prefix(part);
      flush();
    }
    at_ = std::copy(text.begin(), text.end(), at_);
    return *this;
  }

  Reply& operator<<(char c) { return *this << std::string_view(&c, 1); }

  template <typename T>
  Reply& number(T value) {
    if (size_t(end_ - at_) < kLongestNumber) flush();
    if constexpr (std::is_same_v<T, bool>) {
      *this << (value ? "true" : "false");
    } else if constexpr (std::is_integral_v<T>) {
      at_ = std::to_chars(at_, end_, value).ptr;
    } else {
      at_ = write_float(at_, value);
    }
    return *this;
  }

  // Sends these bytes from where they are.
  void refer(py::handle bytes, size_t size) {
    flush();
    pieces_.append(owned(PyMemoryView_FromObject(bytes.ptr())));
    flushed_ += size;
  }

  size_t size() const { return flushed_ + (at_ - buffer_.get()); }

  py::list pieces() {
    add_piece();
    return pieces_;
  }

 private:
  std::unique_ptr<char[]> buffer_{new char[kPieceBytes]};
  char* at_ = buffer_.get();
  char* const end_ = at_ + kPieceBytes;
  size_t flushed_ = 0;
  py::list pieces_;

  void flush() {
    py::gil_scoped_acquire held;
    add_piece();
  }

  void add_piece() {
    if (at_ == buffer_.get()) return;
    pieces_.append(bytes_of({buffer_.get(), at_}));
    flushed_ = size();
    at_ = buffer_.get();
  }
};

inline void write_string(Reply& reply, std::string_view text) {
  if (needs_no_escape(text)) {
    reply << '"' << text << '"';
  } else {
    reply << text_of(call_orjson("dumps", py::str(text)));
  }
}

// Writes the next elements, nested as `shape`.
template <typename T, typename Write>
void write_nested(Reply& reply, const T*& next, std::span<const intptr_t> shape, const Write& write) {
  if (shape.empty()) return write(*next++);
  reply << '[';
  for (intptr_t index = 0; index < shape[0]; ++index) {
    if (index) reply << ',';
    shape.size() == 1 ? write(*next++) : write_nested(reply, next, shape.subspan(1), write);
  }
  reply << ']';
}

// A tensor that is ready to be written as JSON, whole or by rows.
class JsonTensor {
 public:
  explicit JsonTensor(py::handle array) : array_(dense(array)) {
    const py::dtype dtype = array_.dtype();
    const bool is_narrow = (dtype.kind() == 'f' || dtype.kind() == 'V') && dtype.itemsize() <= 2;
    if (is_narrow) array_ = array_of(array_.attr("astype")(py::dtype::of<float>()));
  }

  void write_flat(Reply& reply) const {
    const intptr_t size = array_.size();
    write(reply, 0, {&size, 1});
  }

  void write_whole(Reply& reply) const { write(reply, 0, checked_shape()); }

  void write_row(Reply& reply, intptr_t row) const {
    const auto shape = checked_shape().subspan(1);
    write(reply, row * product(shape), shape);
  }

 private:
  py::array array_;

  std::span<const intptr_t> checked_shape() const {
    check_empty_shape("An output", shape_of(array_));
    return shape_of(array_);
  }

  void write(Reply& reply, intptr_t first, std::span<const intptr_t> shape) const {
    if (holds_objects(array_)) {
      PyObject* const* next = objects_of(array_).data() + first;
      size_t turn = 0;
      return write_nested(reply, next, shape, [&](PyObject* text) {
        write_string(reply, text_of(text));
        offer_gil(turn++);
      });
    }
    with_number_type(array_.dtype(), [&]<typename T>(T) {
      // A bool is read as its byte, which a model may have left at any value.
      using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;
      const Stored* next = static_cast<const Stored*>(array_.data()) + first;
      const auto write_one = [&](Stored value) { reply.number(T(value)); };
      without_gil_if_long(product(shape) * 8, [&] { write_nested(reply, next, shape, write_one); });
    });
  }
};

// A tensor nested by its shape, a sequence, a map or an absent value.
inline void write_value(Reply& reply, py::handle value) {
  if (is_array(value)) return JsonTensor(value).write_whole(reply);
  size_t turn = 0;
  if (PyList_Check(value.ptr())) {
    reply << '[';
    for (const py::handle item : value) {
      if (turn) reply << ',';
      write_value(reply, item);
      offer_gil(turn++);
    }
    reply << ']';
  } else if (PyDict_Check(value.ptr())) {
    reply << '{';
    for (const auto [key, item] : dict_of(value)) {
      if (turn++) reply << ',';
      write_string(reply, text_of(py::str(key)));
      write_value(reply << ':', item);
    }
    reply << '}';
  } else if (PyFloat_Check(value.ptr())) {
    reply.number(PyFloat_AS_DOUBLE(value.ptr()));
  } else {
    reply << text_of(call_orjson("dumps", value));
  }
}

inline size_t binary_size(const py::array& dense_array) {
  if (!holds_objects(dense_array)) return dense_array.nbytes();
  size_t size = 0, turn = 0;
  for (PyObject* text : objects_of(dense_array)) {
    size += sizeof(uint32_t) + text_of(text).size();
    offer_gil(turn++);
  }
  return size;
}

// Little-endian and row-major, each string after its 4-byte length.
inline void write_binary(Reply& reply, const py::array& dense_array) {
  if (holds_objects(dense_array)) {
    size_t turn = 0;
    for (PyObject* object : objects_of(dense_array)) {
      const std::string_view text = text_of(object);
      const uint32_t length = text.size();
      reply << std::string_view(reinterpret_cast<const char*>(&length), sizeof length) << text;
      offer_gil(turn++);
    }
  } else if (const intptr_t size = dense_array.nbytes(); size > 16 << 10) {
    reply.refer(make_array(py::dtype::of<uint8_t>(), {size}, dense_array.data(), dense_array, false), size);
  } else {
    reply << std::string_view(static_cast<const char*>(dense_array.data()), size);
  }
}

}  // namespace opserve
