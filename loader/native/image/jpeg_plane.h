// One component's samples around a region, and its rows at the image's full resolution.
#pragma once

#include "image/pixels.h"
#include "image/vectors.h"

namespace ringfeed::image::jpeg {

// A component at half resolution is interpolated as libjpeg does it: three parts of the nearest
// sample to one of the next, rounded up and down in turn, with the image's edges repeated.
class Plane {
 public:
  int64_t stride = 0;

  // `covered` is in the image's pixels, and is made of whole MCUs.
  void place(Size image, Region covered, bool half_wide, bool half_high) {
    x_shift_ = half_wide;
    y_shift_ = half_high;
    left_ = covered.x.start >> x_shift_;
    top_ = covered.y.start >> y_shift_;
    // Only samples within the image are interpolated, and only those were sure to be decoded.
    right_ = (std::min(covered.x.stop, image.width) - 1) >> x_shift_;
    bottom_ = (std::min(covered.y.stop, image.height) - 1) >> y_shift_;
    stride = covered.x.length() >> x_shift_;
    samples_ = memory_.reserve(stride * (covered.y.length() >> y_shift_) + kSlack);
    sums_ = sum_memory_.reserve(stride + 2);
    row_ = row_memory_.reserve(covered.x.length() + kSlack);
  }

  uint8_t* samples() const { return samples_; }

  // Pixels `x` of the image's row `y`, followed by slack. They are valid until the next call.
  const uint8_t* row(Isa isa, int64_t y, Span x) {
    const uint8_t* near = samples_ + ((y >> y_shift_) - top_) * stride;
    const int64_t offset = x.start - (left_ << x_shift_);
    if (!x_shift_ && !y_shift_) return near + offset;
    const bool is_lower = y % 2;
    const uint8_t* far = near;
    if (y_shift_) {
      far = samples_ + (std::clamp(y / 2 + (is_lower ? 1 : -1), top_, bottom_) - top_) * stride;
    }
    const int64_t count = right_ - left_ + 1;
    compiled_for(isa, [&]() RINGFEED_INLINE {
      if (!x_shift_) return heighten(near, far, count, is_lower ? 2 : 1, row_);
      // With `far` the same as `near`, the sums are only scaled, and so is the rounding.
      widen(near, far, count, y_shift_ ? 8 : 4, y_shift_ ? 7 : 8, sums_, row_);
    });
    return row_ + offset;
  }

 private:
  RINGFEED_INLINE static void heighten(const uint8_t* near, const uint8_t* far, int64_t count,
                                       uint16_t rounding, uint8_t* __restrict out) {
    for (int64_t i = 0; i < count; ++i) out[i] = uint16_t(3 * near[i] + far[i] + rounding) >> 2;
  }

  RINGFEED_INLINE static void widen(const uint8_t* near, const uint8_t* far, int64_t count,
                                    uint16_t left_rounding, uint16_t right_rounding,
                                    uint16_t* __restrict sums, uint8_t* __restrict out) {
    for (int64_t i = 0; i < count; ++i) sums[i + 1] = 3 * near[i] + far[i];
    sums[0] = sums[1];
    sums[count + 1] = sums[count];
    for (int64_t i = 0; i < count; ++i) {
      out[2 * i] = uint16_t(3 * sums[i + 1] + sums[i] + left_rounding) >> 4;
      out[2 * i + 1] = uint16_t(3 * sums[i + 1] + sums[i + 2] + right_rounding) >> 4;
    }
  }

  int x_shift_ = 0, y_shift_ = 0;
  int64_t left_ = 0, top_ = 0, right_ = 0, bottom_ = 0;  // the first and last samples held
  Scratch<uint8_t> memory_, row_memory_;
  Scratch<uint16_t> sum_memory_;
  uint8_t *samples_ = nullptr, *row_ = nullptr;
  uint16_t* sums_ = nullptr;
};

}  // namespace ringfeed::image::jpeg
