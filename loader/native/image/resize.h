// Crops, resizes, turns and flips RGB pixels, a line of the output at a time.
//
// Rows are blended before columns, as that leaves the dearer half the fewer rows. Pillow mostly
// takes the other order, so the two may round a level apart. Bicubic weights overshoot, and what is
// clipped between the halves depends on their order, so that one keeps Pillow's.
#pragma once

#include <cstring>
#include <vector>

#include "image/blend_columns.h"
#include "image/blend_rows.h"
#include "image/crops.h"
#include "image/exif.h"
#include "image/filter.h"
#include "image/target.h"

namespace ringfeed::image {

class Resizer {
 public:
  explicit Resizer(Isa isa) : isa_(isa) {}

  // Prepares for a crop of the upright image, and gives the part of the stored one that it needs.
  Region plan(const Crop& crop, Size stored, Turn turn) {
    transposes_ = turn.transposes;
    across_.build(transposes_ ? crop.y : crop.x, crop.interpolation);
    down_.build(transposes_ ? crop.x : crop.y, crop.interpolation);
    if (turn.mirrors_x) across_.mirror(stored.width);
    if (turn.mirrors_y) down_.mirror(stored.height);
    reverses_across_ = turn.mirrors_x != (crop.flip && !transposes_);
    reverses_down_ = turn.mirrors_y != (crop.flip && transposes_);
    columns_first_ =
        crop.interpolation == Interpolation::kBicubic && pillow_starts_across(crop) != transposes_;
    if (isa_ == Isa::kAvx2) columns_.build(across_, reverses_across_);
    return {across_.footprint(), down_.footprint()};
  }

  // How many of the latest rows must stay valid during `run`.
  int64_t rows_at_once() const { return down_.longest(); }

  // `row_at(y)` gives the planned region's part of row y. It is called once a row, from the top.
  template <class RowAt>
  void run(RowAt row_at, Target target) {
    const int64_t width = across_.footprint().length();
    Lines greys(greys_, target.channels == 1 ? rows_at_once() : 0, 3 * width);
    auto in_its_colours = [&](int64_t y) -> const uint8_t* {
      return target.channels == 1 ? to_grey(row_at(y), width, greys.next()) : row_at(y);
    };
    blend(in_its_colours, target);
  }

 private:
  // Pillow 13 starts with the rows where far more of them go than of the columns.
  static bool pillow_starts_across(const Crop& crop) {
    const int64_t rows = crop.y.source.length() - crop.y.scaled;
    return rows <= 0 || rows <= 2 * (crop.x.source.length() - crop.x.scaled);
  }

  template <class RowAt>
  void blend(RowAt row_at, Target target) {
    const int64_t in_size = 3 * across_.footprint().length(), out_size = 3 * across_.outputs();
    uint8_t* wide = wide_.reserve(in_size + columns_.overreach());
    uint8_t* finished = finished_.reserve(out_size + kSlack);
    if (!columns_first_) {
      return blend_down(row_at, in_size, wide, [&](int64_t y) {
        blend_columns(wide, finished);
        write(finished, y, target);
      });
    }
    Lines lines(narrow_, rows_at_once(), out_size);
    auto narrowed = [&](int64_t y) {
      uint8_t* line = lines.next();
      std::memcpy(wide, row_at(y), in_size);
      blend_columns(wide, line);
      return line;
    };
    blend_down(narrowed, out_size, finished, [&](int64_t y) { write(finished, y, target); });
  }

  // Blends rows of `size` bytes into `out`, and calls `done(y)` for each output in turn.
  template <class RowAt, class Done>
  void blend_down(RowAt row_at, int64_t size, uint8_t* out, Done done) {
    const Span needed = down_.footprint();
    rows_.clear();
    for (int64_t y = 0; y < down_.outputs(); ++y) {
      const Span taps = down_.taps(y);
      while (needed.start + int64_t(rows_.size()) < taps.stop) {
        rows_.push_back(row_at(needed.start + rows_.size()));
      }
      // An odd number of rows is made even with one of no weight.
      const int64_t count = taps.length() + taps.length() % 2;
      rows_.push_back(rows_.back());
      blend_rows(isa_, {&rows_[taps.start - needed.start], down_.weights(y), count}, size, out);
      rows_.pop_back();
      done(y);
    }
  }

  void blend_columns(const uint8_t* row, uint8_t* out) const {
#ifdef RINGFEED_AVX2
    if (isa_ == Isa::kAvx2) {
      if (columns_.groups == 1) return avx2::blend_columns<1>(columns_, row, out);
      return avx2::blend_columns<0>(columns_, row, out);
    }
#endif
    portable::blend_columns(across_, reverses_across_, row, out);
  }

  // Puts the line of output `y` in its row of the target, or in its column if that is transposed.
  void write(uint8_t* line, int64_t y, Target target) const {
    const int64_t count = across_.outputs(), lines = down_.outputs();
    const int64_t place = reverses_down_ ? lines - 1 - y : y;
    const int64_t pixel = target.channels * target.item_size;
    for (int64_t x = 0; target.channels == 1 && x < count; ++x) line[x] = line[3 * x];
    target.data += place * pixel * (transposes_ ? 1 : count);
    const int64_t step = pixel * (transposes_ ? lines : 1);
    if (target.item_size == 1 && !transposes_) {
      std::memcpy(target.data, line, count * pixel);
    } else {
      target.write(line, count, step);
    }
  }

  // Grey in all three channels, with Pillow's weights, which are those of ITU-R BT.601.
  static const uint8_t* to_grey(const uint8_t* rgb, int64_t count, uint8_t* line) {
    for (int64_t x = 0; x < count; ++x, rgb += 3) {
      std::memset(line + 3 * x, (rgb[0] * 19595 + rgb[1] * 38470 + rgb[2] * 7471 + 0x8000) >> 16,
                  3);
    }
    return line;
  }

  Isa isa_;
  Filter across_, down_;
  Columns columns_;
  bool reverses_across_ = false, reverses_down_ = false, transposes_ = false;
  bool columns_first_ = false;
  std::vector<const uint8_t*> rows_;
  Scratch<uint8_t> greys_, wide_, narrow_, finished_;
};

}  // namespace ringfeed::image
