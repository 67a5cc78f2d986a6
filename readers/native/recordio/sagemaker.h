// Frames of SageMaker Records: which entries they have, and those entries as columns.
#pragma once

#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <type_traits>

#include "recordio/sagemaker_record.h"

namespace ringfeed::sagemaker {

constexpr size_t kMaxUnknownEntries = 100;

using Name = std::pair<uint8_t, std::string>;  // a Field and a key

// What a survey saw of an entry: bit `1 << kind` for each kind, and these.
constexpr uint32_t kSawMatrix = 1 << 8, kSawContentType = 1 << 9;

// Damage is passed over here: it is reported when its record is decoded.
template <class Visit>
inline bool visit_if_sound(Records& records, Visit&& visit) {
  try {
    for_each_entry(records.payload(), visit);
    return true;
  } catch (const Fault&) {
  } catch (const protobuf::Malformed&) {
  }
  return false;
}

inline std::map<Name, uint32_t> survey(Span frame, Dialect dialect) {
  std::map<Name, uint32_t> seen;
  std::vector<std::pair<Name, uint32_t>> row;
  Tensor tensor;
  for (Records records(frame, dialect); records.next(); row.clear()) {
    const bool sound = visit_if_sound(records, [&](Field field, Span key, Span body) {
      if (!protobuf::is_utf8(key)) protobuf::malformed();
      uint32_t saw = 0;
      if (field <= kLabel) {
        tensor.parse(body);
        saw = 1 << tensor.kind;
        if (tensor.shape.size() > 1) saw |= kSawMatrix;
        if (tensor.content_type.begin) saw |= kSawContentType;
      }
      row.emplace_back(Name{field, key.text()}, saw);
    });
    if (!sound) continue;
    for (const auto& [name, saw] : row) seen[name] |= saw;
  }
  return seen;
}

// Where to cut a frame so that each piece's sparse tensors expand to about `max_cells` numbers.
inline std::vector<size_t> divide(Span frame, Dialect dialect, bool sparse, uint64_t max_cells) {
  std::vector<size_t> ends;
  Tensor tensor;
  uint64_t cells = 0;
  for (Records records(frame, dialect); records.next();) {
    visit_if_sound(records, [&](Field field, Span, Span body) {
      if (field > kLabel || (sparse && field == kFeatures)) return;
      tensor.parse(body);
      if (tensor.is_sparse()) cells += std::min(tensor.cells(), max_cells);
    });
    if (cells >= max_cells && records.end() < frame.size()) {
      ends.push_back(records.end());
      cells = 0;
    }
  }
  ends.push_back(frame.size());
  return ends;
}

// What a column takes from its entry. kDense expands a sparse tensor, and kStored doesn't.
enum Aspect : uint8_t { kDense, kStored, kKeys, kShape, kContentType };

struct Route {
  Name entry;
  Aspect aspect;
  Kind kind;
  int64_t count;
};

class Decoder {
 public:
  // A record's sparse tensors may expand to `limit` bytes in all.
  Decoder(std::vector<Route> routes, uint64_t limit) : routes_(std::move(routes)), limit_(limit) {
    for (size_t index = 0; index < routes_.size(); ++index) {
      const Route& route = routes_[index];
      auto& slots = slot_of_.at(route.entry.first);
      const size_t slot = slots.emplace(route.entry.second, slots_.size()).first->second;
      if (slot == slots_.size()) slots_.emplace_back();
      slots_[slot].columns.push_back(index);
    }
  }

  std::set<Name> unknown;  // entries that no column takes

  Table decode(Span frame, Dialect dialect) {
    Table table;
    for (const Route& route : routes_) table.columns.emplace_back(route.kind, route.count);
    for (Records records(frame, dialect); records.next();) {
      table.add_row(records.start(), [&] { add_record(table, records.payload()); });
      if (table.rows == 1) {  // most files' rows are alike, so the first tells the room to take
        const size_t rows = frame.size() / records.end() + 1;
        for (Column& c : table.columns) {
          c.values.reserve(std::min(c.values.size() * rows, frame.size()));
        }
      }
    }
    return table;
  }

 private:
  struct Slot {
    std::vector<size_t> columns;
    Span body;  // with a null `begin` if this record lacks the entry
  };

  void add_record(Table& table, Span record) {
    for (Slot& slot : slots_) slot.body = {};
    for_each_entry(record, [&](Field field, Span key, Span body) {
      const auto found = slot_of_[field].find(key.text());
      if (found != slot_of_[field].end()) {
        slots_[found->second].body = body;
      } else if (!protobuf::is_utf8(key)) {
        protobuf::malformed();
      } else if (unknown.size() < kMaxUnknownEntries) {
        unknown.emplace(field, key.text());
      }
    });
    room_ = limit_;
    for (const Slot& slot : slots_) {
      const bool is_string = routes_[slot.columns[0]].entry.first > kLabel;
      table.at(slot.columns[0]);
      if (!is_string) load_tensor(slot.body);
      for (size_t index : slot.columns) {
        Column& column = table.at(index);
        const bool present =
            is_string ? add_string(column, slot.body) : add_aspect(column, routes_[index].aspect);
        if (present) {
          column.end_row();
        } else {
          column.push_null();
        }
      }
    }
  }

  void load_tensor(Span entry) {
    tensor_.parse(entry);
    stored_ = tensor_.stored();
    keys_.clear();
    const uint64_t cells = tensor_.cells();
    if (cells > INT64_MAX) throw Fault{Cause::kBadShape, 0, -1, stored_};
    if (!tensor_.is_sparse()) {
      if (!tensor_.shape.empty() && cells != stored_) throw Fault{Cause::kBadShape, 0, -1, stored_};
      return;
    }
    if (tensor_.shape.empty()) throw Fault{Cause::kNoShape};
    bool ascending = true, inside = true;
    for (Span run : tensor_.keys) {
      protobuf::for_each_varint(run, [&](uint64_t key) {
        ascending &= keys_.empty() || key > keys_.back();
        inside &= key < cells;
        keys_.push_back(key);
      });
    }
    if (!inside || keys_.size() != stored_ || (!ascending && repeats(keys_))) {
      throw Fault{Cause::kBadKeys};
    }
  }

  static bool repeats(std::vector<uint64_t> keys) {
    std::sort(keys.begin(), keys.end());
    return std::adjacent_find(keys.begin(), keys.end()) != keys.end();
  }

  static bool add_string(Column& column, Span text) {
    if (!text.begin) return false;
    if (!column.is_bytes()) throw Fault{Cause::kWrongKind, 0, -1, kBytes};
    column.expect(1);
    column.push_bytes(text);
    return true;
  }

  bool add_aspect(Column& column, Aspect aspect) {
    if (aspect == kContentType) return add_string(column, tensor_.content_type);
    if (tensor_.kind == kNoKind) return false;
    if (aspect == kKeys || aspect == kShape) {
      if (column.kind != kInt64) throw Fault{Cause::kWrongKind, 0, -1, kInt64};
      if (aspect == kShape && tensor_.shape.empty()) tensor_.shape.push_back(stored_);
      if (aspect == kKeys && keys_.empty() && stored_) {
        column.expect(stored_);
        for (size_t key = 0; key < stored_; ++key) column.values.push<int64_t>(key);
        return true;
      }
      const auto& numbers = aspect == kKeys ? keys_ : tensor_.shape;
      column.expect(numbers.size());
      for (uint64_t number : numbers) column.values.push(exactly_signed(number));
      return true;
    }
    if (column.is_bytes() != (tensor_.kind == kBytes)) {
      throw Fault{Cause::kWrongKind, 0, -1, tensor_.kind};
    }
    const bool expand = aspect == kDense && tensor_.is_sparse() && !column.is_bytes();
    column.expect(expand ? tensor_.cells() : stored_);
    if (column.is_bytes()) {
      for (Span value : tensor_.values) column.push_bytes(value);
    } else if (!expand && column.kind == tensor_.kind && column.kind != kInt32) {
      for (Span run : tensor_.values) column.values.append(run);
    } else if (column.kind == kFloat32) {
      add_numbers<float>(column, expand);
    } else if (column.kind == kInt32) {
      add_numbers<int32_t>(column, expand);
    } else if (column.kind == kInt64) {
      add_numbers<int64_t>(column, expand);
    } else {
      add_numbers<double>(column, expand);
    }
    return true;
  }

  template <class T>
  void add_numbers(Column& column, bool expand) {
    uint8_t* row;
    if (expand) {
      const uint64_t cells = tensor_.cells();
      if (cells > room_ / sizeof(T)) throw Fault{Cause::kTooWide, 0, -1, cells};
      room_ -= cells * sizeof(T);
      row = column.values.extend_zeroed(cells * sizeof(T));
    } else {
      row = column.values.extend(stored_ * sizeof(T));
    }
    size_t index = 0;  // `load_tensor` has checked that there are `stored_` numbers, and their keys
    tensor_.for_each_number([&](auto number) {
      const T value = exactly<T>(number);
      std::memcpy(row + (expand ? keys_[index] : index) * sizeof(T), &value, sizeof(T));
      ++index;
    });
  }

  static int64_t exactly_signed(uint64_t number) {
    if (number > INT64_MAX) throw Fault{Cause::kInexact};
    return static_cast<int64_t>(number);
  }

  template <class T, class From>
  static T exactly(From number) {
    if constexpr (std::is_same_v<T, From>) return number;
    const double wide = number, lowest = std::numeric_limits<T>::lowest();
    if (std::is_floating_point_v<T> && !std::isfinite(wide)) return static_cast<T>(wide);
    const bool in_range =
        wide >= lowest && (std::is_integral_v<T> ? wide < -lowest : wide <= -lowest);
    if (!in_range || static_cast<double>(static_cast<T>(wide)) != wide) {
      throw Fault{Cause::kInexact};
    }
    return static_cast<T>(wide);
  }

  std::vector<Route> routes_;
  uint64_t limit_, room_ = 0;
  std::array<std::map<std::string, size_t, std::less<>>, kConfiguration + 1> slot_of_;
  std::vector<Slot> slots_;
  Tensor tensor_;
  size_t stored_ = 0;
  std::vector<uint64_t> keys_;
};

}  // namespace ringfeed::sagemaker
