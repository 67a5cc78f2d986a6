// Hands a batch over through Arrow's C data interface: one call, however many columns it has.
#pragma once

#include <atomic>
#include <vector>

#include "arrow_array.h"
#include "example_batch.h"

namespace ringfeed::example {

// Owns a batch until every array of it is released, on whichever thread.
class Export {
 public:
  // The batch as a struct array. The caller, or whoever it moves the array to, releases it.
  static ArrowArray of(Batch batch) { return (new Export(std::move(batch)))->root(); }

 private:
  explicit Export(Batch batch)
      : batch_(std::move(batch)), arrays_(batch_.nodes.size()), live_(arrays_.size() + 1) {
    for (ArrowArray& array : arrays_) pointers_.push_back(&array);
    for (size_t column = 0; column + 1 < batch_.starts.size(); ++column) {
      const size_t first = batch_.starts[column], end = batch_.starts[column + 1];
      columns_.push_back(&arrays_[first]);
      for (size_t i = first; i < end; ++i) {
        Node& node = batch_.nodes[i];
        if (!node.nulls) node.buffers[0] = nullptr;
        arrays_[i] = {static_cast<int64_t>(node.length),
                      static_cast<int64_t>(node.buffer_count ? node.nulls : node.length),
                      0,
                      node.buffer_count,
                      i + 1 < end,
                      const_cast<const void**>(reinterpret_cast<void**>(node.buffers)),
                      pointers_.data() + i + 1,
                      nullptr,
                      release,
                      this};
      }
    }
  }

  ArrowArray root() {
    const int64_t rows = batch_.rows, columns = columns_.size();
    return {rows, 0, 0, 1, columns, &no_validity_, columns_.data(), nullptr, release, this};
  }

  static void release(ArrowArray* array) {
    for (int64_t i = 0; i < array->n_children; ++i) {
      if (ArrowArray* child = array->children[i]; child->release) child->release(child);
    }
    array->release = nullptr;
    if (auto* self = static_cast<Export*>(array->private_data); --self->live_ == 0) delete self;
  }

  Batch batch_;
  std::vector<ArrowArray> arrays_;  // one for each node
  std::vector<ArrowArray*> pointers_, columns_;
  const void* no_validity_ = nullptr;
  std::atomic<size_t> live_;
};

}  // namespace ringfeed::example
