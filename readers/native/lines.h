// Finding lines, and laying them out as an Arrow string column.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <utility>
#include <vector>

#include "utf8.h"

namespace ringfeed::lines {

// The offset of the first delimiter at or past `from`, or `size`.
inline size_t find(const uint8_t* data, size_t size, uint8_t delimiter, size_t from) {
  if (from >= size) return size;
  const void* found = std::memchr(data + from, delimiter, size - from);
  return found ? static_cast<const uint8_t*>(found) - data : size;
}

// The offset just past the last delimiter, or 0.
inline size_t last_end(const uint8_t* data, size_t size, uint8_t delimiter) {
  while (size) {
    const size_t from = size - std::min<size_t>(size, 512);
    if (find(data, size, delimiter, from) < size) {
      while (data[size - 1] != delimiter) --size;
      break;
    }
    size = from;
  }
  return size;
}

// The offset of the first line with more than `limit` bytes before its delimiter, or `size`.
inline size_t find_long(const uint8_t* data, size_t size, uint8_t delimiter, size_t limit) {
  for (size_t at = 0; size - at > limit;) {
    const size_t step = last_end(data + at, limit + 1, delimiter);
    if (!step) return at;
    at += step;
  }
  return size;
}

inline size_t count_portable(const uint8_t* data, size_t size, uint8_t delimiter) {
  size_t total = 0;
  for (size_t at = 0; at < size; at += 240) {
    uint8_t part = 0;  // a byte-wide sum, which compilers vectorise well
    for (size_t i = at; i < std::min(size, at + 240); ++i) part += data[i] == delimiter;
    total += part;
  }
  return total;
}

struct Rules {
  uint8_t delimiter;
  bool strip_cr;  // drop one CR before each delimiter
  bool validate;  // leave out lines that aren't UTF-8
  bool portable;  // use no vector path
};

// A column being filled. `offsets[rows]` is always the number of value bytes.
struct Column {
  int32_t* offsets;
  size_t max_rows;
  uint8_t* values;
  size_t rows = 0;

  void append(const uint8_t* line, size_t size) {
    if (rows == max_rows) throw std::length_error("there are more lines than offsets");
    std::memcpy(values + offsets[rows], line, size);
    offsets[rows + 1] = offsets[rows] + static_cast<int32_t>(size);
    ++rows;
  }
};

#if defined(__x86_64__)
#define RINGFEED_LINES_AVX2 __attribute__((target("avx2,bmi,popcnt")))

inline bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
         __builtin_cpu_supports("popcnt");
}

// One bit for each of 64 bytes that equals the delimiter.
RINGFEED_LINES_AVX2 inline uint64_t matches(const uint8_t* at, __m256i delimiter) {
  const auto* halves = reinterpret_cast<const __m256i*>(at);
  const uint32_t low = _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256(halves), delimiter));
  const uint32_t high =
      _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256(halves + 1), delimiter));
  return low | uint64_t{high} << 32;
}

RINGFEED_LINES_AVX2 inline void copy64(uint8_t* to, const uint8_t* from) {
  const auto* source = reinterpret_cast<const __m256i*>(from);
  auto* target = reinterpret_cast<__m256i*>(to);
  _mm256_storeu_si256(target, _mm256_loadu_si256(source));
  _mm256_storeu_si256(target + 1, _mm256_loadu_si256(source + 1));
}

RINGFEED_LINES_AVX2 inline size_t count_avx2(const uint8_t* data, size_t size, uint8_t delimiter) {
  const __m256i wanted = _mm256_set1_epi8(static_cast<char>(delimiter));
  size_t total = 0, at = 0;
  for (; size - at >= 64; at += 64) total += _mm_popcnt_u64(matches(data + at, wanted));
  return total + count_portable(data + at, size - at, delimiter);
}

// Appends lines until the data's or the offsets' end is near, and returns the bytes consumed.
// Each block is copied whole, and what follows a delimiter is copied again over it. A block
// without one takes the same steps to no effect, so that line lengths cause no mispredictions.
RINGFEED_LINES_AVX2 inline size_t append_avx2(const uint8_t* data, size_t size, Rules rules,
                                              Column& column) {
  const __m256i wanted = _mm256_set1_epi8(static_cast<char>(rules.delimiter));
  int32_t* const offsets = column.offsets;
  uint8_t* const values = column.values;
  const size_t max_rows = column.max_rows, strip_cr = rules.strip_cr;
  size_t rows = column.rows, at = 0;
  size_t shift = offsets[rows];  // data[i] goes to values[i + shift], in modular arithmetic
  for (; size - at >= 128 && max_rows - rows >= 64; at += 64) {
    uint64_t mask = matches(data + at, wanted);
    copy64(values + (at + shift), data + at);
    do {
      const size_t found = mask != 0, end = at + _tzcnt_u64(mask);
      shift -= found & strip_cr & (data[end - (end > 0)] == '\r');
      offsets[rows + 1] = static_cast<int32_t>(end + shift);
      copy64(values + (end + shift), data + end + found);
      rows += found;
      shift -= found;
      mask = _blsr_u64(mask);
    } while (mask);
  }
  column.rows = rows;
  return last_end(data, at, rules.delimiter);
}

#undef RINGFEED_LINES_AVX2
#endif

// The number of delimiters.
inline size_t count(const uint8_t* data, size_t size, uint8_t delimiter,
                    [[maybe_unused]] bool portable = false) {
#if defined(__x86_64__)
  if (!portable && has_avx2()) return count_avx2(data, size, delimiter);
#endif
  return count_portable(data, size, delimiter);
}

// Of each line that isn't UTF-8: its index among all the lines, and its first bad byte's offset.
using Invalid = std::vector<std::pair<size_t, size_t>>;

// Fills `column`, whose `values` has room for `size` bytes. The last line needs no delimiter.
inline Invalid split(const uint8_t* data, size_t size, Rules rules, Column& column) {
  constexpr size_t kPiece = 12 << 10;  // still in the first-level cache when it is copied
  if (size > std::numeric_limits<int32_t>::max()) throw std::length_error("over 2 GiB of lines");
  const auto is_valid = rules.portable ? utf8::is_valid_portable : utf8::is_valid;
  Invalid invalid;
  column.offsets[0] = 0;
  for (size_t at = 0; at < size;) {
    const size_t stop = std::min(size, find(data, size, rules.delimiter, at + kPiece) + 1);
    // A valid piece has valid lines only if the delimiter can't be part of a character.
    const bool clean = !rules.validate || (rules.delimiter < 0x80 && is_valid(data + at, stop - at));
#if defined(__x86_64__)
    if (clean && !rules.portable && has_avx2()) at += append_avx2(data + at, stop - at, rules, column);
#endif
    while (at < stop) {
      const size_t end = find(data, stop, rules.delimiter, at);
      const bool cr = rules.strip_cr && end < stop && end > at && data[end - 1] == '\r';
      if (clean || is_valid(data + at, end - at)) {
        column.append(data + at, end - at - cr);
      } else {
        const size_t fault = at + utf8::first_invalid(data + at, end - at);
        invalid.emplace_back(column.rows + invalid.size(), fault);
      }
      at = end + 1;
    }
  }
  return invalid;
}

}  // namespace ringfeed::lines
