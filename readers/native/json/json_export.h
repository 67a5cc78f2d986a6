// Hands a batch's columns over through Arrow's C data interface.
#pragma once

#include <utility>
#include <vector>

#include "common/arrow_array.h"
#include "json/json_columns.h"

namespace ringfeed::json {

// The memory of one array. A column has an owner of its own, as it has its own allocations.
class Export : ArrayOwner {
 public:
  // Moves the column `id` and those below it into an array. The caller, or whoever it moves the
  // array to, releases it.
  static ArrowArray of(const Plan& plan, std::vector<Column>& columns, int id) {
    return (new Export(plan, columns, id))->array_;
  }

 private:
  Export(const Plan& plan, std::vector<Column>& columns, int id)
      : column_(std::move(columns[id])), children_(plan[id].children.size()) {
    const Node& node = plan[id];
    for (size_t place = 0; place < children_.size(); ++place) {
      children_[place].array = of(plan, columns, node.children[place]);
      pointers_.push_back(&children_[place].array);
    }
    const bool all_null = node.kind == Kind::kNull;
    const size_t nulls = all_null ? column_.length : column_.nulls.size();
    size_t n_buffers = 0;
    if (!all_null) buffers_[n_buffers++] = pack_validity();
    if (node.kind == Kind::kBool) pack_bools();
    if (node.width) buffers_[n_buffers++] = never_null(column_.values);
    if (node.has_bytes()) buffers_[n_buffers++] = never_null(column_.bytes);
    array_ = make(column_.length, nulls, n_buffers, buffers_, pointers_.size(), pointers_.data());
  }

  // Trades the list of nulls for a bitmap. Null if there are none.
  const uint8_t* pack_validity() {
    const std::vector<uint32_t> nulls = std::move(column_.nulls);
    if (nulls.empty()) return nullptr;
    validity_.assign((column_.length + 63) / 64 * 8, 0xFF);
    for (const uint32_t index : nulls) validity_[index / 8] &= ~(1 << index % 8);
    return validity_.data();
  }

  // From a byte for each value to a bit, in place.
  void pack_bools() {
    uint8_t* const bits = column_.values.data;
    for (size_t i = 0; i < column_.length; ++i) {
      const uint8_t earlier = i % 8 ? bits[i / 8] : 0;
      bits[i / 8] = earlier | bits[i] << i % 8;
    }
  }

  static const uint8_t* never_null(Buffer& buffer) {
    buffer.room(0);
    return buffer.data;
  }

  Column column_;
  std::vector<Exported> children_;
  std::vector<ArrowArray*> pointers_;
  std::vector<uint8_t> validity_;
  const void* buffers_[3] = {};
  ArrowArray array_{};
};

}  // namespace ringfeed::json
