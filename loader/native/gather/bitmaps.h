// Gathers bits: validity, and bools.
#pragma once

#include <cstring>

#include "gather/column.h"
#include "gather/rows.h"

namespace ringfeed {

class Bitmap {
 public:
  std::vector<uint8_t> bytes;
  int64_t ones = 0;

  // Of each source's buffer `index`. Validity is all ones where a source has no nulls.
  Bitmap(const Columns& in, const Rows& rows, int index) : bytes((rows.count + 7) / 8) {
    static constexpr uint8_t kAllSet = 0xFF;
    std::vector<Source> sources;
    for (const Column& c : in) {
      const bool is_stored = index || c.has_nulls();
      sources.push_back(is_stored ? Source{c.buffer<uint8_t>(index), c.offset, -1}
                                  : Source{&kAllSet, 0, 0});
    }
    if (rows.all_single()) {
      add_singles(sources.data(), rows.runs);
    } else {
      for (const Run& run : rows.runs) add_run(sources[run.source], run.start, run.length);
    }
    if (held_) std::memcpy(bytes.data() + written_, &word_, (held_ + 7) / 8);
    ones += __builtin_popcountll(word_);
  }

 private:
  struct Source {
    const uint8_t* bits;
    int64_t offset, reach;  // a reach of 0 makes every place the first
  };

  void add_singles(const Source* sources, const std::vector<Run>& runs) {
    for (size_t first = 0; first < runs.size(); first += 32) {
      const int count = std::min<size_t>(32, runs.size() - first);
      uint64_t bits = 0;
      for (int i = 0; i < count; ++i) {
        const Run& run = runs[first + i];
        const Source& from = sources[run.source];
        const int64_t at = (from.offset + run.start) & from.reach;
        bits |= uint64_t(from.bits[at >> 3] >> (at & 7) & 1) << i;
      }
      add(bits, count);
    }
  }

  void add_run(const Source& from, int64_t start, int64_t length) {
    for (int64_t at = from.offset + start, stop = at + length; at < stop;) {
      const int count = std::min<int64_t>(56, stop - at), skip = at & 7;
      uint64_t bits = UINT64_MAX;
      if (from.reach && stop - at >= 64) {
        std::memcpy(&bits, from.bits + (at >> 3), 8);
      } else if (from.reach) {
        bits = 0;
        for (int i = 0; 8 * i < skip + count; ++i)
          bits |= uint64_t{from.bits[(at >> 3) + i]} << 8 * i;
      }
      add(bits >> skip & ((uint64_t{1} << count) - 1), count);
      at += count;
    }
  }

  // Up to 56 bits.
  void add(uint64_t bits, int count) {
    word_ |= bits << held_;
    held_ += count;
    if (held_ < 64) return;
    std::memcpy(bytes.data() + written_, &word_, 8);
    ones += __builtin_popcountll(word_);
    written_ += 8;
    held_ -= 64;
    word_ = bits >> (count - held_);
  }

  uint64_t word_ = 0;  // bits that aren't written yet
  int held_ = 0;
  size_t written_ = 0;
};

}  // namespace ringfeed
