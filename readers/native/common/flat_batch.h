// A batch whose columns aren't nested, and its way out by Arrow's C data interface.
#pragma once

#include <array>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "common/arrow_array.h"

namespace ringfeed {

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
using Memory = std::unique_ptr<uint8_t, Free>;

struct Buffers {
  uint8_t* validity = nullptr;
  uint8_t* values = nullptr;  // or a text column's offsets
  Memory text;
  size_t text_capacity = 0, nulls = 0;
};

struct FlatBatch {
  size_t rows = 0;
  std::vector<Buffers> columns;
  Memory memory;  // of all but the text

  static size_t aligned(size_t size) { return (size + 63) / 64 * 64; }

  // Gives `memory` room for `size` bytes, and returns their aligned start.
  uint8_t* allocate(size_t size) {
    memory.reset(static_cast<uint8_t*>(std::malloc(size + 64)));
    if (!memory) throw std::bad_alloc();
    return memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) % 64;
  }
};

class FlatExport : ArrayOwner {
 public:
  // The batch as a struct array. The caller, or whoever it moves the array to, releases it.
  static ArrowArray of(FlatBatch batch) {
    auto* self = new FlatExport(std::move(batch));
    return self->make_struct(self->batch_.rows, self->children_);
  }

 private:
  explicit FlatExport(FlatBatch batch)
      : batch_(std::move(batch)), buffers_(batch_.columns.size()), arrays_(buffers_.size()) {
    for (size_t i = 0; i < arrays_.size(); ++i) {
      const Buffers& column = batch_.columns[i];
      buffers_[i] = {column.nulls ? column.validity : nullptr, column.values, column.text.get()};
      arrays_[i] = make(batch_.rows, column.nulls, column.text ? 3 : 2, buffers_[i].data());
      children_.push_back(&arrays_[i]);
    }
  }

  FlatBatch batch_;
  std::vector<std::array<const void*, 3>> buffers_;
  std::vector<ArrowArray> arrays_;
  std::vector<ArrowArray*> children_;
};

}  // namespace ringfeed
