#include <bit>
#include <cmath>

#include "int8_products.h"
#include "opserve/op.h"

namespace opserve {
namespace {

using namespace int8;

constexpr int64_t kWidest = 1 << 15;  // so that no sum overflows, with the zero point's share in it
constexpr float kLeastPeak = 1e-30f;
constexpr int64_t kChunkRows = 512;  // quantised at a time, which bounds the memory for them
constexpr int64_t kBlockRows = 64;   // stay in the cache while the panels pass by

int64_t pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }

struct QuantizedRows {
  std::vector<int8_t> values;
  int32_t sums[kChunkRows];
  float steps[kChunkRows];
};

// The bits of a float without its sign compare as it does, with NaN largest. So a NaN reaches the step.
float peak_of(const float* x, const float* gains, int64_t width) {
  int32_t peak = std::bit_cast<int32_t>(kLeastPeak);
#pragma omp simd reduction(max : peak)
  for (int64_t i = 0; i < width; ++i) {
    const int32_t size = std::bit_cast<int32_t>(x[i] * gains[i]) & INT32_MAX;
    peak = size > peak ? size : peak;
  }
  return std::bit_cast<float>(peak);
}

int32_t quantize(const float* x, const float* gains, int64_t width, float factor, int8_t* values) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  int32_t sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < width; ++i) {
    const auto value = static_cast<int8_t>(std::bit_cast<int32_t>(x[i] * gains[i] * factor + kRounder));
    values[i] = value;
    sum += value;
  }
  return sum;
}

struct Int8MatMul {
  static Declaration declare() {
    return {
        .name = "Int8MatMul",
        .domain = "ai.opserve",
        .doc = "A dense layer in 8 bits, as `opserve optimize` writes it. Each vector of x * gains is rounded to "
               "127 steps of its own largest value, so no row affects another. A vector with a NaN or an "
               "infinity gives no finite value.",
        .inputs = {{.name = "x", .types = {FP32}, .doc = "[rows, ..., width], with a width of at most 32768"},
                   {.name = "gains", .types = {FP32}, .doc = "[width]"},
                   {.name = "weights",
                    .types = {UINT8},
                    .doc = "[columns / 32, width / 4, 32, 4], both rounded up, with 128 for zero"},
                   {.name = "scales", .types = {FP32}, .doc = "[columns]: what one step of a weight is worth"},
                   {.name = "bias", .types = {FP32}, .doc = "[columns]"}},
        .outputs = {{.name = "y", .types = {FP32}, .doc = "[rows, ..., columns]"}},
        .rowwise = true,
    };
  }

  // Unsigned weights keep the runtime from its kernel that saturates.
  std::string portable() const {
    return R"(
      origin = Constant<value = int64[2] {0, 0}>()
      last = Constant<value = int64[1] {-1}>()
      one = Constant<value = float {1}>()
      levels = Constant<value = float {127}>()
      least_peak = Constant<value = float {1e-30}>()
      zero_point = Constant<value = uint8 {128}>()
      width = Shape(gains)
      columns = Shape(scales)
      matrix_shape = Concat<axis = 0>(width, columns)
      turned = Transpose<perm = [1, 3, 0, 2]>(weights)
      padded = Flatten<axis = 2>(turned)
      matrix = Slice(padded, origin, matrix_shape)
      evened = Mul(x, gains)
      sizes = Abs(evened)
      largest = ReduceMax(sizes, last)
      peak = Max(largest, least_peak)
      factor = Div(levels, peak)
      spread = Mul(evened, factor)
      quantized = QuantizeLinear(spread, one, zero_point)
      sums = MatMulInteger(quantized, matrix, zero_point, zero_point)
      counted = Cast<to = 1>(sums)
      step = Div(peak, levels)
      by_row = Mul(counted, step)
      product = Mul(by_row, scales)
      y = Add(product, bias)
    )";
  }

  Shapes setup(const Shapes& inputs) const {
    const Shape &x = inputs[0], &gains = inputs[1], &weights = inputs[2], &scales = inputs[3], &bias = inputs[4];
    if (x.size() < 2 || gains.size() != 1 || differ(x.back(), gains[0]) || gains[0] > kWidest) {
      throw Error("x must be [rows, ..., width] and gains [width], with a width of at most " +
                  std::to_string(kWidest) + ", but they are " + to_string(x) + " and " + to_string(gains));
    }
    if (scales.size() != 1 || bias.size() != 1 || differ(scales[0], bias[0])) {
      throw Error("scales and bias must both be [columns], but are " + to_string(scales) + " and " +
                  to_string(bias));
    }
    const Shape packed = {known(scales[0]) ? pieces(scales[0], kColumns) : kUnknown,
                          known(gains[0]) ? pieces(gains[0], kGroup) : kUnknown, kColumns, kGroup};
    if (!std::ranges::equal(weights, packed, std::not_fn(differ))) {
      throw Error("weights must be " + to_string(packed) + ", but is " + to_string(weights));
    }
    Shape y = x;
    y.back() = scales[0];
    return {y};
  }

  void execute(const Call& call) const {
    const int64_t columns = call.inputs[3].size();
    const int64_t rows = columns ? call.outputs[0].size() / columns : 0;
    thread_local QuantizedRows quantized;
    for (int64_t first = 0; first < rows; first += kChunkRows) {
      const int64_t count = std::min(kChunkRows, rows - first);
      quantize_rows(call, first, count, quantized);
      multiply_rows(call, quantized, count, call.outputs[0].data<float>() + first * columns);
    }
  }

  static void quantize_rows(const Call& call, int64_t first, int64_t count, QuantizedRows& quantized) {
    const int64_t width = call.inputs[1].size(), padded = pieces(width, kGroup) * kGroup;
    const float *x = call.inputs[0].data<float>() + first * width, *gains = call.inputs[1].data<float>();
    quantized.values.resize(std::max<size_t>(quantized.values.size(), count * padded));
    call.parallel_for(count, 4 * width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        int8_t* values = quantized.values.data() + row * padded;
        const float peak = peak_of(x + row * width, gains, width);
        quantized.sums[row] = quantize(x + row * width, gains, width, 127 / peak, values);
        quantized.steps[row] = peak / 127;
        std::fill(values + width, values + padded, 0);
      }
    });
  }

  static void multiply_rows(const Call& call, const QuantizedRows& quantized, int64_t count, float* y) {
    const auto shape = call.inputs[2].shape;
    const int64_t panels = shape[0], width = shape[1] * kGroup, columns = call.inputs[3].size();
    const uint8_t* weights = call.inputs[2].data<uint8_t>();
    const float *scales = call.inputs[3].data<float>(), *bias = call.inputs[4].data<float>();
    const Product multiply = chosen_product();
    const int64_t cost = std::clamp<int64_t>(count, kRows, kBlockRows) * width;
    call.parallel_for(pieces(count, kBlockRows) * panels, cost, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const int64_t block = item / panels * kBlockRows, column = item % panels * kColumns;
        const int64_t used = std::min(kColumns, columns - column);
        for (int64_t first = block; first < std::min(count, block + kBlockRows); first += kRows) {
          const int rows = static_cast<int>(std::min<int64_t>(kRows, count - first));
          alignas(64) Sums sums;
          multiply({quantized.values.data() + first * width, quantized.sums + first, weights + column * width, width},
                   rows, sums);
          for (int row = 0; row < rows; ++row) {
            rescale(sums[row], quantized.steps[first + row], scales + column, bias + column, used,
                    y + (first + row) * columns + column);
          }
        }
      }
    });
  }

  static void rescale(const int32_t* sums, float step, const float* scales, const float* bias, int64_t count,
                      float* y) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) y[i] = static_cast<float>(sums[i]) * step * scales[i] + bias[i];
  }
};

const Registration<Int8MatMul> registration;

}  // namespace
}  // namespace opserve
