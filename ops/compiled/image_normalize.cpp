#include <cmath>

#include "opserve/op.h"

namespace opserve {
namespace {

// Small enough that the pixels stay in the first-level cache while each channel is picked out of them.
constexpr int64_t kBlockPixels = 4096;

// `Stride` is a compile-time constant for the usual channel counts, which lets the loop use byte shuffles.
template <class Stride>
void convert(const uint8_t* source, Stride stride, int64_t count, float gain, float offset, float* target) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) target[i] = static_cast<float>(source[i * stride]) * gain + offset;
}

template <class Body>
void with_stride(int64_t channels, const Body& body) {
  if (channels == 1) return body(std::integral_constant<int64_t, 1>{});
  if (channels == 3) return body(std::integral_constant<int64_t, 3>{});
  if (channels == 4) return body(std::integral_constant<int64_t, 4>{});
  body(channels);
}

struct ImageNormalize {
  static Declaration declare() {
    return {
        .name = "ImageNormalize",
        .domain = "ai.opserve",
        .doc = "Turns pixels into a vision model's input: (pixel * scale - mean) / std, channels first. "
               "The defaults are ImageNet's.",
        .inputs = {{.name = "pixels", .types = {UINT8}, .doc = "[images, height, width, channels]"}},
        .outputs = {{.name = "normalized", .types = {FP32}, .doc = "[images, channels, height, width]"}},
        .attributes = {{.name = "mean", .value = Floats{0.485f, 0.456f, 0.406f}, .doc = "One for each channel."},
                       {.name = "std", .value = Floats{0.229f, 0.224f, 0.225f}, .doc = "One for each channel."},
                       {.name = "scale", .value = 1.0f / 255, .doc = "1 if mean and std are in pixel values."}},
        .rowwise = true,
    };
  }

  explicit ImageNormalize(const Attributes& attributes) {
    const Floats &mean = attributes.get<Floats>("mean"), &deviation = attributes.get<Floats>("std");
    if (mean.empty() || mean.size() != deviation.size()) {
      throw Error("mean and std must each have one value for each channel, but have " +
                  std::to_string(mean.size()) + " and " + std::to_string(deviation.size()));
    }
    for (size_t channel = 0; channel < mean.size(); ++channel) {
      gains.push_back(attributes.get<float>("scale") / deviation[channel]);
      offsets.push_back(-mean[channel] / deviation[channel]);
      if (!std::isfinite(gains.back()) || !std::isfinite(offsets.back())) {
        throw Error("mean, std and scale must be finite, and std must not be 0");
      }
    }
  }

  std::string portable() const {
    return R"(
      mean = Constant<value_floats: floats = @mean>()
      std = Constant<value_floats: floats = @std>()
      scale = Constant<value_float: float = @scale>()
      plane = Constant<value_ints = [1, 2]>()
      means = Unsqueeze(mean, plane)
      stds = Unsqueeze(std, plane)
      gains = Div(scale, stds)
      offsets = Div(means, stds)
      planar = Transpose<perm = [0, 3, 1, 2]>(pixels)
      floats = Cast<to = 1>(planar)
      scaled = Mul(floats, gains)
      normalized = Sub(scaled, offsets)
    )";
  }

  Shapes setup(const Shapes& inputs) const {
    const Shape& shape = inputs[0];
    const int64_t channels = std::ssize(gains);
    if (shape.size() != 4 || differ(shape[3], channels)) {
      throw Error("pixels must be [images, height, width, " + std::to_string(channels) +
                  "], with a channel for each value of mean and std, but is " + to_string(shape));
    }
    return {{shape[0], channels, shape[1], shape[2]}};
  }

  void execute(const Call& call) const {
    const auto shape = call.inputs[0].shape;
    const int64_t area = shape[1] * shape[2], blocks = (area + kBlockPixels - 1) / kBlockPixels;
    const uint8_t* pixels = call.inputs[0].data<uint8_t>();
    float* planes = call.outputs[0].data<float>();
    const int64_t block_cost = std::min(area, kBlockPixels) * shape[3];
    with_stride(shape[3], [&](auto channels) {
      call.parallel_for(shape[0] * blocks, block_cost, [&](int64_t begin, int64_t end) {
        for (int64_t block = begin; block < end; ++block) {
          const int64_t image = block / blocks, first = block % blocks * kBlockPixels;
          for (int64_t channel = 0; channel < channels; ++channel) {
            convert(pixels + (image * area + first) * channels + channel, channels,
                    std::min(kBlockPixels, area - first), gains[channel], offsets[channel],
                    planes + (image * channels + channel) * area + first);
          }
        }
      });
    });
  }

  Floats gains, offsets;
};

const Registration<ImageNormalize> registration;

}  // namespace
}  // namespace opserve
