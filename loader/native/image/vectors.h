// The choice between portable code and AVX2, which give the same bits.
#pragma once

#include <cstdint>

#define RINGFEED_INLINE __attribute__((always_inline))

#if defined(__x86_64__)
#include <immintrin.h>
#define RINGFEED_AVX2 __attribute__((target("avx2,bmi,bmi2")))
#endif

namespace ringfeed::image {

enum class Isa { kPortable, kAvx2 };

inline Isa best_isa() {
#ifdef RINGFEED_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) return Isa::kAvx2;
#endif
  return Isa::kPortable;
}

#ifdef RINGFEED_AVX2
namespace avx2 {

template <class Work>
RINGFEED_AVX2 auto run(Work work) {
  return work();
}

RINGFEED_AVX2 inline __m256i load(const void* at) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(at));
}

// 16 bytes from each of two places.
RINGFEED_AVX2 inline __m256i load(const void* low, const void* high) {
  return _mm256_loadu2_m128i(static_cast<const __m128i*>(high), static_cast<const __m128i*>(low));
}

RINGFEED_AVX2 inline void store(void* at, __m256i value) {
  _mm256_storeu_si256(static_cast<__m256i*>(at), value);
}

RINGFEED_AVX2 inline void store(void* low, void* high, __m256i value) {
  _mm_storeu_si128(static_cast<__m128i*>(low), _mm256_castsi256_si128(value));
  _mm_storeu_si128(static_cast<__m128i*>(high), _mm256_extracti128_si256(value, 1));
}

// Two 16-bit factors, side by side in every 32 bits, for `_mm256_madd_epi16`.
RINGFEED_AVX2 inline __m256i factors(int16_t first, int16_t second) {
  return _mm256_set1_epi32(uint32_t{uint16_t(second)} << 16 | uint16_t(first));
}

}  // namespace avx2
#endif

// Runs plain code, which the compiler builds once for each `Isa`. `work` and what it calls must be
// RINGFEED_INLINE to gain from that.
template <class Work>
auto compiled_for([[maybe_unused]] Isa isa, Work work) {
#ifdef RINGFEED_AVX2
  if (isa == Isa::kAvx2) return avx2::run(work);
#endif
  return work();
}

}  // namespace ringfeed::image
