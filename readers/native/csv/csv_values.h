// What a cell's text means: a number, a bool, a missing value, or only itself.
#pragma once

#include <limits>
#include <type_traits>
#include <vector>

#include "common/numbers.h"
#include "csv/csv.h"

namespace ringfeed::csv {

// What a column has been seen to hold. Each cell is one of these, or none if it is empty.
enum Seen : uint32_t {
  kInteger = 1,
  kNegative = 2,   // with kInteger
  kOverInt64 = 4,  // with kInteger
  kInexact = 8,    // with kInteger: a float64 would round it
  kReal = 16,
  kNonFinite = 32,
  kBoolean = 64,
  kNullWord = 128,
  kCommaNumber = 256,  // 1,5 or 1,234.5, where the decimal mark is a point
  kOther = 512,
};

inline bool is_among(Text cell, const std::vector<std::string>& words) {
  return std::find(words.begin(), words.end(), cell) != words.end();
}

struct Spelling {
  char decimal = '.';
  std::vector<std::string> null_values;
  std::string thousands{};

  bool is_null(Text cell) const { return is_among(cell, null_values); }
};

inline Text trimmed(Text cell) {
  while (!cell.empty() && cell.front() == ' ') cell.remove_prefix(1);
  while (!cell.empty() && cell.back() == ' ') cell.remove_suffix(1);
  return cell;
}

// A cell without the marks between its groups of digits, if they lie as in 1,234,567 or 12,34,567.
inline Text ungrouped(Text cell, const std::string& mark, std::string& scratch) {
  if (mark.empty() || cell.empty()) return cell;
  const auto digits_from = [&](size_t at) {
    return std::min(cell.find_first_not_of("0123456789", at), cell.size()) - at;
  };
  size_t at = cell[0] == '-' || cell[0] == '+' ? 1 : 0, group = digits_from(at);
  if (group < 1 || group > 3 || cell[at] == '0') return cell;
  scratch = cell.substr(0, at += group);
  for (; cell.substr(at, mark.size()) == mark; at += group) {
    group = digits_from(at += mark.size());
    if (group != 2 && group != 3) return cell;
    scratch += cell.substr(at, group);
  }
  return group == 3 ? Text(scratch += cell.substr(at)) : cell;
}

inline bool is_word(Text cell, Text lower) {
  return std::equal(cell.begin(), cell.end(), lower.begin(), lower.end(),
                    [](char a, char b) { return (a | 0x20) == b; });
}

// 1, 0, or -1 for anything else.
inline int to_bool(Text cell) {
  if (is_word(cell, "true")) return 1;
  if (is_word(cell, "false")) return 0;
  return -1;
}

// A cell, read as a number.
struct Number : Decimal {
  enum Form { kNone, kWhole, kFraction, kInfinity, kNan };

  Form form = kNone;
  bool id_like = false;  // 007, +49301234 or 12345e67: a number only in a column declared so
  Text magnitude;        // the text after the sign

  Number(Text cell, char decimal) {
    if (cell.empty()) return;
    const bool plus = cell[0] == '+';
    negative = cell[0] == '-';
    magnitude = cell.substr(plus || negative ? 1 : 0);
    const char* const end = magnitude.data() + magnitude.size();
    const char* at = add_digits(magnitude.data(), end);
    const size_t whole = at - magnitude.data();
    const bool point = at < end && *at == decimal;
    size_t fraction = 0;
    if (point) {
      const char* const first = at + 1;
      at = add_digits(first, end);
      fraction = at - first;
    }
    if (!whole && !fraction) {
      if (is_word(magnitude, "nan")) form = kNan;
      if (is_word(magnitude, "inf") || is_word(magnitude, "infinity")) form = kInfinity;
      return;
    }
    id_like = whole > 1 && magnitude[0] == '0';
    exponent = -static_cast<int64_t>(fraction);
    if (at == end) {
      form = point ? kFraction : kWhole;
      id_like |= plus && !point;
      return;
    }
    if ((*at | 0x20) != 'e') return;
    if (++at == end) return;
    const bool down = *at == '-', has_sign = down || *at == '+';
    if (has_sign) ++at;
    if (at == end) return;
    int64_t power = 0;
    for (; at < end; ++at) {
      if (!is_digit(*at)) return;
      power = extend_exponent(power, *at);
    }
    exponent += down ? -power : power;
    id_like |= !point && !has_sign && whole > 1;
    form = kFraction;
  }

  // False if the type can't hold it. A float is the nearest, and is out of range if that is
  // infinite, or zero for a number that isn't.
  template <class T>
  bool to(T& value, [[maybe_unused]] char decimal) const {
    if constexpr (std::is_integral_v<T>) {
      value = static_cast<T>(negative ? 0 - digits : digits);
      return form == kWhole && fits<T>();
    } else {
      using Limits = std::numeric_limits<T>;
      if (form == kNone) return false;
      if (form == kInfinity || form == kNan) {
        value = form == kNan ? Limits::quiet_NaN() : Limits::infinity();
      } else if (is_short<T>()) {
        value = short_magnitude<T>();
      } else if (decimal == '.') {
        if (!nearest_float(magnitude, value)) return false;
      } else {
        std::string pointed(magnitude);
        std::replace(pointed.begin(), pointed.end(), decimal, '.');
        if (!nearest_float(pointed, value)) return false;
      }
      if (negative) value = -value;
      return true;
    }
  }
};

// Digits with a decimal comma, or in groups of three.
inline bool is_comma_number(Text cell) {
  if (cell.find(',') == Text::npos) return false;
  for (const auto& [decimal, group] : {std::pair{',', '.'}, std::pair{'.', ','}}) {
    std::string plain;
    for (size_t at = 0; at < cell.size(); ++at) {
      const bool groups = cell[at] == group && at && at + 3 < cell.size() &&
                          std::all_of(&cell[at + 1], &cell[at + 3] + 1, is_digit);
      if (!groups) plain += cell[at];
    }
    if (Number(plain, decimal).form != Number::kNone && cell.size() > 2) return true;
  }
  return false;
}

inline uint32_t classify(Text cell, const Spelling& spelling) {
  cell = trimmed(cell);
  if (cell.empty()) return 0;
  if (spelling.is_null(cell)) return kNullWord;
  std::string scratch;
  const Number number(ungrouped(cell, spelling.thousands, scratch), spelling.decimal);
  if (number.form == Number::kNone) {
    if (to_bool(cell) >= 0) return kBoolean;
    return spelling.decimal == '.' && is_comma_number(cell) ? kCommaNumber : kOther;
  }
  if (number.id_like) return kOther;
  if (number.form == Number::kWhole) {
    const bool fits = number.fits<int64_t>();
    if (!fits && (number.negative || number.overflow)) return kOther;
    uint32_t seen = kInteger;
    if (number.negative) seen |= kNegative;
    if (!fits) seen |= kOverInt64;
    if (!number.digits_fit_double()) seen |= kInexact;
    return seen;
  }
  if (number.form != Number::kFraction) return kNonFinite;
  double value;
  const bool ordinary = std::abs(number.exponent) < 200 && cell.size() < 100;
  return ordinary || number.to(value, spelling.decimal) ? kReal : kOther;
}

#if defined(__x86_64__)

// The 16 bytes from offset `n` keep a vector's last `n`.
alignas(32) inline constexpr uint64_t kMasks[] = {0, 0, UINT64_MAX, UINT64_MAX};

__attribute__((target("avx2"))) inline __m128i last_bytes(size_t count) {
  return _mm_loadu_si128(
      reinterpret_cast<const __m128i*>(reinterpret_cast<const char*>(kMasks) + count));
}

__attribute__((target("avx2"))) inline __m128i load_before(const char* end) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(end - 16));
}

// The value of the last 1 to 16 bytes of `text`, if all are digits.
__attribute__((target("avx2"))) inline bool read_digits_avx2(__m128i text, size_t count,
                                                             uint64_t& value) {
  const __m128i ones = (text ^ _mm_set1_epi8('0')) & last_bytes(count);
  const __m128i twos = _mm_maddubs_epi16(ones, _mm_set1_epi16(0x010A));
  const __m128i fours = _mm_madd_epi16(twos, _mm_set1_epi32(0x00010064));
  const __m128i eights = _mm_madd_epi16(_mm_packus_epi32(fours, fours), _mm_set1_epi32(0x00012710));
  const uint64_t halves = _mm_cvtsi128_si64(eights);
  value = (halves & UINT32_MAX) * 100000000 + (halves >> 32);
  return !_mm_movemask_epi8(_mm_adds_epu8(ones, _mm_set1_epi8(0x80 - 10)));
}

// The 1 to 16 bytes before `end`, if they are digits with no leading zero, and at most one decimal
// mark among them. It reads all 16.
template <class T>
__attribute__((target("avx2,bmi"), always_inline)) inline bool read_real_avx2(const char* end,
                                                                              size_t size,
                                                                              char decimal,
                                                                              T& value) {
  const __m128i text = load_before(end);
  const uint32_t marks =
      _mm_movemask_epi8(_mm_cmpeq_epi8(text, _mm_set1_epi8(decimal)) & last_bytes(size));
  const size_t fraction = marks ? 15 - _tzcnt_u32(marks) : 0;
  const size_t count = size - (marks != 0);  // of digits, with no branch
  if (count <= fraction || (count - fraction > 1 && *(end - size) == '0')) return false;
  const __m128i joined =
      _mm_blendv_epi8(_mm_slli_si128(text, 1), text, last_bytes(marks ? fraction : 16));
  uint64_t digits;
  if (!read_digits_avx2(joined, count, digits) || digits >> 53) return false;
  const double nearest =
      static_cast<double>(static_cast<int64_t>(digits)) / kDoublePowers[fraction];
  value = static_cast<T>(nearest);
  // Rounding twice can only go wrong from a double that lies midway between two floats.
  uint64_t bits;
  std::memcpy(&bits, &nearest, 8);
  return sizeof(T) == 8 || (bits & 0x1FFFFFFF) != 0x10000000;
}

__attribute__((target("avx2"))) inline __m256i load_pair(const char* low, const char* high) {
  return _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(high),
                             reinterpret_cast<const __m128i*>(low));
}

// Four cells, `stride` bounds apart, if each is 1 to 16 digits with no leading zero.
// The first must end 16 bytes or more into `data`.
__attribute__((target("avx2"), always_inline)) inline bool read_four_avx2(const char* data,
                                                                          const uint32_t* bounds,
                                                                          size_t stride,
                                                                          __m256i& values) {
  size_t ends[4], spare[4];  // `spare` is the size less one
  for (size_t i = 0; i < 4; ++i) {
    ends[i] = bounds[i * stride + 1];
    spare[i] = static_cast<uint32_t>(ends[i] - bounds[i * stride] - 2);
  }
  if ((spare[0] | spare[1] | spare[2] | spare[3]) > 15) return false;
  const char* const masks = reinterpret_cast<const char*>(kMasks) + 1;
  const __m256i not_last = _mm256_srli_si256(_mm256_set1_epi8(-1), 1);
  __m256i fours[2], wrong = _mm256_setzero_si256();
  for (size_t i = 0; i < 2; ++i) {
    const __m256i mask = load_pair(masks + spare[i], masks + spare[i + 2]);
    const __m256i text = load_pair(data + ends[i] - 16, data + ends[i + 2] - 16);
    const __m256i ones = (text ^ _mm256_set1_epi8('0')) & mask;
    const __m256i leading = (mask ^ _mm256_slli_si256(mask, 1)) & not_last;  // -1, so 0 wraps
    wrong |= _mm256_adds_epu8(ones, _mm256_set1_epi8(0x80 - 10)) | _mm256_add_epi8(ones, leading);
    const __m256i twos = _mm256_maddubs_epi16(ones, _mm256_set1_epi16(0x010A));
    fours[i] = _mm256_madd_epi16(twos, _mm256_set1_epi32(0x00010064));
  }
  const __m256i eights =
      _mm256_madd_epi16(_mm256_packus_epi32(fours[0], fours[1]), _mm256_set1_epi32(0x00012710));
  values = _mm256_add_epi64(_mm256_mul_epu32(eights, _mm256_set1_epi64x(100000000)),
                            _mm256_srli_epi64(eights, 32));
  return !_mm256_movemask_epi8(wrong);
}

#endif

}  // namespace ringfeed::csv
