// Number types, and conversions that refuse to change a value.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <type_traits>

namespace ringfeed::stack {

template <class T>
T load(const void* base, int64_t index) {  // Arrow doesn't promise alignment.
  T value;
  std::memcpy(&value, static_cast<const uint8_t*>(base) + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void store(void* base, int64_t index, T value) {
  std::memcpy(static_cast<uint8_t*>(base) + index * sizeof(T), &value, sizeof(T));
}

template <class To, class From>
To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value, 0);
}

// A 16-bit float with `Fraction` bits after the point.
template <int Fraction>
struct Float16 {
  static constexpr int kBias = (1 << (14 - Fraction)) - 1;
  static constexpr int kInfinity = 0x7fff >> Fraction << Fraction;
  uint16_t bits;

  double widen() const {
    const int exponent = (bits & 0x7fff) >> Fraction, fraction = bits & ((1 << Fraction) - 1);
    double size;
    if ((bits & kInfinity) == kInfinity) {
      size = fraction ? NAN : INFINITY;
    } else {
      size = std::ldexp(fraction + (exponent ? 1 << Fraction : 0),
                        std::max(exponent, 1) - kBias - Fraction);
    }
    return bits >> 15 ? -size : size;
  }

  // Rounds to the nearest, ties to even. False if a finite value would become infinite.
  bool assign(double value) {
    const uint64_t wide = bits_as<uint64_t>(value);
    const int sign = wide >> 63 << 15;
    if (!std::isfinite(value)) {
      bits = sign | kInfinity | (std::isnan(value) ? 1 << (Fraction - 1) : 0);
      return true;
    }
    const int exponent = int(wide >> 52 & 0x7ff) - 1023 + kBias;
    const int drop = std::min(52 - Fraction + std::max(1 - exponent, 0), 63);
    const uint64_t one = 1, digits = (wide & ((one << 52) - 1)) | one << 52;
    const uint64_t rounded = (digits + (one << (drop - 1)) - 1 + (digits >> drop & 1)) >> drop;
    // The leading digit, and any carry out of the rounding, add to the exponent.
    const uint64_t size = (uint64_t(std::max(exponent - 1, 0)) << Fraction) + rounded;
    bits = uint16_t(sign | size);
    return size < uint64_t(kInfinity);
  }
};

template <class T>
constexpr bool kIsFloat16 = std::is_class_v<T>;

// False if `To` can't hold the value. A float may round, but not overflow.
template <class From, class To>
bool convert(From value, To& out) {
  if constexpr (kIsFloat16<From>) {
    return convert(value.widen(), out);
  } else if constexpr (kIsFloat16<To>) {
    return out.assign(double(value));
  } else if constexpr (std::is_floating_point_v<To>) {
    out = To(value);
    if constexpr (std::is_floating_point_v<From>) return !std::isinf(out) || std::isinf(value);
    return true;
  } else if constexpr (std::is_floating_point_v<From>) {
    constexpr double low = double(std::numeric_limits<To>::min());
    constexpr double end = 2.0 * double(std::numeric_limits<To>::max() / 2 + 1);
    const bool inside = value >= low && value < end;
    out = inside ? To(value) : To();
    return inside && From(out) == value;
  } else {
    out = To(value);
    return From(out) == value && (out > To()) == (value > From());
  }
}

// Calls `use` with a value of the type that `code` names. The codes are the format characters of
// Arrow's C data interface, and 'E' for bfloat16.
template <class Use>
auto with_number(char code, Use use) {
  switch (code) {
    case 'b':
      return use(bool());
    case 'c':
      return use(int8_t());
    case 'C':
      return use(uint8_t());
    case 's':
      return use(int16_t());
    case 'S':
      return use(uint16_t());
    case 'i':
      return use(int32_t());
    case 'I':
      return use(uint32_t());
    case 'l':
      return use(int64_t());
    case 'L':
      return use(uint64_t());
    case 'e':
      return use(Float16<10>());
    case 'E':
      return use(Float16<7>());
    case 'f':
      return use(float());
    case 'g':
      return use(double());
    default:
      throw std::invalid_argument("not a number type");
  }
}

inline int64_t width_of(char code) {
  return with_number(code, [](auto number) { return int64_t(sizeof number); });
}

// Converts `count` values, and gives the index of the first that doesn't fit, or -1.
using Converter = int (*)(const void* from, void* to, int count);

template <class From, class To>
int convert_run(const void* from, void* to, int count) {
  int misfits = 0;  // gathered with no branch, so that the first loop vectorises
  To out;
  for (int i = 0; i < count; ++i) {
    misfits |= !convert(load<From>(from, i), out);
    store(to, i, out);
  }
  for (int i = 0; misfits && i < count; ++i) {
    if (!convert(load<From>(from, i), out)) return i;
  }
  return -1;
}

inline Converter converter(char from, char to) {
  return with_number(from, [to](auto source) {
    using From = decltype(source);
    return with_number(
        to, [](auto target) -> Converter { return convert_run<From, decltype(target)>; });
  });
}

}  // namespace ringfeed::stack
