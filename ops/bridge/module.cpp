// opserve_ops._bridge: the parts of the runtime's C interface that its Python binding leaves out.
#include <pybind11/conduit/pybind11_conduit_v1.h>
#include <pybind11/stl.h>

#include <deque>

#include "python_kernel.h"

// The conduit matches types by name, and only a complete type has a typeid.
struct OrtRunOptions {};

namespace opserve {
namespace {

const ort::ApiBase* api_base = nullptr;
thread_local OrtSessionOptions* last_options = nullptr;

// Loading this module as a library of ops makes the runtime hand over its function table and the
// C object behind `options`.
OrtSessionOptions* unwrap(const py::object& options) {
  options.attr("register_custom_ops_library")(py::module_::import("opserve_ops._bridge").attr("__file__"));
  return last_options;
}

using ParameterFields = std::tuple<std::vector<int>, std::optional<size_t>, bool>;
using AttributeFields = std::tuple<std::string, std::string, std::optional<py::object>>;

std::vector<Parameter> to_parameters(const std::vector<ParameterFields>& all) {
  std::vector<Parameter> parameters;
  for (const auto& [codes, type_like, optional] : all) {
    parameters.push_back({.name = "", .type_like = type_like, .optional = optional});
    for (const int code : codes) parameters.back().types.push_back(static_cast<Type>(code));
  }
  return parameters;
}

Attribute to_attribute(const AttributeFields& fields) {
  const auto& [name, kind, given] = fields;
  const Value blanks[] = {int64_t{}, float{}, std::string{}, Ints{}, Floats{}};
  Value value = blanks[std::ranges::find(kValueKinds, kind) - kValueKinds];
  if (given) std::visit([&given = given]<class T>(T& held) { held = given->cast<T>(); }, value);
  return {.name = name, .value = value, .required = !given};
}

// The ops of one domain in one session. Never freed: the session calls into it as it is destroyed, and
// Python promises no order of destruction.
class Domain {
 public:
  Domain(const py::object& options, std::string name) : name_(std::move(name)) {
    OrtSessionOptions* unwrapped = unwrap(options);
    check(ort::CreateCustomOpDomain(name_.c_str(), &domain_));
    check(ort::AddCustomOpDomain(unwrapped, domain_));
  }

  void add_library(uintptr_t add_ops) {
    using AddOps = OrtStatus* (*)(const ort::ApiBase*, const char*, OrtCustomOpDomain*);
    check(reinterpret_cast<AddOps>(add_ops)(api_base, name_.c_str(), domain_));
  }

  void add_op(const std::string& name, const std::vector<ParameterFields>& inputs,
              const std::vector<ParameterFields>& outputs, const std::vector<AttributeFields>& attributes,
              const py::function& create) {
    Declaration op{.name = name, .inputs = to_parameters(inputs), .outputs = to_parameters(outputs)};
    for (const AttributeFields& fields : attributes) op.attributes.push_back(to_attribute(fields));
    ops_.emplace_back(std::move(op), python_kernels(create, inputs.size())).add_to(domain_);
  }

 private:
  const std::string name_;
  OrtCustomOpDomain* domain_ = nullptr;
  std::deque<CustomOp> ops_;
};

void enable_profiling(const py::object& run_options, const std::string& prefix) {
  if (!api_base) unwrap(py::module_::import("onnxruntime").attr("SessionOptions")());
  if (!api_base->GetApi(ort::kProfilingApiVersion)) throw Error("it is older than 1.25");
  auto* options = pybind11_conduit_v1::get_type_pointer_ephemeral<OrtRunOptions>(run_options.ptr());
  PyErr_Clear();
  if (!options) throw Error("its Python binding was built with an incompatible pybind11 or C++ library");
  check(ort::RunOptionsEnableProfiling(options, prefix.c_str()));
}

}  // namespace

extern "C" [[gnu::visibility("default")]] OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                      const ort::ApiBase* base) noexcept {
  api_base = base;
  last_options = options;
  return connect(base);
}

PYBIND11_MODULE(_bridge, module) {
  py::class_<Outputs>(module, "Outputs")
      .def("count", &Outputs::count)
      .def("allocate", &Outputs::allocate)
      .def("write_strings", &Outputs::write_strings);
  py::class_<Domain, std::unique_ptr<Domain, py::nodelete>>(module, "Domain")
      .def(py::init<const py::object&, std::string>())
      .def("add_library", &Domain::add_library)
      .def("add_op", &Domain::add_op);
  module.def("enable_profiling", enable_profiling);
  module.def("address", [](const py::array& array) { return reinterpret_cast<uintptr_t>(array.data()); });
}

}  // namespace opserve
