// Spreading a page's values, which leave out the nulls, over their slots.
#pragma once

#include <array>

#include "common/bytes.h"
#include "common/utf8.h"

namespace ringfeed::parquet {

// A null is 0, or with `kRepeats` what the slot before it holds, as a string's end must be.
// `dense[0]` stands before the first value, and `kSlack` bytes can be read past the last.
template <class T, bool kRepeats>
class Spread {
 public:
  static constexpr size_t kSlack = 32;

  static void run(const uint8_t* levels, uint8_t present, size_t count, const T* dense,
                  T* __restrict to) {
    size_t i = 0;
#if defined(__x86_64__)
    if (utf8::has_avx2) i = run_avx2(levels, present, count, dense, to);
#endif
    for (; i < count; ++i) {
      const T has_value = levels[i] == present;
      dense += has_value;
      to[i] = kRepeats ? *dense : *dense & (0 - has_value);
    }
  }

 private:
#if defined(__x86_64__)
  static constexpr size_t kLanes = 32 / sizeof(T), kWords = sizeof(T) / 4;
  using Picks = std::array<int8_t, 8>;

  // For each pattern of nulls, which of the next values' words each word takes, or -1 for none.
  static constexpr std::array<Picks, 1 << kLanes> picks() {
    std::array<Picks, 1 << kLanes> all{};
    for (size_t pattern = 0; pattern < all.size(); ++pattern) {
      for (size_t lane = 0, seen = 0; lane < kLanes; ++lane) {
        const bool has_value = pattern >> lane & 1;
        seen += has_value;
        for (size_t word = 0; word < kWords; ++word) {
          const bool takes = kRepeats ? seen > 0 : has_value;
          all[pattern][lane * kWords + word] = takes ? (seen - 1) * kWords + word : -1;
        }
      }
    }
    return all;
  }

  // Does 32 slots at a time, and says how many it has done.
  __attribute__((target("avx2,popcnt"))) static size_t run_avx2(const uint8_t* levels,
                                                                uint8_t present, size_t count,
                                                                const T*& next, T* __restrict to) {
    static constexpr auto kPicks = picks();
    const auto vector_at = [](const void* at) { return static_cast<const __m256i*>(at); };
    const T* dense = next;
    size_t i = 0;
    while (i + 32 <= count) {
      const __m256i some = _mm256_loadu_si256(vector_at(levels + i));
      uint32_t patterns = _mm256_movemask_epi8(_mm256_cmpeq_epi8(some, _mm256_set1_epi8(present)));
      for (size_t step = 0; step < 32 / kLanes; ++step, i += kLanes, patterns >>= kLanes) {
        const uint32_t pattern = patterns % kPicks.size();
        const __m256i picked = _mm256_cvtepi8_epi32(_mm_loadu_si64(kPicks[pattern].data()));
        const __m256i values =
            _mm256_permutevar8x32_epi32(_mm256_loadu_si256(vector_at(dense + 1)), picked);
        const T fill = kRepeats ? *dense : 0;
        const __m256i fills = kWords == 1 ? _mm256_set1_epi32(fill) : _mm256_set1_epi64x(fill);
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i),
                            _mm256_blendv_epi8(values, fills, _mm256_srai_epi32(picked, 31)));
        dense += __builtin_popcount(pattern);
      }
    }
    next = dense;
    return i;
  }
#endif
};

}  // namespace ringfeed::parquet
