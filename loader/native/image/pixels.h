// What the image kernels share: extents, and memory that is reused from image to image.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace ringfeed::image {

// Vector code may read or write this many bytes past the end of a row in a `Scratch`.
constexpr size_t kSlack = 128;

struct Size {
  int64_t width = 0, height = 0;
};

struct Span {
  int64_t start = 0, stop = 0;

  int64_t length() const { return stop - start; }
};

struct Region {
  Span x, y;
};

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline uint8_t clamp_byte(int32_t value) { return std::clamp(value, 0, 255); }

template <class T>
class Scratch {
 public:
  // Room for `count` items, which hold anything. What an earlier call gave is no longer valid.
  T* reserve(size_t count) {
    if (count > capacity_) {
      capacity_ = 0;
      items_.reset();
      items_.reset(new T[count]);
      capacity_ = count;
    }
    return items_.get();
  }

 private:
  std::unique_ptr<T[]> items_;
  size_t capacity_ = 0;
};

}  // namespace ringfeed::image
