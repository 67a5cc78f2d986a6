// CRC32C (Castagnoli): on the processor's instruction where it has one, else by tables.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "common/bytes.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#define RINGFEED_CRC_TARGET __attribute__((target("sse4.2")))
#elif defined(__aarch64__) && (defined(__linux__) || defined(__ARM_FEATURE_CRC32))
#ifndef __ARM_FEATURE_CRC32
#include <sys/auxv.h>
#endif
#ifdef __clang__
#define RINGFEED_CRC_TARGET __attribute__((target("crc")))
#else
#define RINGFEED_CRC_TARGET __attribute__((target("+crc")))
#endif
#endif

namespace ringfeed::crc32c {

using Table = std::array<uint32_t, 256>;

constexpr uint32_t kPolynomial = 0x82F63B78;  // reflected: the top bit is x^0

constexpr uint32_t times_x(uint32_t a) { return a >> 1 ^ (a & 1 ? kPolynomial : 0); }

// Table i gives what byte i of the state becomes after `bytes` zero bytes.
inline std::array<Table, 4> make_shift(size_t bytes) {
  uint32_t image[32];
  image[31] = 1u << 31;
  for (size_t bit = 0; bit < 8 * bytes; ++bit) image[31] = times_x(image[31]);
  for (int bit = 30; bit >= 0; --bit) image[bit] = times_x(image[bit + 1]);
  std::array<Table, 4> tables{};
  for (int i = 0; i < 4; ++i) {
    for (uint32_t byte = 1; byte < 256; ++byte) {
      tables[i][byte] = tables[i][byte & (byte - 1)] ^ image[8 * i + __builtin_ctz(byte)];
    }
  }
  return tables;
}

template <size_t Bytes>
inline const std::array<Table, 4> kShift = make_shift(Bytes);

template <size_t Bytes>
inline uint32_t shift(uint32_t state) {
  const auto& t = kShift<Bytes>;
  return t[0][state & 255] ^ t[1][state >> 8 & 255] ^ t[2][state >> 16 & 255] ^ t[3][state >> 24];
}

inline uint32_t portable(const uint8_t* at, size_t size) {
  uint32_t state = ~0u;
  for (; size >= 8; at += 8, size -= 8) {
    state = shift<8>(state ^ load<uint32_t>(at)) ^ shift<4>(load<uint32_t>(at + 4));
  }
  for (; size; ++at, --size) state = state >> 8 ^ kShift<1>[0][(state ^ *at) & 255];
  return ~state;
}

#ifdef RINGFEED_CRC_TARGET

#ifdef __x86_64__
inline bool has_hardware() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("sse4.2");
}
RINGFEED_CRC_TARGET inline uint64_t add_word(uint64_t state, const uint8_t* at) {
  return _mm_crc32_u64(state, load<uint64_t>(at));
}
RINGFEED_CRC_TARGET inline uint32_t add_byte(uint32_t state, uint8_t byte) {
  return _mm_crc32_u8(state, byte);
}
#else
inline bool has_hardware() {
#ifdef __ARM_FEATURE_CRC32
  return true;
#else
  return getauxval(AT_HWCAP) & HWCAP_CRC32;
#endif
}
// Assembly, because some compilers hide the intrinsics unless the whole file targets them.
RINGFEED_CRC_TARGET inline uint64_t add_word(uint64_t state, const uint8_t* at) {
  __asm__("crc32cx %w0, %w0, %x1" : "+r"(state) : "r"(load<uint64_t>(at)));
  return state;
}
RINGFEED_CRC_TARGET inline uint32_t add_byte(uint32_t state, uint8_t byte) {
  __asm__("crc32cb %w0, %w0, %w1" : "+r"(state) : "r"(uint32_t{byte}));
  return state;
}
#endif

// The instruction takes three cycles and can start on each, so three lanes run side by side.
template <size_t Lane>
RINGFEED_CRC_TARGET inline uint64_t add_lanes(uint64_t state, const uint8_t*& at, size_t& size) {
  for (; size >= 3 * Lane; at += 3 * Lane, size -= 3 * Lane) {
    uint64_t second = 0, third = 0;
    for (size_t i = 0; i < Lane; i += 8) {
      state = add_word(state, at + i);
      second = add_word(second, at + Lane + i);
      third = add_word(third, at + 2 * Lane + i);
    }
    state = shift<2 * Lane>(state) ^ shift<Lane>(second) ^ third;
  }
  return state;
}

RINGFEED_CRC_TARGET inline uint32_t hardware(const uint8_t* at, size_t size) {
  uint64_t state = add_lanes<1024>(~0u, at, size);
  state = add_lanes<64>(state, at, size);
  for (; size >= 8; at += 8, size -= 8) state = add_word(state, at);
  for (; size; ++at, --size) state = add_byte(state, *at);
  return ~static_cast<uint32_t>(state);
}

inline const auto compute = has_hardware() ? hardware : portable;

#else

inline const auto compute = portable;

#endif

}  // namespace ringfeed::crc32c
