// The vertical half of a resize: a weighted sum of rows.
#pragma once

#include "image/filter.h"
#include "image/pixels.h"
#include "image/vectors.h"

namespace ringfeed::image {

struct WeightedRows {
  const uint8_t* const* rows;
  const int16_t* weights;
  int64_t count;  // even
};

namespace portable {

inline void blend_rows(WeightedRows in, int64_t size, uint8_t* out) {
  constexpr int64_t kStep = 256;
  for (int64_t at = 0; at < size; at += kStep) {
    const int64_t part = std::min(kStep, size - at);
    int32_t sums[kStep];
    std::fill_n(sums, part, 1 << (kWeightBits - 1));
    for (int64_t tap = 0; tap < in.count; tap += 2) {
      const uint8_t *a = in.rows[tap] + at, *b = in.rows[tap + 1] + at;
      const int16_t a_weight = in.weights[tap], b_weight = in.weights[tap + 1];
      for (int64_t i = 0; i < part; ++i) sums[i] += a[i] * a_weight + b[i] * b_weight;
    }
    for (int64_t i = 0; i < part; ++i) out[at + i] = clamp_byte(sums[i] >> kWeightBits);
  }
}

}  // namespace portable

#ifdef RINGFEED_AVX2
namespace avx2 {

// `Count` is `in.count` where that is known, so that the weights stay in registers, and else 0.
// `size` is at least 32. The last step overlaps the one before, so no byte past a row is touched.
template <int Count>
RINGFEED_AVX2 void blend_rows(WeightedRows in, int64_t size, uint8_t* __restrict out) {
  const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (kWeightBits - 1));
  const int64_t count = Count ? Count : in.count;
  for (int64_t step = 0; step < size; step += 32) {
    const int64_t at = std::min(step, size - 32);
    __m256i sums[4] = {half, half, half, half};
    for (int64_t tap = 0; tap < count; tap += 2) {
      const __m256i weights = _mm256_broadcastd_epi32(_mm_loadu_si32(in.weights + tap));
      const __m256i a = load(in.rows[tap] + at), b = load(in.rows[tap + 1] + at);
      const __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
      const __m256i pairs[4] = {_mm256_unpacklo_epi8(low, zero), _mm256_unpackhi_epi8(low, zero),
                                _mm256_unpacklo_epi8(high, zero), _mm256_unpackhi_epi8(high, zero)};
      for (int i = 0; i < 4; ++i) {
        sums[i] = _mm256_add_epi32(sums[i], _mm256_madd_epi16(pairs[i], weights));
      }
    }
    for (__m256i& sum : sums) sum = _mm256_srai_epi32(sum, kWeightBits);
    store(out + at, _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]),
                                        _mm256_packs_epi32(sums[2], sums[3])));
  }
}

}  // namespace avx2
#endif

inline void blend_rows([[maybe_unused]] Isa isa, WeightedRows in, int64_t size, uint8_t* out) {
#ifdef RINGFEED_AVX2
  if (isa == Isa::kAvx2 && size >= 32) {
    if (in.count == 2) return avx2::blend_rows<2>(in, size, out);
    if (in.count == 4) return avx2::blend_rows<4>(in, size, out);
    return avx2::blend_rows<0>(in, size, out);
  }
#endif
  portable::blend_rows(in, size, out);
}

}  // namespace ringfeed::image
