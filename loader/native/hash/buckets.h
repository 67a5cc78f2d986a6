// The buckets of columns of text or integers. An integer is hashed as its digits, and a null as "".
#pragma once

#include <algorithm>
#include <charconv>
#include <stdexcept>
#include <vector>

#include "hash/murmur.h"

namespace ringfeed::hash {

struct Column {
  char code;  // its type, as the C data interface spells it
  const uint8_t *validity, *values, *text;
  size_t offset;
};

// Of a hash by the number of buckets, with no division (Lemire, Kaser and Kurz).
class Remainder {
 public:
  explicit Remainder(uint64_t buckets) : buckets_(std::min(buckets, uint64_t{1} << 32)) {
    if (!buckets) throw std::invalid_argument("there are no buckets");
    inverse_ = UINT64_MAX / buckets_ + 1;
  }

  int64_t operator()(uint32_t hash) const {
    return static_cast<unsigned __int128>(inverse_ * hash) * buckets_ >> 64;
  }

 private:
  uint64_t buckets_, inverse_;
};

class Hasher {
 public:
  Hasher(uint32_t seed, uint64_t buckets) : seed_(seed), remainder_(buckets) {}

  // Fills `out[row][column]`, a few rows at a time, which so stay in the cache.
  void fill(const std::vector<Column>& columns, size_t rows, int64_t* out) const {
    const size_t width = columns.size();
    const Remainder remainder = remainder_;  // a copy, which no write to `out` can change
    uint32_t hashes[kTile];
    for (size_t first = 0; first < rows; first += kTile) {
      const size_t count = std::min(rows - first, kTile);
      for (size_t i = 0; i < width; ++i) {
        const Column& column = columns[i];
        hash_tile({column, column.offset + first, count, column.offset + rows}, hashes);
        int64_t* const to = out + first * width + i;
        for (size_t row = 0; row < count; ++row) to[row * width] = remainder(hashes[row]);
      }
    }
  }

 private:
  static constexpr size_t kTile = ShortStrings::kCount;

  struct Tile {
    const Column& column;
    size_t first, count, end;  // `end` is the column's

    template <class T>
    T value(size_t at) const {
      T found;
      std::memcpy(&found, column.values + at * sizeof(T), sizeof(T));
      return found;
    }

    bool is_valid(size_t at) const {
      return !column.validity || column.validity[at / 8] >> at % 8 & 1;
    }

    // A bit for each row of a full tile.
    uint64_t validity() const {
      if (!column.validity) return UINT64_MAX;
      const uint8_t* const bytes = column.validity + first / 8;
      const size_t shift = first % 8;
      uint64_t bits;
      std::memcpy(&bits, bytes, 8);
      return shift ? bits >> shift | uint64_t{bytes[8]} << (64 - shift) : bits;
    }
  };

  void hash_tile(const Tile& tile, uint32_t* hashes) const {
    switch (tile.column.code) {
      case 'n':
        return std::fill(hashes, hashes + tile.count, murmur3(nullptr, 0, seed_));
      case 'u':
      case 'z':
        return hash_text<uint32_t>(tile, hashes);
      case 'U':
      case 'Z':
        return hash_text<uint64_t>(tile, hashes);
      case 'c':
        return hash_integers<int8_t>(tile, hashes);
      case 'C':
        return hash_integers<uint8_t>(tile, hashes);
      case 's':
        return hash_integers<int16_t>(tile, hashes);
      case 'S':
        return hash_integers<uint16_t>(tile, hashes);
      case 'i':
        return hash_integers<int32_t>(tile, hashes);
      case 'I':
        return hash_integers<uint32_t>(tile, hashes);
      case 'l':
        return hash_integers<int64_t>(tile, hashes);
      case 'L':
        return hash_integers<uint64_t>(tile, hashes);
    }
    throw std::invalid_argument("not text or integers");
  }

  template <class Offset>
  void hash_text(const Tile& tile, uint32_t* hashes) const {
    const auto offset = [&](size_t row) { return tile.value<Offset>(tile.first + row); };
    const Offset begin = offset(0), end = offset(tile.count), size = tile.value<Offset>(tile.end);
    Offset longest = 0, falls = end > size;
    for (size_t row = 0; row < tile.count; ++row) {
      falls |= offset(row + 1) < offset(row);
      longest = std::max<Offset>(longest, offset(row + 1) - offset(row));
    }
    if (falls) throw std::invalid_argument("Arrow data is out of bounds");
    if (tile.count < kTile || longest > ShortStrings::kLongest || size - end < longest + 4) {
      for (size_t row = 0; row < tile.count; ++row) {
        const size_t length = tile.is_valid(tile.first + row) ? offset(row + 1) - offset(row) : 0;
        hashes[row] = murmur3(length ? tile.column.text + offset(row) : nullptr, length, seed_);
      }
      return;
    }
    // The next tile is far away in time, and there are more columns than the processor follows.
    for (size_t at = 0; at < end - begin; at += 64) __builtin_prefetch(tile.column.text + end + at);
    const uint8_t* const next = tile.column.values + (tile.first + kTile) * sizeof(Offset);
    for (size_t at = 0; at < kTile * sizeof(Offset); at += 64) __builtin_prefetch(next + at);
    ShortStrings strings;
    strings.text = tile.column.text + begin;
    strings.longest = static_cast<uint32_t>(longest);
    for (size_t row = 0; row < kTile; ++row) {
      strings.starts[row] = static_cast<uint32_t>(offset(row) - begin);
      strings.sizes[row] = static_cast<uint32_t>(offset(row + 1) - offset(row));
    }
    strings.valid = tile.validity();
    strings.hash(seed_, hashes);
  }

  template <class T>
  void hash_integers(const Tile& tile, uint32_t* hashes) const {
    for (size_t row = 0; row < tile.count; ++row) {
      char digits[20];
      const char* const end =
          std::to_chars(digits, digits + 20, tile.value<T>(tile.first + row)).ptr;
      const size_t length = tile.is_valid(tile.first + row) ? end - digits : 0;
      hashes[row] = murmur3(reinterpret_cast<const uint8_t*>(digits), length, seed_);
    }
  }

  uint32_t seed_;
  Remainder remainder_;
};

}  // namespace ringfeed::hash
