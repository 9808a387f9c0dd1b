#include <bit>
#include <cmath>
#include <limits>

#include "opserve/op.h"

namespace opserve {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();
constexpr int64_t kBlock = 32;

// exp(x) for x <= 0 or NaN, to about 2e-7, in arithmetic that vectorises: 2^n * exp(r), with r small.
float exp_of_negative(float x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const float shifted = x * 1.44269504f + kRounder;
  const float n = shifted - kRounder;
  const float r = x - n * kLn2High - n * kLn2Low;
  const float series =
      1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  const float power = std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127) << 23);
  return x < -87 ? 0 : series * power;
}

// Summed in pieces, so that a vocabulary's worth of tiny terms is not lost to rounding.
double sum_of_exps(const float* logits, int64_t count, float largest) {
  constexpr int64_t kPiece = 1024;
  double total = 0;
  for (int64_t first = 0; first < count; first += kPiece) {
    const int64_t end = std::min(count, first + kPiece);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = first; i < end; ++i) sum += exp_of_negative(logits[i] - largest);
    total += sum;
  }
  return total;
}

bool any_above(const float* logits, float threshold) {
  int found = 0;
#pragma omp simd reduction(| : found)
  for (int64_t i = 0; i < kBlock; ++i) found |= logits[i] > threshold;
  return found;
}

// A logit and its index as one number, which is larger for a larger logit, then for an earlier index.
int64_t pack(float logit, int64_t index) {
  const int32_t bits = std::bit_cast<int32_t>(std::isnan(logit) ? kLowest : logit);
  const int64_t rank = bits < 0 ? -(bits & INT32_MAX) : bits;
  return rank * (int64_t{1} << 32) + (UINT32_MAX - index);
}

int64_t index_of(int64_t packed) { return UINT32_MAX - (packed & UINT32_MAX); }

// `heap` has its least item first.
void replace_least(int64_t* heap, int64_t size, int64_t item) {
  int64_t place = 0;
  for (int64_t child = 1; child < size; place = child, child = 2 * child + 1) {
    child += child + 1 < size && heap[child + 1] < heap[child];
    if (item < heap[child]) break;
    heap[place] = heap[child];
  }
  heap[place] = item;
}

// Most blocks hold nothing better than the k-th best so far, and one vector comparison skips them.
void find_best(const float* logits, int64_t count, int64_t k, int64_t* best) {
  for (int64_t i = 0; i < k; ++i) best[i] = pack(logits[i], i);
  std::make_heap(best, best + k, std::greater{});
  const auto least = [&] { return std::max(kLowest, logits[index_of(best[0])]); };
  float threshold = least();
  for (int64_t first = k; first < count; first += kBlock) {
    const int64_t end = std::min(count, first + kBlock);
    if (end - first == kBlock && !any_above(logits + first, threshold)) continue;
    for (int64_t i = first; i < end; ++i) {
      if (!(logits[i] > threshold)) continue;
      replace_least(best, k, pack(logits[i], i));
      threshold = least();
    }
  }
  std::sort(best, best + k, std::greater{});
  std::transform(best, best + k, best, index_of);
}

struct SoftmaxTopK {
  static Declaration declare() {
    return {
        .name = "SoftmaxTopK",
        .domain = "ai.opserve",
        .doc = "The k largest probabilities of a softmax over the last axis, best first, and their indices. "
               "Of equal logits the earlier wins. A NaN ranks last, and makes its row's probabilities NaN.",
        .inputs = {{.name = "logits", .types = {FP32}, .doc = "[rows, ..., classes]"}},
        .outputs = {{.name = "probabilities", .types = {FP32}, .doc = "[rows, ..., k]"},
                    {.name = "indices", .types = {INT64}, .doc = "[rows, ..., k]"}},
        .attributes = {{.name = "k", .value = 5, .doc = "From 1 to the number of classes."}},
        .rowwise = true,
    };
  }

  explicit SoftmaxTopK(const Attributes& attributes) : k(attributes.get<int64_t>("k")) {
    if (k < 1) throw Error("k must be at least 1, but is " + std::to_string(k));
  }

  std::string portable() const {
    return R"(
      k = Constant<value_int: int = @k>()
      first = Constant<value_ints = [0]>()
      count = Unsqueeze(k, first)
      best, indices = TopK(logits, count)
      softmax = Softmax<axis = -1>(logits)
      probabilities = GatherElements<axis = -1>(softmax, indices)
    )";
  }

  // One axis alone would be both the rows and the classes, and the op could not be called rowwise.
  Shapes setup(const Shapes& inputs) const {
    Shape shape = inputs[0];
    if (shape.size() < 2 || (known(shape.back()) && (shape.back() < k || shape.back() > UINT32_MAX))) {
      throw Error("logits must be [rows, ..., classes] with at least k = " + std::to_string(k) +
                  " classes and fewer than 2^32, but is " + to_string(shape));
    }
    shape.back() = k;
    return {shape, shape};
  }

  void execute(const Call& call) const {
    const int64_t classes = call.inputs[0].shape.back();
    const float* logits = call.inputs[0].data<float>();
    float* probabilities = call.outputs[0].data<float>();
    int64_t* indices = call.outputs[1].data<int64_t>();
    call.parallel_for(call.inputs[0].size() / classes, 4 * classes, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        execute_row(logits + row * classes, classes, probabilities + row * k, indices + row * k);
      }
    });
  }

  void execute_row(const float* logits, int64_t classes, float* probabilities, int64_t* indices) const {
    find_best(logits, classes, k, indices);
    const float largest = logits[indices[0]];
    const double total = sum_of_exps(logits, classes, largest);
    for (int64_t i = 0; i < k; ++i) {
      probabilities[i] = static_cast<float>(exp_of_negative(logits[indices[i]] - largest) / total);
    }
  }

  const int64_t k;
};

const Registration<SoftmaxTopK> registration;

}  // namespace
}  // namespace opserve
