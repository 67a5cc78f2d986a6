// What a footer's facts come to: where each column chunk lies, and each row group's decoded size.
//
// Chunks of rows are cut by these sizes, so saved loader states depend on every step of them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "parquet/parquet.h"

namespace ringfeed::parquet {

constexpr int64_t kLargest = int64_t{1} << 40;  // no true count is larger
constexpr int64_t kAssumedValueBytes = 16;
constexpr int64_t kDictionaryEncodings = 1 << kPlainDictionary | 1 << kRleDictionary;
constexpr int64_t kBitPacked = 4;  // which is listed for levels that aren't stored
constexpr int64_t kKnownEncodings = 1 << kPlain | kDictionaryEncodings | 1 << kRle |
                                    1 << kBitPacked | 1 << kDeltas | 1 << kDeltaLengths |
                                    1 << kDeltaPrefixes | 1 << kByteStreams;

struct SelectedLeaf {
  int64_t index;
  int64_t width;  // -1 for strings and bytes
  int64_t least_width;
  int64_t repeated;
  int64_t is_words;  // its values stay in their dictionary
};

struct StoredChunk {
  int64_t start, stop, values, size, data_at;
  int64_t codec;  // -1 if the kernel doesn't know its encodings
};

struct GroupSizes {
  int64_t rows, offset, size, stored, least_size;
  bool consistent;  // its columns agree on its number of rows
};

inline int64_t clipped(int64_t fact, int64_t least = 0) {
  return std::clamp(fact, least, kLargest);
}

// A damaged footer's sizes may wrap around.
inline int64_t plus(int64_t a, int64_t b) { return uint64_t(a) + uint64_t(b); }
inline int64_t times(int64_t a, int64_t b) { return uint64_t(a) * uint64_t(b); }

inline StoredChunk stored_chunk(const int64_t* facts) {
  const int64_t data_at = clipped(facts[kDataOffset]);
  const int64_t dictionary_at = clipped(facts[kDictionaryOffset]);
  const int64_t start = dictionary_at > 0 && dictionary_at < data_at ? dictionary_at : data_at;
  return {start,
          start + clipped(facts[kStoredBytes]),
          clipped(facts[kValues]),
          clipped(facts[kEncodedBytes]),
          data_at,
          facts[kEncodings] & ~kKnownEncodings ? -1 : facts[kCodec]};
}

// The kernel builds no dictionary, so it declines words that are stored outside of one.
inline bool is_outside_dictionary(const int64_t* facts) {
  return !(facts[kEncodings] & kDictionaryEncodings) ||
         (facts[kDataEncodings] & ~kDictionaryEncodings) > 0;
}

// Where the writer gave no exact size, a dictionary hides all but two values' lengths.
inline int64_t text_bytes(const int64_t* facts) {
  const auto fact = [&](Fact which) { return clipped(facts[which], -1); };
  if (fact(kDecodedBytes) >= 0) return fact(kDecodedBytes) + 4 * fact(kValues);
  int64_t typical = 0;
  if (facts[kEncodings] > 0 && facts[kEncodings] & kDictionaryEncodings) {
    const int64_t least = fact(kLeastLength);
    typical = least >= 0 ? (least + fact(kGreatestLength)) >> 1 : kAssumedValueBytes;
  }
  return std::max(fact(kEncodedBytes), times(fact(kValues), 4 + typical));
}

// Fills chunks[columns] from one row group's facts[columns][kFacts], and sums up its `leaves`.
inline GroupSizes measure(const int64_t* facts, size_t columns,
                          const std::vector<SelectedLeaf>& leaves, StoredChunk* chunks) {
  for (size_t column = 0; column < columns; ++column) {
    chunks[column] = stored_chunk(facts + column * kFacts);
  }
  const int64_t rows = facts[kRows];
  GroupSizes group{rows, kLargest, 0, 0, 0, rows >= 0 && rows < kLargest};
  for (const SelectedLeaf& leaf : leaves) {
    const int64_t* own = facts + leaf.index * kFacts;
    const auto fact = [&](Fact which) { return clipped(own[which], -1); };
    const int64_t values = fact(kValues);
    if (leaf.is_words && is_outside_dictionary(own)) chunks[leaf.index].codec = -1;
    group.size = plus(group.size, leaf.width >= 0 ? times(values, leaf.width) : text_bytes(own));
    if (leaf.repeated) group.size = plus(group.size, times(4, rows));
    // The footer counts a list that is null or empty as a value.
    const int64_t items = std::max<int64_t>(0, plus(values, leaf.repeated ? times(-1, rows) : 0));
    group.least_size +=
        clipped(leaf.width >= 0 ? times(items, leaf.least_width) : fact(kDecodedBytes));
    group.consistent &= leaf.repeated ? values >= rows : values == rows;
    const Fact first = fact(kDictionaryOffset) > 0 ? kDictionaryOffset : kDataOffset;
    group.offset = std::min(group.offset, fact(first));
    group.stored += fact(kStoredBytes);
  }
  if (!group.consistent) group.rows = group.size = 0;
  group.size = std::max({group.size, group.rows, int64_t{1}});
  return group;
}

}  // namespace ringfeed::parquet
