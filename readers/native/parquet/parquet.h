// The sizes of a Parquet file's column chunks, from its footer.
// Field numbers are those of parquet.thrift.
#pragma once

#include "parquet/thrift.h"

namespace ringfeed::parquet {

enum Encoding {
  kPlain = 0,
  kPlainDictionary = 2,
  kRle = 3,
  kDeltas = 5,
  kDeltaLengths = 6,
  kDeltaPrefixes = 7,
  kRleDictionary = 8,
  kByteStreams = 9
};

// What is reported of each column chunk. A fact that the footer doesn't hold stays as it was.
enum Fact {
  kRows,  // of its row group
  kValues,
  kEncodedBytes,
  kStoredBytes,
  kDataOffset,
  kDictionaryOffset,
  kLeastLength,
  kGreatestLength,
  kDecodedBytes,  // of strings and bytes, without their offsets
  kCodec,
  kEncodings,      // a bit for each that is used
  kDataEncodings,  // and for each that its data pages have
  kFacts
};

inline int64_t bit_of(int64_t encoding) {
  return int64_t{1} << (encoding >= 0 && encoding < 62 ? encoding : 62);
}

// From one PageEncodingStats. It is 0 for a dictionary page.
inline int64_t read_data_encoding(Thrift& in) {
  constexpr int64_t kDictionaryPage = 2;
  int64_t members[4] = {};
  in.fields([&](int id, int type) {
    if (type != Thrift::kI32 || id > 3) return false;
    members[id] = in.integer();
    return true;
  });
  return members[1] == kDictionaryPage ? 0 : bit_of(members[2]);
}

inline void read_column_metadata(Thrift& in, int64_t* facts) {
  in.fields([&](int id, int type) {
    if (type == Thrift::kI64) {
      const int64_t value = in.integer();
      if (id == 5) facts[kValues] = value;
      if (id == 6) facts[kEncodedBytes] = value;
      if (id == 7) facts[kStoredBytes] = value;
      if (id == 9) facts[kDataOffset] = value;
      if (id == 11) facts[kDictionaryOffset] = value;
    } else if (id == 2 && type == Thrift::kList) {
      facts[kEncodings] = 0;
      in.list([&](uint64_t, int) { facts[kEncodings] |= bit_of(in.integer()); });
    } else if (id == 13 && type == Thrift::kList) {
      facts[kDataEncodings] = 0;
      in.list([&](uint64_t, int) { facts[kDataEncodings] |= read_data_encoding(in); });
    } else if (id == 4 && type == Thrift::kI32) {
      facts[kCodec] = in.integer();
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
