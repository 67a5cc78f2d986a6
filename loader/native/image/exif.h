// How an image is stored relative to what a viewer shows: EXIF's orientation (CIPA DC-008, 4.6.4).
#pragma once

#include "image/pixels.h"

namespace ringfeed::image {

// The stored image is mirrored along its own axes, and then transposed.
struct Turn {
  bool mirrors_x = false, mirrors_y = false, transposes = false;

  static Turn of(int orientation) {
    const int o = orientation;
    return {o == 2 || o == 3 || o == 7 || o == 8, o == 3 || o == 4 || o == 6 || o == 7,
            5 <= o && o <= 8};
  }

  Size upright(Size stored) const {
    return transposes ? Size{stored.height, stored.width} : stored;
  }
};

constexpr int kNoOrientation = 0, kOddOrientation = -1;

// The orientation in a TIFF structure's first directory. An odd one is left to a library.
inline int orientation_in(Bytes tiff) {
  constexpr uint32_t kOrientationTag = 0x112, kShort = 3;
  constexpr size_t kEntrySize = 12;
  const bool is_big = tiff.starts_with({"MM\0*", 4});
  if (tiff.size < 8 || !(is_big || tiff.starts_with({"II*\0", 4}))) return kNoOrientation;
  auto number = [&](size_t at, int size) {
    uint32_t value = 0;
    for (int i = 0; i < size; ++i) value = value << 8 | tiff[at + (is_big ? i : size - 1 - i)];
    return value;
  };
  size_t at = number(4, 4);
  if (at > tiff.size - 2) return kOddOrientation;
  uint32_t count = number(at, 2);
  for (at += 2; count; --count, at += kEntrySize) {
    if (tiff.size - at < kEntrySize) return kOddOrientation;
    if (number(at, 2) != kOrientationTag) continue;
    if (number(at + 2, 2) != kShort || number(at + 4, 4) != 1) return kOddOrientation;
    return std::max<int>(number(at + 8, 2), 1);
  }
  return kNoOrientation;
}

// Whether XMP text may turn an image that has no orientation in its EXIF.
inline bool xmp_may_turn(Bytes xmp) {
  constexpr std::string_view kName = "tiff:Orientation";
  const std::string_view text = xmp.text();
  const size_t at = text.find(kName);
  if (at == text.npos) return false;
  const std::string_view value = text.substr(at + kName.size(), 3);
  return value != "=\"1" && value != ">1<";
}

}  // namespace ringfeed::image
