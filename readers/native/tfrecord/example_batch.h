// The second pass of decoding: fill Arrow buffers from a scan's cells, a column at a time.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "tfrecord/example_scan.h"

namespace ringfeed::example {

// One Arrow array: a level of a column's nesting, or its values.
struct Node {
  size_t capacity = 0, length = 0, nulls = 0;
  int buffer_count = 1;
  bool large = false;           // its offsets are 64-bit
  size_t sizes[3] = {0, 0, 0};  // validity, then offsets or numbers, then bytes
  uint8_t* buffers[3] = {nullptr, nullptr, nullptr};

  void set_offset(size_t index, size_t offset) {
    if (large) {
      reinterpret_cast<int64_t*>(buffers[1])[index] = offset;
    } else {
      reinterpret_cast<int32_t*>(buffers[1])[index] = static_cast<int32_t>(offset);
    }
  }
};

// Appends to one column's nodes. It is also the sink for that column's values.
class Writer {
 public:
  Writer(const Column& column, Node* nodes)
      : column_(column), nodes_(nodes), leaf_(nodes[column.levels.size()]) {}

  // For cells that are all State::kOne.
  void add_ones(const uint64_t* cells, size_t rows) {
    if (column_.kind == kInt64) {
      std::copy_n(cells, rows, reinterpret_cast<uint64_t*>(leaf_.buffers[1]) + leaf_.length);
    } else {
      std::copy_n(cells, rows, reinterpret_cast<uint32_t*>(leaf_.buffers[1]) + leaf_.length);
    }
    if (column_.shapes[0].ragged) {
      Node list = nodes_[0];
      const size_t items = nodes_[1].length;
      for (size_t row = 1; row <= rows; ++row) list.set_offset(list.length + row, items + row);
    }
    for (Node* node = nodes_; node <= &leaf_; ++node) node->length += rows;
  }

  void add_feature(Span entry) {
    mark();
    read_entry(entry, *this);
    close(0, leaf_.length - first_value_);
  }

  void add_steps(Span entry) {
    for_each_step(entry, [&](Span step) {
      mark();
      if (read_feature(step, kNoKind, *this) == kNoKind) return add_null(1);
      close(1, leaf_.length - first_value_);
    });
    ++nodes_[0].length;
    if (column_.levels[0] < 0) nodes_[0].set_offset(nodes_[0].length, nodes_[1].length);
  }

  void add_null(size_t depth) {
    Node& node = nodes_[depth];
    if (node.buffers[0]) node.buffers[0][node.length / 8] &= ~(1 << node.length % 8);
    ++node.nulls;
    add_blanks(depth, 1);
  }

  // Values that a later kind replaces were not counted by the scan, so these check for room.
  void restart() {
    leaf_.length = first_value_;
    bytes_ = first_byte_;
  }

  void ints(Span run) {
    if (column_.kind != kInt64) return;
    uint64_t* const values = reinterpret_cast<uint64_t*>(leaf_.buffers[1]);
    size_t length = leaf_.length;
    protobuf::for_each_varint(run, [&, capacity = leaf_.capacity](uint64_t value) {
      if (length < capacity) values[length++] = value;
    });
    leaf_.length = length;
  }

  void floats(Span run) {
    if (column_.kind != kFloat || run.size() / 4 > leaf_.capacity - leaf_.length) return;
    std::memcpy(leaf_.buffers[1] + 4 * leaf_.length, run.begin, run.size());
    leaf_.length += run.size() / 4;
  }

  void bytes(Span value) {
    if (column_.kind != kBytes || leaf_.length == leaf_.capacity) return;
    if (value.size() > leaf_.sizes[2] - bytes_) return;
    std::memcpy(leaf_.buffers[2] + bytes_, value.begin, value.size());
    bytes_ += value.size();
    ++leaf_.length;
    leaf_.set_offset(leaf_.length, bytes_);
  }

 private:
  void mark() {
    first_value_ = leaf_.length;
    first_byte_ = bytes_;
  }

  // Wraps the last `count` values in the levels from `depth` down.
  void close(size_t depth, size_t count) {
    const size_t levels = column_.levels.size();
    if (depth == levels) return;
    for (size_t level = levels - 1; level > depth; --level) {
      count /= column_.levels[level];
      nodes_[level].length += count;
    }
    Node& node = nodes_[depth];
    ++node.length;
    if (column_.levels[depth] < 0) node.set_offset(node.length, nodes_[depth + 1].length);
  }

  // Empty lists, empty bytes or zeros: what lies under a null.
  void add_blanks(size_t depth, size_t count) {
    Node& node = nodes_[depth];
    if (&node != &leaf_ && column_.levels[depth] > 0) {
      add_blanks(depth + 1, count * column_.levels[depth]);
    } else if (&node != &leaf_ || column_.kind == kBytes) {
      const size_t end = &node == &leaf_ ? bytes_ : nodes_[depth + 1].length;
      for (size_t i = 1; i <= count; ++i) node.set_offset(node.length + i, end);
    } else if (column_.kind != kNoKind) {
      const size_t width = column_.kind == kInt64 ? 8 : 4;
      std::memset(node.buffers[1] + node.length * width, 0, count * width);
    }
    node.length += count;
  }

  const Column& column_;
  Node* const nodes_;
  Node& leaf_;
  size_t bytes_ = 0, first_value_ = 0, first_byte_ = 0;
};

// A frame's rows. Every buffer lies in one allocation, and none is a view of the frame.
class Batch {
 public:
  size_t rows;
  std::vector<Node> nodes;     // each column's levels, outermost first, then its values
  std::vector<size_t> starts;  // where each column's nodes start, and the last one's end

  Batch(const Plan& plan, const Scan& scan) : rows(scan.rows()), starts{0} {
    for (size_t index = 0; index < plan.columns.size(); ++index) {
      const State* states = scan.states(index);
      uint32_t count = 0;  // summed with no branch, so that the loop vectorises
      for (size_t row = 0; row < rows; ++row) count += states[row] == State::kOne;
      measure(plan.columns[index], scan.room(index), count);
      starts.push_back(nodes.size());
    }
    allocate();
    for (size_t index = 0; index < plan.columns.size(); ++index) {
      Writer writer(plan.columns[index], &nodes[starts[index]]);
      fill(writer, scan, index);
    }
  }

 private:
  static constexpr size_t kAlignment = 64;

  static size_t padded(size_t size) { return (size + kAlignment - 1) & ~(kAlignment - 1); }

  static void give_offsets(Node& node, bool large, size_t last) {
    if (!large && last > INT32_MAX) too_large();
    node.large = large;
    node.sizes[1] = (node.capacity + 1) * (large ? 8 : 4);
  }

  void measure(const Column& column, const Scan::Room& room, size_t ones) {
    size_t capacity = rows;
    for (size_t depth = 0; depth <= column.levels.size(); ++depth) {
      Node& node = nodes.emplace_back();
      node.capacity = capacity;
      if (depth < 2 && ones < rows) node.sizes[0] = (capacity + 7) / 8;
      if (depth < column.levels.size() && column.levels[depth] > 0) {
        capacity = bounded_product(capacity, column.levels[depth]);
      } else if (depth < column.levels.size()) {
        capacity = room.items[depth] + (depth ? 0 : ones);
        node.buffer_count = 2;
        give_offsets(node, column.levels[depth] == kLargeList, capacity);
      } else if (column.kind == kBytes) {
        node.buffer_count = 3;
        node.sizes[2] = room.bytes;
        give_offsets(node, column.large, room.bytes);
      } else if (column.kind != kNoKind) {
        node.buffer_count = 2;
        node.sizes[1] = capacity * (column.kind == kInt64 ? 8 : 4);
      } else {
        node.buffer_count = 0;
      }
    }
  }

  void allocate() {
    size_t total = kAlignment;
    for (const Node& node : nodes) {
      for (const size_t size : node.sizes) total += padded(size);
      if (total > kMaxBatchBytes) too_large();
    }
    memory_.reset(new uint8_t[total]);
    uint8_t* at = memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kAlignment;
    for (Node& node : nodes) {
      for (int i = 0; i < node.buffer_count; ++i) {
        if (i || node.sizes[0]) node.buffers[i] = at;
        at += padded(node.sizes[i]);
      }
      if (node.buffers[0]) std::memset(node.buffers[0], 0xFF, node.sizes[0]);
      if (node.sizes[1]) std::memset(node.buffers[1], 0, 8);  // the first offset
    }
  }

  // How many of the first `most` states are kOne, up to the first that isn't.
  static size_t ones_from(const State* states, size_t most) {
    constexpr uint64_t kOnes = 0x0101010101010101u * static_cast<uint8_t>(State::kOne);
    size_t count = 0;
    for (; count + 8 <= most; count += 8) {
      const auto* bytes = reinterpret_cast<const uint8_t*>(states + count);
      const uint64_t others = load<uint64_t>(bytes) ^ kOnes;
      if (others) return count + __builtin_ctzll(others) / 8;
    }
    while (count < most && states[count] == State::kOne) ++count;
    return count;
  }

  void fill(Writer& writer, const Scan& scan, size_t column) const {
    const State* states = scan.states(column);
    const uint64_t* cells = scan.cells(column);
    for (size_t row = 0; row < rows; ++row) {
      if (states[row] == State::kOne) {
        const size_t count = ones_from(states + row, rows - row);
        writer.add_ones(cells + row, count);
        row += count - 1;
      } else if (states[row] == State::kFeature) {
        // A column's entries lie a record apart, too far for the processor to foresee.
        if (row + 8 < rows && states[row + 8] == State::kFeature) {
          __builtin_prefetch(scan.entry(column, row + 8).begin);
        }
        writer.add_feature(scan.entry(column, row));
      } else if (states[row] == State::kSteps) {
        writer.add_steps(scan.entry(column, row));
      } else {
        writer.add_null(0);
      }
    }
  }

  std::unique_ptr<uint8_t[]> memory_;
};

}  // namespace ringfeed::example
