// Gathers values that all have one width.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "gather/rows.h"

namespace ringfeed {

using Bases = std::vector<const uint8_t*>;  // each source's first row

namespace fixed_width {

constexpr int kAhead = 16;         // runs, between a prefetch and its copy
constexpr int kWriteAhead = 2048;  // bytes: a ring's pages have long left the cache

template <size_t Width>
void copy_single(const Bases& bases, const Rows& rows, uint8_t* out) {
  const uint8_t* const* base = bases.data();
  const Run* const end = rows.runs.data() + rows.runs.size();
  for (const Run* run = rows.runs.data(); run < end; ++run, out += Width) {
    const uint8_t* const from = base[run->source] + run->start * Width;
    __builtin_prefetch(from + 64);  // a window's chunks are read in order, but too many at once
    std::memcpy(out, from, Width);
  }
}

// Rows of `Step` bytes or more, in moves of that size. The last overlaps the one before it.
template <size_t Step>
void copy_short(const Bases& bases, const Rows& rows, size_t width, uint8_t* out) {
  const uint8_t* const* base = bases.data();
  const Run* run = rows.runs.data();
  const Run* last = run + rows.runs.size() - 1;
  for (; run <= last; ++run, out += width) {
    const Run* soon = run + std::min<ptrdiff_t>(kAhead, last - run);
    const uint8_t* from = base[run->source] + run->start * width;
    const uint8_t* ahead = base[soon->source] + soon->start * width;
    for (size_t at = 0; at + Step < width; at += Step) {
      __builtin_prefetch(ahead + at);
      __builtin_prefetch(out + at + kWriteAhead, 1);
      std::memcpy(out + at, from + at, Step);
    }
    __builtin_prefetch(ahead + width - 1);
    __builtin_prefetch(out + width - 1 + kWriteAhead, 1);
    std::memcpy(out + width - Step, from + width - Step, Step);
  }
}

// Writes the rows one after another.
inline void copy(const Bases& bases, const Rows& rows, int64_t width, uint8_t* out) {
  if (rows.all_single()) {
    switch (width) {
      case 1:
        return copy_single<1>(bases, rows, out);
      case 2:
        return copy_single<2>(bases, rows, out);
      case 4:
        return copy_single<4>(bases, rows, out);
      case 8:
        return copy_single<8>(bases, rows, out);
    }
    if (width >= 64 && width <= 512) return copy_short<64>(bases, rows, width, out);
    if (width >= 32 && width < 64) return copy_short<32>(bases, rows, width, out);
    if (width >= 8 && width < 32) return copy_short<8>(bases, rows, width, out);
  }
  const size_t count = rows.runs.size();
  for (size_t i = 0; i < count; ++i) {
    const Run& run = rows.runs[i];
    const Run& soon = rows.runs[std::min(i + kAhead, count - 1)];
    const uint8_t* ahead = bases[soon.source] + soon.start * width;
    const int64_t reach = std::min<int64_t>(soon.length * width, 256);
    for (int64_t at = 0; at < reach; at += 64) __builtin_prefetch(ahead + at);
    __builtin_prefetch(ahead + reach - 1);
    std::memcpy(out, bases[run.source] + run.start * width, run.length * width);
    out += run.length * width;
  }
}

}  // namespace fixed_width
}  // namespace ringfeed
