// Decimal numbers: their digits, and the values that they stand for.
// Each format has a grammar of its own, which fills a Decimal.
#pragma once

#include <locale.h>
#include <stdlib.h>
#ifdef __APPLE__
#include <xlocale.h>
#endif

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <type_traits>

namespace ringfeed {

inline bool is_digit(uint8_t c) { return static_cast<uint8_t>(c - '0') < 10; }

// 10^0 to 10^Last, each of which `T` must hold exactly.
template <class T, size_t Last>
constexpr std::array<T, Last + 1> powers_of_ten() {
  std::array<T, Last + 1> powers{1};
  for (size_t i = 1; i <= Last; ++i) powers[i] = 10 * powers[i - 1];
  return powers;
}

inline constexpr auto kIntegerPowers = powers_of_ten<uint64_t, 16>();
inline constexpr auto kDoublePowers = powers_of_ten<double, 22>();

// By its number of digits, the least value that is written with no leading zero.
inline constexpr auto kLeastOfLength = [] {
  std::array<uint64_t, 17> least{};
  for (size_t length = 2; length < least.size(); ++length) {
    least[length] = kIntegerPowers[length - 1];
  }
  return least;
}();

// An exponent with one more digit. It stops growing far past any float's range.
inline int64_t extend_exponent(int64_t power, uint8_t digit) {
  return std::min(power * 10 + (digit - '0'), int64_t{1} << 40);
}

// `nearest_float` by the C library, whatever the process's locale.
template <class T>
__attribute__((noinline)) bool nearest_float_by_libc(std::string_view text, T& value) {
  static const locale_t kPlain = newlocale(LC_ALL_MASK, "C", nullptr);
  const std::string terminated(text);
  if constexpr (std::is_same_v<T, float>) {
    value = strtof_l(terminated.c_str(), nullptr, kPlain);
  } else {
    value = strtod_l(terminated.c_str(), nullptr, kPlain);
  }
  if (value != 0) return !std::isinf(value);
  const std::string_view mantissa = text.substr(0, text.find_first_of("eE"));
  return mantissa.find_first_not_of("0.") == std::string_view::npos;
}

// The float nearest to digits that have a point as their decimal mark. False if it is out of range.
// libc++ has long had no `from_chars` for floats, and libstdc++'s may refuse subnormal ones.
template <class T>
bool nearest_float(std::string_view text, T& value) {
#ifdef __cpp_lib_to_chars
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec == std::errc{}) return true;
#endif
  return nearest_float_by_libc(text, value);
}

// A number whose magnitude is digits * 10^exponent.
struct Decimal {
  uint64_t digits = 0;  // all of them, without the decimal mark
  int64_t exponent = 0;
  bool negative = false;
  bool overflow = false;  // `digits` has wrapped

  // Appends the digits that start at `at`, and returns their end.
  template <class Char>
  const Char* add_digits(const Char* at, const Char* end) {
    uint64_t value = digits;
    for (; at < end && is_digit(*at); ++at) {
      const unsigned digit = *at - '0';
      if (value >= UINT64_MAX / 10) overflow |= value > UINT64_MAX / 10 || digit > UINT64_MAX % 10;
      value = value * 10 + digit;
    }
    digits = value;
    return at;
  }

  // Whether `T` holds the digits and their sign, as a whole number.
  template <class T>
  bool fits() const {
    using Limits = std::numeric_limits<T>;
    const uint64_t most = negative ? 0 - static_cast<uint64_t>(Limits::min()) : Limits::max();
    return !overflow && digits <= most;
  }

  // Whether a double holds the digits unchanged. False once they have overflowed.
  bool digits_fit_double() const {
    return !overflow && (digits >> 53 == 0 || digits >> __builtin_ctzll(digits) >> 53 == 0);
  }

  // Whether the digits and the power of ten are both exact in the float type `T`.
  template <class T>
  bool is_short() const {
    constexpr int kLastExactPower = sizeof(T) == 8 ? 22 : 10;
    return !overflow && digits >> std::numeric_limits<T>::digits == 0 &&
           exponent >= -kLastExactPower && exponent <= kLastExactPower;
  }

  // The magnitude, if `is_short`. Both operands are exact, so the one rounding is the right one.
  template <class T>
  T short_magnitude() const {
    const T whole = static_cast<T>(static_cast<int64_t>(digits));  // signed converts faster
    if (exponent < 0) return whole / static_cast<T>(kDoublePowers[-exponent]);
    return whole * static_cast<T>(kDoublePowers[exponent]);
  }
};

}  // namespace ringfeed
