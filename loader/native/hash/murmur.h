// MurmurHash3 (x86, 32 bits), of one string or of many short ones side by side.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ringfeed::hash {

inline uint32_t word_at(const uint8_t* data) {
  uint32_t word;
  std::memcpy(&word, data, 4);
  return word;
}

// The steps serve a word or a vector of them. They work in place, as only code that is compiled
// for AVX2 may pass such a vector by value.
template <class Word>
__attribute__((always_inline)) inline void scramble(Word& word) {
  word *= 0xCC9E2D51;
  word = (word << 15 | word >> 17) * 0x1B873593;
}

template <class Word>
__attribute__((always_inline)) inline void mix(Word& hash, Word& word) {
  scramble(word);
  hash ^= word;
  hash = (hash << 13 | hash >> 19) * 5 + 0xE6546B64;
}

template <class Word>
__attribute__((always_inline)) inline void finish(Word& hash, Word& tail, const Word& size) {
  scramble(tail);
  hash ^= tail ^ size;
  hash = (hash ^ hash >> 16) * 0x85EBCA6B;
  hash = (hash ^ hash >> 13) * 0xC2B2AE35;
  hash ^= hash >> 16;
}

inline uint32_t murmur3(const uint8_t* data, size_t size, uint32_t seed) {
  uint32_t hash = seed;
  size_t at = 0;
  for (; at + 4 <= size; at += 4) {
    uint32_t word = word_at(data + at);
    mix(hash, word);
  }
  uint32_t tail = 0;
  for (size_t i = size; i > at; --i) tail = tail << 8 | data[i - 1];
  finish(hash, tail, static_cast<uint32_t>(size));
  return hash;
}

// Many short strings. With AVX2 eight are hashed at once, whatever their lengths.
struct ShortStrings {
  static constexpr size_t kCount = 64, kLongest = 40;

  const uint8_t* text;  // `longest + 4` bytes can be read from each start
  uint32_t starts[kCount], sizes[kCount], longest;
  uint64_t valid;  // a string whose bit is clear counts as empty

  void hash(uint32_t seed, uint32_t* hashes) const {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) return hash_avx2(seed, hashes);
#endif
    for (size_t i = 0; i < kCount; ++i) {
      hashes[i] = murmur3(text + starts[i], valid >> i & 1 ? sizes[i] : 0, seed);
    }
  }

 private:
#if defined(__x86_64__)
  using Eight = uint32_t __attribute__((vector_size(32)));

  // Not by the gather instruction, which many processors' microcode makes far slower than this.
  __attribute__((target("avx2"))) static Eight words_at(const uint8_t* from, const uint32_t* at) {
    return Eight{word_at(from + at[0]), word_at(from + at[1]), word_at(from + at[2]),
                 word_at(from + at[3]), word_at(from + at[4]), word_at(from + at[5]),
                 word_at(from + at[6]), word_at(from + at[7])};
  }

  __attribute__((target("avx2"))) void hash_avx2(uint32_t seed, uint32_t* hashes) const {
    constexpr Eight kZeros{}, kLaneBits{1, 2, 4, 8, 16, 32, 64, 128};
    for (size_t i = 0; i < kCount; i += 8) {
      Eight start, size, hash = kZeros + seed;
      std::memcpy(&start, starts + i, sizeof(Eight));
      std::memcpy(&size, sizes + i, sizeof(Eight));
      size = kLaneBits & static_cast<uint32_t>(valid >> i) ? size : kZeros;
      for (uint32_t at = 0; at + 4 <= longest; at += 4) {
        Eight word = words_at(text + at, starts + i), mixed = hash;
        mix(mixed, word);
        hash = size >= at + 4 ? mixed : hash;
      }
      Eight tail = kZeros;
      if (!_mm256_testz_si256(__m256i(size), __m256i(kZeros + 3))) {
        uint32_t places[8];
        const Eight tail_start = start + size / 4 * 4;
        std::memcpy(places, &tail_start, sizeof(Eight));
        tail = words_at(text, places) & ~(~kZeros << size % 4 * 8);
      }
      finish(hash, tail, size);
      std::memcpy(hashes + i, &hash, sizeof(Eight));
    }
  }
#endif
};

}  // namespace ringfeed::hash
