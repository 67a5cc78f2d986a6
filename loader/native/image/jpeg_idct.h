// From a block's coefficients to its 8x8 samples.
//
// The factors have 13 bits, and the columns' results keep 2 bits of fraction. That is the precision
// of libjpeg's default transform, whose samples these equal. Only damage overflows, and then both
// paths wrap and saturate alike.
#pragma once

#include <array>
#include <cstring>
#include <utility>

#include "image/pixels.h"
#include "image/vectors.h"

namespace ringfeed::image::jpeg {

// For each coefficient in the file's order, its place in a block's rows.
constexpr uint8_t kZigzag[64] = {0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,
                                 12, 19, 26, 33, 40, 48, 41, 34, 27, 20, 13, 6,  7,  14, 21, 28,
                                 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23, 30, 37, 44, 51,
                                 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

struct Block {
  alignas(32) int16_t coefficients[64];  // in the file's order
  const uint16_t* quantiser;
  uint8_t* out;
  int64_t stride;
};

// Outputs i and 7 - i of a line are the sum and the difference of row i of these two, applied to
// the even and the odd inputs. Each factor is sqrt(2) * cos((2i + 1) * input * pi / 16).
constexpr int16_t kEven[4][4] = {{8192, 10703, 8192, 4433},
                                 {8192, 4433, -8192, -10704},
                                 {8192, -4433, -8192, 10704},
                                 {8192, -10703, 8192, -4433}};
constexpr int16_t kOdd[4][4] = {{11363, 9633, 6437, 2260},
                                {9633, -2259, -11362, -6436},
                                {6437, -11362, 2261, 9633},
                                {2260, -6436, 9633, -11363}};
constexpr int kColumnShift = 11, kRowShift = 18;

// Transforms the columns of `in`, and writes them as the rows of `out`.
template <int Shift>
void transform_columns(const int16_t* __restrict in, int16_t* __restrict out) {
  auto narrow = [](uint32_t sum) { return std::clamp(int32_t(sum) >> Shift, -32768, 32767); };
  int16_t results[64];
#pragma GCC unroll 1  // so that it is this loop that is vectorised
  for (int column = 0; column < 8; ++column) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      uint32_t even = 1 << (Shift - 1), odd = 0;
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k) {
        even += kEven[i][k] * in[16 * k + column];
        odd += kOdd[i][k] * in[16 * k + 8 + column];
      }
      results[8 * i + column] = narrow(even + odd);
      results[8 * (7 - i) + column] = narrow(even - odd);
    }
  }
  for (int column = 0; column < 8; ++column) {
    for (int i = 0; i < 8; ++i) out[8 * column + i] = results[8 * i + column];
  }
}

inline void transform_block(const Block& block) {
  int16_t values[64], turned[64];
  for (int i = 0; i < 64; ++i) values[kZigzag[i]] = block.coefficients[i] * block.quantiser[i];
  transform_columns<kColumnShift>(values, turned);
  transform_columns<kRowShift>(turned, values);
  uint8_t samples[64];
  for (int i = 0; i < 64; ++i) samples[i] = clamp_byte(values[i] + 128);
  for (int y = 0; y < 8; ++y) std::memcpy(block.out + y * block.stride, samples + 8 * y, 8);
}

#ifdef RINGFEED_AVX2
// Each vector holds a row of two blocks.

// What one row of a block takes from eight neighbouring coefficients.
struct Picking {
  alignas(32) int8_t bytes[32];
  bool takes_any;
};

constexpr auto kPickings = [] {
  std::array<Picking, 64> pickings{};  // by 8 * row + which eight
  for (Picking& picking : pickings) {
    for (int8_t& byte : picking.bytes) byte = -1;
  }
  for (int i = 0; i < 64; ++i) {
    Picking& picking = pickings[kZigzag[i] / 8 * 8 + i / 8];
    picking.takes_any = true;
    for (int byte : {0, 1, 16, 17}) picking.bytes[kZigzag[i] % 8 * 2 + byte] = i % 8 * 2 + byte % 2;
  }
  return pickings;
}();

template <int Index>
RINGFEED_AVX2 RINGFEED_INLINE inline void pick(const __m256i* in, __m256i* rows) {
  if constexpr (kPickings[Index].takes_any) {
    const __m256i picked = _mm256_shuffle_epi8(in[Index % 8], avx2::load(kPickings[Index].bytes));
    rows[Index / 8] = _mm256_or_si256(rows[Index / 8], picked);
  }
}

// `rows` must hold zeros.
template <int... Index>
RINGFEED_AVX2 RINGFEED_INLINE inline void sort_into_rows(const __m256i* in, __m256i* rows,
                                                         std::integer_sequence<int, Index...>) {
  (pick<Index>(in, rows), ...);
}

RINGFEED_AVX2 RINGFEED_INLINE inline __m256i weigh(__m256i pairs, int16_t first, int16_t second) {
  return _mm256_madd_epi16(pairs, avx2::factors(first, second));
}

// Four of the columns, whose inputs come in pairs: 0 and 4, 2 and 6, 1 and 3, 5 and 7.
template <int Shift>
RINGFEED_AVX2 RINGFEED_INLINE inline void transform_half(const __m256i (&in)[4], __m256i* out) {
  const __m256i half = _mm256_set1_epi32(1 << (Shift - 1));
  __m256i even[4];
  for (int i = 0; i < 2; ++i) {
    const __m256i outer = _mm256_add_epi32(weigh(in[0], kEven[i][0], kEven[i][2]), half);
    const __m256i inner = weigh(in[1], kEven[i][1], kEven[i][3]);
    even[i] = _mm256_add_epi32(outer, inner);
    even[3 - i] = _mm256_sub_epi32(outer, inner);
  }
  for (int i = 0; i < 4; ++i) {
    const __m256i odd = _mm256_add_epi32(weigh(in[2], kOdd[i][0], kOdd[i][1]),
                                         weigh(in[3], kOdd[i][2], kOdd[i][3]));
    out[i] = _mm256_srai_epi32(_mm256_add_epi32(even[i], odd), Shift);
    out[7 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even[i], odd), Shift);
  }
}

template <int Shift>
RINGFEED_AVX2 RINGFEED_INLINE inline void transform_columns(__m256i (&rows)[8]) {
  __m256i left[8], right[8];
  transform_half<Shift>(
      {_mm256_unpacklo_epi16(rows[0], rows[4]), _mm256_unpacklo_epi16(rows[2], rows[6]),
       _mm256_unpacklo_epi16(rows[1], rows[3]), _mm256_unpacklo_epi16(rows[5], rows[7])},
      left);
  transform_half<Shift>(
      {_mm256_unpackhi_epi16(rows[0], rows[4]), _mm256_unpackhi_epi16(rows[2], rows[6]),
       _mm256_unpackhi_epi16(rows[1], rows[3]), _mm256_unpackhi_epi16(rows[5], rows[7])},
      right);
  for (int i = 0; i < 8; ++i) rows[i] = _mm256_packs_epi32(left[i], right[i]);
}

// Three perfect shuffles of 64 items swap their rows and columns.
RINGFEED_AVX2 RINGFEED_INLINE inline void transpose(__m256i (&rows)[8]) {
  for (int round = 0; round < 3; ++round) {
    __m256i mixed[8];
    for (int i = 0; i < 4; ++i) {
      mixed[2 * i] = _mm256_unpacklo_epi16(rows[i], rows[i + 4]);
      mixed[2 * i + 1] = _mm256_unpackhi_epi16(rows[i], rows[i + 4]);
    }
    for (int i = 0; i < 8; ++i) rows[i] = mixed[i];
  }
}

// The same for bytes, of which a vector holds two rows.
RINGFEED_AVX2 RINGFEED_INLINE inline void transpose(__m256i (&rows)[4]) {
  for (int round = 0; round < 3; ++round) {
    __m256i mixed[4];
    for (int i = 0; i < 2; ++i) {
      mixed[2 * i] = _mm256_unpacklo_epi8(rows[i], rows[i + 2]);
      mixed[2 * i + 1] = _mm256_unpackhi_epi8(rows[i], rows[i + 2]);
    }
    for (int i = 0; i < 4; ++i) rows[i] = mixed[i];
  }
}

RINGFEED_AVX2 RINGFEED_INLINE inline void store_two_rows(__m128i rows, uint8_t* out,
                                                         int64_t stride) {
  _mm_storeu_si64(out, rows);
  _mm_storeu_si64(out + stride, _mm_unpackhi_epi64(rows, rows));
}

RINGFEED_AVX2 inline void transform_two_blocks(const Block& a, const Block& b) {
  __m256i values[8], rows[8] = {}, samples[4];
  for (int i = 0; i < 8; ++i) {
    values[i] = _mm256_mullo_epi16(avx2::load(a.coefficients + 8 * i, b.coefficients + 8 * i),
                                   avx2::load(a.quantiser + 8 * i, b.quantiser + 8 * i));
  }
  sort_into_rows(values, rows, std::make_integer_sequence<int, 64>());
  transform_columns<kColumnShift>(rows);
  transpose(rows);
  transform_columns<kRowShift>(rows);
  for (int i = 0; i < 4; ++i) {
    const __m256i centred = _mm256_packs_epi16(rows[2 * i], rows[2 * i + 1]);
    samples[i] = _mm256_xor_si256(centred, _mm256_set1_epi8(-128));
  }
  transpose(samples);
  uint8_t *const out_a = a.out, *const out_b = b.out;
  const int64_t stride_a = a.stride, stride_b = b.stride;
  for (int i = 0; i < 4; ++i) {
    store_two_rows(_mm256_castsi256_si128(samples[i]), out_a + 2 * i * stride_a, stride_a);
    store_two_rows(_mm256_extracti128_si256(samples[i], 1), out_b + 2 * i * stride_b, stride_b);
  }
}

RINGFEED_AVX2 inline void clear(Block& block) {
  for (int i = 0; i < 64; i += 16) avx2::store(block.coefficients + i, _mm256_setzero_si256());
}
#endif

// Writes the blocks' samples, and leaves their coefficients zero.
inline void transform([[maybe_unused]] Isa isa, Block* blocks, int count) {
#ifdef RINGFEED_AVX2
  if (isa == Isa::kAvx2) {
    for (int i = 0; i < count; i += 2) {
      Block &a = blocks[i], &b = blocks[std::min(i + 1, count - 1)];
      transform_two_blocks(a, b);
      clear(a);
      clear(b);
    }
    return;
  }
#endif
  for (int i = 0; i < count; ++i) {
    transform_block(blocks[i]);
    std::fill_n(blocks[i].coefficients, 64, 0);
  }
}

}  // namespace ringfeed::image::jpeg
