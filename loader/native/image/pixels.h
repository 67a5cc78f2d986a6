// What the image kernels share: extents, and memory that is reused from image to image.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string_view>

namespace ringfeed::image {

// Vector code may read or write this many bytes past the end of a row in a `Scratch`.
constexpr size_t kSlack = 128;

struct Bytes {
  const uint8_t* data = nullptr;
  size_t size = 0;

  uint8_t operator[](size_t at) const { return data[at]; }
  int word(size_t at) const { return data[at] << 8 | data[at + 1]; }
  Bytes first(size_t count) const { return {data, count}; }
  Bytes after(size_t count) const { return {data + count, size - count}; }
  std::string_view text() const { return {reinterpret_cast<const char*>(data), size}; }
  bool starts_with(std::string_view text) const {
    return size >= text.size() && std::memcmp(data, text.data(), text.size()) == 0;
  }
};

struct Size {
  int64_t width = 0, height = 0;
};

// An image may have no more, in all and along a side, so that no length of a filter overflows.
constexpr int64_t kMaxPixels = 1 << 27, kMaxSide = 1 << 22;

inline bool is_readable(Size size) {
  const auto [shorter, longer] = std::minmax(size.width, size.height);
  return shorter > 0 && longer <= kMaxSide && shorter * longer <= kMaxPixels;
}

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

// A few lines of `size` bytes and their slack, which are handed out in turn.
class Lines {
 public:
  Lines(Scratch<uint8_t>& scratch, int64_t count, int64_t size)
      : count_(count), stride_(size + kSlack), first_(scratch.reserve(count * stride_)) {}

  uint8_t* next() {
    if (next_ == count_) next_ = 0;
    return first_ + next_++ * stride_;
  }

 private:
  int64_t count_, stride_, next_ = 0;
  uint8_t* first_;
};

}  // namespace ringfeed::image
