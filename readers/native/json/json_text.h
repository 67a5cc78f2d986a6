// The grammar of JSON Lines as Python's json module takes it: tokens, whole values and lines.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "common/buffer.h"
#include "common/utf8.h"
#include "json/json_number.h"
#include "json/json_strings.h"

namespace ringfeed::json {

inline constexpr int kMaxDepth = 64;  // the row's own object counts

enum class Cause { kSyntax, kUnfinished, kNotObject, kNotUtf8, kTooDeep, kMisfit };

// Thrown to give up on a line.
struct Refusal {
  Cause cause;
  Text at;
  int node = -1;       // of the plan, for a value that is sound JSON
  Text end = nullptr;  // of that value
};

// A line that was left out. Offsets count from the frame's start.
struct Fault {
  Cause cause;
  size_t line_index, line_start, at, end;
  int node;
};

// A place in whole lines of valid UTF-8. No token or value runs past a line feed.
class Cursor {
 public:
  Text at = nullptr, end = nullptr;
  size_t lone_surrogates = 0;  // so far. Each stands for U+FFFD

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

  // Appends a string's content.
  void string(Buffer& out) {
    ++at;
#if defined(__x86_64__)
    if (avx2_) copy_most_avx2(out);
#endif
    finish_string([&](Text run, size_t size) { out.append(run, size); });
  }

  // A member's name and its colon. The view lasts until the next call.
  std::string_view key() {
    if (next() != '"') unexpected();
    ++at;
    const Text stop = find_special();
    std::string_view name = view(at, stop);
    if (stop < end && *stop == '"') {
      at = stop + 1;
    } else {
      key_.clear();
      finish_string([&](Text run, size_t size) { key_ += view(run, run + size); });
      name = key_;
    }
    expect(':');
    return name;
  }

  Number number() {
    Number n;
    n.begin = at;
    n.negative = peek() == '-';
    at += n.negative;  // no branch, as signs are unpredictable
    if (!is_digit(peek())) {
      if (!take("Infinity") && (n.negative || !take("NaN"))) unexpected();
      n.special = true;
      n.integer = false;
      n.end = at;
      return n;
    }
    if (peek() == '0') {
      ++at;
    } else {
      add_digits(n);
    }
    if (peek() == '.') {
      const Text first = ++at;
      if (!is_digit(peek())) unexpected();
      add_digits(n);
      n.exponent = first - at;
      n.integer = false;
    }
    if ((peek() | 0x20) == 'e') {
      ++at;
      const bool down = peek() == '-';
      if (down || peek() == '+') ++at;
      if (!is_digit(peek())) unexpected();
      int64_t power = 0;
      for (; is_digit(peek()); ++at) power = extend_exponent(power, *at);
      n.exponent += down ? -power : power;
      n.integer = false;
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
    ++at;
    const size_t before = lone_surrogates;
    finish_string([](Text, size_t) {});
    lone_surrogates = before;
  }

  // Gives the rest of a string to `put`, in runs.
  template <class Put>
  void finish_string(Put&& put) {
    for (;;) {
      if (!is_special(peek())) {
        const Text run = at;
        at = find_special();
        put(run, at - run);
      }
      if (peek() == '"') {
        ++at;
        return;
      }
      if (peek() != '\\') unexpected();
      uint8_t bytes[4];
      const size_t size = escape(bytes);
      put(bytes, size);
    }
  }

#if defined(__x86_64__)
  // Copies as it searches, up to the closing quote, a control character or the last 64 bytes.
  __attribute__((target("avx2"))) void copy_most_avx2(Buffer& out) {
    while (end - at >= 64) {
      uint8_t* to = out.room(128);
      // No escape is shorter than what it stands for, so `to` advances no faster than `from`.
      const Text last = at + std::min<size_t>(end - at, out.capacity - out.size - 4) - 64;
      Text from = at;
      while (from <= last) {
        const __m256i low = load(from), high = load(from + 32);
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), low);
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + 32), high);
        const uint64_t hits = specials(low) | specials(high) << 32;
        if (!hits) {
          from += 64;
          to += 64;
          continue;
        }
        at = from + __builtin_ctzll(hits);
        to += at - from;
        if (*at != '\\') {
          out.size = to - out.data;
          return;
        }
        to += escape(to);
        from = at;
      }
      at = from;
      out.size = to - out.data;
    }
  }
#endif

  Text find_special() const {
#if defined(__x86_64__)
    if (avx2_) return find_special_avx2(at, end);
#endif
    return find_special_portable(at, end);
  }

  void add_digits(Number& n) {
    Text p = at;
    uint64_t digits = n.digits;
    for (; end - p >= 8 && digits < 100'000'000'000; p += 8) {  // so eight more can't overflow
      const DigitRun run(p);
      if (run.length) digits = digits * kIntegerPowers[run.length] + run.value();
      if (run.length < 8) {
        n.digits = digits;
        at = p + run.length;
        return;
      }
    }
    n.digits = digits;
    at = n.add_digits(p, end);
  }

  uint32_t hex4() {
    if (end - at < 4) unexpected();
    int32_t code = 0;  // a bad digit makes it negative, so one branch checks all four
    for (int i = 0; i < 4; ++i) code |= kEscapes.hex[at[i]] * (0x1000 >> 4 * i);
    if (code < 0) unexpected();
    at += 4;
    return code;
  }

  // One escape as UTF-8. Gives its size.
  __attribute__((always_inline)) size_t escape(uint8_t* out) {
    ++at;
    const uint8_t c = peek();
    if (c == 'u') {
      ++at;
      return code_point(out);
    }
    *out = kEscapes.letters[c];
    if (!*out) unexpected();
    ++at;
    return 1;
  }

  // The character that starts with this surrogate.
  uint32_t paired(uint32_t high) {
    const Text after = at;
    if (high < 0xDC00 && take("\\u")) {
      const uint32_t low = hex4();
      if ((low & 0xFC00) == 0xDC00) return 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF));
    }
    at = after;
    ++lone_surrogates;
    return 0xFFFD;
  }

  __attribute__((always_inline)) size_t code_point(uint8_t* out) {
    uint32_t code = hex4();
    if ((code & 0xF800) == 0xD800) code = paired(code);
    if (code < 0x80) {
      *out = code;
      return 1;
    }
    const size_t size = code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t i = size - 1; i; --i, code >>= 6) out[i] = 0x80 | (code & 0x3F);
    out[0] = static_cast<uint8_t>(0xFF00 >> size | code);
    return size;
  }

  [[maybe_unused]] bool avx2_;
  std::string key_;
};

}  // namespace ringfeed::json
