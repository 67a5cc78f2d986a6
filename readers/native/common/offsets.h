// Gives Python the offsets that a kernel finds, as the bytes of an int64 array.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

namespace ringfeed {

template <class Find>
nanobind::bytes found_offsets(Find&& find) {
  std::vector<int64_t> offsets;
  {
    nanobind::gil_scoped_release released;
    offsets = find();
  }
  return nanobind::bytes(offsets.data(), sizeof(int64_t) * offsets.size());
}

}  // namespace ringfeed
