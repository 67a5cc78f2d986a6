// A record batch in one block of memory, with no pointers, so that any process can read it.
//
// The block starts with 64-bit words: where the buffers start, then for each array, parents
// first: length, null count, number of buffers, number of children, whether a dictionary follows
// them, and each buffer's place (-1 for none). Buffers are aligned to 64 bytes.
#pragma once

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>

#include "c_data.h"

namespace ringfeed {

inline int64_t aligned(int64_t size) { return (size + 63) & ~int64_t{63}; }

class BlockWriter {
 public:
  using Fill = std::function<void(uint8_t*)>;

  void array(int64_t length, int64_t nulls, int buffers, size_t children, bool dictionary = false) {
    header_.insert(header_.end(), {length, nulls, buffers, int64_t(children), dictionary});
  }

  void no_buffer() { header_.push_back(-1); }

  // Validity is left out of the weight, which then depends on the values alone.
  void buffer(int64_t size, Fill fill, bool weighs = true) {
    header_.push_back(body_);
    if (size) fills_.emplace_back(body_, std::move(fill));
    body_ += aligned(size);
    if (weighs) weight_ += size;
  }

  template <class T>
  void buffer(std::vector<T> values, bool weighs = true) {
    const size_t size = values.size() * sizeof(T);
    auto fill = [size, v = std::move(values)](uint8_t* out) { std::memcpy(out, v.data(), size); };
    buffer(size, std::move(fill), weighs);
  }

  int64_t size() const { return start() + body_; }
  int64_t weight() const { return weight_; }

  void write(uint8_t* block) {
    header_[0] = start();
    std::memcpy(block, header_.data(), header_.size() * 8);
    for (auto& [at, fill] : fills_) fill(block + header_[0] + at);
  }

 private:
  int64_t start() const { return aligned(header_.size() * 8); }

  std::vector<int64_t> header_{0};
  std::vector<std::pair<int64_t, Fill>> fills_;
  int64_t body_ = 0, weight_ = 0;
};

// Makes a block of memory in which a batch's buffers already lie, by writing only the header.
class BlockAround {
 public:
  // The room to leave before the first buffer.
  static int64_t header_size(const Layout& layout) { return aligned(8 + 8 * most_words(layout)); }

  // False, with nothing written, unless the block holds every buffer as a gather would lay it.
  static bool write(const Layout& layout, const ArrowArray& batch, uint8_t* block, int64_t& size) {
    BlockAround around(block + header_size(layout), block + size);
    if (!around.add(layout, batch)) return false;
    around.header_[0] = header_size(layout);
    std::memcpy(block, around.header_.data(), around.header_.size() * 8);
    size = header_size(layout) + aligned(around.used_);
    return true;
  }

 private:
  BlockAround(const uint8_t* body, const uint8_t* end) : body_(body), room_(end - body) {}

  static int64_t most_words(const Layout& layout) {
    int64_t words = 8;
    for (const Layout& child : layout.children) words += most_words(child);
    return words;
  }

  bool add(const Layout& layout, const ArrowArray& array) {
    const int64_t rows = array.length;
    const Kind kind = layout.kind;
    if (kind == Kind::Null) {
      header_.insert(header_.end(), {rows, rows, 0, 0, 0});
      return true;
    }
    const bool has_offsets = kind == Kind::Binary || kind == Kind::List;
    const bool encoded = kind == Kind::Dictionary;
    const bool has_values = kind == Kind::Fixed || kind == Kind::Bool || encoded;
    if (!has_offsets && !has_values && kind != Kind::Struct && kind != Kind::FixedList)
      return false;
    if (array.offset || array.null_count < 0) return false;
    if (array.n_buffers != 1 + has_offsets + has_values + (kind == Kind::Binary)) return false;
    if (array.n_children + encoded != int64_t(layout.children.size())) return false;
    header_.insert(header_.end(),
                   {rows, array.null_count, array.n_buffers, array.n_children, encoded});
    if (!array.null_count) header_.push_back(-1);
    if (array.null_count && !add(array.buffers[0], (rows + 7) / 8)) return false;
    const int64_t size = kind == Kind::Bool ? (rows + 7) / 8 : (rows + has_offsets) * layout.width;
    if ((has_offsets || has_values) && !add(array.buffers[1], size)) return false;
    if (kind == Kind::Binary) {
      int64_t end = 0;  // little-endian
      std::memcpy(&end, static_cast<const uint8_t*>(array.buffers[1]) + rows * layout.width,
                  layout.width);
      if (!add(array.buffers[2], end)) return false;
    }
    for (int64_t i = 0; i < array.n_children; ++i) {
      if (!add(layout.children[i], *array.children[i])) return false;
    }
    return !encoded || (array.dictionary && add(layout.children[0], *array.dictionary));
  }

  bool add(const void* buffer, int64_t size) {
    const int64_t place =
        size ? reinterpret_cast<intptr_t>(buffer) - reinterpret_cast<intptr_t>(body_) : 0;
    if (size < 0 || place < 0 || place % 64 || place > room_ - size) return false;
    header_.push_back(place);
    used_ = std::max(used_, place + size);
    return true;
  }

  const uint8_t* body_;
  int64_t room_, used_ = 0;
  std::vector<int64_t> header_{0};
};

// The arrays of a block that BlockWriter wrote. They live as long as this object and the block.
class BlockReader {
 public:
  BlockReader(const uint8_t* block, int64_t size) : block_(block), size_(size) {
    start_ = word();
    root = array();
  }

  ArrowArray* root;

 private:
  int64_t word() {
    int64_t value;
    if (at_ + 8 > size_) throw std::out_of_range("not a block");
    std::memcpy(&value, block_ + at_, 8);
    at_ += 8;
    return value;
  }

  ArrowArray* array() {
    ArrowArray& out = arrays_.emplace_back();
    out.length = word();
    out.null_count = word();
    out.n_buffers = word();
    out.n_children = word();
    const bool dictionary = word();
    if (out.n_buffers < 0 || out.n_buffers > 4) throw std::out_of_range("not a block");
    out.buffers = buffers_.emplace_back().pointers;
    for (int64_t i = 0; i < out.n_buffers; ++i) {
      const int64_t place = word();
      if (place > size_ - start_) throw std::out_of_range("not a block");
      out.buffers[i] = place < 0 ? nullptr : block_ + start_ + place;
    }
    if (out.n_children) {
      std::vector<ArrowArray*>& children = children_.emplace_back();
      for (int64_t i = 0; i < out.n_children; ++i) children.push_back(array());
      out.children = children.data();
    }
    if (dictionary) out.dictionary = array();
    out.release = [](ArrowArray* self) { self->release = nullptr; };
    return &out;
  }

  struct Buffers {
    const void* pointers[4];
  };
  const uint8_t* block_;
  int64_t size_, start_ = 0, at_ = 0;
  std::deque<ArrowArray> arrays_;
  std::deque<Buffers> buffers_;
  std::deque<std::vector<ArrowArray*>> children_;
};

}  // namespace ringfeed
