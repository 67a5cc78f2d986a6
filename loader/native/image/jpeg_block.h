// Reads one block's coefficients (ITU-T T.81, F.2.2), or steps over them.
#pragma once

#include <array>

#include "image/jpeg_codes.h"
#include "image/jpeg_scan.h"
#include "image/jpeg_steps.h"

namespace ringfeed::image::jpeg {

constexpr uint8_t kNowhere = 0xFF;

// By the number of coefficients read after a step: the place in the block of its last value. That
// is `kNowhere` if the step is unknown or runs on into the next block. The zero that stands for an
// end of block goes to the place of the DC, which is written afterwards.
constexpr auto kPlaces = [] {
  std::array<uint8_t, 64 + Step::kUnknown> places{};
  for (size_t count = 0; count < places.size(); ++count) {
    places[count] = kNowhere;
    if (1 <= count && count <= 64) places[count] = kZigzag[count - 1];
    if (Step::kEndOfBlock < count && count <= Step::kEndOfBlock + 64) places[count] = 0;
  }
  return places;
}();

// Drops a code and the value after it, and gives that value.
RINGFEED_INLINE inline int32_t take_value(Bits& bits, Code code) {
  const int32_t all_ones = (1 << code.size()) - 1;
  const int32_t raw = bits.peek(code.length + code.size()) & all_ones;
  bits.drop(code.length + code.size());
  const int32_t is_negative = (raw - (all_ones + 1) / 2) >> 31;  // a mask, as signs are random
  return raw - (all_ones & is_negative);
}

template <bool Keep>
RINGFEED_INLINE inline void take_step(Bits& bits, const AcTable& table, size_t window, size_t count,
                                      size_t after, size_t step_bits, int16_t* block) {
  if constexpr (Keep) {
    const Values& values = table.values[window];
    for (const auto& lead : values.leads) block[kPlaces[count + lead.advance]] = lead.value;
    block[kPlaces[after]] = bits.peek(step_bits) + values.bias;
  }
  bits.drop(step_bits);
}

// Adds the block's DC difference to `dc`. If `Keep`, it fills `block`, which must hold zeros.
// False if the bits are no block. At least 16 of `bits` are the file's, before and after.
template <bool Keep>
RINGFEED_INLINE inline bool read_block(Bits& bits, const Codes& dc_codes, const AcTable& table,
                                       uint16_t& dc, int16_t* block) {
  // A look-up comes before the refill beside it, so that it needn't wait for that.
  const Code first = dc_codes.find(bits.peek(16));
  if (!first.length) return false;
  bits.refill();
  dc += take_value(bits, first);
#ifdef NOSKIPS
  const Step* steps = table.steps;
#else
  const Step* steps = Keep ? table.steps : table.skips;
#endif
  for (size_t count = 1; count < 64;) {
    size_t window, after;
    while (true) {
      window = bits.peek(kWindow);
      bits.refill();
      after = count + steps[window].advance;
      if (after >= 64) break;
      take_step<Keep>(bits, table, window, count, after, steps[window].bits, block);
      count = after;
      window = bits.peek(kWindow);
      after = count + steps[window].advance;
      if (after >= 64) break;
      take_step<Keep>(bits, table, window, count, after, steps[window].bits, block);
      count = after;
    }
    if (__builtin_expect(kPlaces[after] != kNowhere, 1)) {
      take_step<Keep>(bits, table, window, count, after, steps[window].bits, block);
      break;
    }
    const Code code = table.codes.find(bits.peek(16));
    if (!code.length || code.size() > kLargestSize) return false;
    const int32_t value = take_value(bits, code);
    if (code.ends_block()) break;
    count += code.zeros() + 1;
    if (count > 64) return false;
    if constexpr (Keep) block[kPlaces[count]] = value;
  }
  if constexpr (Keep) block[0] = dc;
  return true;
}

}  // namespace ringfeed::image::jpeg
