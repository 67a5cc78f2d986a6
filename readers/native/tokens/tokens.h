// Copies windows of stored ids into rows of int64.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ringfeed::tokens {

template <class Id>
int64_t id_at(const uint8_t* ids, int64_t index) {  // a header can leave them unaligned
  Id id;
  std::memcpy(&id, ids + index * sizeof(Id), sizeof(Id));
  return id;
}

// Another process reads the rows, and much later. Stores that bypass the cache don't first fetch
// what they overwrite, which halves the traffic.
template <class Id>
void widen_row(const uint8_t* ids, [[maybe_unused]] const uint8_t* next, int64_t* row,
               int64_t length) {
  static_assert(std::is_same_v<Id, uint16_t> || sizeof(Id) == 4);
  int64_t at = 0;
#ifdef __SSE2__
  if (reinterpret_cast<uintptr_t>(row) % 16) row[at++] = id_at<Id>(ids, 0);
  for (const __m128i zeros = _mm_setzero_si128(); at + 4 <= length; at += 4) {
    __builtin_prefetch(next + at * sizeof(Id));
    __m128i four = zeros;
    std::memcpy(&four, ids + at * sizeof(Id), 4 * sizeof(Id));
    if (sizeof(Id) == 2) four = _mm_unpacklo_epi16(four, zeros);
    const __m128i high = std::is_signed_v<Id> ? _mm_srai_epi32(four, 31) : zeros;
    _mm_stream_si128(reinterpret_cast<__m128i*>(row + at), _mm_unpacklo_epi32(four, high));
    _mm_stream_si128(reinterpret_cast<__m128i*>(row + at + 2), _mm_unpackhi_epi32(four, high));
  }
#endif
  for (; at < length; ++at) row[at] = id_at<Id>(ids, at);
}

// Window `i` has `length` ids from number `starts[i]` on, and goes to row `places[i]`.
struct Windows {
  const int64_t *starts, *places;
  int64_t count, length;
};

template <class Id>
void widen(const uint8_t* ids, int64_t size, const Windows& windows, int64_t* out, int64_t rows) {
  const auto [starts, places, count, length] = windows;
  if (length < 1) throw std::invalid_argument("a window is empty");
  const int64_t last_start = size / int64_t(sizeof(Id)) - length;
  for (int64_t i = 0; i < count; ++i) {
    if (starts[i] < 0 || starts[i] > last_start || places[i] < 0 || places[i] >= rows) {
      throw std::invalid_argument("a window is out of bounds");
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    const uint8_t* const next = ids + starts[i + 1 < count ? i + 1 : i] * sizeof(Id);
    widen_row<Id>(ids + starts[i] * sizeof(Id), next, out + places[i] * length, length);
  }
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace ringfeed::tokens
