// What surrounds a plain PNG's zlib stream, which a library inflates (ISO/IEC 15948).
//
// Opening a tiny PNG costs Pillow more than decoding it. Only 8-bit grey or RGB is accepted, with
// no interlacing, transparency or orientation. To decline a file says nothing of whether it is
// sound.
#pragma once

#include <cstdlib>
#include <vector>

#include "image/pixels.h"

namespace ringfeed::image::png {

class File {
 public:
  Size size;
  int64_t channels = 0;
  std::vector<uint8_t> stream;  // the data of all IDAT chunks

  // False if the file is declined.
  bool read(Bytes file) {
    constexpr size_t kFraming = 12;  // a chunk's length, name and checksum
    channels = 0;
    stream.clear();
    if (!file.starts_with("\x89PNG\r\n\x1A\n")) return false;
    for (Bytes rest = file.after(8); rest.size >= kFraming;) {
      const size_t length = number(rest, 0);
      if (length > rest.size - kFraming) return false;
      const std::string_view name = rest.after(4).first(4).text();
      const Bytes body = rest.after(8).first(length);
      rest = rest.after(kFraming + length);
      if (!channels) {
        if (name != "IHDR" || !read_header(body)) return false;
      } else if (name == "IDAT") {
        stream.insert(stream.end(), body.data, body.data + body.size);
      } else if (name == "IEND") {
        return !stream.empty();
      } else if (!is_harmless(name, body)) {
        return false;
      }
    }
    return false;
  }

  // Each row follows a byte that names its filter.
  int64_t stride() const { return 1 + channels * size.width; }

 private:
  static int64_t number(Bytes bytes, size_t at) {
    return int64_t{bytes.word(at)} << 16 | bytes.word(at + 2);
  }

  bool read_header(Bytes body) {
    constexpr uint8_t kGrey = 0, kRgb = 2;
    if (body.size != 13 || body[8] != 8 || (body[9] != kGrey && body[9] != kRgb)) return false;
    size = {number(body, 0), number(body, 4)};
    channels = body[9] == kRgb ? 3 : 1;
    return body.after(10).starts_with({"\0\0\0", 3}) && is_readable(size);
  }

  static bool is_harmless(std::string_view name, Bytes body) {
    if (name == "tEXt" || name == "zTXt" || name == "iTXt") {
      return !body.starts_with("exif") && !body.starts_with("Raw profile type exif") &&
             !body.starts_with("XML:com.adobe.xmp");
    }
    for (auto known : {"bKGD", "cHRM", "gAMA", "iCCP", "pHYs", "sBIT", "sRGB", "tIME"}) {
      if (name == known) return true;
    }
    return false;
  }
};

// Whichever neighbour is nearest to `left + above - corner`, with no branch on the pixels.
inline int paeth(int left, int above, int corner) {
  const int to_left = std::abs(above - corner), to_above = std::abs(left - corner);
  const int to_corner = std::abs(left + above - 2 * corner);
  const int other = above + ((corner - above) & -int(to_corner < to_above));
  return left + ((other - left) & -int(std::min(to_above, to_corner) < to_left));
}

// Writes a row of `size` bytes from its filtered form, and returns false for an unknown filter.
template <int Channels>
bool unfilter(const uint8_t* filtered, const uint8_t* above, int64_t size, uint8_t* out) {
  const uint8_t* in = filtered + 1;
  auto add = [&](auto predict) {
    uint8_t left[Channels] = {}, corner[Channels] = {};
    for (int64_t at = 0; at < size; at += Channels) {
      for (int c = 0; c < Channels; ++c) {
        const uint8_t up = above[at + c];
        out[at + c] = left[c] = in[at + c] + predict(left[c], up, corner[c]);
        corner[c] = up;
      }
    }
    return true;
  };
  switch (filtered[0]) {
    case 0:
      return add([](int, int, int) { return 0; });
    case 1:
      return add([](int left, int, int) { return left; });
    case 2:
      return add([](int, int up, int) { return up; });
    case 3:
      return add([](int left, int up, int) { return (left + up) / 2; });
    case 4:
      return add([](int left, int up, int corner) { return paeth(left, up, corner); });
    default:
      return false;
  }
}

}  // namespace ringfeed::image::png
