// SageMaker's protobuf Record: two maps of tensors, and three strings.
#pragma once

#include <vector>

#include "common/protobuf.h"
#include "recordio/recordio_table.h"

namespace ringfeed::sagemaker {

using namespace recordio;

// Record's field numbers.
enum Field : uint8_t { kFeatures = 1, kLabel, kUid, kMetadata, kConfiguration };

// Calls `visit(field, key, body)` for each entry of the maps, and with no key for each string.
template <class Visit>
inline void for_each_entry(Span record, Visit&& visit) {
  while (!record.empty()) {
    const protobuf::Field field = protobuf::take_field(record);
    const uint32_t number = field.tag >> 3;
    if ((field.tag & 7) != protobuf::kDelimited || number > kConfiguration) continue;
    const Span key = number <= kLabel ? protobuf::entry_key(field.body) : Span{};
    visit(static_cast<Field>(number), key, field.body);
  }
}

// One Value, as runs of its record's bytes. It is reused, to spare allocations.
struct Tensor {
  Kind kind = kNoKind;
  std::vector<Span> values, keys;
  std::vector<uint64_t> shape;
  Span content_type;  // with a null `begin` if absent

  // As protobuf merges: a repeated field's runs add up, and another kind replaces them all.
  void parse(Span entry) {
    reset(kNoKind);
    protobuf::for_each(entry, 2, [&](Span value) {
      while (!value.empty()) {
        const protobuf::Field field = protobuf::take_field(value);
        const Kind found = kind_of(field.tag);
        if (found == kNoKind) continue;
        if (found != kind) reset(found);
        merge(field.body);
      }
    });
  }

  size_t stored() const {
    if (kind == kBytes) return values.size();
    size_t count = 0;
    for (Span run : values) {
      count += kind == kInt32 ? protobuf::count_varints(run) : run.size() / width_of(kind);
    }
    return count;
  }

  // A shape with no values is a row of zeros.
  bool is_sparse() const { return !keys.empty() || (values.empty() && !shape.empty()); }

  // The product of the shape, or the largest number if that overflows.
  uint64_t cells() const {
    uint64_t product = 1;
    for (uint64_t extent : shape) {
      if (__builtin_mul_overflow(product, extent, &product)) product = UINT64_MAX;
    }
    return product;
  }

  // Calls `visit(value)` for each number. A double holds any of them exactly.
  template <class Visit>
  void for_each_number(Visit&& visit) const {
    for (Span run : values) {
      if (kind == kInt32) {
        protobuf::for_each_varint(run, [&](uint64_t value) { visit(static_cast<int32_t>(value)); });
      } else if (kind == kFloat32) {
        for (; !run.empty(); run.begin += 4) visit(load<float>(run.begin));
      } else {
        for (; !run.empty(); run.begin += 8) visit(load<double>(run.begin));
      }
    }
  }

 private:
  static Kind kind_of(uint32_t tag) {
    switch (tag) {
      case protobuf::tag(2, protobuf::kDelimited):
        return kFloat32;
      case protobuf::tag(3, protobuf::kDelimited):
        return kFloat64;
      case protobuf::tag(7, protobuf::kDelimited):
        return kInt32;
      case protobuf::tag(9, protobuf::kDelimited):
        return kBytes;
      default:
        return kNoKind;
    }
  }

  void reset(Kind found) {
    kind = found;
    values.clear();
    keys.clear();
    shape.clear();
    content_type = {};
  }

  void merge(Span message) {
    protobuf::Type unpacked = protobuf::kVarint;
    if (kind == kFloat32) unpacked = protobuf::kFixed32;
    if (kind == kFloat64) unpacked = protobuf::kFixed64;
    while (!message.empty()) {
      const auto [tag, body] = protobuf::take_field(message);
      const uint32_t number = tag >> 3, type = tag & 7;
      if (kind == kBytes) {
        if (tag == protobuf::tag(1, protobuf::kDelimited)) values.push_back(body);
        if (tag == protobuf::tag(2, protobuf::kDelimited)) content_type = body;
        continue;
      }
      if (type != protobuf::kDelimited && type != (number == 1 ? unpacked : protobuf::kVarint)) {
        continue;
      }
      if (body.empty()) continue;
      if (number == 1) {
        if (kind != kInt32 && body.size() % width_of(kind)) protobuf::malformed();
        values.push_back(body);
      } else if (number == 2) {
        keys.push_back(body);
      } else if (number == 3) {
        protobuf::for_each_varint(body, [&](uint64_t extent) { shape.push_back(extent); });
      }
    }
  }
};

}  // namespace ringfeed::sagemaker
