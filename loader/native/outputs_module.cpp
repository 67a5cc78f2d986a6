// A NumPy allocator that hands out a few offered blocks, and leaves the rest to NumPy's own.
#include <nanobind/nanobind.h>

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <stdexcept>

namespace nb = nanobind;

namespace {

// NumPy's PyDataMem_Handler, version 1, and two places in its table of C functions. These are
// part of its stable ABI, so the build needs none of its headers.
struct Handler {
  char name[127];
  uint8_t version;
  void* context;
  void* (*malloc)(void*, size_t);
  void* (*calloc)(void*, size_t, size_t);
  void* (*realloc)(void*, void*, size_t);
  void (*free)(void*, void*, size_t);
};
constexpr int kSetHandler = 304, kDefaultHandler = 306;

struct Slot {
  void* address = nullptr;
  size_t capacity = 0, used = 0;  // `used` is 0 unless an array owns the block
};

constexpr size_t kSlots = 3;
Slot slots[kSlots];
std::mutex mutex;
Handler* fallback;

Slot* slot_at(void* address) {
  for (Slot& slot : slots) {
    if (slot.used && slot.address == address) return &slot;
  }
  return nullptr;
}

void* take(size_t size) {
  std::lock_guard lock(mutex);
  for (Slot& slot : slots) {
    if (!slot.used && size <= slot.capacity && size > slot.capacity / 2) {
      slot.used = size;
      return slot.address;
    }
  }
  return nullptr;
}

void* allocate(void*, size_t size) {
  void* const block = take(size);
  return block ? block : fallback->malloc(fallback->context, size);
}

void* allocate_zeros(void*, size_t count, size_t size) {
  size_t total;
  void* const block = __builtin_mul_overflow(count, size, &total) ? nullptr : take(total);
  return block ? std::memset(block, 0, total) : fallback->calloc(fallback->context, count, size);
}

void* reallocate(void*, void* address, size_t size) {
  std::lock_guard lock(mutex);
  Slot* const slot = slot_at(address);
  if (!slot) return fallback->realloc(fallback->context, address, size);
  void* const moved = fallback->malloc(fallback->context, size);
  if (moved) {
    std::memcpy(moved, address, std::min(size, slot->used));
    slot->used = 0;
  }
  return moved;
}

void release(void*, void* address, size_t size) {
  {
    std::lock_guard lock(mutex);
    if (Slot* const slot = slot_at(address)) {
      slot->used = 0;
      return;
    }
  }
  fallback->free(fallback->context, address, size);
}

Handler handler{"ringfeed", 1, nullptr, allocate, allocate_zeros, reallocate, release};

Slot& slot_number(size_t index) {
  if (index >= kSlots) throw std::out_of_range("no such slot");
  return slots[index];
}

}  // namespace

NB_MODULE(_outputs, m) {
  nb::set_leak_warnings(false);
  const nb::object table = nb::module_::import_("numpy._core._multiarray_umath").attr("_ARRAY_API");
  void** const api = static_cast<void**>(nb::borrow<nb::capsule>(table).data());
  fallback = static_cast<Handler*>(
      PyCapsule_GetPointer(*static_cast<PyObject**>(api[kDefaultHandler]), "mem_handler"));
  if (!fallback) throw nb::python_error();
  pthread_atfork(nullptr, nullptr, [] {  // a fork shares the blocks, but not this account of them
    for (Slot& slot : slots) slot.capacity = 0;
  });

  m.attr("SLOTS") = kSlots;
  m.attr("HANDLER") = nb::capsule(&handler, "mem_handler");
  m.def("set_handler", [api](nb::handle next) {
    PyObject* const last = reinterpret_cast<PyObject* (*)(PyObject*)>(api[kSetHandler])(next.ptr());
    if (!last) throw nb::python_error();
    return nb::steal(last);
  });
  m.def("offer", [](size_t index, uintptr_t address, size_t capacity) {
    std::lock_guard lock(mutex);
    Slot& slot = slot_number(index);
    if (slot.used) throw std::invalid_argument("an array still owns this slot");
    slot = {reinterpret_cast<void*>(address), capacity, 0};
  });
  m.def("used", [](size_t index) {
    std::lock_guard lock(mutex);
    return slot_number(index).used;
  });
}
