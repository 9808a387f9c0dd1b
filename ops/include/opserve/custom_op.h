// Presents a declared op to the runtime, whatever language its kernel is in.
#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "opserve/declaration.h"

namespace opserve {

// One node of one session. Several threads may call `compute` at once.
struct Kernel {
  virtual ~Kernel() = default;
  virtual void compute(OrtKernelContext* context) const = 0;
};

using KernelFactory = std::function<std::unique_ptr<Kernel>(const Attributes&, const OrtKernelInfo*)>;

// The runtime has no type variables for custom ops, so it gets one overload for each choice of input types.
class CustomOp {
 public:
  CustomOp(Declaration declared, KernelFactory factory)
      : declaration(std::move(declared)), factory_(std::move(factory)) {
    add_overloads({});
  }
  CustomOp(const CustomOp&) = delete;

  // Sessions point into this object, which must outlive them.
  void add_to(OrtCustomOpDomain* domain) const {
    for (const Overload& overload : overloads_) check(ort::CustomOpDomain_Add(domain, &overload));
  }

  const Declaration declaration;

 private:
  struct Overload : ort::CustomOp {
    const opserve::CustomOp* op;
    std::vector<Type> input_types;
  };

  void add_overloads(std::vector<Type> chosen) {
    if (chosen.size() == declaration.inputs.size()) {
      overloads_.push_back({callbacks(), this, std::move(chosen)});
      return;
    }
    const Parameter& next = declaration.inputs[chosen.size()];
    const std::vector<Type> choices = next.type_like ? std::vector{chosen.at(*next.type_like)} : next.types;
    chosen.push_back(ANY);
    for (const Type type : choices) {
      chosen.back() = type;
      add_overloads(chosen);
    }
  }

  using Handle = const ort::CustomOp*;
  static const Overload& overload(Handle handle) { return *static_cast<const Overload*>(handle); }
  static const Declaration& declared(Handle handle) { return overload(handle).op->declaration; }

  static int output_type(Handle handle, size_t index) {
    const Parameter& output = declared(handle).outputs[index];
    return output.type_like ? overload(handle).input_types[*output.type_like] : output.types.front();
  }

  static OrtStatus* create_kernel(Handle handle, const OrtApi*, const OrtKernelInfo* node, void** kernel) {
    return to_status([&] {
      try {
        *kernel = overload(handle).op->factory_(read_attributes(declared(handle), node), node).release();
      } catch (const Error& error) {  // the runtime names the node when a run fails, but not when a load does
        throw Error("Node '" + node_name(node) + "' (" + declared(handle).name + "): " + error.what());
      }
    });
  }

  static std::string node_name(const OrtKernelInfo* node) {
    size_t size = 0;
    check(ort::KernelInfo_GetNodeName(node, nullptr, &size));
    std::string name(size, 0);
    check(ort::KernelInfo_GetNodeName(node, name.data(), &size));
    return name.c_str();
  }

  static ort::CustomOp callbacks() {
    ort::CustomOp table{};
    table.version = ort::kCustomOpVersion;
    table.GetName = [](Handle op) { return declared(op).name.c_str(); };
    table.GetExecutionProviderType = [](Handle) { return "CPUExecutionProvider"; };
    table.GetInputTypeCount = [](Handle op) { return declared(op).inputs.size(); };
    table.GetOutputTypeCount = [](Handle op) { return declared(op).outputs.size(); };
    table.GetInputType = [](Handle op, size_t index) -> int { return overload(op).input_types[index]; };
    table.GetOutputType = output_type;
    table.GetInputCharacteristic = [](Handle op, size_t index) {
      return declared(op).inputs[index].optional ? ort::kOptional : ort::kRequired;
    };
    table.GetOutputCharacteristic = [](Handle op, size_t index) {
      return declared(op).outputs[index].optional ? ort::kOptional : ort::kRequired;
    };
    table.GetInputMemoryType = [](Handle, size_t) { return ort::kDefaultMemory; };
    table.CreateKernelV2 = create_kernel;
    table.KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      return to_status([&] { static_cast<const Kernel*>(kernel)->compute(context); });
    };
    table.KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
    return table;
  }

  KernelFactory factory_;
  std::vector<Overload> overloads_;
};

}  // namespace opserve
