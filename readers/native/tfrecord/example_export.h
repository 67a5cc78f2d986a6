// Hands a batch over through Arrow's C data interface: one call, however many columns it has.
#pragma once

#include <vector>

#include "common/arrow_array.h"
#include "tfrecord/example_batch.h"

namespace ringfeed::example {

class Export : ArrayOwner {
 public:
  // The batch as a struct array. The caller, or whoever it moves the array to, releases it.
  static ArrowArray of(Batch batch) {
    auto* self = new Export(std::move(batch));
    return self->make_struct(self->batch_.rows, self->columns_);
  }

 private:
  explicit Export(Batch batch) : batch_(std::move(batch)), arrays_(batch_.nodes.size()) {
    for (ArrowArray& array : arrays_) pointers_.push_back(&array);
    for (size_t column = 0; column + 1 < batch_.starts.size(); ++column) {
      const size_t first = batch_.starts[column], end = batch_.starts[column + 1];
      columns_.push_back(&arrays_[first]);
      for (size_t i = first; i < end; ++i) {
        Node& node = batch_.nodes[i];
        if (!node.nulls) node.buffers[0] = nullptr;
        // Only Arrow's null type has no buffers.
        const size_t nulls = node.buffer_count ? node.nulls : node.length;
        const auto buffers = const_cast<const void**>(reinterpret_cast<void**>(node.buffers));
        const size_t children = i + 1 < end ? 1 : 0;
        arrays_[i] = make(node.length, nulls, node.buffer_count, buffers, children,
                          pointers_.data() + i + 1);
      }
    }
  }

  Batch batch_;
  std::vector<ArrowArray> arrays_;  // one for each node
  std::vector<ArrowArray*> pointers_, columns_;
};

}  // namespace ringfeed::example
