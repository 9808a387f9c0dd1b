#include "opserve/op.h"

namespace opserve {
namespace {

template <class T>
T add(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    using Bits = std::make_unsigned_t<T>;  // signed overflow is undefined, and Add wraps
    return static_cast<T>(static_cast<Bits>(a) + static_cast<Bits>(b));
  } else {
    return a + b;
  }
}

struct AddVectors {
  static Declaration declare() {
    return {
        .name = "AddVectors",
        .domain = "ai.opserve",
        .doc = "C = A + B, element by element. The shapes must be equal: nothing is broadcast.",
        .inputs = {{.name = "A", .types = {FP32, FP64, INT32, INT64}}, {.name = "B", .type_like = 0}},
        .outputs = {{.name = "C", .type_like = 0}},
        .rowwise = true,
    };
  }

  std::string portable() const { return "C = Add(A, B)"; }

  Shapes setup(const Shapes& inputs) const {
    const Shape &a = inputs[0], &b = inputs[1];
    if (!std::ranges::equal(a, b, std::not_fn(differ))) {
      throw Error("A and B must have equal shapes, but have " + to_string(a) + " and " + to_string(b) +
                  "; use Add to broadcast");
    }
    Shapes outputs(1, a);
    for (size_t axis = 0; axis < a.size(); ++axis) {
      if (known(b[axis]) || a[axis] == kUnknown) outputs[0][axis] = b[axis];
    }
    return outputs;
  }

  void execute(const Call& call) const {
    with_type<float, double, int32_t, int64_t>(call.inputs[0].type, [&]<class T>(T) {
      const T* a = call.inputs[0].data<T>();
      const T* b = call.inputs[1].data<T>();
      T* c = call.outputs[0].data<T>();
      call.parallel_for(call.outputs[0].size(), 1, [=](int64_t begin, int64_t end) {
        // This waits on memory. Two halves at once keep more loads in flight, and wider vectors would
        // straddle cache lines, because a caller's arrays are often aligned to only 16 bytes.
        const int64_t half = (end - begin) / 2;
#pragma omp simd simdlen(4)
        for (int64_t i = begin; i < begin + half; ++i) {
          c[i] = add(a[i], b[i]);
          c[i + half] = add(a[i + half], b[i + half]);
        }
        if ((end - begin) % 2) c[end - 1] = add(a[end - 1], b[end - 1]);
      });
    });
  }
};

const Registration<AddVectors> registration;

}  // namespace
}  // namespace opserve
