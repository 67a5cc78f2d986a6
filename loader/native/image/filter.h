// The weights of an antialiased bilinear resize along one axis: a triangle as wide as two output
// pixels, or two source pixels if those are wider, and cut off at the crop's edges, as Pillow's is.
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

  void build(const Axis& axis) {
    // Lengths are in units of 1 / (2 * scaled) source pixels, in which all of them are whole.
    const int64_t length = axis.source.length(), pixel = 2 * axis.scaled;
    const int64_t radius = 2 * std::max(length, axis.scaled);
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
      auto height = [&](int64_t tap) { return radius - std::abs(first + tap * pixel); };
      int64_t total = 0;
      for (int64_t tap = 0; tap < taps_[i].length(); ++tap) total += height(tap);
      // Rounding the running sum keeps the errors of many small weights from adding up.
      const double half_units = double(2 << kWeightBits) / total;
      int64_t sum = 0, given = 0;
      for (int64_t tap = 0; tap < taps_[i].length(); ++tap) {
        sum += height(tap);
        const int64_t due = (int64_t(sum * half_units) + 1) / 2;
        weights_[i * stride() + tap] = due - given;
        given = due;
      }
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
  std::vector<Span> taps_;
  std::vector<int16_t> weights_;
  int64_t longest_ = 0;
};

}  // namespace ringfeed::image
