// Lays columns side by side as the rows of a matrix.
#pragma once

#include <optional>
#include <vector>

#include "stack/stack_numbers.h"

namespace ringfeed::stack {

// A tile of the output stays in cache while each column passes over it. Shorter tiles read the
// columns in runs too short for the processor's prefetcher.
constexpr int kTileRows = 512;
constexpr int kGroup = 4;  // columns transposed together

struct Level {
  const uint8_t* validity = nullptr;  // null if nothing is missing
  const uint8_t* data = nullptr;      // values, or a list's offsets
  int64_t offset = 0, length = 0;
};

enum class Wrap { kNone, kSingle, kList, kLargeList };

struct Column {
  char code = 'n';  // see with_number; 'n' is Arrow's null type
  Wrap wrap = Wrap::kNone;
  Level rows, values;   // the same, unless the values are wrapped in lists
  bool masked = false;  // a null row needs no fill, and reads as 0
};

enum class Fault { kMissing, kLong, kMisfit };

struct Failure {
  Fault fault;
  int64_t column, row;
};

inline bool bit(const uint8_t* bits, int64_t index) { return bits[index >> 3] >> (index & 7) & 1; }

inline bool is_valid(const Level& level, int64_t index) {
  return !level.validity || bit(level.validity, level.offset + index);
}

// Bit i is set if item `first + i` is null. `count` is at most 64.
inline uint64_t null_bits(const Level& level, int64_t first, int count) {
  if (!level.validity) return 0;
  const int64_t start = level.offset + first;
  const uint8_t* bytes = level.validity + (start >> 3);
  const int shift = start & 7, size = (shift + count + 7) >> 3;
  uint64_t word = 0;
  if (size >= 8) {
    word = load<uint64_t>(bytes, 0) >> shift;
    if (size > 8) word |= uint64_t(bytes[8]) << (64 - shift);
  } else {
    for (int i = 0; i < size; ++i) word |= uint64_t(bytes[i]) << (8 * i);
    word >>= shift;
  }
  return ~word & (~uint64_t(0) >> (64 - count));
}

inline int64_t list_start(const Column& column, int64_t row) {
  const int64_t at = column.rows.offset + row;
  switch (column.wrap) {
    case Wrap::kList:
      return load<int32_t>(column.rows.data, at);
    case Wrap::kLargeList:
      return load<int64_t>(column.rows.data, at);
    case Wrap::kSingle:
      return at;
    default:
      return row;
  }
}

inline void check_span(int64_t start, int64_t end, int64_t length) {
  if (start < 0 || end < start || end > length) {
    throw std::invalid_argument("a list's offsets point outside its values");
  }
}

// Calls `use` with an unsigned integer of that many bytes.
template <class Use>
auto with_word(int64_t width, Use use) {
  switch (width) {
    case 1:
      return use(uint8_t());
    case 2:
      return use(uint16_t());
    case 4:
      return use(uint32_t());
    case 8:
      return use(uint64_t());
    default:
      throw std::invalid_argument("a value must have 1, 2, 4 or 8 bytes");
  }
}

// One column's part of a tile, as plain values of the output's type. Missing rows hold anything.
class Strip {
 public:
  const void* values = nullptr;

  std::optional<Failure> read(const Column& column, int64_t width, Converter convert, bool has_fill,
                              int64_t first, int count) {
    missing_count_ = 0;
    if (!read_quickly(column, width, first, count)) {
      const int row =
          with_word(width, [&](auto word) { return pick<decltype(word)>(column, first, count); });
      if (row >= 0) return Failure{Fault::kLong, 0, first + row};
    }
    for (int i = 0; !has_fill && i < missing_count_; ++i) {
      const int64_t row = first + missing_[i];
      const bool null =
          (column.wrap == Wrap::kNone && column.code == 'n') || !is_valid(column.rows, row);
      if (!column.masked || !null) return Failure{Fault::kMissing, 0, row};
    }
    if (!convert) return std::nullopt;
    // What lies under a null is arbitrary, and must not count as a misfit.
    if (missing_count_ && values != raw_) values = std::memcpy(raw_, values, count * width);
    with_word(width, [&](auto zero) { put(raw_, 1, zero); });
    const int row = convert(values, converted_, count);
    if (row >= 0) return Failure{Fault::kMisfit, 0, first + row};
    values = converted_;
    return std::nullopt;
  }

  // Writes `word` at each missing row, where rows are `stride` words apart.
  template <class Word>
  void put(void* to, int64_t stride, Word word) const {
    for (int i = 0, count = missing_count_; i < count; ++i) store(to, missing_[i] * stride, word);
  }

 private:
  // False for the forms that only `pick` reads.
  bool read_quickly(const Column& column, int64_t width, int64_t first, int count) {
    if (column.code == 'b' || column.code == 'n') return false;
    if (column.wrap == Wrap::kList) return read_lists<uint32_t>(column, width, first, count);
    if (column.wrap == Wrap::kLargeList) return read_lists<uint64_t>(column, width, first, count);
    view(column, width, first, count);
    return true;
  }

  template <class Offset>
  bool read_lists(const Column& column, int64_t width, int64_t first, int count) {
    const uint8_t* offsets = column.rows.data + (column.rows.offset + first) * sizeof(Offset);
    auto size = [=](int i) { return load<Offset>(offsets, i + 1) - load<Offset>(offsets, i); };
    Offset sizes = 0;
    for (int i = 0; i < count; ++i) sizes |= size(i);
    if (sizes > 1) return false;
    // No step is over one, so every offset lies between these two.
    const int64_t start = list_start(column, first), end = list_start(column, first + count);
    check_span(start, end, column.values.length);
    if (end - start == count) {
      view(column, width, first, count);
      return true;
    }
    // An empty list copies the value after it, so there must be one.
    if (end == column.values.length || column.values.validity) return false;
    int found = 0;
    Offset under_nulls = 0;
    for (int at = 0; at < count; at += 64) {
      uint64_t nulls = null_bits(column.rows, first + at, std::min(64, count - at));
      for (; nulls; nulls &= nulls - 1) {
        const int row = at + __builtin_ctzll(nulls);
        missing_[found++] = row;
        under_nulls |= size(row);
      }
    }
    if (under_nulls) return false;
    if (found != count - (end - start)) {
      found = 0;
      for (int i = 0; i < count; ++i) {  // no branch: a row stays listed only if it is empty
        missing_[found] = i;
        found += 1 - size(i);
      }
    }
    missing_count_ = found;
    const uint8_t* items = column.values.data + column.values.offset * width;
    with_word(width, [raw = raw_, items, offsets, count](auto word) {
#pragma GCC unroll 8
      for (int i = 0; i < count; ++i) {
        store(raw, i, load<decltype(word)>(items, load<Offset>(offsets, i)));
      }
    });
    values = raw_;
    return true;
  }

  void view(const Column& column, int64_t width, int64_t first, int count) {
    const int64_t start = list_start(column, first);
    check_span(0, start, column.values.length - count);
    values = column.values.data + (column.values.offset + start) * width;
    if (!column.values.validity && !column.rows.validity) return;
    int found = 0;
    for (int at = 0; at < count; at += 64) {
      const int size = std::min(64, count - at);
      uint64_t nulls = null_bits(column.values, start + at, size);
      if (column.wrap != Wrap::kNone) nulls |= null_bits(column.rows, first + at, size);
      for (; nulls; nulls &= nulls - 1) missing_[found++] = at + __builtin_ctzll(nulls);
    }
    missing_count_ = found;
  }

  // Gives the first row that holds several values, or -1. Missing rows are unpredictable, so they
  // are handled by arithmetic on bools rather than by branches.
  template <class Word>
  int pick(const Column column, int64_t first, int count) {
    const Level& items = column.values;
    values = raw_;
    int found = 0;
    int64_t end = list_start(column, first);
    for (int i = 0; i < count; ++i) {
      const int64_t start = end;
      end = list_start(column, first + i + 1);
      check_span(start, end, items.length);
      const int64_t size = (end - start) * is_valid(column.rows, first + i);
      if (size > 1) return i;
      bool present = false;
      Word word = 0;
      if (start < items.length && column.code != 'n') {
        present = (size == 1) & is_valid(items, start);
        word = column.code == 'b' ? bit(items.data, items.offset + start)
                                  : load<Word>(items.data, items.offset + start);
      }
      store(raw_, i, word);
      missing_[found] = i;
      found += !present;
    }
    missing_count_ = found;
    return -1;
  }

  alignas(64) uint8_t raw_[kTileRows * 8], converted_[kTileRows * 8];
  uint16_t missing_[kTileRows];
  int missing_count_ = 0;
};

// Writes `Columns` strips into neighbouring columns of a tile whose rows are `stride` words long.
template <class Word, int Columns>
void transpose(const Strip* strips, int count, uint8_t* out, int64_t stride) {
  const void* from[Columns];
  for (int c = 0; c < Columns; ++c) from[c] = strips[c].values;
  int row = 0;
  if constexpr (Columns == kGroup && sizeof(Word) >= 4) {
    // Squares of 16-byte vectors, which every x86-64 and aarch64 processor has.
    typedef Word Vector __attribute__((vector_size(16)));
    constexpr int kLanes = 16 / sizeof(Word);
    for (; row + kLanes <= count; row += kLanes) {
      Vector v[Columns];
      for (int c = 0; c < Columns; ++c) v[c] = load<Vector>(from[c], row / kLanes);
      for (int lane = 0; lane < kLanes; ++lane) {
        uint8_t* to = out + (row + lane) * stride * sizeof(Word);
        if constexpr (kLanes == 4) {
          store(to, 0, Vector{v[0][lane], v[1][lane], v[2][lane], v[3][lane]});
        } else {
          store(to, 0, Vector{v[0][lane], v[1][lane]});
          store(to, 1, Vector{v[2][lane], v[3][lane]});
        }
      }
    }
  }
  for (; row < count; ++row) {
    for (int c = 0; c < Columns; ++c) store(out, row * stride + c, load<Word>(from[c], row));
  }
}

template <class Word>
std::optional<Failure> stack_words(const std::vector<Column>& columns, int64_t rows, char code,
                                   const void* fill, uint8_t* out) {
  const int64_t stride = columns.size();
  std::vector<Converter> converters;
  std::vector<int64_t> widths;
  for (const Column& column : columns) {
    const char from = column.code == 'n' ? code : column.code;
    converters.push_back(from == code ? nullptr : converter(from, code));
    widths.push_back(width_of(from));
  }
  const Word filler = fill ? load<Word>(fill, 0) : Word();
  Strip strips[kGroup];
  for (int64_t first = 0; first < rows; first += kTileRows) {
    const int count = std::min<int64_t>(kTileRows, rows - first);
    for (int64_t left = 0; left < stride; left += kGroup) {
      const int group = std::min<int64_t>(kGroup, stride - left);
      for (int64_t c = left; c < left + group; ++c) {
        auto failure =
            strips[c - left].read(columns[c], widths[c], converters[c], fill, first, count);
        if (failure) return Failure{failure->fault, c, failure->row};
      }
      uint8_t* corner = out + (first * stride + left) * sizeof(Word);
      switch (group) {
        case 1:
          transpose<Word, 1>(strips, count, corner, stride);
          break;
        case 2:
          transpose<Word, 2>(strips, count, corner, stride);
          break;
        case 3:
          transpose<Word, 3>(strips, count, corner, stride);
          break;
        default:
          transpose<Word, kGroup>(strips, count, corner, stride);
      }
      for (int c = 0; c < group; ++c) strips[c].put(corner + c * sizeof(Word), stride, filler);
    }
  }
  return std::nullopt;
}

// Fills `out` with a [rows, columns] matrix of type `code`. `fill` is one such value, or null.
inline std::optional<Failure> stack(const std::vector<Column>& columns, int64_t rows, char code,
                                    const void* fill, uint8_t* out, int64_t out_size) {
  const int64_t width = width_of(code);
  if (out_size != rows * int64_t(columns.size()) * width) {
    throw std::invalid_argument("the output has the wrong size");
  }
  for (const Column& column : columns) {
    if (column.rows.length < rows) throw std::invalid_argument("a column is too short");
  }
  return with_word(width, [&](auto word) {
    return stack_words<decltype(word)>(columns, rows, code, fill, out);
  });
}

}  // namespace ringfeed::stack
