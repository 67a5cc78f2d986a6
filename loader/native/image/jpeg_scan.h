// A scan's coded bits, copied without their stuffed zeros and markers, so that the Huffman loop
// never has to look for either.
//
// The whole scan is read, however early the crop ends. So a cut file, or one with a stray or a
// missing marker, is declined for every crop alike.
#pragma once

#include <cstring>
#include <vector>

#include "image/jpeg_header.h"
#include "image/pixels.h"
#include "image/vectors.h"

namespace ringfeed::image::jpeg {

class Scan {
 public:
  // Readers check their place once an MCU, so the most that one can take, and a word, follows the
  // data. A coefficient has at most 16 bits of code and 15 of value.
  static constexpr size_t kPadding = kMostBlocks * 64 * 4 + 16;

  // False unless the scan has `intervals` restart intervals, and then the image ends.
  bool read(Bytes rest, size_t intervals) {
    uint8_t* out = data_.reserve(rest.size + kPadding);
    bounds_.assign(1, out);
    while (const void* found = std::memchr(rest.data, 0xFF, rest.size)) {
      const size_t plain = static_cast<const uint8_t*>(found) - rest.data;
      std::memcpy(out, rest.data, plain);
      out += plain;
      size_t at = plain + 1;
      while (at < rest.size && rest[at] == 0xFF) ++at;  // padding before a marker
      if (at == rest.size) return false;
      const uint8_t marker = rest[at];
      rest = rest.after(at + 1);
      if (marker == 0 && at == plain + 1) {
        *out++ = 0xFF;
        continue;
      }
      const size_t interval = bounds_.size() - 1;
      bounds_.push_back(out);
      if (marker == kEndOfImage) {
        std::memset(out, 0, kPadding);
        return interval + 1 >= intervals;
      }
      // Some encoders end the last interval with a restart marker too.
      if (marker != kFirstRestart + interval % 8 || interval == intervals) return false;
    }
    return false;
  }

  Bytes interval(size_t index) const {
    return {bounds_[index], size_t(bounds_[index + 1] - bounds_[index])};
  }

  size_t size() const { return bounds_.back() - bounds_.front(); }

 private:
  Scratch<uint8_t> data_;
  std::vector<const uint8_t*> bounds_;
};

// The next bits of an interval, from the highest down. After `refill`, all 64 are the file's, and
// up to 56 may be dropped before the next.
class Bits {
 public:
  Bits() = default;
  RINGFEED_INLINE explicit Bits(const uint8_t* start) : next_(start) { refill(); }

  RINGFEED_INLINE void refill() {
    uint64_t word;
    std::memcpy(&word, next_, 8);
    word_ |= __builtin_bswap64(word) >> count_;
    next_ += (63 - count_) >> 3;
    count_ |= 56;
  }

  // `count` is from 1 to 63.
  RINGFEED_INLINE uint64_t peek(uint64_t count) const { return word_ >> (-count & 63); }

  RINGFEED_INLINE void drop(uint64_t count) {
    word_ <<= count;
    count_ -= count;
  }

  RINGFEED_INLINE bool is_past(const uint8_t* end) const {
    return 8 * (next_ - end) > int64_t(count_);
  }

 private:
  uint64_t word_ = 0, count_ = 0;
  const uint8_t* next_ = nullptr;
};

}  // namespace ringfeed::image::jpeg
