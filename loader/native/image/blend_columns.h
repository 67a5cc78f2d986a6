// The horizontal half of a resize, and the flip: weighted sums of one row's RGB pixels.
#pragma once

#include <cstring>
#include <vector>

#include "image/filter.h"
#include "image/pixels.h"
#include "image/vectors.h"

namespace ringfeed::image {

// A filter in the order in which the outputs are written, four at a time.
class Columns {
 public:
  // For four outputs, the weights of four taps: two pairs, each repeated for R, G, B and a gap.
  // Outputs 0 and 2 share a vector, as do 1 and 3.
  struct alignas(32) Weights {
    int16_t values[2][2][2][4][2];  // [output % 2][tap / 2][output / 2][channel][tap % 2]
  };

  int64_t outputs = 0, groups = 0;  // groups of four taps, for each output
  std::vector<int32_t> starts;      // in bytes from the start of the filter's footprint
  std::vector<Weights> weights;

  void build(const Filter& filter, bool flip) {
    outputs = filter.outputs();
    groups = filter.stride() / Filter::kGroup;
    starts.assign(ceil_div(outputs, 4) * 4, 0);
    weights.assign(ceil_div(outputs, 4) * groups, Weights{});
    for (int64_t i = 0; i < outputs; ++i) {
      const int64_t output = flip ? outputs - 1 - i : i;
      starts[i] = 3 * (filter.taps(output).start - filter.footprint().start);
      for (int64_t pair = 0; pair < 2 * groups; ++pair) {
        auto& channels = weights[i / 4 * groups + pair / 2].values[i % 2][pair % 2][i / 2 % 2];
        for (auto& both : channels) std::memcpy(both, filter.weights(output) + 2 * pair, 4);
      }
    }
  }

  // Taps of no weight are read too, up to this many bytes past the footprint.
  int64_t overreach() const { return 12 * groups + 4; }
};

namespace portable {

inline void blend_columns(const Filter& filter, bool flip, const uint8_t* row, uint8_t* out) {
  const int64_t outputs = filter.outputs(), left = filter.footprint().start;
  for (int64_t i = 0; i < outputs; ++i) {
    const Span taps = filter.taps(i);
    const int16_t* weights = filter.weights(i);
    const uint8_t* pixel = row + 3 * (taps.start - left);
    int32_t sums[3];
    std::fill_n(sums, 3, 1 << (kWeightBits - 1));
    for (int64_t tap = 0; tap < taps.length(); ++tap, pixel += 3) {
      for (int c = 0; c < 3; ++c) sums[c] += pixel[c] * weights[tap];
    }
    uint8_t* to = out + 3 * (flip ? outputs - 1 - i : i);
    for (int c = 0; c < 3; ++c) to[c] = clamp_byte(sums[c] >> kWeightBits);
  }
}

}  // namespace portable

#ifdef RINGFEED_AVX2
namespace avx2 {

// `Groups` is `columns.groups` where that is known, and else 0. It writes into `out`'s slack.
template <int Groups>
RINGFEED_AVX2 void blend_columns(const Columns& columns, const uint8_t* row, uint8_t* out) {
  const __m256i near = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
  const __m256i far = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
  const __m128i close_gaps = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
  const __m256i half = _mm256_set1_epi32(1 << (kWeightBits - 1));
  const int64_t outputs = columns.outputs, groups = Groups ? Groups : columns.groups;
  const int32_t* starts = columns.starts.data();
  const Columns::Weights* weights = columns.weights.data();
  for (int64_t i = 0; i < outputs; i += 4) {
    __m256i sums[2] = {half, half};
    for (int64_t group = 0; group < groups; ++group, ++weights) {
      const uint8_t* from = row + 12 * group;
      for (int side = 0; side < 2; ++side) {
        const __m256i pixels = load(from + starts[i + side], from + starts[i + side + 2]);
        const auto& pairs = weights->values[side];
        const __m256i a = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, near), load(pairs[0]));
        const __m256i b = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, far), load(pairs[1]));
        sums[side] = _mm256_add_epi32(sums[side], _mm256_add_epi32(a, b));
      }
    }
    const __m256i words = _mm256_packs_epi32(_mm256_srai_epi32(sums[0], kWeightBits),
                                             _mm256_srai_epi32(sums[1], kWeightBits));
    const __m128i bytes =
        _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + 3 * i), _mm_shuffle_epi8(bytes, close_gaps));
  }
}

}  // namespace avx2
#endif

}  // namespace ringfeed::image
