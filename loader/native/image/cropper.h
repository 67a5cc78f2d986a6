// From a JPEG, or from pixels that something else decoded, to one image of a batch.
#pragma once

#include "image/crops.h"
#include "image/jpeg_decoder.h"
#include "image/resize.h"

namespace ringfeed::image {

// An image may have no more, so that no length of a filter overflows.
constexpr int64_t kMaxPixels = 1 << 27;

// It keeps its memory and tables from image to image, but no result depends on them.
class Cropper {
 public:
  explicit Cropper(Isa isa) : decoder_(isa), resizer_(isa) {}

  // `choose(size)` gives the crop. False if the file is declined, and then nothing is written.
  template <class Choose>
  bool from_jpeg(jpeg::Bytes file, Choose choose, Target target) {
    jpeg::Header header;
    if (!header.read(file) || header.size.width * header.size.height > kMaxPixels) return false;
    const Region region = resizer_.plan(choose(header.size));
    if (!decoder_.decode(header, region)) return false;
    // Rows become RGB just before they are blended, in a few lines that stay in the cache.
    const int64_t stride = 3 * region.x.length() + kSlack, count = resizer_.rows_at_once();
    uint8_t* lines = lines_.reserve(count * stride);
    int64_t next = 0;
    auto row_at = [&](int64_t y) {
      uint8_t* line = lines + next * stride;
      next = next + 1 < count ? next + 1 : 0;
      decoder_.write_row(y, line);
      return line;
    };
    resizer_.run(row_at, target);
    return true;
  }

  // `pixels` are RGB, row after row, and hold the crop's source.
  void from_pixels(const uint8_t* pixels, int64_t width, const Crop& crop, Target target) {
    const Region region = resizer_.plan(crop);
    resizer_.run([&](int64_t y) { return pixels + 3 * (y * width + region.x.start); }, target);
  }

 private:
  jpeg::Decoder decoder_;
  Resizer resizer_;
  Scratch<uint8_t> lines_;
};

}  // namespace ringfeed::image
