#include <cmath>

#include "opserve/op.h"

namespace opserve {
namespace {

// The floors of sentence-transformers, which turn a row with no tokens into zeros.
constexpr float kLeastCount = 1e-9f;
constexpr float kLeastLength = 1e-12f;

void divide(float* values, int64_t width, float divisor) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) values[i] /= divisor;
}

// One token at a time: several at once would save stores, but defeat the processor's prefetcher.
template <class Mask>
void mean(const float* tokens, const Mask* mask, int64_t length, int64_t width, float* result) {
  std::fill_n(result, width, 0.0f);
  float count = 0;
  for (int64_t token = 0; token < length; ++token, tokens += width) {
    const float weight = static_cast<float>(mask[token]);
    count += weight;
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) result[i] += weight * tokens[i];
  }
  divide(result, width, std::max(count, kLeastCount));
}

void normalize(float* values, int64_t width) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < width; ++i) squares += values[i] * values[i];
  divide(values, width, std::max(std::sqrt(squares), kLeastLength));
}

struct MeanPool {
  static Declaration declare() {
    return {
        .name = "MeanPool",
        .domain = "ai.opserve",
        .doc = "The mean of each row's token embeddings, weighted by the attention mask. "
               "A row with no tokens gives zeros.",
        .inputs = {{.name = "embeddings", .types = {FP32}, .doc = "[rows, tokens, width]"},
                   {.name = "mask", .types = {INT64, INT32, BOOL, FP32}, .doc = "[rows, tokens]"}},
        .outputs = {{.name = "pooled", .types = {FP32}, .doc = "[rows, width]"}},
        .attributes = {{.name = "normalize", .value = 0, .doc = "1 scales each result to an L2 length of 1."}},
        .rowwise = true,
    };
  }

  explicit MeanPool(const Attributes& attributes) : unit_length(attributes.get<int64_t>("normalize") != 0) {}

  std::string portable() const {
    const std::string pool = R"(
      one = Constant<value_ints = [1]>()
      two = Constant<value_ints = [2]>()
      least_count = Constant<value_float = 1e-9>()
      weights = Cast<to = 1>(mask)
      column = Unsqueeze(weights, two)
      weighted = Mul(embeddings, column)
      sum = ReduceSum<keepdims = 0>(weighted, one)
      count = ReduceSum(weights, one)
      safe_count = Max(count, least_count)
    )";
    if (!unit_length) return pool + "pooled = Div(sum, safe_count)";
    return pool + R"(
      mean = Div(sum, safe_count)
      least_length = Constant<value_float = 1e-12>()
      squares = Mul(mean, mean)
      square_sum = ReduceSum(squares, one)
      length = Sqrt(square_sum)
      safe_length = Max(length, least_length)
      pooled = Div(mean, safe_length)
    )";
  }

  Shapes setup(const Shapes& inputs) const {
    const Shape &tokens = inputs[0], &mask = inputs[1];
    if (tokens.size() != 3 || mask.size() != 2 || differ(tokens[0], mask[0]) || differ(tokens[1], mask[1])) {
      throw Error("embeddings must be [rows, tokens, width] and mask [rows, tokens], but they are " +
                  to_string(tokens) + " and " + to_string(mask));
    }
    return {{tokens[0] == kUnknown ? mask[0] : tokens[0], tokens[2]}};
  }

  void execute(const Call& call) const {
    const auto shape = call.inputs[0].shape;
    const int64_t length = shape[1], width = shape[2];
    const float* tokens = call.inputs[0].data<float>();
    float* pooled = call.outputs[0].data<float>();
    with_type<int64_t, int32_t, bool, float>(call.inputs[1].type, [&]<class Mask>(Mask) {
      const Mask* mask = call.inputs[1].data<Mask>();
      call.parallel_for(shape[0], length * width, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          mean(tokens + row * length * width, mask + row * length, length, width, pooled + row * width);
          if (unit_length) normalize(pooled + row * width, width);
        }
      });
    });
  }

  const bool unit_length;
};

const Registration<MeanPool> registration;

}  // namespace
}  // namespace opserve
