// MurmurHash3 (x86, 32 bits), of one string or of many short ones side by side.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace ringfeed::hash {

inline uint32_t word_at(const uint8_t* data) {
  uint32_t word;
  std::memcpy(&word, data, 4);
  return word;
}

inline uint32_t rotate(uint32_t x, int bits) { return x << bits | x >> (32 - bits); }

inline uint32_t scramble(uint32_t word) { return rotate(word * 0xCC9E2D51, 15) * 0x1B873593; }

inline uint32_t mix(uint32_t hash, uint32_t word) {
  return rotate(hash ^ scramble(word), 13) * 5 + 0xE6546B64;
}

inline uint32_t finish(uint32_t hash, uint32_t tail, uint32_t size) {
  hash ^= scramble(tail) ^ size;
  hash = (hash ^ hash >> 16) * 0x85EBCA6B;
  hash = (hash ^ hash >> 13) * 0xC2B2AE35;
  return hash ^ hash >> 16;
}

inline uint32_t murmur3(const uint8_t* data, size_t size, uint32_t seed) {
  uint32_t hash = seed;
  size_t at = 0;
  for (; at + 4 <= size; at += 4) hash = mix(hash, word_at(data + at));
  uint32_t tail = 0;
  for (size_t i = size; i > at; --i) tail = tail << 8 | data[i - 1];
  return finish(hash, tail, static_cast<uint32_t>(size));
}

// Each step is taken for all the strings, so it vectorises, and no branch depends on a length.
struct ShortStrings {
  static constexpr size_t kCount = 64, kLongest = 40;

  const uint8_t* text;  // `longest + 4` bytes can be read from each start
  uint32_t starts[kCount], sizes[kCount], longest;

  void hash(uint32_t seed, uint32_t* __restrict hashes) const {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) return hash_avx2(seed, hashes);
#endif
    hash_all(seed, hashes);
  }

 private:
#if defined(__x86_64__)
  __attribute__((target("avx2"))) void hash_avx2(uint32_t seed, uint32_t* __restrict hashes) const {
    hash_all(seed, hashes);
  }
#endif

  __attribute__((always_inline)) void hash_all(uint32_t seed, uint32_t* __restrict hashes) const {
    uint32_t words[kCount];
    for (size_t i = 0; i < kCount; ++i) hashes[i] = seed;
    for (uint32_t at = 0; at + 4 <= longest; at += 4) {
      for (size_t i = 0; i < kCount; ++i) words[i] = word_at(text + at + starts[i]);
      for (size_t i = 0; i < kCount; ++i) {
        const uint32_t has_word = 0u - (at + 4 <= sizes[i]);
        hashes[i] ^= (hashes[i] ^ mix(hashes[i], words[i])) & has_word;
      }
    }
    for (size_t i = 0; i < kCount; ++i) words[i] = word_at(text + starts[i] + sizes[i] / 4 * 4);
    for (size_t i = 0; i < kCount; ++i) {
      const uint32_t past_the_end = ~0u << sizes[i] % 4 * 8;
      hashes[i] = finish(hashes[i], words[i] & ~past_the_end, sizes[i]);
    }
  }
};

}  // namespace ringfeed::hash
