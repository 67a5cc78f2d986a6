// One column of one source, as the gather reads it.
#pragma once

#include <vector>

#include "c_data.h"

namespace ringfeed {

struct Column {
  const ArrowArray* array;
  int64_t offset;  // the array's own, and that of the structs above it

  template <class T>
  const T* buffer(int index) const {
    return static_cast<const T*>(array->buffers[index]);
  }
  bool bit(int index, int64_t row) const {
    return buffer<uint8_t>(index)[(offset + row) >> 3] >> ((offset + row) & 7) & 1;
  }
  bool has_nulls() const { return array->null_count != 0 && array->buffers[0]; }
  bool valid(int64_t row) const { return !has_nulls() || bit(0, row); }

  int64_t integer(int index, int64_t width, int64_t row, bool is_signed = true) const {
    row += offset;
    switch (width) {
      case 1:
        return is_signed ? buffer<int8_t>(index)[row] : buffer<uint8_t>(index)[row];
      case 2:
        return is_signed ? buffer<int16_t>(index)[row] : buffer<uint16_t>(index)[row];
      case 4:
        return is_signed ? buffer<int32_t>(index)[row] : int64_t{buffer<uint32_t>(index)[row]};
      default:
        return buffer<int64_t>(index)[row];
    }
  }
};

using Columns = std::vector<Column>;

}  // namespace ringfeed
