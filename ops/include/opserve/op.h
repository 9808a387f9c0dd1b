// All that a compiled op includes. An op is a class with these members, and one Registration:
//
//   static Declaration declare();
//   explicit Op(const Attributes&);            // optional; checks and keeps the attributes
//   Shapes setup(const Shapes& inputs) const;  // checks the inputs' shapes and gives the outputs'
//   void execute(const Call&) const;
//   std::string portable() const;              // optional; its meaning, as standard nodes in ONNX's text syntax
#pragma once

#include <memory>
#include <type_traits>

#include "opserve/call.h"
#include "opserve/custom_op.h"
#include "opserve/library.h"

namespace opserve {

template <class Op>
class Registration {
 public:
  Registration() { library_ops().push_back({&custom_op_, infer, portable}); }

 private:
  static Op make(const Attributes& attributes) {
    if constexpr (std::is_constructible_v<Op, const Attributes&>) {
      return Op(attributes);
    } else {
      return Op();
    }
  }

  static Shapes infer(const Attributes& attributes, const Shapes& inputs) {
    return make(attributes).setup(inputs);
  }

  // Empty for an op that has none. The op is made all the same, because that checks the attributes.
  static std::string portable(const Attributes& attributes) {
    [[maybe_unused]] Op op = make(attributes);
    if constexpr (requires { op.portable(); }) {
      return op.portable();
    } else {
      return "";
    }
  }

  struct Node final : Kernel {
    Node(const Attributes& attributes, size_t count) : op(make(attributes)), input_count(count) {}

    void compute(OrtKernelContext* context) const override {
      // Reused, because on a small tensor allocating these would take longer than the op does.
      thread_local Call call;
      thread_local Shapes shapes;
      call.context = context;
      call.inputs.clear();
      call.outputs.clear();
      shapes.resize(input_count);
      for (size_t index = 0; index < input_count; ++index) {
        const Input& input = call.inputs.emplace_back(as_input(input_value(context, index)));
        shapes[index].assign(input.shape.begin(), input.shape.end());
      }
      for (const Shape& shape : op.setup(shapes)) {
        call.outputs.push_back(as_output(allocate_output(context, call.outputs.size(), shape)));
      }
      op.execute(call);
    }

    const Op op;
    const size_t input_count;
  };

  const CustomOp custom_op_{Op::declare(), [this](const Attributes& attributes, const OrtKernelInfo*) {
                              return std::make_unique<Node>(attributes, custom_op_.declaration.inputs.size());
                            }};
};

}  // namespace opserve
