// Thrift's compact protocol, in which Parquet writes its footer and its page headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ringfeed::parquet {

// After a failure every read gives 0, which ends every struct and list.
class Thrift {
 public:
  enum Type {
    kTrue = 1,
    kFalse,
    kByte,
    kI16,
    kI32,
    kI64,
    kDouble,
    kBinary,
    kList,
    kSet,
    kMap,
    kStruct,
    kUuid
  };

  Thrift(const uint8_t* data, size_t size) : at_(data), end_(data + size) {}

  bool ok() const { return ok_; }
  const uint8_t* at() const { return at_; }
  void fail() {
    ok_ = false;
    at_ = end_;
  }

  uint64_t varint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const uint8_t next = byte();
      value |= static_cast<uint64_t>(next & 127) << shift;
      if (next < 128) return value;
    }
    fail();
    return 0;
  }

  int64_t integer() {
    const uint64_t zigzag = varint();
    return static_cast<int64_t>((zigzag >> 1) ^ (0 - (zigzag & 1)));
  }

  int64_t binary_length() {
    const uint64_t length = varint();
    advance(length);
    return ok_ ? static_cast<int64_t>(length) : 0;
  }

  // `visit(id, type)` reads a field's value and returns true, or returns false to have it skipped.
  template <class Visit>
  void fields(Visit visit, int depth = 0) {
    uint16_t id = 0;
    for (uint8_t head = byte(); head & 15; head = byte()) {
      id = static_cast<uint16_t>(head >> 4 ? id + (head >> 4) : integer());
      const int type = head & 15;
      if (!visit(id, type) && type > kFalse) skip(type, depth);  // a boolean is all in its head
    }
  }

  // `visit(index, type)` reads one element. Returns their number.
  template <class Visit>
  uint64_t list(Visit visit) {
    const uint8_t head = byte();
    const uint64_t count = head >> 4 == 15 ? varint() : head >> 4;
    for (uint64_t index = 0; index < count && ok_; ++index) visit(index, head & 15);
    return count;
  }

 private:
  static constexpr int kMaxDepth = 64;

  uint8_t byte() {
    if (at_ != end_) return *at_++;
    fail();
    return 0;
  }

  void advance(uint64_t count) {
    if (count > static_cast<uint64_t>(end_ - at_)) return fail();
    at_ += count;
  }

  void skip(int type, int depth);

  const uint8_t* at_;
  const uint8_t* end_;
  bool ok_ = true;
};

// Every value takes a byte or more, so a false count ends at the footer's end.
inline void Thrift::skip(int type, int depth) {
  if (++depth > kMaxDepth) return fail();
  switch (type) {
    case kTrue:
    case kFalse:
    case kByte:
      return advance(1);
    case kI16:
    case kI32:
    case kI64:
      varint();
      return;
    case kDouble:
      return advance(8);
    case kUuid:
      return advance(16);
    case kBinary:
      binary_length();
      return;
    case kList:
    case kSet:
      list([&](uint64_t, int element) { skip(element, depth); });
      return;
    case kStruct:
      return fields([](int, int) { return false; }, depth);
    case kMap: {
      const uint64_t count = varint();
      const uint8_t types = count ? byte() : 0;
      for (uint64_t index = 0; index < count && ok_; ++index) {
        skip(types >> 4, depth);
        skip(types & 15, depth);
      }
      return;
    }
    default:
      return fail();
  }
}

}  // namespace ringfeed::parquet
