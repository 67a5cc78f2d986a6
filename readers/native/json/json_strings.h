// JSON's strings: the search for the bytes that end a plain run, and what each escape means.
#pragma once

#include <cstdint>

#include "json/json_number.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ringfeed::json {

inline bool is_special(uint8_t c) { return c == '"' || c == '\\' || c < 0x20; }

// The first quote, backslash or control character, or `end`.
inline Text find_special_portable(Text at, Text end) {
  constexpr uint64_t kOnes = 0x0101010101010101;
  for (; end - at >= 8; at += 8) {
    const uint64_t word = word_at(at);
    const uint64_t borrows =
        ((word ^ kOnes * '"') - kOnes) | ((word ^ kOnes * '\\') - kOnes) | (word - kOnes * 0x20);
    if (const uint64_t hits = borrows & ~word & kOnes * 0x80) return at + __builtin_ctzll(hits) / 8;
  }
  while (at < end && !is_special(*at)) ++at;
  return at;
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) inline __m256i load(Text at) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
}

__attribute__((target("avx2"))) inline uint64_t specials(__m256i bytes) {
  // Flipping bit 1 turns the quote into 0x20, and keeps the control characters below it.
  const __m256i flipped = bytes ^ _mm256_set1_epi8(2);
  const __m256i low = _mm256_cmpeq_epi8(_mm256_min_epu8(flipped, _mm256_set1_epi8(0x20)), flipped);
  return uint32_t(_mm256_movemask_epi8(low | _mm256_cmpeq_epi8(bytes, _mm256_set1_epi8('\\'))));
}

__attribute__((target("avx2"))) inline Text find_special_avx2(Text at, Text end) {
  for (; end - at >= 64; at += 64) {
    const uint64_t hits = specials(load(at)) | specials(load(at + 32)) << 32;
    if (hits) return at + __builtin_ctzll(hits);
  }
  return find_special_portable(at, end);
}
#endif

struct Escapes {
  uint8_t letters[256] = {};  // what a byte means after a backslash, or 0
  int8_t hex[256] = {};       // a digit's value, or -1

  constexpr Escapes() {
    for (int i = 0; i < 8; ++i) letters[uint8_t("\"\\/bfnrt"[i])] = "\"\\/\b\f\n\r\t"[i];
    for (int8_t& digit : hex) digit = -1;
    for (int i = 0; i < 16; ++i) {
      hex[uint8_t("0123456789abcdef"[i])] = i;
      hex[uint8_t("0123456789ABCDEF"[i])] = i;
    }
  }
};

inline constexpr Escapes kEscapes;

}  // namespace ringfeed::json
