// Copies windows of stored ids into rows of int64.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>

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
void widen_row(const uint8_t* ids, int64_t* row, int64_t length) {
  int64_t at = 0;
#ifdef __SSE2__
  if (reinterpret_cast<uintptr_t>(row) % 16) row[at++] = id_at<Id>(ids, 0);
  for (; at + 2 <= length; at += 2) {
    const __m128i pair = _mm_set_epi64x(id_at<Id>(ids, at + 1), id_at<Id>(ids, at));
    _mm_stream_si128(reinterpret_cast<__m128i*>(row + at), pair);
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
    if (i + 1 < count) __builtin_prefetch(ids + starts[i + 1] * sizeof(Id));
    widen_row<Id>(ids + starts[i] * sizeof(Id), out + places[i] * length, length);
  }
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace ringfeed::tokens
