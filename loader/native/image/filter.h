// The weights of a resize along one axis, as Pillow has them. Bilinear is a triangle as wide as two
// output pixels, or two source pixels if those are wider, and bicubic is twice as wide. Both are
// cut off at the crop's edges.
#pragma once

#include <cstdlib>
#include <vector>

#include "image/crops.h"
#include "image/pixels.h"

namespace ringfeed::image {

constexpr int kWeightBits = 14;  // an output pixel's weights add up to exactly 1 << kWeightBits

class Filter {
 public:
  // Each output's weights are followed by zeros, to a multiple of this.
  static constexpr int64_t kGroup = 4;

  void build(const Axis& axis, Interpolation interpolation) {
    switch (interpolation) {
      case Interpolation::kBilinear:
        return blend(axis, 1, [](int64_t distance, int64_t unit) { return unit - distance; });
      case Interpolation::kBicubic:
        return blend(axis, 2, cubic);
      case Interpolation::kNearest:
        return pick(axis);
    }
  }

  // Makes this the filter of a source of `length` pixels that is stored in reverse. The outputs
  // then come in reverse too.
  void mirror(int64_t length) {
    std::reverse(taps_.begin(), taps_.end());
    std::reverse(weights_.begin(), weights_.end());
    for (int64_t i = 0; i < outputs(); ++i) {
      taps_[i] = {length - taps_[i].stop, length - taps_[i].start};
      int16_t* weights = &weights_[i * stride()];
      std::rotate(weights, weights + stride() - taps_[i].length(), weights + stride());
    }
  }

  int64_t outputs() const { return taps_.size(); }

  // The source pixels that an output is made of. Both ends only grow from output to output.
  Span taps(int64_t output) const { return taps_[output]; }
  const int16_t* weights(int64_t output) const { return &weights_[output * stride()]; }

  Span footprint() const { return {taps_.front().start, taps_.back().stop}; }
  int64_t longest() const { return longest_; }
  int64_t stride() const { return ceil_div(longest_, kGroup) * kGroup; }

 private:
  // Keys's cubic with a = -1/2, in whole numbers so that every processor rounds it alike.
  static int64_t cubic(int64_t distance, int64_t unit) {
    constexpr int64_t kOne = 1 << 16;
    const int64_t t = distance * kOne / unit;
    if (t < kOne) return ((3 * t - 5 * kOne) * t * t + 2 * kOne * kOne * kOne) >> 24;
    return (((5 * kOne - t) * t - 8 * kOne * kOne) * t + 4 * kOne * kOne * kOne) >> 24;
  }

  // `curve(distance, unit)` is a tap's weight in any scale, up to `reach` units from the centre.
  template <class Curve>
  void blend(const Axis& axis, int64_t reach, Curve curve) {
    // Lengths are in units of 1 / (2 * scaled) source pixels, in which all of them are whole.
    const int64_t length = axis.source.length(), pixel = 2 * axis.scaled;
    const int64_t unit = 2 * std::max(length, axis.scaled), radius = reach * unit;
    auto centre_of = [&](int64_t output) { return (2 * (axis.kept.start + output) + 1) * length; };
    const int64_t count = axis.kept.length();
    taps_.resize(count);
    longest_ = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t first = std::max<int64_t>(centre_of(i) - radius + pixel / 2, 0) / pixel;
      const int64_t stop = std::min(ceil_div(centre_of(i) + radius - pixel / 2, pixel), length);
      taps_[i] = {axis.source.start + first, axis.source.start + stop};
      longest_ = std::max(longest_, stop - first);
    }
    weights_.assign(count * stride(), 0);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t first = (taps_[i].start - axis.source.start) * pixel + pixel / 2 - centre_of(i);
      auto height = [&](int64_t tap) { return curve(std::abs(first + tap * pixel), unit); };
      int64_t total = 0;
      for (int64_t tap = 0; tap < taps_[i].length(); ++tap) total += height(tap);
      // Rounding the running sum keeps the errors of many small weights from adding up.
      const double half_units = double(2 << kWeightBits) / total;
      int64_t sum = 0, given = 0;
      for (int64_t tap = 0; tap < taps_[i].length(); ++tap) {
        sum += height(tap);
        const int64_t due = (int64_t(sum * half_units) + 1) >> 1;
        weights_[i * stride() + tap] = due - given;
        given = due;
      }
    }
  }

  // Pillow adds up its steps from the start, and that rounding decides each tie between two pixels.
  void pick(const Axis& axis) {
    constexpr int64_t kMostSteps = 1 << 16;
    const double step = double(axis.source.length()) / axis.scaled;
    const int64_t first = std::max<int64_t>(axis.kept.start - kMostSteps, 0);
    double place = std::fma(first, step, step / 2);
    taps_.clear();
    for (int64_t i = first; i < axis.kept.stop; ++i, place += step) {
      const int64_t tap = std::min(axis.source.start + int64_t(place), axis.source.stop - 1);
      if (i >= axis.kept.start) taps_.push_back({tap, tap + 1});
    }
    longest_ = 1;
    weights_.assign(outputs() * stride(), 0);
    for (int64_t i = 0; i < outputs(); ++i) weights_[i * stride()] = 1 << kWeightBits;
  }

  std::vector<Span> taps_;
  std::vector<int16_t> weights_;
  int64_t longest_ = 0;
};

}  // namespace ringfeed::image
