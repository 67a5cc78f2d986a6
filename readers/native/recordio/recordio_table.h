// Columns filled a record at a time, and the payloads that need no protobuf: bytes and MXNet's.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <new>
#include <utility>
#include <vector>

#include "common/protobuf.h"
#include "recordio/recordio.h"

namespace ringfeed::recordio {

// Growing bytes that are never cleared first, and that a caller can take over.
class Buffer {
 public:
  Buffer() { reserve(64); }
  Buffer(Buffer&& other) noexcept
      : data_(other.release()), size_(other.size_), capacity_(other.capacity_) {}
  ~Buffer() { std::free(data_); }

  size_t size() const { return size_; }
  const uint8_t* data() const { return data_; }
  uint8_t* release() { return std::exchange(data_, nullptr); }
  void truncate(size_t size) { size_ = size; }

  void reserve(size_t capacity) {
    if (capacity <= capacity_) return;
    void* grown = std::realloc(data_, capacity);
    if (!grown) throw std::bad_alloc();
    data_ = static_cast<uint8_t*>(grown);
    capacity_ = capacity;
  }
  uint8_t* extend(size_t bytes) {
    if (bytes > capacity_ - size_) reserve(std::max(size_ + bytes, 2 * capacity_));
    size_ += bytes;
    return data_ + size_ - bytes;
  }
  uint8_t* extend_zeroed(size_t bytes) {
    return static_cast<uint8_t*>(std::memset(extend(bytes), 0, bytes));
  }
  void append(Span bytes) {
    if (!bytes.empty()) std::memcpy(extend(bytes.size()), bytes.begin, bytes.size());
  }
  template <class T>
  void push(T value) {
    std::memcpy(extend(sizeof value), &value, sizeof value);
  }

 private:
  uint8_t* data_ = nullptr;
  size_t size_ = 0, capacity_ = 0;
};

enum Kind : uint8_t { kNoKind, kFloat32, kFloat64, kInt32, kInt64, kUInt64, kBytes, kText };

inline size_t width_of(Kind kind) { return kind == kFloat32 || kind == kInt32 ? 4 : 8; }

// A list of values in each row. For bytes and text, `values` holds offsets into `bytes`.
struct Column {
  Kind kind;
  int64_t count;  // how many values each row must have, or -1 for any number
  Buffer valid, offsets, values, bytes;

  Column(Kind kind, int64_t count) : kind(kind), count(count) {
    offsets.push<int64_t>(0);
    if (is_bytes()) values.push<int64_t>(0);
  }

  bool is_bytes() const { return kind >= kBytes; }
  size_t length() const {
    const size_t slots = values.size() / width_of(kind);
    return is_bytes() ? slots - 1 : slots;
  }

  void expect(uint64_t found) const {
    if (count >= 0 && found != uint64_t(count)) throw Fault{Cause::kWrongCount, 0, -1, found};
  }
  void push_bytes(Span value) {
    if (kind == kText && !protobuf::is_utf8(value)) throw Fault{Cause::kNotUtf8};
    bytes.append(value);
    values.push<int64_t>(bytes.size());
  }
  void end_row(bool present = true) {
    valid.push<uint8_t>(present);
    offsets.push<int64_t>(length());
  }
  void push_null() {  // a fixed-size row takes its room even when it is null
    if (is_bytes()) {
      for (int64_t i = 0; i < count; ++i) push_bytes({});
    } else if (count > 0) {
      values.extend_zeroed(count * width_of(kind));
    }
    end_row(false);
  }
  void truncate(size_t rows) {
    const size_t kept = load<int64_t>(offsets.data() + 8 * rows);
    valid.truncate(rows);
    offsets.truncate(8 * (rows + 1));
    values.truncate((is_bytes() ? kept + 1 : kept) * width_of(kind));
    if (is_bytes()) bytes.truncate(load<int64_t>(values.data() + 8 * kept));
  }
};

struct Table {
  std::vector<Column> columns;
  std::vector<Fault> faults;
  size_t rows = 0;

  // The column to write to, and to blame for a fault.
  Column& at(size_t index) {
    current_ = index;
    return columns[index];
  }

  // Keeps the row that `fill` adds, or if it throws, none of it.
  template <class Fill>
  void add_row(size_t offset, Fill&& fill) {
    current_ = -1;
    try {
      fill();
      ++rows;
      return;
    } catch (const Fault& fault) {
      faults.push_back({fault.cause, offset, current_, fault.found});
    } catch (const protobuf::Malformed&) {
      faults.push_back({Cause::kMalformed, offset});
    }
    for (Column& column : columns) column.truncate(rows);
  }

 private:
  int64_t current_ = -1;
};

// A row for every `is_text.size()` records, with a column for each.
inline Table decode_bytes(Span frame, Dialect dialect, const std::vector<bool>& is_text) {
  Table table;
  const size_t group = is_text.size();
  for (bool text : is_text) table.columns.emplace_back(text ? kText : kBytes, 1);
  if (group == 1) table.columns[0].bytes.reserve(frame.size());
  for (Records records(frame, dialect); group && records.next();) {
    size_t index = 0;
    table.add_row(records.start(), [&] {
      do {
        Column& column = table.at(index);
        column.push_bytes(records.payload());
        column.end_row();
      } while (++index < group && records.next());
      if (index < group) throw Fault{Cause::kWrongCount, 0, -1, 0};
    });
    while (++index < group) records.next();  // the rest of a row that was left out
  }
  return table;
}

// The columns label, id, id2 and image.
inline Table decode_mxnet(Span frame, Dialect dialect, int64_t label_count, bool with_image) {
  constexpr size_t kImageHeaderBytes = 24;
  Table table;
  table.columns.emplace_back(kFloat32, label_count);
  table.columns.emplace_back(kUInt64, 1);
  table.columns.emplace_back(kUInt64, 1);
  table.columns.emplace_back(kBytes, 1);
  if (with_image) table.columns[3].bytes.reserve(frame.size());
  for (Records records(frame, dialect); records.next();) {
    table.add_row(records.start(), [&] {
      Span rest = records.payload();
      if (rest.size() < kImageHeaderBytes) throw Fault{Cause::kShortHeader};
      const uint8_t* header = protobuf::take_bytes(rest, kImageHeaderBytes).begin;
      const uint64_t listed = load<uint32_t>(header);
      if (4 * listed > rest.size()) throw Fault{Cause::kShortHeader};
      const Span labels =
          listed ? protobuf::take_bytes(rest, 4 * listed) : Span{header + 4, header + 8};
      table.at(0).expect(labels.size() / 4);
      table.at(0).values.append(labels);
      table.at(1).values.append({header + 8, header + 16});
      table.at(2).values.append({header + 16, header + 24});
      table.at(3).push_bytes(with_image ? rest : Span{});
      for (Column& column : table.columns) column.end_row();
    });
  }
  return table;
}

}  // namespace ringfeed::recordio
