#include "opserve/op.h"

namespace opserve {
namespace {

struct Bincount {
  static Declaration declare() {
    return {
        .name = "Bincount",
        .doc = "Counts how often each of 0 to bins - 1 occurs in each row. Other values are ignored.",
        .inputs = {{.name = "values", .types = {INT64}}},
        .outputs = {{.name = "counts", .types = {INT64}}},
        .attributes = {{.name = "bins", .value = 10}},
        .rowwise = true,
    };
  }

  explicit Bincount(const Attributes& attributes) : bins(attributes.get<int64_t>("bins")) {
    if (bins < 1) throw Error("bins must be at least 1");
  }

  Shapes setup(const Shapes& inputs) const {
    const Shape& values = inputs[0];
    if (values.size() != 2) throw Error("values must be [rows, length], but is " + to_string(values));
    return {{values[0], bins}};
  }

  void execute(const Call& call) const {
    const int64_t rows = call.inputs[0].shape[0], length = call.inputs[0].shape[1];
    const int64_t* values = call.inputs[0].data<int64_t>();
    int64_t* counts = call.outputs[0].data<int64_t>();
    call.parallel_for(rows, length + bins, [&](int64_t begin, int64_t end) {
      std::fill(counts + begin * bins, counts + end * bins, 0);
      for (int64_t row = begin; row < end; ++row) {
        for (const int64_t value : std::span(values + row * length, length)) {
          if (0 <= value && value < bins) ++counts[row * bins + value];
        }
      }
    });
  }

  std::string portable() const {
    return R"(
      zero = Constant<value_int = 0>()
      step = Constant<value_int = 1>()
      limit = Constant<value_int: int = @bins>()
      one = Constant<value_ints = [1]>()
      two = Constant<value_ints = [2]>()
      candidates = Range(zero, limit, step)
      column = Unsqueeze(values, two)
      matches = Equal(column, candidates)
      ones = Cast<to = 7>(matches)
      counts = ReduceSum<keepdims = 0>(ones, one)
    )";
  }

  const int64_t bins;
};

const Registration<Bincount> registration;

}  // namespace
}  // namespace opserve
