// MurmurHash3 (x86, 32 bits) of columns of text or integers.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <vector>

namespace ringfeed::hash {

inline uint32_t rotate(uint32_t x, int bits) { return x << bits | x >> (32 - bits); }

inline uint32_t scramble(uint32_t word) { return rotate(word * 0xCC9E2D51, 15) * 0x1B873593; }

inline uint32_t murmur3(const uint8_t* data, size_t size, uint32_t seed) {
  uint32_t hash = seed;
  size_t at = 0;
  for (uint32_t word; at + 4 <= size; at += 4) {
    std::memcpy(&word, data + at, 4);
    hash = rotate(hash ^ scramble(word), 13) * 5 + 0xE6546B64;
  }
  uint32_t tail = 0;
  for (size_t i = size; i > at; --i) tail = tail << 8 | data[i - 1];
  hash ^= scramble(tail) ^ static_cast<uint32_t>(size);
  hash = (hash ^ hash >> 16) * 0x85EBCA6B;
  hash = (hash ^ hash >> 13) * 0xC2B2AE35;
  return hash ^ hash >> 16;
}

enum class Kind { kText, kLargeText, kSigned, kUnsigned };

struct Column {
  Kind kind;
  const uint8_t* values;  // offsets, or integers of 8 bytes
  size_t values_size;
  const uint8_t* text;
  size_t text_size;
  const uint8_t* nulls;  // a byte for each row, if there are any
  size_t nulls_size;
};

class Hasher {
 public:
  Hasher(uint32_t seed, uint64_t buckets)
      : seed_(seed), buckets_(static_cast<uint32_t>(buckets)), is_whole_(buckets >> 32) {
    if (!buckets) throw std::invalid_argument("there are no buckets");
  }

  // Fills `out[row][column]`, a few rows at a time, which so stay in the cache.
  void fill(const std::vector<Column>& columns, size_t rows, int64_t* out) const {
    for (const Column& column : columns) check(column, rows);
    for (size_t first = 0; first < rows; first += kTile) {
      const size_t stop = std::min(rows, first + kTile);
      for (size_t i = 0; i < columns.size(); ++i) {
        fill_column(columns[i], first, stop, out + i, columns.size());
      }
    }
  }

 private:
  static constexpr size_t kTile = 128;

  template <class T>
  static T value(const Column& column, size_t row) {
    T found;
    std::memcpy(&found, column.values + row * sizeof(T), sizeof(T));
    return found;
  }

  static void check(const Column& column, size_t rows) {
    const bool is_text = column.kind == Kind::kText || column.kind == Kind::kLargeText;
    const size_t values = column.values_size / (column.kind == Kind::kText ? 4 : 8);
    if (values != rows + is_text || (column.nulls_size && column.nulls_size != rows)) {
      throw std::invalid_argument("a column has another number of rows");
    }
  }

  int64_t bucket(const void* data, size_t size) const {
    const uint32_t hash = murmur3(static_cast<const uint8_t*>(data), size, seed_);
    return is_whole_ ? hash : hash % buckets_;
  }

  template <class T>
  int64_t of_text(const Column& column, size_t row) const {
    const uint64_t start = value<T>(column, row), stop = value<T>(column, row + 1);
    if (start > stop || stop > column.text_size) {
      throw std::invalid_argument("Arrow data is out of bounds");
    }
    return bucket(column.text + start, stop - start);
  }

  template <class T>
  int64_t of_integer(const Column& column, size_t row) const {
    char digits[20];
    return bucket(digits, std::to_chars(digits, digits + 20, value<T>(column, row)).ptr - digits);
  }

  void fill_column(const Column& column, size_t first, size_t stop, int64_t* out,
                   size_t stride) const {
    const auto each = [&](auto hash) {
      for (size_t row = first; row < stop; ++row) {
        const bool is_null = column.nulls_size && column.nulls[row];
        out[row * stride] = is_null ? bucket("", 0) : hash(row);
      }
    };
    switch (column.kind) {
      case Kind::kText:
        return each([&](size_t row) { return of_text<int32_t>(column, row); });
      case Kind::kLargeText:
        return each([&](size_t row) { return of_text<int64_t>(column, row); });
      case Kind::kSigned:
        return each([&](size_t row) { return of_integer<int64_t>(column, row); });
      case Kind::kUnsigned:
        return each([&](size_t row) { return of_integer<uint64_t>(column, row); });
    }
  }

  uint32_t seed_, buckets_;
  bool is_whole_;  // no hash reaches the number of buckets
};

}  // namespace ringfeed::hash
