// What targets share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

#define CHECK(condition) ((condition) ? void() : fuzz::fail(#condition, __FILE__, __LINE__))

namespace fuzz {

[[noreturn]] inline void fail(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
  std::abort();
}

// An allocation with no spare room, so that the sanitizer sees a step past either end.
template <class T>
std::unique_ptr<T[]> exact(size_t count) {
  return std::unique_ptr<T[]>(new T[count]);
}

inline std::unique_ptr<uint8_t[]> exact_copy(const uint8_t* data, size_t size) {
  auto copy = exact<uint8_t>(size);
  if (size) std::memcpy(copy.get(), data, size);
  return copy;
}

}  // namespace fuzz
