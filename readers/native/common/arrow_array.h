// An array in Arrow's C data interface, by which a batch is handed over in one call.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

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

// The owner of several arrays' memory. It goes when the last is released, on whichever thread.
class ArrayOwner {
 protected:
  virtual ~ArrayOwner() = default;

  ArrowArray make(size_t length, size_t nulls, size_t n_buffers, const void** buffers,
                  size_t n_children = 0, ArrowArray** children = nullptr) {
    ++live_;
    ArrowArray array{};
    array.length = length;
    array.null_count = nulls;
    array.n_buffers = n_buffers;
    array.n_children = n_children;
    array.buffers = buffers;
    array.children = children;
    array.release = release;
    array.private_data = this;
    return array;
  }

  ArrowArray make_struct(size_t rows, std::vector<ArrowArray*>& columns) {
    return make(rows, 0, 1, &no_validity_, columns.size(), columns.data());
  }

 private:
  static void release(ArrowArray* array) {
    for (int64_t i = 0; i < array->n_children; ++i) {
      if (ArrowArray* child = array->children[i]; child->release) child->release(child);
    }
    if (ArrowArray* words = array->dictionary; words && words->release) words->release(words);
    array->release = nullptr;
    auto* self = static_cast<ArrayOwner*>(array->private_data);
    if (--self->live_ == 0) delete self;
  }

  const void* no_validity_ = nullptr;
  std::atomic<size_t> live_{0};
};

}  // namespace ringfeed
