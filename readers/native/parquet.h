// The sizes of a Parquet file's column chunks, from its footer in Thrift's compact protocol.
// Field numbers are those of parquet.thrift.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ringfeed::parquet {

// What is reported of each column chunk. A fact that the footer doesn't hold stays as it was.
enum Fact {
  kRows,  // of its row group
  kValues,
  kEncodedBytes,
  kStoredBytes,
  kDataOffset,
  kDictionaryOffset,
  kUsesDictionary,
  kLeastLength,
  kGreatestLength,
  kDecodedBytes,  // of strings and bytes, without their offsets
  kFacts
};

// After a failure every read gives 0, which ends every struct and list.
class Thrift {
 public:
  enum Type {
    kTrue = 1, kFalse, kByte, kI16, kI32, kI64, kDouble, kBinary, kList, kSet, kMap, kStruct, kUuid
  };

  Thrift(const uint8_t* data, size_t size) : at_(data), end_(data + size) {}

  bool ok() const { return ok_; }
  void fail() { ok_ = false, at_ = end_; }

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
    for (uint8_t head; (head = byte()) & 15;) {
      id = static_cast<uint16_t>(head >> 4 ? id + (head >> 4) : integer());
      const int type = head & 15;
      if (type > kFalse && !visit(id, type)) skip(type, depth);  // a boolean is all in its head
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

  void skip(int type, int depth);

  const uint8_t* at_;
  const uint8_t* end_;
  bool ok_ = true;
};

// Every value takes a byte or more, so a false count ends at the footer's end.
inline void Thrift::skip(int type, int depth) {
  if (++depth > kMaxDepth) return fail();
  switch (type) {
    case kTrue: case kFalse: case kByte: return advance(1);
    case kI16: case kI32: case kI64: varint(); return;
    case kDouble: return advance(8);
    case kUuid: return advance(16);
    case kBinary: binary_length(); return;
    case kList: case kSet: list([&](uint64_t, int element) { skip(element, depth); }); return;
    case kStruct: return fields([](int, int) { return false; }, depth);
    case kMap: {
      const uint64_t count = varint();
      const uint8_t types = count ? byte() : 0;
      for (uint64_t index = 0; index < count && ok_; ++index) {
        skip(types >> 4, depth);
        skip(types & 15, depth);
      }
      return;
    }
    default: return fail();
  }
}

inline void read_column_metadata(Thrift& in, int64_t* facts) {
  constexpr int64_t kPlainDictionary = 2, kRleDictionary = 8;
  in.fields([&](int id, int type) {
    if (type == Thrift::kI64) {
      const int64_t value = in.integer();
      if (id == 5) facts[kValues] = value;
      if (id == 6) facts[kEncodedBytes] = value;
      if (id == 7) facts[kStoredBytes] = value;
      if (id == 9) facts[kDataOffset] = value;
      if (id == 11) facts[kDictionaryOffset] = value;
    } else if (id == 2 && type == Thrift::kList) {
      in.list([&](uint64_t, int) {
        const int64_t encoding = in.integer();
        if (encoding == kPlainDictionary || encoding == kRleDictionary) facts[kUsesDictionary] = 1;
      });
    } else if (id == 12 && type == Thrift::kStruct) {  // Statistics
      in.fields([&](int member, int kind) {
        if (kind != Thrift::kBinary) return false;
        const int64_t length = in.binary_length();
        if (member == 1 || member == 5) facts[kGreatestLength] = length;
        if (member == 2 || member == 6) facts[kLeastLength] = length;
        return true;
      });
    } else if (id == 16 && type == Thrift::kStruct) {  // SizeStatistics
      in.fields([&](int member, int kind) {
        if (member != 1 || kind != Thrift::kI64) return false;
        facts[kDecodedBytes] = in.integer();
        return true;
      });
    } else {
      return false;
    }
    return true;
  });
}

inline void read_row_group(Thrift& in, int64_t* facts, size_t columns) {
  in.fields([&](int id, int type) {
    if (id == 3 && type == Thrift::kI64) {
      const int64_t rows = in.integer();
      for (size_t column = 0; column < columns; ++column) facts[column * kFacts + kRows] = rows;
      return true;
    }
    if (id != 1 || type != Thrift::kList) return false;
    const uint64_t found = in.list([&](uint64_t column, int) {
      if (column >= columns) return in.fail();
      in.fields([&](int member, int kind) {
        if (member != 3 || kind != Thrift::kStruct) return false;
        read_column_metadata(in, facts + column * kFacts);
        return true;
      });
    });
    if (found != columns) in.fail();
    return true;
  });
}

// Fills facts[groups][columns][kFacts]. False if the footer is malformed or of another shape.
inline bool read_footer(const uint8_t* data, size_t size, int64_t* facts, size_t groups,
                        size_t columns) {
  Thrift in(data, size);
  uint64_t found = 0;
  in.fields([&](int id, int type) {
    if (id != 4 || type != Thrift::kList) return false;
    found = in.list([&](uint64_t group, int) {
      if (group >= groups) return in.fail();
      read_row_group(in, facts + group * columns * kFacts, columns);
    });
    return true;
  });
  return in.ok() && found == groups;
}

}  // namespace ringfeed::parquet
