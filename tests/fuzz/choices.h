// An input read as a series of choices, for kernels that take structures rather than bytes.
#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "check.h"

namespace fuzz {

// The input is read round and round, so that a short one can fill large buffers.
class Choices {
 public:
  Choices(const uint8_t* data, size_t size) : data_(data), size_(size) {}

  uint8_t byte() { return size_ ? data_[at_++ % size_] : 0; }
  bool flag() { return byte() & 1; }
  bool rarely() { return byte() == 0xA5; }

  int64_t below(int64_t bound) {
    int64_t value = byte();
    if (bound > 256) value = 256 * value + byte();
    return value % bound;
  }

  // A buffer with no spare room, which lives as long as this object.
  uint8_t* bytes(size_t count) {
    uint8_t* buffer = buffers_.emplace_back(exact<uint8_t>(count)).get();
    for (size_t i = 0; i < count; ++i) buffer[i] = byte();
    return buffer;
  }

  uint8_t* bits(size_t count) { return bytes((count + 7) / 8); }

  // The same, of integers that have `width` bytes.
  uint8_t* integers(const std::vector<int64_t>& values, size_t width) {
    uint8_t* buffer = buffers_.emplace_back(exact<uint8_t>(values.size() * width)).get();
    for (size_t i = 0; i < values.size(); ++i) std::memcpy(buffer + i * width, &values[i], width);
    return buffer;
  }

  // The offsets of `count` lists, each of at most `longest` items.
  std::vector<int64_t> offsets(int64_t count, int64_t shortest, int64_t longest) {
    std::vector<int64_t> values{below(3)};
    while (count--) values.push_back(values.back() + shortest + below(longest - shortest + 1));
    return values;
  }

  // Now and then spoils one of the values, and says so.
  bool spoil(std::vector<int64_t>& values, size_t spared_at_end = 0) {
    if (values.size() <= spared_at_end || !rarely()) return false;
    const int64_t wrong[] = {-1, 0, 1, 100, INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN};
    const int64_t at = below(values.size() - spared_at_end);
    values[at] = wrong[below(8)];
    return true;
  }

 private:
  const uint8_t* data_;
  size_t size_, at_ = 0;
  std::vector<std::unique_ptr<uint8_t[]>> buffers_;
};

}  // namespace fuzz
