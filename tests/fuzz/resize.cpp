// Crop boxes, the resize and a PNG's filters, on an image that repeats the input's bytes.
#include <cmath>
#include <vector>

#include "check.h"
#include "image/cropper.h"
#include "image/png_filters.h"

using namespace ringfeed::image;

namespace {

constexpr size_t kSettings = 12;

Cropping cropping_of(const uint8_t* setting) {
  Cropping cropping;
  cropping.out = {1 + setting[0] % 40, 1 + setting[1] % 12};
  cropping.flip = setting[2] & 1;
  if (setting[2] & 2) {
    cropping.scale = Range{setting[3] / 255.0, (setting[3] + setting[4]) / 255.0};
    const double ratio = std::exp2((setting[5] - 128) / 16.0);
    cropping.ratio = {ratio, ratio * (1 + setting[2] / 16)};
  } else {
    cropping.covers = setting[2] & 4;
    cropping.slides = setting[2] & 8;
    cropping.resized = {cropping.out.width + setting[3], cropping.out.height + setting[4]};
  }
  cropping.interpolation = Interpolation(setting[11] / 4 % 3);
  cropping.check();
  return cropping;
}

template <int kChannels>
void check_filters(const uint8_t* input, size_t size) {
  const size_t row = kChannels * (1 + input[0] % 5), rows = size / (1 + row);
  const auto stored = fuzz::exact_copy(input, rows * (1 + row));
  const auto out = fuzz::exact<uint8_t>(rows * row);
  for (size_t i = 0; i < rows; ++i) stored[i * (1 + row)] %= 5;
  CHECK(png::unfilter<kChannels>(stored.get(), rows, row, out.get()));
}

void check_axis(const Axis& axis, Interpolation interpolation, int64_t length, int64_t outputs) {
  CHECK(0 <= axis.source.start && axis.source.start < axis.source.stop &&
        axis.source.stop <= length);
  CHECK(0 <= axis.kept.start && axis.kept.length() == outputs && axis.kept.stop <= axis.scaled);
  Filter filter;
  filter.build(axis, interpolation);
  for (int64_t i = 0; i < outputs; ++i) {
    const Span taps = filter.taps(i);
    CHECK(axis.source.start <= taps.start && taps.start < taps.stop &&
          taps.stop <= axis.source.stop);
    int total = 0;
    for (int64_t tap = 0; tap < taps.length(); ++tap) {
      CHECK(filter.weights(i)[tap] >= 0 || interpolation == Interpolation::kBicubic);
      total += filter.weights(i)[tap];
    }
    CHECK(total == 1 << kWeightBits);
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  if (size <= kSettings) return 0;
  const Cropping cropping = cropping_of(input);
  Size image{1 + input[6] % 128, 1 + input[7] % 32};
  if (input[8] >= 240) image = {1 + input[6] * 16, 1 + input[7] % 3};
  if (input[8] >= 248) std::swap(image.width, image.height);
  const Crop crop = cropping.follow({1 + input[9], 1 + input[10]}, image, input[9], input[10]);
  check_axis(crop.x, crop.interpolation, image.width, cropping.out.width);
  check_axis(crop.y, crop.interpolation, image.height, cropping.out.height);

  (input[8] % 2 ? check_filters<1> : check_filters<3>)(input, size);

  const int64_t channels = 3 + input[8] % 2;
  const size_t count = channels * image.width * image.height, given = size - kSettings;
  const auto pixels = fuzz::exact<uint8_t>(count);
  for (size_t at = 0; at < count; at += given) {
    std::memcpy(&pixels[at], input + kSettings, std::min(given, count - at));
  }
  const Pixels source{pixels.get(), image, channels, channels * image.width};
  const int64_t delivered = input[11] & 128 ? 1 : 3;
  const int64_t item = 1 << input[11] % 4,
                items = delivered * cropping.out.width * cropping.out.height;
  const auto levels = fuzz::exact<uint8_t>(3 * 256 * item);
  for (int level = 0; level < 3 * 256; ++level) std::memset(&levels[level * item], level, item);

  const auto plain = fuzz::exact<uint8_t>(items), fast = fuzz::exact<uint8_t>(items * item);
  std::make_unique<Cropper>(Isa::kPortable)
      ->from_pixels(source, crop, {plain.get(), 1, nullptr, delivered});
  std::make_unique<Cropper>(best_isa())
      ->from_pixels(source, crop, {fast.get(), item, levels.get(), delivered});
  for (int64_t at = 0; at < items * item; ++at) CHECK(fast[at] == plain[at / item]);
  return 0;
}
