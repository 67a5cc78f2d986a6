// Reads one block's coefficients (ITU-T T.81, F.2.2), or steps over them.
//
// They are left in the file's order. Many processors, above all in clouds, hold a load back until
// every earlier store has its address, so looking that address up would slow the whole chain.
#pragma once

#include "image/jpeg_codes.h"
#include "image/jpeg_scan.h"
#include "image/jpeg_steps.h"

namespace ringfeed::image::jpeg {

// Drops a code and the value after it, and gives that value.
RINGFEED_INLINE inline int32_t take_value(Bits& bits, Code code) {
  const int32_t all_ones = (1 << code.size()) - 1;
  const int32_t raw = bits.peek(code.length + code.size()) & all_ones;
  bits.drop(code.length + code.size());
  const int32_t is_negative = (2 * raw - all_ones) >> 31;  // a mask, as signs are unpredictable
  return raw - (all_ones & is_negative);
}

// `count` and `after` are the coefficients read before and after the step.
template <bool Keep>
RINGFEED_INLINE inline void take_step(Bits& bits, const Steps& steps, size_t window, size_t count,
                                      size_t after, int16_t* block) {
  const size_t length = steps.bits[window];
  if constexpr (Keep) {
    const int16_t lead = steps.lead[window], last = bits.peek(length) + steps.bias[window];
    block[count + steps.lead_advance[window] - 1] = lead;
    block[after - 1] = last;
  }
  bits.drop(length);
}

// Takes steps while they stay short of the block's end, and gives the next one's window.
template <bool Keep>
RINGFEED_INLINE inline size_t take_steps(Bits& bits, const Steps& steps, size_t& count,
                                         int16_t* block) {
  while (true) {
    // A window is taken before the refill, so that its look-up needn't wait for that.
    const size_t first = bits.peek(kWindow);
    bits.refill();
    const size_t middle = count + steps.advance[first];
    if (middle >= 64) return first;
    take_step<Keep>(bits, steps, first, count, middle, block);
    count = middle;
    const size_t second = bits.peek(kWindow);
    const size_t after = count + steps.advance[second];
    if (after >= 64) return second;
    take_step<Keep>(bits, steps, second, count, after, block);
    count = after;
  }
}

// Adds the block's DC difference to `dc`. If `Keep`, it fills `block`, which must hold zeros.
// False if the bits are no block. At least 16 of `bits` are the file's, before and after: at most
// two steps of 20 bits, or one and a symbol of 26, follow a refill.
template <bool Keep>
RINGFEED_INLINE inline bool read_block(Bits& bits, const Codes& dc_codes, const AcTable& table,
                                       uint16_t& dc, int16_t* block) {
  const Code first = dc_codes.find(bits.peek(16));
  if (!first.length) return false;
  bits.refill();
  dc += take_value(bits, first);
  if constexpr (Keep) block[0] = dc;
  for (size_t count = 1; count < 64;) {
    const size_t window = take_steps<Keep>(bits, table.steps, count, block);
    const size_t reach = count + table.steps.advance[window];
    // It ends the block with a symbol that says so, or with the last coefficient.
    const size_t after = reach == 64 ? reach : reach - Step::kEndOfBlock;
    if (__builtin_expect(after <= 64, 1)) {
      take_step<Keep>(bits, table.steps, window, count, after, block);
      break;
    }
    // The step is unknown, or would run on into the next block. One symbol is read alone.
    const Code code = table.codes.find(bits.peek(16));
    if (!code.length || code.size() > kLargestSize) return false;
    const int32_t value = take_value(bits, code);
    if (code.ends_block()) break;
    count += code.zeros() + 1;
    if (count > 64) return false;
    if constexpr (Keep) block[count - 1] = value;
  }
  return true;
}

}  // namespace ringfeed::image::jpeg
