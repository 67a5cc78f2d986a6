// The grammar of JSON Lines as Python's json module takes it: tokens, whole values and lines.
#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "utf8.h"

namespace ringfeed::json {

using Text = const uint8_t*;

inline constexpr int kMaxDepth = 64;  // the row's own object counts

enum class Cause { kSyntax, kUnfinished, kNotObject, kNotUtf8, kTooDeep, kSurrogate, kMisfit };

// Thrown to give up on a line.
struct Refusal {
  Cause cause;
  Text at;
  int node = -1;  // of the plan, for a value that is sound JSON
  Text end = nullptr;  // of that value
};

// A line that was left out. Offsets count from the frame's start.
struct Fault {
  Cause cause;
  size_t line_index, line_start, at, end;
  int node;
};

inline bool is_digit(uint8_t c) { return static_cast<uint8_t>(c - '0') < 10; }
inline bool is_special(uint8_t c) { return c == '"' || c == '\\' || c < 0x20; }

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

// The first quote, backslash or control character, or `end`.
inline Text find_special_portable(Text at, Text end) {
  constexpr uint64_t kOnes = 0x0101010101010101;
  for (; end - at >= 8; at += 8) {
    const uint64_t word = word_at(at);
    const uint64_t borrows = ((word ^ kOnes * '"') - kOnes) | ((word ^ kOnes * '\\') - kOnes) |
                             (word - kOnes * 0x20);
    if (const uint64_t hits = borrows & ~word & kOnes * 0x80) return at + __builtin_ctzll(hits) / 8;
  }
  while (at < end && !is_special(*at)) ++at;
  return at;
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) inline uint32_t specials_avx2(Text at) {
  const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
  // Flipping bit 1 turns the quote into 0x20, and keeps the control characters below it.
  const __m256i flipped = bytes ^ _mm256_set1_epi8(2);
  const __m256i low = _mm256_cmpeq_epi8(_mm256_min_epu8(flipped, _mm256_set1_epi8(0x20)), flipped);
  return _mm256_movemask_epi8(low | _mm256_cmpeq_epi8(bytes, _mm256_set1_epi8('\\')));
}

__attribute__((target("avx2"))) inline Text find_special_avx2(Text at, Text end) {
  for (; end - at >= 64; at += 64) {
    const uint64_t hits = specials_avx2(at) | uint64_t{specials_avx2(at + 32)} << 32;
    if (hits) return at + __builtin_ctzll(hits);
  }
  return find_special_portable(at, end);
}
#endif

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
    } else {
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
};

// A place in whole lines of valid UTF-8. No token or value runs past a line feed.
class Cursor {
 public:
  Text at = nullptr, end = nullptr;

  explicit Cursor(utf8::Simd widest) : avx2_(utf8::usable(widest) != utf8::Simd::kPortable) {}

  uint8_t peek() const { return at < end ? *at : '\n'; }

  // The next byte that isn't white space.
  uint8_t next() {
    for (;; ++at) {
      const uint8_t c = peek();
      if (c > ' ' || (c != ' ' && c != '\t' && c != '\r')) return c;
    }
  }

  [[noreturn]] __attribute__((noinline)) void unexpected() const {
    throw Refusal{peek() == '\n' ? Cause::kUnfinished : Cause::kSyntax, at};
  }

  void expect(uint8_t c) {
    if (next() != c) unexpected();
    ++at;
  }

  bool take(std::string_view word) {
    if (static_cast<size_t>(end - at) < word.size()) return false;
    if (std::memcmp(at, word.data(), word.size())) return false;
    at += word.size();
    return true;
  }

  void literal(std::string_view word) {
    if (!take(word)) unexpected();
  }

  // Steps into an array or object at `depth`. False if it is empty, and so already left.
  bool open(uint8_t closer, int depth) {
    if (depth > kMaxDepth) throw Refusal{Cause::kTooDeep, at};
    ++at;
    if (next() != closer) return true;
    ++at;
    return false;
  }

  // After an item: whether another follows.
  bool more(uint8_t closer) {
    const uint8_t c = next();
    if (c != ',' && c != closer) unexpected();
    ++at;
    return c == ',';
  }

  // Gives a string's bytes to `put` in runs. False if it has a lone surrogate, which is left out.
  template <class Put>
  bool string(Put&& put) {
    bool sound = true;
    for (++at;;) {
      const Text run = at;
      if (peek() != '\\') put(run, (at = find_special()) - run);
      if (peek() == '"') return ++at, sound;
      if (peek() != '\\') unexpected();
      uint8_t bytes[4];
      const size_t size = escape(bytes);
      sound &= size > 0;
      put(bytes, size);
    }
  }

  // A member's name and its colon. The view lasts until the next call.
  std::string_view key() {
    if (next() != '"') unexpected();
    const Text quote = at++, stop = find_special();
    std::string_view name = view(at, stop);
    if (stop < end && *stop == '"') {
      at = stop + 1;
    } else {
      at = quote;
      key_.clear();
      if (!string([&](Text run, size_t size) { key_ += view(run, run + size); })) {
        throw Refusal{Cause::kSurrogate, quote};
      }
      name = key_;
    }
    expect(':');
    return name;
  }

  Number number() {
    Number n{at, at};
    at += n.negative = peek() == '-';
    if (!is_digit(peek())) {
      if (!take("Infinity") && (n.negative || !take("NaN"))) unexpected();
      n.special = true, n.integer = false, n.end = at;
      return n;
    }
    peek() == '0' ? void(++at) : add_digits(n);
    if (peek() == '.') {
      const Text first = ++at;
      if (!is_digit(peek())) unexpected();
      add_digits(n);
      n.exponent = first - at, n.integer = false;
    }
    if ((peek() | 0x20) == 'e') {
      ++at;
      const bool down = peek() == '-';
      at += down || peek() == '+';
      if (!is_digit(peek())) unexpected();
      int64_t power = 0;
      for (; is_digit(peek()); ++at) power = std::min(power * 10 + (*at - '0'), int64_t{1} << 40);
      n.exponent += down ? -power : power, n.integer = false;
    }
    n.end = at;
    return n;
  }

  // Checks a value inside a container at `depth`, and steps over it.
  void skip(int depth) {
    switch (next()) {
      case '"':
        return skip_string();
      case '[':
        for (bool go = open(']', depth + 1); go; go = more(']')) skip(depth + 1);
        return;
      case '{':
        for (bool go = open('}', depth + 1); go; go = more('}')) {
          if (next() != '"') unexpected();
          skip_string();
          expect(':');
          skip(depth + 1);
        }
        return;
      case 't':
        return literal("true");
      case 'f':
        return literal("false");
      case 'n':
        return literal("null");
      default:
        number();
    }
  }

  void finish_line() {
    if (next() != '\n') unexpected();
  }

 private:
  void skip_string() {
    string([](Text, size_t) {});
  }

  Text find_special() const {
#if defined(__x86_64__)
    if (avx2_) return find_special_avx2(at, end);
#endif
    return find_special_portable(at, end);
  }

  void add_digits(Number& n) {
    Text p = at;
    uint64_t digits = n.digits;
    for (; p < end && is_digit(*p); ++p) {
      const unsigned digit = *p - '0';
      if (digits >= UINT64_MAX / 10) n.wide |= digits > UINT64_MAX / 10 || digit > UINT64_MAX % 10;
      digits = digits * 10 + digit;
    }
    at = p, n.digits = digits;
  }

  uint32_t hex4() {
    uint32_t code = 0;
    for (int i = 0; i < 4; ++i, ++at) {
      const uint8_t c = peek();
      if (!is_digit(c) & (static_cast<uint8_t>((c | 0x20) - 'a') > 5)) unexpected();
      code = code << 4 | ((c & 15) + 9 * (c >> 6));
    }
    return code;
  }

  // One escape as UTF-8. Gives its size, which is 0 for a lone surrogate.
  size_t escape(uint8_t* out) {
    ++at;
    switch (const uint8_t c = peek()) {
      case '"': case '\\': case '/': *out = c; break;
      case 'b': *out = '\b'; break;
      case 'f': *out = '\f'; break;
      case 'n': *out = '\n'; break;
      case 'r': *out = '\r'; break;
      case 't': *out = '\t'; break;
      case 'u': return ++at, code_point(out);
      default: unexpected();
    }
    return ++at, 1;
  }

  size_t code_point(uint8_t* out) {
    uint32_t code = hex4();
    if ((code & 0xF800) == 0xD800) {
      if (code >= 0xDC00 || !take("\\u")) return 0;
      const uint32_t low = hex4();
      if ((low & 0xFC00) != 0xDC00) return 0;
      code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
    }
    if (code < 0x80) return *out = code, 1;
    const size_t size = code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t i = size - 1; i; --i, code >>= 6) out[i] = 0x80 | (code & 0x3F);
    out[0] = static_cast<uint8_t>(0xFF00 >> size | code);
    return size;
  }

  [[maybe_unused]] bool avx2_;
  std::string key_;
};

}  // namespace ringfeed::json
