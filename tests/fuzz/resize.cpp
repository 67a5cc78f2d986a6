// Crop boxes and the resize, on an image that repeats the input's bytes.
#include <cmath>
#include <vector>

#include "check.h"
#include "image/cropper.h"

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
  } else if (setting[2] & 4) {
    cropping.shorter =
        std::max(cropping.out.width, cropping.out.height) + setting[3] * setting[4] / 4;
  } else {
    cropping.resized = {cropping.out.width + setting[3], cropping.out.height + setting[4]};
  }
  cropping.check();
  return cropping;
}

void check_axis(const Axis& axis, int64_t length, int64_t outputs) {
  CHECK(0 <= axis.source.start && axis.source.start < axis.source.stop &&
        axis.source.stop <= length);
  CHECK(0 <= axis.kept.start && axis.kept.length() == outputs && axis.kept.stop <= axis.scaled);
  Filter filter;
  filter.build(axis);
  for (int64_t i = 0; i < outputs; ++i) {
    const Span taps = filter.taps(i);
    CHECK(axis.source.start <= taps.start && taps.start < taps.stop &&
          taps.stop <= axis.source.stop);
    int total = 0;
    for (int64_t tap = 0; tap < taps.length(); ++tap) {
      CHECK(filter.weights(i)[tap] >= 0);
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
  const Crop crop = cropping.choose(image, input[9], input[10]);
  check_axis(crop.x, image.width, cropping.out.width);
  check_axis(crop.y, image.height, cropping.out.height);

  const size_t count = 3 * image.width * image.height, given = size - kSettings;
  const auto pixels = fuzz::exact<uint8_t>(count);
  for (size_t at = 0; at < count; at += given) {
    std::memcpy(&pixels[at], input + kSettings, std::min(given, count - at));
  }
  const int64_t item = 1 << input[11] % 4, items = 3 * cropping.out.width * cropping.out.height;
  const auto levels = fuzz::exact<uint8_t>(3 * 256 * item);
  for (int level = 0; level < 3 * 256; ++level) std::memset(&levels[level * item], level, item);

  const auto plain = fuzz::exact<uint8_t>(items), fast = fuzz::exact<uint8_t>(items * item);
  std::make_unique<Cropper>(Isa::kPortable)
      ->from_pixels(pixels.get(), image.width, crop, {plain.get()});
  std::make_unique<Cropper>(best_isa())
      ->from_pixels(pixels.get(), image.width, crop, {fast.get(), item, levels.get()});
  for (int64_t at = 0; at < items * item; ++at) CHECK(fast[at] == plain[at / item]);
  return 0;
}
