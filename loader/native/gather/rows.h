// A choice of rows from several arrays, and the seeded orders that make one.
//
// Saved loader states name positions in these orders. They use integers only, and must give the
// same result in every release and on every machine.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <stdexcept>
#include <vector>

namespace ringfeed {

inline uint64_t scramble(uint64_t x) {  // SplitMix64's finaliser
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9u;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBu;
  return x ^ (x >> 31);
}

struct Random {
  uint64_t state;

  uint64_t next() { return scramble(state += 0x9E3779B97F4A7C15u); }
  uint64_t below(uint64_t n) { return static_cast<unsigned __int128>(next()) * n >> 64; }

  int64_t heads(int64_t tosses) {
    int64_t count = 0;
    for (; tosses >= 64; tosses -= 64) count += __builtin_popcountll(next());
    return tosses ? count + __builtin_popcountll(next() >> (64 - tosses)) : count;
  }
};

// Element `index` of a seeded permutation of 0..size, without building it: a Feistel network over
// the next even power of two, applied until the result is in range.
inline uint64_t permuted(uint64_t seed, uint64_t size, uint64_t index) {
  int half = 3;
  while (half < 32 && (uint64_t{1} << 2 * half) < size) ++half;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    uint64_t left = index >> half, right = index & mask;
    for (uint64_t round = 0; round < 8; ++round) {
      left = (left + scramble(seed + (right << 3 | round) * 0x9E3779B97F4A7C15u)) & mask;
      std::swap(left, right);
    }
    index = left << half | right;
  } while (index >= size);
  return index;
}

struct Run {
  int64_t start;
  uint32_t source, length;  // never empty
};

class Rows {
 public:
  std::vector<Run> runs;
  int64_t count = 0;

  bool all_single() const { return count == static_cast<int64_t>(runs.size()); }

  void add(uint32_t source, int64_t start, int64_t length) {
    if (start < 0 || length < 0) throw std::invalid_argument("Arrow offsets are out of order");
    count += length;
    for (int64_t part; length > 0; start += part, length -= part) {
      part = std::min<int64_t>(length, UINT32_MAX);
      runs.push_back({start, source, static_cast<uint32_t>(part)});
    }
  }

  // Rows start..stop of a uniformly random order of all rows of sources first, first + 1, ...
  // Each source must be shuffled already: neighbours in the order take a run of each.
  void add_interleaved(uint64_t seed, uint32_t first, const std::vector<int64_t>& lengths,
                       int64_t start, int64_t stop) {
    std::vector<Part> parts;
    int64_t total = 0;
    for (uint32_t i = 0; i < lengths.size(); total += lengths[i++])
      if (lengths[i] > 0) parts.push_back({first + i, 0, lengths[i]});
    if (start < 0 || start > stop || stop > total) throw std::out_of_range("rows past the window");
    if (runs.empty()) runs.reserve(stop - start);
    interleave(seed, parts, total, start, stop);
  }

  // Shuffle the rows from number `first` on.
  void shuffle(uint64_t seed, int64_t first) {
    if (first < 0 || first > count) throw std::out_of_range("rows past the end");
    make_single();
    shuffle(seed, runs.data() + first, count - first);
  }

  void keep(int64_t start, int64_t stop) {
    Rows kept;
    int64_t at = 0;
    for (const Run& run : runs) {
      const int64_t from = std::max(at, start), to = std::min(at + run.length, stop);
      if (from < to) kept.add(run.source, run.start + from - at, to - from);
      at += run.length;
    }
    *this = std::move(kept);
  }

  template <class F>
  void each_row(F&& visit) const {
    for (const Run& run : runs)
      for (int64_t row = run.start; row < run.start + run.length; ++row) visit(run.source, row);
  }

 private:
  struct Part {
    uint32_t source;
    int64_t start, length;
  };
  static constexpr int64_t kLeafRows = 2048;

  static void shuffle(uint64_t seed, Run* rows, int64_t size) {
    Random random{seed};
    for (; size > 1; --size) std::swap(rows[size - 1], rows[random.below(size)]);
  }

  void make_single() {
    if (all_single()) return;
    std::vector<Run> single(count);
    Run* next = single.data();
    each_row([&](uint32_t source, int64_t row) { *next++ = {row, source, 1}; });
    runs = std::move(single);
  }

  // Every row tosses a coin for the first half or the second (Rao and Sandelius). Only the halves
  // that meet start..stop are followed, so any range costs little more than its own rows.
  void interleave(uint64_t seed, const std::vector<Part>& parts, int64_t total, int64_t start,
                  int64_t stop) {
    start = std::max<int64_t>(start, 0), stop = std::min(stop, total);
    if (start >= stop) return;
    if (total <= kLeafRows) {
      Run leaf[kLeafRows], *end = leaf;
      for (const Part& part : parts)
        for (int64_t i = 0; i < part.length; ++i) *end++ = {part.start + i, part.source, 1};
      shuffle(seed, leaf, total);
      runs.insert(runs.end(), leaf + start, leaf + stop);
      count += stop - start;
      return;
    }
    Random random{seed};
    const uint64_t early_seed = random.next(), late_seed = random.next();
    std::vector<Part> early, late;
    early.reserve(parts.size()), late.reserve(parts.size());
    int64_t middle = 0;
    for (const Part& part : parts) {
      const int64_t heads = random.heads(part.length);
      if (heads) early.push_back({part.source, part.start, heads});
      if (heads < part.length)
        late.push_back({part.source, part.start + heads, part.length - heads});
      middle += heads;
    }
    interleave(early_seed, early, middle, start, stop);
    interleave(late_seed, late, total - middle, start - middle, stop - middle);
  }
};

}  // namespace ringfeed
