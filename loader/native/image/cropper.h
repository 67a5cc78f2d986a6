// From a JPEG, a plain PNG, or pixels that something else decoded, to one image of a batch.
#pragma once

#include "image/crops.h"
#include "image/jpeg_decoder.h"
#include "image/png.h"
#include "image/resize.h"

namespace ringfeed::image {

// Rows of grey, RGB, or RGB with a fourth byte that is ignored.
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

  // `inflate(stream, size)` gives the bytes of a zlib stream, and none if that isn't their size.
  template <class Inflate, class Choose>
  bool from_png(Bytes file, Inflate inflate, Choose choose, Target target) {
    if (!png_.read(file)) return false;
    const int64_t stride = png_.stride(), width = stride - 1, height = png_.size.height;
    const Bytes rows = inflate(Bytes{png_.stream.data(), png_.stream.size()}, stride * height);
    if (int64_t(rows.size) != stride * height) return false;
    // The first row is filtered against one of zeros.
    uint8_t* zeros = unfiltered_.reserve(width * (height + 1));
    std::memset(zeros, 0, width);
    const auto unfilter = png_.channels == 3 ? png::unfilter<3> : png::unfilter<1>;
    for (int64_t y = 0; y < height; ++y) {
      uint8_t* above = zeros + y * width;
      if (!unfilter(rows.data + y * stride, above, width, above + width)) return false;
    }
    from_pixels({zeros + width, png_.size, png_.channels, width}, choose(png_.size), target);
    return true;
  }

  // `pixels` are upright, and hold the crop's source.
  void from_pixels(Pixels pixels, const Crop& crop, Target target) {
    const Region region = resizer_.plan(crop, pixels.size, {});
    const uint8_t* left = pixels.data + pixels.channels * region.x.start;
    auto row_at = [&](int64_t y) { return left + y * pixels.stride; };
    if (pixels.channels == 3) return resizer_.run(row_at, target);
    auto write_row = [&](int64_t y, uint8_t* line) {
      compiled_for(isa_, [&]() RINGFEED_INLINE {
        if (pixels.channels == 1) return to_rgb<1>(row_at(y), region.x.length(), line);
        return to_rgb<4>(row_at(y), region.x.length(), line);
      });
    };
    resize_lines(region, write_row, target);
  }

 private:
  template <int Channels>
  RINGFEED_INLINE static void to_rgb(const uint8_t* __restrict row, int64_t count,
                                     uint8_t* __restrict line) {
    for (int64_t x = 0; x < count; ++x) {
      for (int c = 0; c < 3; ++c) line[3 * x + c] = row[Channels * x + c % Channels];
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
  png::File png_;
  Resizer resizer_;
  Scratch<uint8_t> lines_, unfiltered_;
};

}  // namespace ringfeed::image
