// A Huffman table (ITU-T T.81, annex C), read one symbol at a time.
#pragma once

#include <cstring>

#include "image/jpeg_header.h"
#include "image/vectors.h"

namespace ringfeed::image::jpeg {

struct Code {
  uint8_t length = 0;  // 0 if no code starts with these bits
  uint8_t symbol = 0;  // zeros before a coefficient in the high half, its size in bits in the low

  int zeros() const { return symbol >> 4; }
  int size() const { return symbol & 15; }
  bool ends_block() const { return size() == 0 && zeros() != 15; }
};

class Codes {
 public:
  // False if the lengths are impossible, or leave no room for the code of all ones to be unused.
  bool build(Bytes table, uint8_t largest_symbol) {
    count_ = table.size - 16;
    std::memcpy(symbols_, table.data + 16, count_);
    if (count_ && *std::max_element(symbols_, symbols_ + count_) > largest_symbol) return false;
    int32_t code = 0, index = 0;
    for (int length = 1; length <= 16; ++length, code *= 2) {
      to_index_[length] = index - code;
      code += table[length - 1];
      index += table[length - 1];
      if (code >= 1 << length) return false;
      limits_[length] = code << (16 - length);
    }
    std::fill_n(short_, 1 << kShort, Code{});
    each_up_to(kShort, [&](Code found, uint32_t bits) {
      const int spare = kShort - found.length;
      std::fill_n(short_ + (bits << spare), 1 << spare, found);
    });
    return true;
  }

  // The code that 16 bits start with.
  RINGFEED_INLINE Code find(uint32_t bits) const {
    const Code code = short_[bits >> (16 - kShort)];
    if (__builtin_expect(code.length, 1)) return code;
    if (bits >= limits_[16]) return {};
    uint8_t length = kShort + 1;
    for (int shorter = kShort + 1; shorter < 16; ++shorter) {
      length += bits >= limits_[shorter];  // no branch, as lengths are unpredictable
    }
    return {length, symbols_[int32_t(bits >> (16 - length)) + to_index_[length]]};
  }

  // Calls `visit(code, its bits)`.
  template <class Visit>
  void each_up_to(int longest, Visit visit) const {
    for (uint8_t length = 1; length <= longest; ++length) {
      const int spare = 16 - length;
      for (int32_t bits = limits_[length - 1] >> spare; bits < int32_t(limits_[length] >> spare);
           ++bits) {
        visit(Code{length, symbols_[bits + to_index_[length]]}, bits);
      }
    }
  }

 private:
  static constexpr int kShort = 9;

  Code short_[1 << kShort];
  uint32_t limits_[17] = {};  // by length: where its codes end, as 16 bits
  int32_t to_index_[17];      // by length: from a code to its symbol's index
  uint8_t symbols_[256];
  size_t count_;
};

}  // namespace ringfeed::image::jpeg
