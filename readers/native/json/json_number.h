// JSON's numbers: their digits, and the values that they stand for.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <string_view>

#include "common/numbers.h"

namespace ringfeed::json {

using Text = const uint8_t*;

inline std::string_view view(Text begin, Text end) {
  return {reinterpret_cast<const char*>(begin), static_cast<size_t>(end - begin)};
}

// Eight bytes, the first of them lowest.
inline uint64_t word_at(Text at) {
  uint64_t word;
  std::memcpy(&word, at, 8);
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
  word = __builtin_bswap64(word);
#endif
  return word;
}

// The digits that eight bytes start with, found with no branch on how many they are.
struct DigitRun {
  uint64_t word;
  unsigned length;

  explicit DigitRun(Text at) : word(word_at(at) ^ 0x3030303030303030) {
    const uint64_t others = ((word + 0x7676767676767676) | word) & 0x8080808080808080;
    length = others ? __builtin_ctzll(others) / 8 : 8;
  }

  // Of one digit or more.
  uint64_t value() const {
    uint64_t number = word << (64 - 8 * length);
    number = (number * (10 << 8 | 1) >> 8) & 0x00FF00FF00FF00FF;
    number = (number * (100 << 16 | 1) >> 16) & 0x0000FFFF0000FFFF;
    return number * (uint64_t{10000} << 32 | 1) >> 32;
  }
};

struct Number : Decimal {
  bool integer = true;   // written with no point and no exponent
  bool special = false;  // NaN or an infinity
  Text begin = nullptr, end = nullptr;

  // Correctly rounded.
  double to_double() const {
    if (special) {
      if (*begin == 'N') return NAN;
      return negative ? -HUGE_VAL : HUGE_VAL;
    }
    double value = 0;
    if (is_short<double>()) {
      if (integer && !digits) return 0;  // "-0" is the integer 0
      value = short_magnitude<double>();
    } else if (!by_long_double(value)) {
      const std::string_view text = view(negative ? begin + 1 : begin, end);
      if (!nearest_float(text, value)) {
        const std::string_view mantissa = text.substr(0, text.find_first_of("eE"));
        const int64_t significant = mantissa.size() - mantissa.find_first_not_of("0.");
        value = significant + exponent > 0 ? HUGE_VAL : 0;  // out of range, on one side
      }
    }
    return negative ? -value : value;
  }

  // Whether a double holds this integer unchanged.
  bool is_exact_double() const {
    if (!overflow) return digits_fit_double();
    char text[320];
    std::snprintf(text, sizeof text, "%.0f", to_double());
    return view(begin, end) == text;
  }

 private:
  // For 17 digits, as Python writes them. An x87 long double holds these digits and powers exactly,
  // and rounding its result again is right unless that lies halfway between two doubles.
  bool by_long_double([[maybe_unused]] double& value) const {
#if defined(__x86_64__) && LDBL_MANT_DIG == 64
    static constexpr auto kPowers = powers_of_ten<long double, 27>();
    if (overflow || exponent < -27 || exponent > 27) return false;
    const long double exact = digits;
    const long double near = exponent < 0 ? exact / kPowers[-exponent] : exact * kPowers[exponent];
    uint64_t mantissa;
    std::memcpy(&mantissa, &near, 8);
    value = static_cast<double>(near);
    return (mantissa & 0x7FF) != 0x400;
#else
    return false;
#endif
  }
};

}  // namespace ringfeed::json
