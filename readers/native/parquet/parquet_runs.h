// Parquet's mix of repeated and bit-packed runs, which holds levels and dictionary indices.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "common/bytes.h"
#include "common/utf8.h"

namespace ringfeed::parquet {

// Unpacking loads sixteen bytes at a time, so this many must be readable past a group's end.
constexpr size_t kPadding = 16;

#if defined(__x86_64__)
// A group at a time. Each value, of at most 25 bits, is shifted out of the four bytes that hold it.
__attribute__((target("avx2"))) inline void unpack_avx2(const uint8_t* in, size_t groups, int bits,
                                                        uint32_t* out) {
  const int half = bits / 2, skip = 8 * half;  // the upper lanes are loaded from this byte on
  const __m256i starts = _mm256_setr_epi32(0, bits, 2 * bits, 3 * bits, 4 * bits - skip,
                                           5 * bits - skip, 6 * bits - skip, 7 * bits - skip);
  const __m256i picks = _mm256_add_epi32(
      _mm256_mullo_epi32(_mm256_srli_epi32(starts, 3), _mm256_set1_epi32(0x01010101)),
      _mm256_set1_epi32(0x03020100));
  const __m256i shifts = _mm256_and_si256(starts, _mm256_set1_epi32(7));
  const __m256i mask = _mm256_set1_epi32((1 << bits) - 1);
  for (; groups; --groups, in += bits, out += 8) {
    const __m256i bytes = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(in + half),
                                              reinterpret_cast<const __m128i*>(in));
    const __m256i values = _mm256_srlv_epi32(_mm256_shuffle_epi8(bytes, picks), shifts);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), _mm256_and_si256(values, mask));
  }
}
#endif

// Gives each of 64 bits a byte.
inline void spread_bits(const uint8_t* in, uint8_t* out) {
#if defined(__x86_64__)
  const __m128i places = _mm_set1_epi64x(0x8040201008040201), ones = _mm_set1_epi8(1);
  const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(in));
  const __m128i twos = _mm_unpacklo_epi8(bytes, bytes);
  for (const __m128i fours : {_mm_unpacklo_epi16(twos, twos), _mm_unpackhi_epi16(twos, twos)}) {
    for (const __m128i all : {_mm_unpacklo_epi32(fours, fours), _mm_unpackhi_epi32(fours, fours)}) {
      const __m128i spread = _mm_min_epu8(_mm_and_si128(all, places), ones);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out), spread);
      out += 16;
    }
  }
#else
  for (size_t i = 0; i < 64; ++i) out[i] = in[i / 8] >> i % 8 & 1;
#endif
}

template <class T, size_t kBits>
void unpack(const uint8_t* __restrict in, size_t groups, T* __restrict out) {
#if defined(__x86_64__)
  if constexpr (sizeof(T) == 4 && kBits <= 25) {
    if (utf8::has_avx2) return unpack_avx2(in, groups, kBits, out);
  }
#endif
  if constexpr (kBits == 1 && sizeof(T) == 1) {
    for (; groups >= 8; groups -= 8, in += 8, out += 64) spread_bits(in, out);
  }
  for (; groups; --groups, in += kBits, out += 8) {
    if constexpr (kBits == 1 && sizeof(T) == 1) {  // spreads a byte's bits over eight bytes
      const uint64_t picked = (*in * 0x0101010101010101u) & 0x8040201008040201u;
      const uint64_t spread = ((picked + 0x7F7F7F7F7F7F7F7Fu) >> 7) & 0x0101010101010101u;
      std::memcpy(out, &spread, 8);
    } else {
#pragma GCC unroll 8
      for (size_t i = 0; i < 8; ++i) {
        const uint64_t word = load<uint64_t>(in + i * kBits / 8);
        out[i] = static_cast<T>((word >> (i * kBits % 8)) & ((uint64_t{1} << kBits) - 1));
      }
    }
  }
}

template <class T, size_t kMostBits>
class Runs {
 public:
  Runs() = default;
  Runs(const uint8_t* data, size_t size, size_t bits)
      : at_(data), end_(bits <= kMostBits ? data + size : data), bits_(bits) {}

  // Bits that are all packed, with no header.
  static Runs of_bits(Span bytes) {
    Runs runs(bytes.begin, bytes.size(), 1);
    runs.groups_ = bytes.size();
    return runs;
  }

  // Passes over `count` items, if one run says that they are all `value`.
  bool skip_repeats(T value, size_t count) {
    if (!spare_ && !repeats_ && !groups_ && !next_run()) return false;
    if (repeats_ < count || value_ != value) return false;
    repeats_ -= count;
    return true;
  }

  // False if the runs are malformed, or end too soon. Nothing may be taken after that.
  bool take(T* out, size_t count) {
    static constexpr auto kUnpack = unpackers(std::make_index_sequence<kMostBits + 1>());
    while (count) {
      if constexpr (sizeof(T) == 1) {
        if (bits_ == 1 && !(spare_ | repeats_ | groups_)) take_short_runs(out, count);
      }
      size_t made = 0;
      if (spare_) {
        made = std::min(count, spare_);
        std::copy_n(group_ + 8 - spare_, made, out);
        spare_ -= made;
      } else if (repeats_) {
        made = std::min<uint64_t>(count, repeats_);
        std::fill_n(out, made, value_);
        repeats_ -= made;
      } else if (groups_) {
        const size_t left = end_ - at_;
        size_t whole = std::min<uint64_t>(count / 8, groups_);
        if (whole * bits_ + kPadding > left)
          whole = left > kPadding && bits_ ? (left - kPadding) / bits_ : 0;
        const size_t groups = whole ? whole : 1;
        if (whole) {
          kUnpack[bits_](at_, whole, out);
        } else {
          uint8_t padded[kMostBits + kPadding] = {};
          std::copy_n(at_, bits_, padded);
          kUnpack[bits_](padded, 1, group_);
        }
        at_ += groups * bits_;
        groups_ -= groups;
        made = whole * 8;
        spare_ = whole ? 0 : 8;
      } else if (!next_run()) {
        return false;
      }
      out += made;
      count -= made;
    }
    return true;
  }

 private:
  template <size_t... kBits>
  static constexpr auto unpackers(std::index_sequence<kBits...>) {
    return std::array{&unpack<T, kBits>...};
  }

  // Scattered nulls make many short runs of one bit, whose kinds and lengths can't be foreseen.
  // Each is written at a fixed length, and the next one overwrites what was too much.
  void take_short_runs(uint8_t*& out, size_t& count) {
    constexpr size_t kMostRepeats = 64, kMostGroups = 63, kTogether = 8;
    const uint8_t* at = at_;
    uint8_t *to = out, *const end = out + count;
    while (static_cast<size_t>(end_ - at) > kMostGroups + kTogether) {
      const size_t head = at[0], length = head >> 1;
      if (head < 2 || head > 127) break;
      if (head & 1) {
        if (static_cast<size_t>(end - to) < 8 * (length + kTogether)) break;
        for (size_t i = 0; i < length; i += kTogether) spread_bits(at + 1 + i, to + 8 * i);
        at += 1 + length;
        to += 8 * length;
      } else {
        if (static_cast<size_t>(end - to) <= kMostRepeats || at[1] > 1) break;
        std::memset(to, at[1], kMostRepeats);
        at += 2;
        to += length;
      }
    }
    at_ = at;
    out = to;
    count = end - to;
  }

  // After a failure, there is no next one.
  bool next_run() {
    if (read_run()) return true;
    at_ = end_;
    repeats_ = groups_ = 0;
    return false;
  }

  bool read_run() {
    uint64_t head = 0;
    for (int shift = 0, more = 1; more; shift += 7) {
      if (at_ == end_ || shift > 28) return false;
      more = *at_ >> 7;
      head |= static_cast<uint64_t>(*at_++ & 127) << shift;
    }
    if (head < 2 || head >> 32) return false;
    if (head & 1) {
      groups_ = head >> 1;
      return groups_ * bits_ <= static_cast<size_t>(end_ - at_);
    }
    const size_t width = (bits_ + 7) / 8;
    if (width > static_cast<size_t>(end_ - at_)) return false;
    uint64_t value = 0;
    for (size_t i = 0; i < width; ++i) value |= uint64_t{*at_++} << 8 * i;
    value_ = static_cast<T>(value);
    repeats_ = head >> 1;
    return !(value >> bits_);
  }

  const uint8_t *at_ = nullptr, *end_ = nullptr;
  size_t bits_ = 0;
  uint64_t repeats_ = 0, groups_ = 0;  // left of the current run
  T value_ = 0;
  T group_[8] = {};  // unpacked, and its last `spare_` not yet taken
  size_t spare_ = 0;
};

}  // namespace ringfeed::parquet
