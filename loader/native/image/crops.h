// Which part of an image is delivered: torchvision's geometry, drawn from a seed and a row alone.
#pragma once

#include <cmath>
#include <optional>
#include <stdexcept>

#include "gather/order.h"
#include "image/pixels.h"

namespace ringfeed::image {

// Along one axis: `source` is resized to `scaled` pixels, of which `kept` are delivered.
struct Axis {
  Span source;
  int64_t scaled;
  Span kept;
};

enum class Interpolation { kBilinear, kBicubic, kNearest };

struct Crop {
  Axis x, y;
  bool flip;
  Interpolation interpolation = Interpolation::kBilinear;
};

struct Range {
  double least, most;
};

// What `Image` asks for. The same seed must give the same crops in every release, as a resumed run
// repeats them: so the order of the draws is frozen.
struct Cropping {
  static constexpr int64_t kLongestSide = 1 << 14;

  Size out;
  bool flip = false;
  // A random crop's share of the area, and its width over its height.
  std::optional<Range> scale;
  Range ratio{1, 1};
  // Otherwise the image is resized to `resized`, or in proportion until it just `covers` that. Its
  // centre is kept, or a part at a random place if it `slides`.
  Size resized;
  bool covers = false, slides = false;
  Interpolation interpolation = Interpolation::kBilinear;

  void check() const {
    auto within = [](int64_t least, int64_t side) { return least <= side && side <= kLongestSide; };
    bool valid = within(1, out.width) && within(1, out.height);
    if (scale) {
      valid &= 0 <= scale->least && scale->least <= scale->most && std::isfinite(scale->most);
      valid &= 0 < ratio.least && ratio.least <= ratio.most && std::isfinite(ratio.most);
    } else {
      valid &= within(out.width, resized.width) && within(out.height, resized.height);
    }
    if (!valid) throw std::invalid_argument("the crop's settings are out of range");
  }

  // `image` is readable.
  Crop choose(Size image, uint64_t seed, uint64_t row) const {
    Random random{scramble(scramble(seed) + row)};
    const bool heads = random.next() >> 63, flips = flip && heads;
    if (scale) {
      const Region box = random_box(image, random);
      const Axis x{box.x, out.width, {0, out.width}}, y{box.y, out.height, {0, out.height}};
      return {x, y, flips, interpolation};
    }
    Size scaled = resized;
    if (covers) {
      scaled.width = std::max(resized.width, resized.height * image.width / image.height);
      scaled.height = std::max(resized.height, resized.width * image.height / image.width);
    }
    auto part = [&](int64_t whole, int64_t length) {
      return slides ? span(random.below(whole - length + 1), length) : centre(whole, length);
    };
    const Axis y{{0, image.height}, scaled.height, part(scaled.height, out.height)};
    const Axis x{{0, image.width}, scaled.width, part(scaled.width, out.width)};
    return {x, y, flips, interpolation};
  }

  // The crop that shows what `leader`'s does, if `image` is that picture at another size. A draw of
  // its own could differ altogether, as rounding decides which attempt fits.
  Crop follow(Size leader, Size image, uint64_t seed, uint64_t row) const {
    if (!(scale || slides) || !are_alike(leader, image)) return choose(image, seed, row);
    Crop crop = choose(leader, seed, row);
    crop.x.source = stretched(crop.x.source, leader.width, image.width);
    crop.y.source = stretched(crop.y.source, leader.height, image.height);
    return crop;
  }

  // Whether one size is the other in proportion, but for rounding.
  static bool are_alike(Size a, Size b) {
    const int64_t slack = std::max(a.width + a.height, b.width + b.height);
    return std::abs(a.width * b.height - b.width * a.height) < slack;
  }

 private:
  static Span stretched(Span part, int64_t from, int64_t to) {
    auto place = [&](int64_t at) { return (2 * at * to + from) / (2 * from); };
    const int64_t start = std::min(place(part.start), to - 1);
    return {start, std::max(place(part.stop), start + 1)};
  }

  static Span span(int64_t start, int64_t length) { return {start, start + length}; }

  // `rint` takes a half to the even side, as Python's `round` does.
  static Span centre(int64_t whole, int64_t part) {
    return span(std::rint((whole - part) / 2.0), part);
  }

  // `fma` rounds once on every processor, whether or not the compiler would have fused these.
  static double uniform(Random& random, double least, double most) {
    return std::fma(std::ldexp(random.next() >> 11, -53), most - least, least);
  }

  Region random_box(Size image, Random& random) const {
    const double width = image.width, height = image.height;
    for (int attempt = 0; attempt < 10; ++attempt) {
      const double area = width * height * uniform(random, scale->least, scale->most);
      const double aspect = std::exp(uniform(random, std::log(ratio.least), std::log(ratio.most)));
      const double w = std::rint(std::sqrt(area * aspect)), h = std::rint(std::sqrt(area / aspect));
      if (0 < w && w <= width && 0 < h && h <= height) {
        const int64_t top = random.below(height - h + 1), left = random.below(width - w + 1);
        return {span(left, w), span(top, h)};
      }
    }
    // The largest box of an allowed ratio, in the middle.
    Size box = image;
    if (width / height < ratio.least) {
      box.height = std::clamp(std::rint(width / ratio.least), 1.0, height);
    } else if (width / height > ratio.most) {
      box.width = std::clamp(std::rint(height * ratio.most), 1.0, width);
    }
    return {span((image.width - box.width) / 2, box.width),
            span((image.height - box.height) / 2, box.height)};
  }
};

}  // namespace ringfeed::image
