// Crops, resizes and flips RGB pixels, a row of the output at a time.
//
// Rows are blended before columns, as that leaves the dearer half the fewer rows. Pillow takes the
// other order, so the two may round a level apart.
#pragma once

#include <cstring>
#include <stdexcept>
#include <vector>

#include "image/blend_columns.h"
#include "image/blend_rows.h"
#include "image/crops.h"
#include "image/filter.h"

namespace ringfeed::image {

// Where an image goes: RGB items of `item_size` bytes, row after row.
struct Target {
  uint8_t* data;
  int64_t item_size = 1;
  const uint8_t* levels = nullptr;  // unless items are bytes: 256 of them for each channel
};

class Resizer {
 public:
  explicit Resizer(Isa isa) : isa_(isa) {}

  // Prepares for a crop, and gives the part of the image that it needs.
  Region plan(const Crop& crop) {
    across_.build(crop.x);
    down_.build(crop.y);
    flip_ = crop.flip;
    if (isa_ == Isa::kAvx2) columns_.build(across_, flip_);
    return {across_.footprint(), down_.footprint()};
  }

  // How many of the latest rows must stay valid during `run`.
  int64_t rows_at_once() const { return down_.longest(); }

  // `row_at(y)` gives the planned region's part of row y. It is called once a row, from the top.
  template <class RowAt>
  void run(RowAt row_at, Target target) {
    const Span needed = down_.footprint();
    const int64_t in_size = 3 * across_.footprint().length(), out_size = 3 * across_.outputs();
    uint8_t* blended = blended_.reserve(in_size + columns_.overreach());
    uint8_t* finished = finished_.reserve(out_size + kSlack);
    rows_.clear();
    for (int64_t y = 0; y < down_.outputs(); ++y) {
      const Span taps = down_.taps(y);
      while (needed.start + int64_t(rows_.size()) < taps.stop) {
        rows_.push_back(row_at(needed.start + rows_.size()));
      }
      // An odd number of rows is made even with one of no weight.
      const int64_t count = taps.length() + taps.length() % 2;
      rows_.push_back(rows_.back());
      blend_rows(isa_, {&rows_[taps.start - needed.start], down_.weights(y), count}, in_size,
                 blended);
      rows_.pop_back();
      blend_columns(blended, finished);
      write(finished, out_size, target);
      target.data += out_size * target.item_size;
    }
  }

 private:
  void blend_columns(const uint8_t* row, uint8_t* out) const {
#ifdef RINGFEED_AVX2
    if (isa_ == Isa::kAvx2) {
      if (columns_.groups == 1) return avx2::blend_columns<1>(columns_, row, out);
      return avx2::blend_columns<0>(columns_, row, out);
    }
#endif
    portable::blend_columns(across_, flip_, row, out);
  }

  static void write(const uint8_t* row, int64_t size, Target target) {
    switch (target.item_size) {
      case 1:
        std::memcpy(target.data, row, size);
        return;
      case 2:
        return write_levels<2>(row, size, target);
      case 4:
        return write_levels<4>(row, size, target);
      case 8:
        return write_levels<8>(row, size, target);
      default:
        throw std::invalid_argument("an item must have 1, 2, 4 or 8 bytes");
    }
  }

  template <int Item>
  static void write_levels(const uint8_t* row, int64_t size, Target target) {
    for (int64_t at = 0; at < size; at += 3) {
      for (int c = 0; c < 3; ++c) {
        const uint8_t* level = target.levels + (256 * c + row[at + c]) * Item;
        std::memcpy(target.data + (at + c) * Item, level, Item);
      }
    }
  }

  Isa isa_;
  Filter across_, down_;
  Columns columns_;
  bool flip_ = false;
  std::vector<const uint8_t*> rows_;
  Scratch<uint8_t> blended_, finished_;
};

}  // namespace ringfeed::image
