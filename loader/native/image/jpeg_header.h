// A JPEG's segments up to its scan (ITU-T T.81, annex B).
//
// Only the common kind is accepted: 8-bit Huffman-coded grey or YCbCr in one sequential scan, with
// chroma at full or half resolution. To decline a file says nothing of whether it is sound.
#pragma once

#include <utility>

#include "image/exif.h"
#include "image/pixels.h"

namespace ringfeed::image::jpeg {

constexpr int kMostBlocks = 10;  // in an MCU: the blocks of all components that cover one area

enum Marker : uint8_t {
  kBaselineFrame = 0xC0,
  kExtendedFrame = 0xC1,
  kHuffmanTables = 0xC4,
  kFirstRestart = 0xD0,
  kStartOfImage = 0xD8,
  kEndOfImage = 0xD9,
  kStartOfScan = 0xDA,
  kQuantisers = 0xDB,
  kRestartInterval = 0xDD,
  kJfif = 0xE0,
  kExif = 0xE1,  // or XMP
  kAdobe = 0xEE,
  kLastApplication = 0xEF,
  kComment = 0xFE,
};

struct Component {
  int id;
  int across, down;  // its blocks in an MCU
  int quantiser, dc_table, ac_table;
};

class Header {
 public:
  Size size;
  int count = 0;  // of components, the first of which has the full resolution
  Component components[3];
  uint16_t quantisers[4][64];        // in the coefficients' order
  Bytes dc_tables[4], ac_tables[4];  // 16 counts of codes by length, then their symbols
  int64_t restart_interval = 0;      // in MCUs
  Bytes rest;                        // from the scan's data to the end of the file

  // False if the file is declined.
  bool read(Bytes file) {
    if (!file.starts_with("\xFF\xD8")) return false;
    for (rest = file.after(2); rest.size >= 4 && rest[0] == 0xFF;) {
      const uint8_t marker = rest[1];
      if (marker == 0xFF) {  // padding
        rest = rest.after(1);
        continue;
      }
      const size_t length = rest.word(2);
      if (length < 2 || length > rest.size - 2) return false;
      const Bytes body = rest.after(4).first(length - 2);
      rest = rest.after(2 + length);
      if (marker == kStartOfScan) return read_scan(body) && is_grey_or_ycbcr();
      if (!read_segment(marker, body)) return false;
    }
    return false;
  }

  int orientation() const {
    return orientation_ == kNoOrientation && xmp_may_turn_ ? kOddOrientation : orientation_;
  }

  Size mcu() const { return {8 * components[0].across, 8 * components[0].down}; }
  Size mcus() const {
    return {ceil_div(size.width, mcu().width), ceil_div(size.height, mcu().height)};
  }

 private:
  bool read_segment(uint8_t marker, Bytes body) {
    switch (marker) {
      case kBaselineFrame:
      case kExtendedFrame:
        return read_frame(body) && has_common_sampling();
      case kHuffmanTables:
        return read_huffman_tables(body);
      case kQuantisers:
        return read_quantisers(body);
      case kRestartInterval:
        if (body.size != 2) return false;
        restart_interval = body.word(0);
        return true;
      case kJfif:
        if (body.size >= 14 && body.starts_with({"JFIF\0", 5})) is_jfif_ = true;
        return true;
      case kExif:
        if (!body.starts_with({"Exif\0\0", 6})) {
          xmp_may_turn_ |= xmp_may_turn(body);
        } else if (!std::exchange(has_exif_, true)) {
          orientation_ = orientation_in(body.after(6));
        }
        return true;
      case kAdobe:
        if (body.size >= 12 && body.starts_with("Adobe")) adobe_transform_ = body[11];
        return true;
      default:
        return (kJfif < marker && marker <= kLastApplication) || marker == kComment;
    }
  }

  bool read_frame(Bytes body) {
    if (count || body.size < 6 || body[0] != 8) return false;
    if ((body[5] != 1 && body[5] != 3) || body.size != 6u + 3 * body[5]) return false;
    size = {body.word(3), body.word(1)};
    count = body[5];
    for (int c = 0; c < count; ++c) {
      const Bytes entry = body.after(6 + 3 * c);
      const int across = entry[1] >> 4, down = entry[1] & 15;
      if (across < 1 || across > 4 || down < 1 || down > 4 || entry[2] > 3) return false;
      components[c] = {entry[0], across, down, entry[2], 0, 0};
    }
    // A lone component's MCU is one block, whatever it says.
    if (count == 1) components[0].across = components[0].down = 1;
    constexpr int64_t kLongest = 65500;  // libjpeg's limit
    return std::min(size.width, size.height) > 0 && std::max(size.width, size.height) <= kLongest;
  }

  bool has_common_sampling() const {
    const Component& luma = components[0];
    int blocks = 0;
    for (int c = 0; c < count; ++c) {
      const Component& other = components[c];
      // libjpeg doesn't interpolate rows of under three samples.
      const bool half_wide = luma.across == 2 * other.across && size.width > 4;
      if (luma.across != other.across && !half_wide) return false;
      if (luma.down != other.down && luma.down != 2 * other.down) return false;
      blocks += other.across * other.down;
    }
    return blocks <= kMostBlocks;
  }

  bool read_huffman_tables(Bytes body) {
    while (body.size) {
      if (body.size < 17 || body[0] >> 4 > 1 || (body[0] & 15) > 3) return false;
      size_t symbols = 0;
      for (int length = 1; length <= 16; ++length) symbols += body[length];
      if (symbols > 256 || symbols > body.size - 17) return false;
      Bytes* tables = body[0] >> 4 ? ac_tables : dc_tables;
      tables[body[0] & 15] = body.after(1).first(16 + symbols);
      body = body.after(17 + symbols);
    }
    return true;
  }

  bool read_quantisers(Bytes body) {
    while (body.size) {
      const size_t width = 1 + (body[0] >> 4), id = body[0] & 15;
      if (width > 2 || id > 3 || body.size < 1 + 64 * width) return false;
      for (int i = 0; i < 64; ++i) {
        quantisers[id][i] = width == 1 ? body[1 + i] : body.word(1 + 2 * i);
      }
      has_quantiser_[id] = true;
      body = body.after(1 + 64 * width);
    }
    return true;
  }

  bool read_scan(Bytes body) {
    if (!count || body.size != 4u + 2 * count || body[0] != count) return false;
    for (int c = 0; c < count; ++c) {
      Component& component = components[c];
      const int id = body[1 + 2 * c], dc = body[2 + 2 * c] >> 4, ac = body[2 + 2 * c] & 15;
      if (id != component.id || !has_quantiser_[component.quantiser]) return false;
      if (dc > 3 || ac > 3 || !dc_tables[dc].size || !ac_tables[ac].size) return false;
      component.dc_table = dc;
      component.ac_table = ac;
    }
    return body.after(1 + 2 * count).starts_with({"\x00\x3F\x00", 3});  // all bits of all 64
  }

  // A JPEG doesn't have to name its colours. These signs are the ones that libjpeg goes by.
  bool is_grey_or_ycbcr() const {
    if (count == 1) return true;
    const int first = components[0].id, second = components[1].id, third = components[2].id;
    if (first == second || second == third || first == third) return false;
    if (is_jfif_) return true;
    if (adobe_transform_ >= 0) return adobe_transform_ == 1;
    return first != 'R' || second != 'G' || third != 'B';
  }

  bool has_quantiser_[4] = {};
  bool is_jfif_ = false, has_exif_ = false, xmp_may_turn_ = false;
  int orientation_ = kNoOrientation;
  int adobe_transform_ = -1;
};

}  // namespace ringfeed::image::jpeg
