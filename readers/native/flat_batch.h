// A batch whose columns aren't nested, and its way out by Arrow's C data interface.
#pragma once

#include <array>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <vector>

#include "arrow_array.h"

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
};

// Owns a batch until every array of it is released, on whichever thread.
class FlatExport {
 public:
  // The batch as a struct array. The caller, or whoever it moves the array to, releases it.
  static ArrowArray of(FlatBatch batch) { return (new FlatExport(std::move(batch)))->root(); }

 private:
  explicit FlatExport(FlatBatch batch)
      : batch_(std::move(batch)),
        buffers_(batch_.columns.size()),
        arrays_(buffers_.size()),
        live_(arrays_.size() + 1) {
    for (size_t i = 0; i < arrays_.size(); ++i) {
      const Buffers& column = batch_.columns[i];
      const int64_t rows = batch_.rows, nulls = column.nulls, count = column.text ? 3 : 2;
      buffers_[i] = {nulls ? column.validity : nullptr, column.values, column.text.get()};
      arrays_[i] = {rows, nulls, 0, count, 0, buffers_[i].data(), nullptr, nullptr, release, this};
      children_.push_back(&arrays_[i]);
    }
  }

  ArrowArray root() {
    const int64_t rows = batch_.rows, columns = children_.size();
    return {rows, 0, 0, 1, columns, &no_validity_, children_.data(), nullptr, release, this};
  }

  static void release(ArrowArray* array) {
    for (int64_t i = 0; i < array->n_children; ++i) {
      if (ArrowArray* child = array->children[i]; child->release) child->release(child);
    }
    array->release = nullptr;
    if (auto* self = static_cast<FlatExport*>(array->private_data); --self->live_ == 0) delete self;
  }

  FlatBatch batch_;
  std::vector<std::array<const void*, 3>> buffers_;
  std::vector<ArrowArray> arrays_;
  std::vector<ArrowArray*> children_;
  const void* no_validity_ = nullptr;
  std::atomic<size_t> live_;
};

}  // namespace ringfeed
