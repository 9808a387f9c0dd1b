// A node whose work is done by a Python callable, on NumPy views of the runtime's buffers.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "opserve/custom_op.h"

namespace opserve {

namespace py = pybind11;

// Lets the callable make the outputs of one call.
struct Outputs {
  OrtKernelContext* context;

  size_t count() const;  // of the node, which may leave optional outputs off the end
  py::array allocate(size_t index, const Shape& shape) const;
  void write_strings(size_t index, const Shape& shape, const std::vector<std::string_view>& items) const;
};

// `create(attributes, input_types)` is called once for each node, and returns its `run(outputs, *inputs)`.
// The runtime reuses the inputs' buffers once `run` returns, so `run` must give a user's code copies.
KernelFactory python_kernels(py::function create, size_t input_count);

}  // namespace opserve
