// UTF-8 validation, as strict as Python's: no overlong form, surrogate or value past U+10FFFF.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ringfeed::utf8 {

// The widest instructions that a kernel may use. The processor may allow less.
enum class Simd { kPortable, kAvx2, kAvx512 };

inline Simd usable([[maybe_unused]] Simd widest) {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (widest == Simd::kPortable || !__builtin_cpu_supports("avx2")) return Simd::kPortable;
  if (!__builtin_cpu_supports("bmi") || !__builtin_cpu_supports("popcnt")) return Simd::kPortable;
  return __builtin_cpu_supports("avx512bw") ? widest : Simd::kAvx2;
#else
  return Simd::kPortable;
#endif
}

inline const bool has_avx2 = usable(Simd::kAvx2) != Simd::kPortable;

// The offset of the first sequence that is ill-formed or cut short, or `size` if there is none.
inline size_t first_invalid(const uint8_t* data, size_t size) {
  size_t at = 0;
  while (at < size) {
    if (size - at >= 8) {
      uint64_t word;
      std::memcpy(&word, data + at, 8);
      if (!(word & 0x8080808080808080)) {
        at += 8;
        continue;
      }
    }
    const uint8_t lead = data[at];
    if (lead < 0x80) {
      ++at;
      continue;
    }
    const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    if (lead < 0xC2 || lead > 0xF4 || size - at < length) return at;
    const uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    const uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    if (data[at + 1] < low || data[at + 1] > high) return at;
    for (size_t i = 2; i < length; ++i) {
      if ((data[at + i] & 0xC0) != 0x80) return at;
    }
    at += length;
  }
  return size;
}

#if defined(__x86_64__)

// Keiser and Lemire's lookup method. Each way in which two adjacent bytes can be wrong has a bit.
// Three nibbles each give the ways that they allow, and a way that all three allow is a fault.
namespace detail {

enum : uint8_t {
  kUnfinished = 1,   // a lead, then no continuation
  kStray = 2,        // ASCII, then a continuation
  kOverlong2 = 4,    // C0 or C1
  kOverlong3 = 8,    // E0 80..9F
  kSurrogate = 16,   // ED A0..BF
  kF8x = 32,         // F0 80..8F is overlong, and F5..FF 80..8F too large
  kTooLarge = 64,    // F4..FF 90..BF
  kContinued = 128,  // two continuations: right exactly in a sequence's third and fourth bytes
};

struct Tables {
  uint8_t first_high[16], first_low[16], second_high[16];
};

// The ways that each value of a nibble allows.
constexpr uint8_t by_first_high(int nibble) {
  if (nibble < 8) return kStray;
  if (nibble < 0xC) return kContinued;
  if (nibble == 0xC) return kUnfinished | kOverlong2;
  if (nibble == 0xD) return kUnfinished;
  if (nibble == 0xE) return kUnfinished | kOverlong3 | kSurrogate;
  return kUnfinished | kF8x | kTooLarge;
}

constexpr uint8_t by_first_low(int nibble) {
  uint8_t ways = kUnfinished | kStray | kContinued;
  if (nibble < 2) ways |= kOverlong2;
  if (nibble == 0) ways |= kOverlong3;
  if (nibble == 0xD) ways |= kSurrogate;
  if (nibble == 0 || nibble > 4) ways |= kF8x;
  if (nibble >= 4) ways |= kTooLarge;
  return ways;
}

constexpr uint8_t by_second_high(int nibble) {
  if (nibble < 8 || nibble >= 0xC) return kUnfinished;
  uint8_t ways = kStray | kContinued | kOverlong2;
  ways |= nibble < 0xA ? kOverlong3 : kSurrogate;
  ways |= nibble == 8 ? kF8x : kTooLarge;
  return ways;
}

constexpr Tables make_tables() {
  Tables tables{};
  for (int nibble = 0; nibble < 16; ++nibble) {
    tables.first_high[nibble] = by_first_high(nibble);
    tables.first_low[nibble] = by_first_low(nibble);
    tables.second_high[nibble] = by_second_high(nibble);
  }
  return tables;
}

inline constexpr Tables kTables = make_tables();

__attribute__((target("avx2"))) inline __m256i load(const uint8_t* at) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
}

__attribute__((target("avx2"))) inline __m256i look_up(const uint8_t* table, __m256i bytes) {
  const __m128i row = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(row), bytes & _mm256_set1_epi8(0x0F));
}

// Not zero if any of 32 bytes is wrong, given the three bytes before `at`, which it reads too.
__attribute__((target("avx2"))) inline __m256i faults(const uint8_t* at) {
  const __m256i first = load(at - 1);
  const __m256i pairs = look_up(kTables.first_high, _mm256_srli_epi16(first, 4)) &
                        look_up(kTables.first_low, first) &
                        look_up(kTables.second_high, _mm256_srli_epi16(load(at), 4));
  const __m256i third = _mm256_subs_epu8(load(at - 2), _mm256_set1_epi8(0xE0 - 0x80));
  const __m256i fourth = _mm256_subs_epu8(load(at - 3), _mm256_set1_epi8(0xF0 - 0x80));
  return pairs ^ ((third | fourth) & _mm256_set1_epi8(static_cast<char>(kContinued)));
}

// As `faults`, for a block at either end. Zeros stand outside the data, and expose a cut sequence.
__attribute__((target("avx2"))) inline __m256i edge_faults(const uint8_t* data, size_t size,
                                                           size_t at) {
  uint8_t padded[3 + 32] = {};
  const size_t before = at ? 3 : 0, after = size - at < 32 ? size - at : 32;
  std::memcpy(padded + 3 - before, data + at - before, before + after);
  return faults(padded + 3);
}

__attribute__((target("avx512bw"))) inline __m512i look_up(const uint8_t* table, __m512i bytes) {
  const __m128i row = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  const __m512i rows = _mm512_maskz_broadcast_i32x4(0xFFFF, row);
  return _mm512_shuffle_epi8(rows, bytes & _mm512_set1_epi8(0x0F));
}

// As `faults`, for 64 bytes that follow those of `before`.
__attribute__((target("avx512bw"))) inline __m512i faults(__m512i before, __m512i bytes) {
  const __m512i lanes_before = _mm512_maskz_alignr_epi64(0xFF, bytes, before, 6);
  const __m512i first = _mm512_alignr_epi8(bytes, lanes_before, 15);
  const __m512i pairs = look_up(kTables.first_high, _mm512_srli_epi16(first, 4)) &
                        look_up(kTables.first_low, first) &
                        look_up(kTables.second_high, _mm512_srli_epi16(bytes, 4));
  const __m512i third =
      _mm512_subs_epu8(_mm512_alignr_epi8(bytes, lanes_before, 14), _mm512_set1_epi8(0xE0 - 0x80));
  const __m512i fourth =
      _mm512_subs_epu8(_mm512_alignr_epi8(bytes, lanes_before, 13), _mm512_set1_epi8(0xF0 - 0x80));
  return pairs ^ ((third | fourth) & _mm512_set1_epi8(static_cast<char>(kContinued)));
}

}  // namespace detail

__attribute__((target("avx512bw"))) inline bool is_valid_avx512(const uint8_t* data, size_t size) {
  __m512i found = _mm512_setzero_si512(), before = found;
  size_t at = 0;
  for (; size - at >= 256; at += 256) {
    __m512i blocks[4], any = before;
    for (int i = 0; i < 4; ++i) {
      blocks[i] = _mm512_loadu_si512(data + at + 64 * i);
      any |= blocks[i];
    }
    if (_mm512_movepi8_mask(any)) {
      for (int i = 0; i < 4; ++i) found |= detail::faults(i ? blocks[i - 1] : before, blocks[i]);
    }
    before = blocks[3];
  }
  for (; at <= size; at += 64) {  // the last block ends in zeros, which expose a cut sequence
    const uint64_t inside = size - at >= 64 ? ~uint64_t{0} : (uint64_t{1} << (size - at)) - 1;
    const __m512i bytes = _mm512_maskz_loadu_epi8(inside, data + at);
    found |= detail::faults(before, bytes);
    before = bytes;
  }
  return !_mm512_test_epi8_mask(found, found);
}

__attribute__((target("avx2"))) inline bool is_valid_avx2(const uint8_t* data, size_t size) {
  using namespace detail;
  if (!size) return true;
  __m256i found = edge_faults(data, size, 0);
  if (size >= 32) {
    size_t at = 32;
    for (; size - at >= 128; at += 128) {
      const uint8_t* block = data + at;
      const __m256i any =
          load(block - 3) | load(block) | load(block + 32) | load(block + 64) | load(block + 96);
      if (!_mm256_movemask_epi8(any)) continue;
      for (size_t i = 0; i < 128; i += 32) found |= faults(block + i);
    }
    for (; size - at >= 32; at += 32) found |= faults(data + at);
    found |= edge_faults(data, size, at);
  }
  return _mm256_testz_si256(found, found);
}

#endif

inline bool is_valid(const uint8_t* data, size_t size,
                     [[maybe_unused]] Simd widest = Simd::kAvx512) {
#if defined(__x86_64__)
  const Simd simd = size < 16 ? Simd::kPortable : usable(widest);
  if (simd == Simd::kAvx512) return is_valid_avx512(data, size);
  if (simd == Simd::kAvx2) return is_valid_avx2(data, size);
#endif
  return first_invalid(data, size) == size;
}

}  // namespace ringfeed::utf8
