// An array in Arrow's C data interface, by which a batch is handed over in one call.
#pragma once

#include <cstdint>

namespace ringfeed {

// The layout is fixed by Arrow's specification.
struct ArrowArray {
  int64_t length, null_count, offset, n_buffers, n_children;
  const void** buffers;
  ArrowArray** children;
  ArrowArray* dictionary;
  void (*release)(ArrowArray*);
  void* private_data;
};

// Releases its array, unless an importer has moved it out.
struct Exported {
  ArrowArray array{};
  Exported() = default;
  Exported(const Exported&) = delete;
  ~Exported() {
    if (array.release) array.release(&array);
  }
};

}  // namespace ringfeed
