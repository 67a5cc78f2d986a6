// JSON's numbers: their digits, and the values that they stand for.
#pragma once

#include <array>
#include <cfloat>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <string_view>

namespace ringfeed::json {

using Text = const uint8_t*;

inline bool is_digit(uint8_t c) { return static_cast<uint8_t>(c - '0') < 10; }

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

struct Number {
  Text begin, end;
  uint64_t digits = 0;   // all of them, without the point
  int64_t exponent = 0;  // the magnitude is digits * 10^exponent
  bool negative = false;
  bool integer = true;   // written with no point and no exponent
  bool wide = false;     // `digits` has overflowed
  bool special = false;  // NaN or an infinity

  bool fits_int64() const { return !wide && digits <= uint64_t{INT64_MAX} + negative; }
  bool fits_uint64() const { return !wide && (!negative || !digits); }

  // Correctly rounded.
  double to_double() const {
    static constexpr double kPowers[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                         1e8,  1e9,  1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
                                         1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    if (special) return *begin == 'N' ? NAN : negative ? -HUGE_VAL : HUGE_VAL;
    double value = 0;
    if (!wide && digits <= uint64_t{1} << 53 && exponent >= -22 && exponent <= 22) {
      if (integer && !digits) return 0;  // "-0" is the integer 0
      value = static_cast<double>(static_cast<int64_t>(digits));
      value = exponent < 0 ? value / kPowers[-exponent] : value * kPowers[exponent];
    } else if (!by_long_double(value)) {
      const std::string_view text = view(begin + negative, end);
      if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc{}) {
        const std::string_view mantissa = text.substr(0, text.find_first_of("eE"));
        const int64_t significant = mantissa.size() - mantissa.find_first_not_of("0.");
        value = significant + exponent > 0 ? HUGE_VAL : 0;  // out of range, on one side
      }
    }
    return negative ? -value : value;
  }

  // Whether a double holds this integer unchanged.
  bool is_exact_double() const {
    if (!wide) return digits < uint64_t{1} << 53 || !(digits >> __builtin_ctzll(digits) >> 53);
    char text[320];
    std::snprintf(text, sizeof text, "%.0f", to_double());
    return view(begin, end) == text;
  }

 private:
  // For 17 digits, as Python writes them. An x87 long double holds these digits and powers exactly,
  // and rounding its result again is right unless that lies halfway between two doubles.
  bool by_long_double([[maybe_unused]] double& value) const {
#if defined(__x86_64__) && LDBL_MANT_DIG == 64
    static constexpr auto kPowers = [] {
      std::array<long double, 28> powers{1};
      for (size_t i = 1; i < powers.size(); ++i) powers[i] = 10 * powers[i - 1];
      return powers;
    }();
    if (wide || exponent < -27 || exponent > 27) return false;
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
