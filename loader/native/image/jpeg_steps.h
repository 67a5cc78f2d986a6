// A table that reads up to two of a block's AC symbols, with their values, in one look-up.
//
// Each look-up waits for the one before it, and that chain is most of a JPEG's time. The index is
// the next `kWindow` bits. The last symbol's value may reach past them: only its code and its sign
// must lie within.
#pragma once

#include <cstring>
#include <vector>

#include "image/jpeg_codes.h"

namespace ringfeed::image::jpeg {

constexpr int kWindow = 11, kWindows = 1 << kWindow;
constexpr int kLargestSize = 10;  // of an AC coefficient, in bits

struct alignas(8) Step {
  // An end of block counts as a zero, and adds this to `advance`.
  static constexpr int kEndOfBlock = 128;
  // The `advance` if the window doesn't tell even one symbol.
  static constexpr int kUnknown = 255;

  uint8_t bits = 0;
  uint8_t advance = kUnknown;  // coefficients, zeros included
  uint8_t lead_advance = 1;    // of the first of two symbols. With one, the lead is a harmless zero
  int8_t lead = 0;
  // The last value, less the step's bits read as a number, modulo 2^16. The window gives all the
  // high bits of that number, so one sum drops the codes and applies the sign.
  uint16_t bias = 0;
};

// An array for each field, by window. The chain then waits on small arrays that stay in the nearest
// cache, and on no arithmetic for an address.
struct Steps {
  uint8_t bits[kWindows], advance[kWindows], lead_advance[kWindows];
  int8_t lead[kWindows];
  uint16_t bias[kWindows];
};

class AcTable {
 public:
  Steps steps;
  Codes codes;

  bool build(Bytes table) {
    if (std::equal(source_.begin(), source_.end(), table.data, table.data + table.size)) {
      return true;
    }
    source_.clear();
    if (!codes.build(table, 0xFF)) return false;
    list_symbols();
    std::fill_n(draft_, kWindows, Step{});
    for (const Symbol& first : symbols_) {
      fill(first.prefix, first.prefix_bits, {first.bits, first.advance, 1, 0, first.bias});
      if (first.bits < kWindow && first.advance < Step::kEndOfBlock) fill_pairs(first);
    }
    for (int i = 0; i < kWindows; ++i) {
      steps.bits[i] = draft_[i].bits;
      steps.advance[i] = draft_[i].advance;
      steps.lead_advance[i] = draft_[i].lead_advance;
      steps.lead[i] = draft_[i].lead;
      steps.bias[i] = draft_[i].bias;
    }
    source_.assign(table.data, table.data + table.size);
    return true;
  }

 private:
  struct Symbol {
    uint16_t prefix;  // its code and, if a value follows, the sign
    uint8_t prefix_bits, bits, advance;
    uint16_t bias;
  };

  // Those whose prefix fits the window, from the shortest.
  void list_symbols() {
    symbols_.clear();
    codes.each_up_to(kWindow, [&](Code code, uint16_t prefix) {
      const int size = code.size();
      const uint8_t bits = code.length + size;
      const uint8_t advance = 1 + (code.ends_block() ? Step::kEndOfBlock : code.zeros());
      const uint16_t bias = -(prefix << size);
      if (size == 0) {
        symbols_.push_back({prefix, code.length, bits, advance, bias});
      } else if (size <= kLargestSize && code.length < kWindow) {
        const uint8_t prefix_bits = code.length + 1;
        const uint16_t negative = 2 * prefix, positive = negative + 1;
        symbols_.push_back(
            {negative, prefix_bits, bits, advance, uint16_t(bias + 1 - (1 << size))});
        symbols_.push_back({positive, prefix_bits, bits, advance, bias});
      }
    });
    std::sort(symbols_.begin(), symbols_.end(),
              [](const Symbol& a, const Symbol& b) { return a.prefix_bits < b.prefix_bits; });
  }

  void fill_pairs(const Symbol first) {
    const int open = first.bits - first.prefix_bits;  // the value's bits after its sign
    if (open > 6) return;                             // too many for a lead
    for (const Symbol second : symbols_) {
      if (first.bits + second.prefix_bits > kWindow) break;
      const uint8_t bits = first.bits + second.bits, advance = first.advance + second.advance;
      for (int whole = first.prefix << open; whole < (first.prefix + 1) << open; ++whole) {
        const int8_t lead = whole + first.bias;
        const uint16_t bias = second.bias - (whole << second.bits);
        fill(whole << second.prefix_bits | second.prefix, first.bits + second.prefix_bits,
             {bits, advance, first.advance, lead, bias});
      }
    }
  }

  // Gives `step` to every window that starts with `prefix`.
  void fill(int prefix, int prefix_bits, Step step) {
    const int spare = kWindow - prefix_bits;
    std::fill_n(draft_ + (prefix << spare), 1 << spare, step);
  }

  std::vector<uint8_t> source_;  // most cameras use the same tables, which are then built once
  std::vector<Symbol> symbols_;
  Step draft_[kWindows];
};

}  // namespace ringfeed::image::jpeg
