#include "python_kernel.h"

#include <pybind11/gil_safe_call_once.h>
#include <pybind11/stl.h>

namespace opserve {
namespace {

py::dtype numpy_type(Type type) {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<py::object> storage;
  const auto load = [] { return py::object(py::module_::import("opserve_ops.datatypes").attr("BY_ONNX")); };
  return storage.call_once_and_store_result(load).get_stored()[py::int_(int{type})].attr("numpy");
}

// With a base object, even None, pybind11 makes a view and not a copy.
template <class Bytes>
py::array view_of(const Tensor<Bytes>& tensor) {
  return py::array(numpy_type(tensor.type), tensor.shape, tensor.bytes, py::none());
}

py::array read_strings(const OrtValue* value, std::span<const int64_t> shape) {
  py::array strings(numpy_type(BYTES), shape);
  auto* slots = static_cast<PyObject**>(strings.mutable_data());
  std::string text;
  for (py::ssize_t index = 0; index < strings.size(); ++index) {
    size_t length;
    check(ort::GetStringTensorElementLength(value, index, &length));
    text.resize(length);
    check(ort::GetStringTensorElement(value, length, index, text.data()));
    Py_XSETREF(slots[index], py::str(text).release().ptr());
  }
  return strings;
}

py::array read_input(const OrtValue* value) {
  const Input input = as_input(value);
  py::array array = input.type == BYTES ? read_strings(value, input.shape) : view_of(input);
  py::detail::array_proxy(array.ptr())->flags &= ~py::detail::npy_api::NPY_ARRAY_WRITEABLE_;
  return array;
}

// Runs `body`, which needs the GIL. Whatever Python raises becomes an Error that holds no Python object.
template <class Body>
auto describing_failure(const Body& body) {
  try {
    return body();
  } catch (const py::error_already_set& raised) {
    if (raised.trace()) PyException_SetTraceback(raised.value().ptr(), raised.trace().ptr());
    const py::object describe = py::module_::import("opserve_ops.declarations").attr("describe_failure");
    throw Error(describe(raised.value()).cast<std::string>());
  }
}

// ANY for an input that the node leaves out.
std::vector<int> input_types(const OrtKernelInfo* node, size_t count) {
  std::vector<int> types(count, ANY);
  for (size_t index = 0; index < count; ++index) {
    OrtTypeInfo* info;
    if (!succeeded(ort::KernelInfo_GetInputTypeInfo(node, index, &info))) continue;
    const std::shared_ptr<OrtTypeInfo> owner(info, ort::ReleaseTypeInfo);
    const OrtTensorTypeAndShapeInfo* tensor;
    check(ort::CastTypeInfoToTensorInfo(info, &tensor));
    if (tensor) check(ort::GetTensorElementType(tensor, &types[index]));
  }
  return types;
}

class PythonKernel final : public Kernel {
 public:
  PythonKernel(py::object run, size_t input_count) : run_(std::move(run)), input_count_(input_count) {}

  ~PythonKernel() override {
    const py::gil_scoped_acquire gil;
    run_ = py::object();
  }

  void compute(OrtKernelContext* context) const override {
    const py::gil_scoped_acquire gil;
    describing_failure([&] { call(context); });
  }

 private:
  void call(OrtKernelContext* context) const {
    py::tuple arguments(1 + input_count_);
    arguments[0] = Outputs{context};
    size_t given;
    check(ort::KernelContext_GetInputCount(context, &given));
    for (size_t index = 0; index < input_count_; ++index) {
      const OrtValue* value = index < given ? input_value(context, index) : nullptr;
      arguments[1 + index] = value ? py::object(read_input(value)) : py::none();
    }
    run_(*arguments);
  }

  py::object run_;
  const size_t input_count_;
};

}  // namespace

size_t Outputs::count() const {
  size_t given;
  check(ort::KernelContext_GetOutputCount(context, &given));
  return given;
}

py::array Outputs::allocate(size_t index, const Shape& shape) const {
  return view_of(as_output(allocate_output(context, index, shape)));
}

void Outputs::write_strings(size_t index, const Shape& shape, const std::vector<std::string_view>& items) const {
  OrtValue* value = allocate_output(context, index, shape);
  for (size_t position = 0; position < items.size(); ++position) {
    char* buffer;
    check(ort::GetResizedStringTensorElementBuffer(value, position, items[position].size(), &buffer));
    items[position].copy(buffer, items[position].size());
  }
}

KernelFactory python_kernels(py::function create, size_t input_count) {
  return [create, input_count](const Attributes& attributes, const OrtKernelInfo* node) {
    const py::gil_scoped_acquire gil;
    return describing_failure([&] {
      py::object run = create(attributes.values, input_types(node, input_count));
      return std::make_unique<PythonKernel>(std::move(run), input_count);
    });
  };
}

}  // namespace opserve
