// Element types, shapes, and views of the runtime's tensors.
#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "opserve/errors.h"

namespace opserve {

// The values are those of ONNX's TensorProto.DataType.
enum Type : int {
  ANY = 0, FP32, UINT8, INT8, UINT16, INT16, INT32, INT64, BYTES, BOOL, FP16, FP64, UINT32, UINT64, BF16 = 16
};

template <class T> inline constexpr Type type_of = ANY;
template <> inline constexpr Type type_of<bool> = BOOL;
template <> inline constexpr Type type_of<uint8_t> = UINT8;
template <> inline constexpr Type type_of<uint16_t> = UINT16;
template <> inline constexpr Type type_of<uint32_t> = UINT32;
template <> inline constexpr Type type_of<uint64_t> = UINT64;
template <> inline constexpr Type type_of<int8_t> = INT8;
template <> inline constexpr Type type_of<int16_t> = INT16;
template <> inline constexpr Type type_of<int32_t> = INT32;
template <> inline constexpr Type type_of<int64_t> = INT64;
template <> inline constexpr Type type_of<float> = FP32;
template <> inline constexpr Type type_of<double> = FP64;

// While a graph is being built, a negative dimension stands for a size that only a run will know.
// Copy it to an output and its name carries over.
using Shape = std::vector<int64_t>;
using Shapes = std::vector<Shape>;
constexpr int64_t kUnknown = -1;

inline bool known(int64_t dimension) { return dimension >= 0; }
inline bool differ(int64_t a, int64_t b) { return known(a) && known(b) && a != b; }

// A named dimension is written as #2, #3 and so on, which opserve_ops replaces with the name.
inline std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (const int64_t dimension : shape) {
    if (text.size() > 1) text += ", ";
    if (dimension < kUnknown) text += '#';
    text += dimension == kUnknown ? "?" : std::to_string(known(dimension) ? dimension : -dimension);
  }
  return text + "]";
}

// Calls `body(T{})` for whichever of the listed C++ types `type` stands for.
template <class... Ts, class Body>
void with_type(Type type, const Body& body) {
  const bool found = ((type == type_of<Ts> && (body(Ts{}), true)) || ...);
  if (!found) throw std::logic_error("the op declares a type that it does not handle");
}

// The runtime's own buffer, contiguous and in row-major order. It is valid until the call ends.
template <class Bytes>
struct Tensor {
  Type type;
  std::span<const int64_t> shape;
  Bytes* bytes;

  int64_t size() const { return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies{}); }

  template <class T>
  auto* data() const {
    if (type != type_of<T>) throw std::logic_error("the op reads a tensor as the wrong type");
    return static_cast<std::conditional_t<std::is_const_v<Bytes>, const T, T>*>(bytes);
  }
};

using Input = Tensor<const void>;
using Output = Tensor<void>;

template <class Bytes>
Tensor<Bytes> view(const OrtValue* value, Bytes* bytes) {
  int type;
  const int64_t* dimensions;
  size_t rank;
  check(ort::GetTensorElementTypeAndShapeDataReference(value, &type, &dimensions, &rank));
  return {static_cast<Type>(type), {dimensions, rank}, bytes};
}

// Null for an optional input that the node leaves out.
inline const OrtValue* input_value(const OrtKernelContext* context, size_t index) {
  const OrtValue* value = nullptr;
  check(ort::KernelContext_GetInput(context, index, &value));
  return value;
}

inline OrtValue* allocate_output(OrtKernelContext* context, size_t index, const Shape& shape) {
  OrtValue* value = nullptr;
  check(ort::KernelContext_GetOutput(context, index, shape.data(), shape.size(), &value));
  if (!value) throw Error("the node must name every output of the op");
  return value;
}

inline Input as_input(const OrtValue* value) {
  const void* bytes;
  check(ort::GetTensorData(value, &bytes));
  return view(value, bytes);
}

inline Output as_output(OrtValue* value) {
  void* bytes;
  check(ort::GetTensorMutableData(value, &bytes));
  return view(value, bytes);
}

}  // namespace opserve
