// The encodings of Parquet's second version: deltas, and numbers split into streams of bytes.
// Each is undone for a whole page at once.
#pragma once

#include "common/buffer.h"
#include "common/bytes.h"
#include "parquet/thrift.h"

namespace ringfeed::parquet {

// A few stored bytes can stand for any number of values, so a page that gives more is declined.
constexpr size_t kMostUndone = 64 << 20;

// Takes at most `most` numbers from the start of `rest`. Sums wrap around, as the writer's did.
template <class T>
bool undo_deltas(Span& rest, size_t most, Buffer& out) {
  if (rest.empty()) return true;  // a page of nulls
  Thrift head(rest.begin, rest.size());
  const uint64_t block = head.varint(), parts = head.varint(), count = head.varint();
  T value = static_cast<T>(head.integer());
  if (!head.ok() || !block || block % 128 || block > kMostUndone) return false;
  if (!parts || block % parts || block / parts % 32) return false;
  if (count > std::min(most, kMostUndone / sizeof(T))) return false;
  rest.begin = head.at();
  out.room((count + 8) * sizeof(T));  // eight are made at a time
  T* to = out.extend<T>(count);
  T* const end = to + count;
  if (count) *to++ = value;
  while (to < end) {
    Thrift in(rest.begin, rest.size());
    const T least = static_cast<T>(in.integer());
    const uint8_t* const widths = in.at();
    if (!in.ok() || parts > static_cast<size_t>(rest.end - widths)) return false;
    rest.begin = widths + parts;
    for (size_t part = 0; part < parts && to < end; ++part) {
      const size_t bits = widths[part], groups = block / parts / 8;
      if (bits > 64 || groups * bits > rest.size()) return false;  // DuckDB gives an int32 33
      const uint64_t mask = bits < 64 ? (uint64_t{1} << bits) - 1 : UINT64_MAX;
      for (size_t group = 0; group < groups && to < end; ++group) {
        const uint8_t* packed = rest.begin + group * bits;
        uint8_t padded[64 + 16];
        if (static_cast<size_t>(rest.end - packed) < bits + 16) {
          std::fill(std::copy_n(packed, bits, padded), std::end(padded), 0);
          packed = padded;
        }
#pragma GCC unroll 8
        for (size_t i = 0; i < 8; ++i) {
          const uint8_t* const at = packed + i * bits / 8;
          const size_t shift = i * bits % 8;
          const uint64_t word =
              bits <= 56 ? load<uint64_t>(at) >> shift : load<__uint128_t>(at) >> shift;
          *to++ = value += least + static_cast<T>(word & mask);
        }
      }
      rest.begin += groups * bits;
    }
  }
  return true;
}

// Strings that each repeat the start of the one before. `sizes` and `text` get them whole.
inline bool undo_prefixes(Span rest, size_t most, Buffer& sizes, Buffer& text) {
  Buffer prefixes;
  if (!undo_deltas<uint32_t>(rest, most, prefixes)) return false;
  if (!undo_deltas<uint32_t>(rest, most, sizes) || sizes.size != prefixes.size) return false;
  const auto* const shared = reinterpret_cast<const uint32_t*>(prefixes.data);
  auto* const own = reinterpret_cast<uint32_t*>(sizes.data);
  for (size_t i = 0, last = 0; i < sizes.size / 4; ++i) {
    const size_t size = size_t{shared[i]} + own[i];
    if (shared[i] > last || own[i] > rest.size() || text.size + size > kMostUndone) return false;
    uint8_t* const to = text.extend<uint8_t>(size);
    std::memcpy(to, to - last, shared[i]);
    std::memcpy(to + shared[i], rest.begin, own[i]);
    rest.begin += own[i];
    last = own[i] = static_cast<uint32_t>(size);
  }
  return true;
}

template <size_t kWidth>
void interleave(const uint8_t* __restrict streams, size_t count, uint8_t* __restrict to) {
  for (size_t i = 0; i < count; ++i) {
    for (size_t byte = 0; byte < kWidth; ++byte) to[i * kWidth + byte] = streams[byte * count + i];
  }
}

// All the numbers' first bytes come first, then all their second ones, and so on.
inline bool undo_streams(Span streams, size_t width, Buffer& out) {
  if ((width != 2 && width != 4 && width != 8) || streams.size() % width) return false;
  const auto run = width == 2 ? interleave<2> : width == 4 ? interleave<4> : interleave<8>;
  run(streams.begin, streams.size() / width, out.extend<uint8_t>(streams.size()));
  return true;
}

}  // namespace ringfeed::parquet
