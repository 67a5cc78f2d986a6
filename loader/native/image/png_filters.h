// Undoes the filters of a PNG's rows, once a library has inflated them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace ringfeed::image::png {

using Pixel = int16_t __attribute__((vector_size(16)));  // with a lane for each channel

// Whichever of the three is nearest to `left + above - corner`. That is the corner only where it
// lies in the middle third of the span between the others.
inline Pixel paeth(Pixel left, Pixel above, Pixel corner) {
  const Pixel low = left < above ? left : above, high = left > above ? left : above;
  const Pixel place = (3 * corner - above) - left;
  return place > low ? (place < high ? corner : low) : high;
}

template <int kChannels, class Predict>
void add_row(const uint8_t* stored, const uint8_t* above, size_t size, uint8_t* out,
             Predict predict) {
  auto load = [](const uint8_t* at) { return Pixel{at[0], at[kChannels / 2], at[kChannels - 1]}; };
  Pixel left{}, corner{};
  for (size_t at = 0; at < size; at += kChannels) {
    const Pixel up = load(above + at);
    left = (load(stored + at) + predict(left, up, corner)) & 255;
    corner = up;
    for (int c = 0; c < kChannels; ++c) out[at + c] = static_cast<uint8_t>(left[c]);
  }
}

// Each stored row is its filter's number and `size` bytes. False if a number is unknown.
template <int kChannels>
bool unfilter(const uint8_t* stored, size_t rows, size_t size, uint8_t* out) {
  const std::vector<uint8_t> zeros(size);
  for (const uint8_t* above = zeros.data(); rows; --rows, stored += size, out += size) {
    const uint8_t filter = *stored++;
    auto add = [&](auto predict) { add_row<kChannels>(stored, above, size, out, predict); };
    if (filter == 0) add([](Pixel, Pixel, Pixel) { return Pixel{}; });
    if (filter == 1) add([](Pixel left, Pixel, Pixel) { return left; });
    if (filter == 2) add([](Pixel, Pixel up, Pixel) { return up; });
    if (filter == 3) add([](Pixel left, Pixel up, Pixel) { return (left + up) >> 1; });
    if (filter == 4) add([](Pixel left, Pixel up, Pixel old) { return paeth(left, up, old); });
    if (filter > 4) return false;
    above = out;
  }
  return true;
}

}  // namespace ringfeed::image::png
