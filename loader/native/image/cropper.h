// From a JPEG, or pixels that something else decoded, to one image of a batch.
#pragma once

#include "image/crops.h"
#include "image/jpeg_decoder.h"
#include "image/resize.h"

namespace ringfeed::image {

// Rows of RGB, or of RGB with a fourth byte that is ignored.
struct Pixels {
  const uint8_t* data;
  Size size;
  int64_t channels, stride;
};

// It keeps its memory and tables from image to image, but no result depends on them.
class Cropper {
 public:
  explicit Cropper(Isa isa) : isa_(isa), decoder_(isa), resizer_(isa) {}

  // `choose(size)` gives the crop of an upright image. False if the file is declined, and then
  // nothing is written.
  template <class Choose>
  bool from_jpeg(Bytes file, bool exif, Choose choose, Target target) {
    jpeg::Header header;
    if (!header.read(file) || !is_readable(header.size)) return false;
    const int orientation = exif ? header.orientation() : kNoOrientation;
    if (orientation == kOddOrientation) return false;
    const Turn turn = Turn::of(orientation);
    const Region region = resizer_.plan(choose(turn.upright(header.size)), header.size, turn);
    if (!decoder_.decode(header, region)) return false;
    resize_lines(region, [&](int64_t y, uint8_t* line) { decoder_.write_row(y, line); }, target);
    return true;
  }

  // `pixels` are upright, and hold the crop's source.
  void from_pixels(Pixels pixels, const Crop& crop, Target target) {
    if (keeps_size(crop) && pixels.channels == 3 && target.channels == 3) {
      return copy(pixels, crop, target);
    }
    const Region region = resizer_.plan(crop, pixels.size, {});
    const uint8_t* left = pixels.data + pixels.channels * region.x.start;
    auto row_at = [&](int64_t y) { return left + y * pixels.stride; };
    if (pixels.channels == 3) return resizer_.run(row_at, target);
    auto write_row = [&](int64_t y, uint8_t* line) {
      compiled_for(isa_, [&]() RINGFEED_INLINE { to_rgb(row_at(y), region.x.length(), line); });
    };
    resize_lines(region, write_row, target);
  }

 private:
  static bool keeps_size(const Crop& crop) {
    return crop.x.source.length() == crop.x.scaled && crop.y.source.length() == crop.y.scaled;
  }

  static void copy(Pixels pixels, const Crop& crop, Target target) {
    const int64_t count = crop.x.kept.length(), pixel = 3 * target.item_size;
    const uint8_t* left = pixels.data + 3 * (crop.x.source.start + crop.x.kept.start);
    if (crop.flip) target.data += (count - 1) * pixel;
    for (int64_t y = crop.y.kept.start; y < crop.y.kept.stop; ++y, target.data += count * pixel) {
      target.write(left + (crop.y.source.start + y) * pixels.stride, count,
                   crop.flip ? -pixel : pixel);
    }
  }

  RINGFEED_INLINE static void to_rgb(const uint8_t* __restrict row, int64_t count,
                                     uint8_t* __restrict line) {
    for (int64_t x = 0; x < count; ++x) {
      for (int c = 0; c < 3; ++c) line[3 * x + c] = row[4 * x + c];
    }
  }

  // Rows become RGB just before they are blended, in a few lines that stay in the cache.
  template <class WriteRow>
  void resize_lines(Region region, WriteRow write_row, Target target) {
    Lines lines(lines_, resizer_.rows_at_once(), 3 * region.x.length());
    auto row_at = [&](int64_t y) {
      uint8_t* line = lines.next();
      write_row(y, line);
      return line;
    };
    resizer_.run(row_at, target);
  }

  Isa isa_;
  jpeg::Decoder decoder_;
  Resizer resizer_;
  Scratch<uint8_t> lines_;
};

}  // namespace ringfeed::image
