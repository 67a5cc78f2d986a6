// Growing memory for a column.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <new>
#include <utility>

namespace ringfeed {

// The last few large allocations that were given up. malloc would hand their pages back to the
// system, and faulting them in again for each chunk costs more than parsing it. There is no lock,
// because any thread may release a batch, and the process may fork.
class Spares {
 public:
  static constexpr size_t kLeast = 128 << 10, kMost = 8 << 20;

  // One of `capacity` bytes or up to twice that, which it updates. Null if there is none.
  static uint8_t* take(size_t& capacity) {
    if (capacity < kLeast) return nullptr;
    for (auto& slot : slots_) {
      uint8_t* const data = slot.exchange(nullptr);
      if (!data) continue;
      size_t held;
      std::memcpy(&held, data, sizeof held);
      if (held >= capacity && held / 2 <= capacity) {
        capacity = held;
        return data;
      }
      std::free(slot.exchange(data));
    }
    return nullptr;
  }

  static void give(uint8_t* data, size_t capacity) {
    if (capacity >= kLeast && capacity <= kMost) {
      std::memcpy(data, &capacity, sizeof capacity);
      for (size_t i = 0; data && i < std::size(slots_); ++i) data = slots_[i].exchange(data);
    }
    std::free(data);
  }

 private:
  static inline std::atomic<uint8_t*> slots_[8] = {};  // the newest first
};

class Buffer {
 public:
  uint8_t* data = nullptr;
  size_t size = 0, capacity = 0;
  bool is_borrowed = false;

  Buffer() = default;
  Buffer(Buffer&& other) noexcept
      : data(std::exchange(other.data, nullptr)),
        size(std::exchange(other.size, 0)),
        capacity(std::exchange(other.capacity, 0)),
        is_borrowed(std::exchange(other.is_borrowed, false)) {}
  ~Buffer() {
    if (!is_borrowed) Spares::give(data, capacity);
  }

  // A new buffer uses another's memory, until it outgrows that.
  void borrow(uint8_t* memory, size_t bytes) {
    data = memory;
    capacity = bytes;
    is_borrowed = true;
  }

  __attribute__((noinline)) void reserve(size_t total) {
    if (total <= capacity) return;
    uint8_t* grown = Spares::take(total);
    if (!grown) grown = static_cast<uint8_t*>(std::malloc(total));
    if (!grown) throw std::bad_alloc();
    if (size) std::memcpy(grown, data, size);
    if (!std::exchange(is_borrowed, false)) Spares::give(data, capacity);
    data = grown;
    capacity = total;
  }

  // Never null, and good for `count` bytes past `size`.
  uint8_t* room(size_t count) {
    if (capacity - size <= count) reserve(std::max(size + count + 64, 2 * capacity));
    return data + size;
  }

  void append(const void* bytes, size_t count) {
    std::memcpy(room(count), bytes, count);
    size += count;
  }

  // As `room`, but for `count` items, which it then counts in `size`.
  template <class T>
  T* extend(size_t count) {
    T* const items = reinterpret_cast<T*>(room(count * sizeof(T)));
    size += count * sizeof(T);
    return items;
  }

  template <class T>
  void push(T value) {
    append(&value, sizeof value);
  }
};

}  // namespace ringfeed
