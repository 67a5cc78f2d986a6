// The seeded orders of rows: a permutation, a shuffle, and an interleaving of several sources.
//
// Saved loader states name positions in these orders, so every constant and every draw here is
// frozen. They use integers only, and must give the same result in every release and on every
// machine.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace ringfeed {

inline uint64_t scramble(uint64_t x) {  // SplitMix64's finaliser
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9u;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBu;
  return x ^ (x >> 31);
}

struct Random {
  uint64_t state;

  uint64_t next() {
    state += 0x9E3779B97F4A7C15u;
    return scramble(state);
  }
  uint64_t below(uint64_t n) { return static_cast<unsigned __int128>(next()) * n >> 64; }

  int64_t heads(int64_t tosses) {
    int64_t count = 0;
    for (; tosses >= 64; tosses -= 64) count += __builtin_popcountll(next());
    return tosses ? count + __builtin_popcountll(next() >> (64 - tosses)) : count;
  }
};

// Replaces each index by that element of a seeded permutation of 0..size, without building it: a
// Feistel network over the next even power of two, applied until the result is in range.
// One index's rounds must wait for each other, so many indices take each round together.
inline void permute(uint64_t seed, uint64_t size, int64_t* indices, size_t count) {
  constexpr size_t kTogether = 256;
  int half = 3;
  while (half < 32 && (uint64_t{1} << 2 * half) < size) ++half;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  for (size_t first = 0; first < count; first += kTogether) {
    int64_t* unsettled[kTogether];
    size_t remaining = std::min(kTogether, count - first);
    for (size_t i = 0; i < remaining; ++i) unsettled[i] = indices + first + i;
    while (remaining) {
      for (uint64_t round = 0; round < 8; ++round) {
        for (size_t i = 0; i < remaining; ++i) {
          const uint64_t index = *unsettled[i], left = index >> half, right = index & mask;
          const uint64_t drawn = scramble(seed + (right << 3 | round) * 0x9E3779B97F4A7C15u);
          *unsettled[i] = right << half | ((left + drawn) & mask);
        }
      }
      size_t outside = 0;
      for (size_t i = 0; i < remaining; ++i) {
        unsettled[outside] = unsettled[i];
        outside += static_cast<uint64_t>(*unsettled[i]) >= size;
      }
      remaining = outside;
    }
  }
}

struct Run {
  int64_t start;
  uint32_t source, length;  // never empty
};

inline void shuffle_runs(uint64_t seed, Run* runs, int64_t size) {
  Random random{seed};
  for (; size > 1; --size) std::swap(runs[size - 1], runs[random.below(size)]);
}

// The rows that one source has in a stretch of an interleaving.
struct Part {
  uint32_t source;
  int64_t start, length;
};

constexpr int64_t kLeafRows = 2048;  // a stretch up to this long is shuffled whole

// Appends rows start..stop of a random order of the parts' `total` rows to `out`, a run for each.
// Every row tosses a coin for the first half or the second (Rao and Sandelius). Only the halves
// that meet start..stop are followed, so any range costs little more than its own rows.
inline void interleave(uint64_t seed, const std::vector<Part>& parts, int64_t total, int64_t start,
                       int64_t stop, std::vector<Run>& out) {
  start = std::max<int64_t>(start, 0);
  stop = std::min(stop, total);
  if (start >= stop) return;
  if (total <= kLeafRows) {
    Run leaf[kLeafRows];
    Run* end = leaf;
    for (const Part& part : parts) {
      for (int64_t i = 0; i < part.length; ++i) *end++ = {part.start + i, part.source, 1};
    }
    shuffle_runs(seed, leaf, total);
    out.insert(out.end(), leaf + start, leaf + stop);
    return;
  }
  Random random{seed};
  const uint64_t early_seed = random.next(), late_seed = random.next();
  std::vector<Part> early, late;
  early.reserve(parts.size());
  late.reserve(parts.size());
  int64_t middle = 0;
  for (const Part& part : parts) {
    const int64_t heads = random.heads(part.length);
    if (heads) early.push_back({part.source, part.start, heads});
    if (heads < part.length) late.push_back({part.source, part.start + heads, part.length - heads});
    middle += heads;
  }
  interleave(early_seed, early, middle, start, stop, out);
  interleave(late_seed, late, total - middle, start - middle, stop - middle, out);
}

}  // namespace ringfeed
