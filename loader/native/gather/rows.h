// A choice of rows from several arrays, as runs of neighbours.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "gather/order.h"

namespace ringfeed {

constexpr int64_t kMostRows = int64_t(1) << 48;  // only damage claims more, and sums stay in range

class Rows {
 public:
  std::vector<Run> runs;
  int64_t count = 0;

  bool all_single() const { return count == static_cast<int64_t>(runs.size()); }

  void add(uint32_t source, int64_t start, int64_t length) {
    if (start < 0 || length < 0) throw std::invalid_argument("Arrow offsets are out of order");
    if (start > kMostRows || length > kMostRows - count) {
      throw std::invalid_argument("Arrow data is out of bounds");
    }
    count += length;
    while (length > 0) {
      const int64_t part = std::min<int64_t>(length, UINT32_MAX);
      runs.push_back({start, source, static_cast<uint32_t>(part)});
      start += part;
      length -= part;
    }
  }

  // Rows start..stop of a uniformly random order of all rows of sources first, first + 1, ...
  // Each source must be shuffled already: neighbours in the order take a run of each.
  void add_interleaved(uint64_t seed, uint32_t first, const std::vector<int64_t>& lengths,
                       int64_t start, int64_t stop) {
    std::vector<Part> parts;
    int64_t total = 0;
    for (uint32_t i = 0; i < lengths.size(); ++i) {
      if (lengths[i] > 0) parts.push_back({first + i, 0, lengths[i]});
      total += lengths[i];
    }
    if (start < 0 || start > stop || stop > total) throw std::out_of_range("rows past the window");
    if (runs.empty()) runs.reserve(stop - start);
    interleave(seed, parts, total, start, stop, runs);
    count += stop - start;
  }

  // Any rows of sources first, first + 1, ..., which are numbered through all of them.
  void add_chosen(uint32_t first, const std::vector<int64_t>& lengths, const int64_t* chosen,
                  size_t size) {
    std::vector<int64_t> starts{0};
    for (int64_t length : lengths) starts.push_back(starts.back() + length);
    for (const int64_t* row = chosen; row < chosen + size; ++row) {
      if (*row < 0 || *row >= starts.back()) throw std::out_of_range("rows past the window");
      const auto start = std::upper_bound(starts.begin(), starts.end(), *row) - 1;
      add(first + (start - starts.begin()), *row - *start, 1);
    }
  }

  // Shuffle the rows from number `first` on.
  void shuffle(uint64_t seed, int64_t first) {
    if (first < 0 || first > count) throw std::out_of_range("rows past the end");
    make_single();
    shuffle_runs(seed, runs.data() + first, count - first);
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
    for (const Run& run : runs) {
      for (int64_t row = run.start; row < run.start + run.length; ++row) visit(run.source, row);
    }
  }

 private:
  void make_single() {
    if (all_single()) return;
    std::vector<Run> single(count);
    Run* next = single.data();
    each_row([&](uint32_t source, int64_t row) { *next++ = {row, source, 1}; });
    runs = std::move(single);
  }
};

}  // namespace ringfeed
