// A record batch, as `__arrow_c_array__` gives it.
#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

#include "c_data.h"

namespace ringfeed {

template <class T>
const T& borrow(nanobind::handle capsule, const char* name) {
  const auto* exported = static_cast<const T*>(PyCapsule_GetPointer(capsule.ptr(), name));
  if (!exported) throw nanobind::python_error();
  if (!exported->release) throw std::invalid_argument("the batch was released");
  return *exported;
}

struct BorrowedBatch {
  const ArrowSchema& schema;
  const ArrowArray& array;
};

inline BorrowedBatch borrow_batch(nanobind::handle schema_capsule, nanobind::handle array_capsule) {
  const auto& schema = borrow<ArrowSchema>(schema_capsule, "arrow_schema");
  const auto& array = borrow<ArrowArray>(array_capsule, "arrow_array");
  if (std::string_view(schema.format) != "+s" || array.offset != 0 ||
      schema.n_children != array.n_children) {
    throw std::invalid_argument("not a record batch");
  }
  return {schema, array};
}

}  // namespace ringfeed
