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

#include "common/utf8.h"

namespace ringfeed::lines {

using utf8::Simd;

// Lines are validated, then copied, a piece at a time, so that they stay in the first-level cache.
inline constexpr size_t kPiece = 8 << 10;

// The offset of the first delimiter at or past `from`, or `size`.
inline size_t find(const uint8_t* data, size_t size, uint8_t delimiter, size_t from) {
  if (from >= size) return size;
  const void* found = std::memchr(data + from, delimiter, size - from);
  return found ? static_cast<const uint8_t*>(found) - data : size;
}

// The offset just past the last delimiter, or 0.
inline size_t last_end(const uint8_t* data, size_t size, uint8_t delimiter) {
  for (const size_t step : {512, 64, 8}) {
    while (size > step && find(data, size, delimiter, size - step) >= size) size -= step;
  }
  while (size && data[size - 1] != delimiter) --size;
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
  Simd widest;
};

struct TooManyLines : std::length_error {
  TooManyLines() : length_error("there are more lines than offsets") {}
};

// A column being filled. `offsets[rows]` is always the number of value bytes.
struct Column {
  int32_t* offsets;
  size_t max_rows;
  uint8_t* values;
  size_t rows = 0;

  void append(const uint8_t* line, size_t size) {
    if (rows == max_rows) throw TooManyLines();
    std::memcpy(values + offsets[rows], line, size);
    offsets[rows + 1] = offsets[rows] + static_cast<int32_t>(size);
    ++rows;
  }
};

#if defined(__x86_64__)

// Work on 64 bytes. `matches` has a bit for each that equals the delimiter.
struct Avx2 {
  __attribute__((target("avx2"))) static uint64_t matches(const uint8_t* at, uint8_t delimiter) {
    const __m256i wanted = _mm256_set1_epi8(static_cast<char>(delimiter));
    const auto* half = reinterpret_cast<const __m256i*>(at);
    const uint32_t low = _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256(half), wanted));
    const uint32_t high =
        _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256(half + 1), wanted));
    return low | uint64_t{high} << 32;
  }
  __attribute__((target("avx2"))) static void copy(uint8_t* to, const uint8_t* from) {
    const auto* source = reinterpret_cast<const __m256i*>(from);
    auto* target = reinterpret_cast<__m256i*>(to);
    _mm256_storeu_si256(target, _mm256_loadu_si256(source));
    _mm256_storeu_si256(target + 1, _mm256_loadu_si256(source + 1));
  }
};

struct Avx512 {
  __attribute__((target("avx512bw"))) static uint64_t matches(const uint8_t* at,
                                                              uint8_t delimiter) {
    const __m512i wanted = _mm512_set1_epi8(static_cast<char>(delimiter));
    return _mm512_cmpeq_epi8_mask(_mm512_loadu_si512(at), wanted);
  }
  __attribute__((target("avx512bw"))) static void copy(uint8_t* to, const uint8_t* from) {
    _mm512_storeu_si512(to, _mm512_loadu_si512(from));
  }
};

// The address may lie past a buffer's end, where a prefetch is harmless but a pointer is undefined.
inline void prefetch(const uint8_t* buffer, size_t at) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(buffer) + at));
}

// Appends lines until the data's or the offsets' end is near, and returns the bytes consumed.
// Each block is copied whole, and what follows a delimiter is copied again over it. A block
// without one takes the same steps to no effect, so that line lengths cause no mispredictions.
template <typename Block, bool kStripCr>
__attribute__((target("bmi"), always_inline)) inline size_t append_blocks(const uint8_t* data,
                                                                          size_t size,
                                                                          uint8_t delimiter,
                                                                          Column& column) {
  int32_t* const offsets = column.offsets;
  uint8_t* const values = column.values;
  const size_t max_rows = column.max_rows;
  size_t rows = column.rows, at = 0;
  size_t shift = offsets[rows];  // data[i] goes to values[i + shift], in modular arithmetic
  for (; size - at >= 128 && max_rows - rows >= 64; at += 64) {
    prefetch(data, at + kPiece);
    prefetch(values, at + shift + kPiece);
    uint64_t mask = Block::matches(data + at, delimiter);
    Block::copy(values + (at + shift), data + at);
    do {
      const size_t found = mask != 0;  // a count of 0 or 1
      const size_t end = at + _tzcnt_u64(mask);
      if (kStripCr) shift -= found & (data[end - (end > 0)] == '\r');
      offsets[rows + 1] = static_cast<int32_t>(end + shift);
      Block::copy(values + (end + shift), data + end + found);
      rows += found;
      shift -= found;
      mask &= mask - 1;
    } while (mask);
  }
  column.rows = rows;
  return last_end(data, at, delimiter);
}

__attribute__((target("avx2,bmi"))) inline size_t append_avx2(const uint8_t* data, size_t size,
                                                              Rules rules, Column& column) {
  return rules.strip_cr ? append_blocks<Avx2, true>(data, size, rules.delimiter, column)
                        : append_blocks<Avx2, false>(data, size, rules.delimiter, column);
}

__attribute__((target("avx512bw,bmi"))) inline size_t append_avx512(const uint8_t* data,
                                                                    size_t size, Rules rules,
                                                                    Column& column) {
  return rules.strip_cr ? append_blocks<Avx512, true>(data, size, rules.delimiter, column)
                        : append_blocks<Avx512, false>(data, size, rules.delimiter, column);
}

__attribute__((target("avx2,popcnt"))) inline size_t count_avx2(const uint8_t* data, size_t size,
                                                                uint8_t delimiter) {
  size_t total = 0, at = 0;
  for (; size - at >= 64; at += 64) total += _mm_popcnt_u64(Avx2::matches(data + at, delimiter));
  return total + count_portable(data + at, size - at, delimiter);
}

#endif

// The number of delimiters.
inline size_t count(const uint8_t* data, size_t size, uint8_t delimiter,
                    [[maybe_unused]] Simd widest = Simd::kAvx512) {
#if defined(__x86_64__)
  if (utf8::usable(widest) != Simd::kPortable) return count_avx2(data, size, delimiter);
#endif
  return count_portable(data, size, delimiter);
}

// Of each line that isn't UTF-8: its index among all the lines, and its first bad byte's offset.
using Invalid = std::vector<std::pair<size_t, size_t>>;

// Appends to `column`, which has room for `size` more bytes. The last line needs no delimiter.
inline Invalid split(const uint8_t* data, size_t size, Rules rules, Column& column) {
  const size_t first_row = column.rows, used = column.offsets[first_row];
  if (used + size > std::numeric_limits<int32_t>::max()) throw std::length_error("over 2 GiB");
  const Simd simd = utf8::usable(rules.widest);
  const auto is_valid = [&](size_t from, size_t to) {
    return utf8::is_valid(data + from, to - from, simd);
  };
  Invalid invalid;
  for (size_t at = 0; at < size;) {
    const size_t stop = std::min(size, find(data, size, rules.delimiter, at + kPiece) + 1);
    // A valid piece has valid lines only if the delimiter can't be part of a character.
    const bool clean = !rules.validate || (rules.delimiter < 0x80 && is_valid(at, stop));
#if defined(__x86_64__)
    if (clean && simd != Simd::kPortable) {
      Rules here = rules;  // most text has no CR, and ruling that out is cheaper than stripping
      here.strip_cr = rules.strip_cr && find(data, stop, '\r', at) < stop;
      const auto append = simd == Simd::kAvx512 ? append_avx512 : append_avx2;
      at += append(data + at, stop - at, here, column);
    }
#endif
    while (at < stop) {
      const size_t end = find(data, stop, rules.delimiter, at);
      const bool has_cr = rules.strip_cr && end < stop && end > at && data[end - 1] == '\r';
      if (clean || is_valid(at, end)) {
        column.append(data + at, (has_cr ? end - 1 : end) - at);
      } else {
        const size_t fault = at + utf8::first_invalid(data + at, end - at);
        invalid.emplace_back(column.rows - first_row + invalid.size(), fault);
      }
      at = end + 1;
    }
  }
  return invalid;
}

// The offset just past each delimiter.
inline std::vector<int64_t> ends(const uint8_t* data, size_t size, uint8_t delimiter) {
  std::vector<int64_t> found;
  for (size_t at = 0; (at = find(data, size, delimiter, at)) < size;) found.push_back(++at);
  return found;
}

}  // namespace ringfeed::lines
