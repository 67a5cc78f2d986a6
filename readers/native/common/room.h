// Memory that the caller lends for one batch's buffers, so that it needn't copy them there.
#pragma once

#include "common/buffer.h"

namespace ringfeed {

// Buffers are laid one after another, aligned to 64 bytes. What doesn't fit stays on the heap.
class Room {
 public:
  Room() = default;
  Room(uint8_t* data, size_t size) : at_(data), left_(size / 64 * 64) {}

  // Lets an empty buffer grow in all that is left. `keep` must come before any other call.
  bool lend(Buffer& buffer) const {
    if (left_) buffer.borrow(at_, left_);
    return left_;
  }

  // Lets an empty buffer grow to `size` bytes.
  bool lend(Buffer& buffer, size_t size) {
    if (size >= left_) return false;
    buffer.borrow(at_, size + 1);
    advance(size + 1);
    return true;
  }

  // Ends the growth of the buffer that was lent all the rest.
  void keep(const Buffer& buffer) {
    if (buffer.is_borrowed) advance(buffer.size);
  }

  // A finished buffer's bytes, which are copied into the room if they aren't there yet.
  const uint8_t* place(const Buffer& buffer) {
    if (buffer.is_borrowed || buffer.size >= left_) return buffer.data;
    uint8_t* const placed = at_;
    if (buffer.size) std::memcpy(placed, buffer.data, buffer.size);
    advance(buffer.size);
    return placed;
  }

 private:
  void advance(size_t size) {
    const size_t taken = std::min(left_, (std::max<size_t>(size, 1) + 63) / 64 * 64);
    at_ += taken;
    left_ -= taken;
  }

  uint8_t* at_ = nullptr;
  size_t left_ = 0;
};

}  // namespace ringfeed
