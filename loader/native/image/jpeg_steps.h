// Tables that read several of a block's AC coefficients in one look-up.
//
// Each look-up waits for the one before it, and that chain is most of a JPEG's time. So an entry
// covers as many symbols as its index, the next `kWindow` bits, can tell. The last symbol's value
// may reach past the window: only its code and its sign must lie within.
#pragma once

#include <cstring>
#include <vector>

#include "image/jpeg_codes.h"

namespace ringfeed::image::jpeg {

#ifndef WINDOW
#define WINDOW 11
#endif
#ifndef LEADS
#define LEADS 1
#endif
constexpr int kWindow = WINDOW;
constexpr int kLargestSize = 10;  // of an AC coefficient, in bits

struct Step {
  static constexpr int kEndOfBlock = 128;  // is added to `advance` if the last symbol says so
  static constexpr int kUnknown = 255;     // is `advance` if the window doesn't tell one symbol

  uint8_t bits = 0;
  uint8_t advance = kUnknown;  // coefficients, zeros included
};

// A step's coefficients.
struct Values {
  struct Lead {
    uint8_t advance = 1;  // up to and including it. Unused, it writes a zero where there is one
    int8_t value = 0;
  };
  Lead leads[LEADS];
  // The last value, less the step's bits as a number, modulo 2^16. The window gives all the high
  // bits of that number, so one sum drops the codes and applies the sign.
  uint16_t bias = 0;
};

class AcTable {
 public:
  Codes codes;
  Step steps[1 << kWindow];
  Values values[1 << kWindow];
  Step skips[1 << kWindow];

  bool build(Bytes table) {
    if (std::equal(source_.begin(), source_.end(), table.data, table.data + table.size)) return true;
    source_.clear();
    if (!codes.build(table, 0xFF)) return false;
    list_symbols();
    std::fill_n(steps, 1 << kWindow, Step{});
    fill(0, {0, 0}, {}, 0);
    std::fill_n(skips, 1 << kWindow, Step{});
    fill_skips(0, {0, 0});
    source_.assign(table.data, table.data + table.size);
    return true;
  }

 private:
  // A code and, if a value follows, its sign.
  struct Symbol {
    uint16_t prefix;
    uint8_t prefix_bits, bits, advance;
    uint16_t bias;
  };

  void list_symbols() {
    symbols_.clear();
    codes.each_up_to(kWindow, [&](Code code, uint32_t bits) {
      const int size = code.size();
      if (size > kLargestSize) return;
      const uint8_t advance = code.ends_block() ? Step::kEndOfBlock + 1 : code.zeros() + 1;
      const uint8_t total = code.length + size;
      const uint16_t bias = -(bits << size);
      if (size == 0) {
        symbols_.push_back({uint16_t(bits), code.length, total, advance, bias});
        return;
      }
      const uint8_t signed_bits = code.length + 1;
      symbols_.push_back({uint16_t(2 * bits), signed_bits, total, advance, uint16_t(bias + 1 - (1 << size))});
      symbols_.push_back({uint16_t(2 * bits + 1), signed_bits, total, advance, bias});
    });
  }

  void fill(uint32_t prefix, Step before, Values leading, int depth) {
    const int room = kWindow - before.bits;
    for (const Symbol& symbol : symbols_) {
      if (symbol.prefix_bits > room + 1) break;
      if (symbol.prefix_bits > room) continue;
      const Step step{uint8_t(before.bits + symbol.bits), uint8_t(before.advance + symbol.advance)};
      leading.bias = symbol.bias - (prefix << symbol.bits);
      const int spare = room - symbol.prefix_bits;
      const uint32_t known = prefix << symbol.prefix_bits | symbol.prefix;
      std::fill_n(steps + (known << spare), 1 << spare, step);
      std::fill_n(values + (known << spare), 1 << spare, leading);
      const int unsigned_bits = symbol.bits - symbol.prefix_bits;
      if (depth == LEADS || step.bits >= kWindow - 1 || step.advance > 47 || unsigned_bits > 6) continue;
      for (uint32_t rest = 0; rest < 1u << unsigned_bits; ++rest) {
        const uint32_t whole = known << unsigned_bits | rest;
        Values longer = leading;
        longer.leads[depth] = {step.advance, int8_t(whole + leading.bias)};
        for (int d = depth + 1; d < LEADS; ++d) longer.leads[d] = longer.leads[depth];
        fill(whole, step, longer, depth + 1);
      }
    }
  }

  void fill_skips(uint32_t prefix, Step before) {
    const int room = kWindow - before.bits;
    for (const Symbol& symbol : symbols_) {
      if (symbol.prefix_bits > room + 1) break;
      if (symbol.prefix_bits > room) continue;
      const Step step{uint8_t(before.bits + symbol.bits), uint8_t(before.advance + symbol.advance)};
      const int spare = room - symbol.prefix_bits;
      const uint32_t known = prefix << symbol.prefix_bits | symbol.prefix;
      std::fill_n(skips + (known << spare), 1 << spare, step);
      const int unsigned_bits = symbol.bits - symbol.prefix_bits;
      if (step.bits >= kWindow - 1 || step.advance > 47) continue;
      for (uint32_t rest = 0; rest < 1u << unsigned_bits; ++rest) {
        fill_skips(known << unsigned_bits | rest, step);
      }
    }
  }

  std::vector<uint8_t> source_;  // most cameras use one table, which is then built once
  std::vector<Symbol> symbols_;
};

}  // namespace ringfeed::image::jpeg
