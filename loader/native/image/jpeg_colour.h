// From rows of Y, Cb and Cr, or of grey, to a row of RGB (ITU-T T.871).
#pragma once

#include <array>

#include "image/pixels.h"
#include "image/vectors.h"

namespace ringfeed::image::jpeg {

// In units of 2^-15. Red and blue also add their chroma once, which keeps these within 16 bits.
constexpr int16_t kRedOfCr = 13173, kBlueOfCb = 25298, kGreenOfCb = -11277, kGreenOfCr = -23401;

struct Channels {
  const uint8_t *y, *cb, *cr;  // the last two are null for grey
};

#ifdef RINGFEED_AVX2
// For each 16 bytes of 16 RGB pixels, and each channel: the pixel that a byte is from, or -1.
constexpr auto kInterleavings = [] {
  std::array<std::array<std::array<int8_t, 32>, 3>, 3> masks{};
  for (int at = 0; at < 48; ++at) {
    for (int c = 0; c < 3; ++c) {
      auto& mask = masks[at / 16][c];
      mask[at % 16] = mask[at % 16 + 16] = at % 3 == c ? at / 3 : -1;
    }
  }
  return masks;
}();

RINGFEED_AVX2 RINGFEED_INLINE inline void store_pixels(const __m256i (&channels)[3], uint8_t* out) {
  for (int part = 0; part < 3; ++part) {
    __m256i bytes = _mm256_setzero_si256();
    for (int c = 0; c < 3; ++c) {
      const __m256i mask = avx2::load(kInterleavings[part][c].data());
      bytes = _mm256_or_si256(bytes, _mm256_shuffle_epi8(channels[c], mask));
    }
    avx2::store(out + 16 * part, out + 48 + 16 * part, bytes);
  }
}

RINGFEED_AVX2 RINGFEED_INLINE inline __m256i green_of(__m256i pairs) {
  const __m256i sum = _mm256_madd_epi16(pairs, avx2::factors(kGreenOfCb, kGreenOfCr));
  return _mm256_srai_epi32(_mm256_add_epi32(sum, _mm256_set1_epi32(1 << 14)), 15);
}

// Sixteen pixels, in 16 bits.
RINGFEED_AVX2 RINGFEED_INLINE inline void convert(__m256i y, __m256i cb, __m256i cr, __m256i* rgb) {
  cb = _mm256_sub_epi16(cb, _mm256_set1_epi16(128));
  cr = _mm256_sub_epi16(cr, _mm256_set1_epi16(128));
  const __m256i red = _mm256_mulhrs_epi16(cr, _mm256_set1_epi16(kRedOfCr));
  const __m256i blue = _mm256_mulhrs_epi16(cb, _mm256_set1_epi16(kBlueOfCb));
  const __m256i green = _mm256_packs_epi32(green_of(_mm256_unpacklo_epi16(cb, cr)),
                                           green_of(_mm256_unpackhi_epi16(cb, cr)));
  rgb[0] = _mm256_add_epi16(y, _mm256_add_epi16(cr, red));
  rgb[1] = _mm256_add_epi16(y, green);
  rgb[2] = _mm256_add_epi16(y, _mm256_add_epi16(cb, blue));
}

RINGFEED_AVX2 inline void to_rgb_avx2(Channels in, int64_t count, uint8_t* out) {
  const __m256i zero = _mm256_setzero_si256();
  for (int64_t i = 0; i < count; i += 32, out += 96) {
    const __m256i y = avx2::load(in.y + i);
    if (!in.cb) {
      store_pixels({y, y, y}, out);
      continue;
    }
    const __m256i cb = avx2::load(in.cb + i), cr = avx2::load(in.cr + i);
    __m256i low[3], high[3], channels[3];
    convert(_mm256_unpacklo_epi8(y, zero), _mm256_unpacklo_epi8(cb, zero),
            _mm256_unpacklo_epi8(cr, zero), low);
    convert(_mm256_unpackhi_epi8(y, zero), _mm256_unpackhi_epi8(cb, zero),
            _mm256_unpackhi_epi8(cr, zero), high);
    for (int c = 0; c < 3; ++c) channels[c] = _mm256_packus_epi16(low[c], high[c]);
    store_pixels(channels, out);
  }
}
#endif

// The rows of `in` and `out` are followed by slack.
inline void to_rgb([[maybe_unused]] Isa isa, Channels in, int64_t count, uint8_t* __restrict out) {
#ifdef RINGFEED_AVX2
  if (isa == Isa::kAvx2) return to_rgb_avx2(in, count, out);
#endif
  if (!in.cb) {
    for (int64_t i = 0; i < count; ++i) out[3 * i] = out[3 * i + 1] = out[3 * i + 2] = in.y[i];
    return;
  }
  auto rounded = [](int32_t value) { return (value + (1 << 14)) >> 15; };
  // A channel at a time, as few processors' vectors can write every third byte.
  auto clamped = [](int16_t value) { return std::clamp<int16_t>(value, 0, 255); };
  for (int64_t at = 0; at < count; at += 32, out += 96) {
    uint8_t red[32], green[32], blue[32];
    for (int i = 0; i < 32; ++i) {
      const int16_t y = in.y[at + i], cb = in.cb[at + i] - 128, cr = in.cr[at + i] - 128;
      red[i] = clamped(y + cr + rounded(cr * kRedOfCr));
      green[i] = clamped(y + rounded(cb * kGreenOfCb + cr * kGreenOfCr));
      blue[i] = clamped(y + cb + rounded(cb * kBlueOfCb));
    }
    for (int i = 0; i < 32; ++i) {
      out[3 * i] = red[i];
      out[3 * i + 1] = green[i];
      out[3 * i + 2] = blue[i];
    }
  }
}

}  // namespace ringfeed::image::jpeg
