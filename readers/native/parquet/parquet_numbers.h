// What a stored column holds, and how its values of a fixed width become Arrow's.
#pragma once

#include <algorithm>

#include "common/bytes.h"

namespace ringfeed::parquet {

// Numbers have Arrow's bytes. A decimal is stored as an integer of 4 or 8 bytes, or in any number
// of bytes with the highest first. An INT96 is a time of day in nanoseconds, and a Julian day.
// Words are text that stays in its dictionary, of which Arrow gets the indices.
enum class Content {
  kNumbers,
  kBooleans,
  kBytes,
  kText,
  kDecimals,
  kBigEndianDecimals,
  kInt96,
  kWords
};

// Whether values of `stored` bytes can become Arrow's of `width`, or strings have such offsets.
inline bool can_convert(Content content, size_t stored, size_t width) {
  switch (content) {
    case Content::kNumbers:
      if (width <= 2) return width && (stored == 4 || (stored == 2 && width == 2));
      return stored == width && (width == 4 || width == 8 || width == 16);
    case Content::kBooleans:
      return !stored && width == 1;
    case Content::kDecimals:
      return width == 16 && (stored == 4 || stored == 8);
    case Content::kBigEndianDecimals:
      return width == 16 && stored && stored <= 16;
    case Content::kInt96:
      return width == 8 && stored == 12;
    case Content::kWords:
      return !stored && (width == 1 || width == 2 || width == 4);
    default:
      return !stored && (width == 4 || width == 8);
  }
}

// False for a time that nanoseconds can't hold, or that is written in an unusual way.
inline bool convert_int96(const uint8_t* from, size_t count, uint64_t* to) {
  constexpr int64_t kDay = 86'400'000'000'000, kUnixEpoch = 2'440'588, kMostDays = 106'750;
  bool fit = true;
  for (size_t i = 0; i < count; ++i, from += 12) {
    const uint64_t time = load<uint64_t>(from);
    const int64_t day = load<uint32_t>(from + 8) - kUnixEpoch;
    fit &= time < kDay && day >= -kMostDays && day <= kMostDays;
    to[i] = static_cast<uint64_t>(day) * kDay + time;
  }
  return fit;
}

inline void convert_big_endian(Span from, size_t stored, __uint128_t* to) {
  for (; !from.empty(); from.begin += stored) {
    uint8_t last[16] = {};
    const uint8_t* bytes = from.begin;
    if (from.size() < 16) bytes = std::copy_n(from.begin, stored, last) - stored;
    const __uint128_t high = __builtin_bswap64(load<uint64_t>(bytes));
    const __uint128_t all = high << 64 | __builtin_bswap64(load<uint64_t>(bytes + 8));
    *to++ = static_cast<__int128_t>(all) >> 8 * (16 - stored);
  }
}

// `T` has Arrow's width, or 4 bytes if that is less.
template <class T>
bool convert(Content content, size_t stored, const uint8_t* from, size_t count, T* __restrict to) {
  if (content == Content::kNumbers && stored == sizeof(T)) {
    if (count) std::memcpy(to, from, count * sizeof(T));
  } else if constexpr (sizeof(T) == 4) {
    for (size_t i = 0; i < count; ++i) to[i] = load<uint16_t>(from + 2 * i);
  } else if constexpr (sizeof(T) == 8) {
    return convert_int96(from, count, to);
  } else if (content == Content::kBigEndianDecimals) {
    convert_big_endian({from, from + count * stored}, stored, to);
  } else if (stored == 4) {
    for (size_t i = 0; i < count; ++i) to[i] = load<int32_t>(from + 4 * i);
  } else {
    for (size_t i = 0; i < count; ++i) to[i] = load<int64_t>(from + 8 * i);
  }
  return true;
}

}  // namespace ringfeed::parquet
