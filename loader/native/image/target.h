// Where an image goes: pixels of 1, 3 or 4 channels, as bytes or as entries of a table of levels.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>

namespace ringfeed::image {

struct Target {
  uint8_t* data;
  int64_t item_size = 1;
  const uint8_t* levels = nullptr;  // unless items are bytes: 256 of them for each channel
  int64_t channels = 3;

  // Writes `count` pixels of `channels` bytes each, `step` bytes apart.
  void write(const uint8_t* pixels, int64_t count, int64_t step) const {
    if (item_size == 1) return write<1>(pixels, count, step);
    if (item_size == 2) return write<2>(pixels, count, step);
    if (item_size == 4) return write<4>(pixels, count, step);
    if (item_size == 8) return write<8>(pixels, count, step);
    throw std::invalid_argument("an item must have 1, 2, 4 or 8 bytes");
  }

 private:
  template <int Item>
  void write(const uint8_t* pixels, int64_t count, int64_t step) const {
    if (channels == 1) return write<Item, 1>(pixels, count, step, levels, data);
    if (channels == 3) return write<Item, 3>(pixels, count, step, levels, data);
    if (channels == 4) return write<Item, 4>(pixels, count, step, levels, data);
    throw std::invalid_argument("a pixel must have 1, 3 or 4 channels");
  }

  template <int Item, int Channels>
  static void write(const uint8_t* pixel, int64_t count, int64_t step, const uint8_t* table,
                    uint8_t* to) {
    for (int64_t i = 0; i < count; ++i, pixel += Channels) {
      for (int c = 0; c < Channels; ++c) {
        const uint8_t* item = Item == 1 ? pixel + c : table + (256 * c + pixel[c]) * Item;
        std::memcpy(to + i * step + c * Item, item, Item);
      }
    }
  }
};

}  // namespace ringfeed::image
