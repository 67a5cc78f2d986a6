// Chooses a row for each whole document.
//
// Saved loader states name rows that were made here, so every constant and every draw is frozen.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <set>
#include <stdexcept>
#include <vector>

#include "gather/order.h"

namespace ringfeed::pack {

constexpr int kRounds = 4;       // each parts about half of the documents that still share a row
constexpr size_t kOffered = 32;  // documents of one row in an exchange, which bounds its table

using Numbers = std::vector<int64_t>;

struct Row {
  Numbers documents;
  int64_t used = 0;
};

inline void shuffle(Numbers& numbers, Random& random) {
  for (size_t left = numbers.size(); left > 1; --left) {
    std::swap(numbers[left - 1], numbers[random.below(left)]);
  }
}

inline Numbers up_to(int64_t count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// Longest first, each goes to the fullest row that has room. `order` only breaks ties between equal
// sizes, so the number of rows doesn't depend on it.
inline std::vector<Row> best_fit(const int64_t* sizes, Numbers order, int64_t length) {
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return sizes[a] > sizes[b]; });
  std::vector<Row> rows;
  std::set<std::pair<int64_t, int64_t>> rooms;  // a row's room, and its number
  for (const int64_t document : order) {
    const int64_t size = sizes[document];
    auto found = rooms.lower_bound({size, 0});
    if (found == rooms.end()) {
      found = rooms.emplace(length, rows.size()).first;
      rows.emplace_back();
    }
    auto node = rooms.extract(found);
    Row& row = rows[node.value().second];
    row.documents.push_back(document);
    row.used += size;
    node.value().first -= size;
    if (row.used < length) rooms.insert(std::move(node));
  }
  return rows;
}

// Deals the documents of two rows anew, at random, so that both still fit and neither is empty.
//
// Bit `load` of the table's line `i` is set if a first row that holds `load` tokens can end well by
// taking some of the offered documents from the `i`th on. The present deal shows that one can.
class Exchange {
 public:
  Exchange(const int64_t* sizes, int64_t length, Random& random)
      : sizes_(sizes), length_(length), random_(random) {}

  void between(Row& first, Row& second) {
    const int64_t total = first.used + second.used;
    offered_.clear();
    offer(first);
    offer(second);
    shuffle(offered_, random_);
    const int64_t least = std::max<int64_t>(1, total - length_) - first.used;
    const int64_t most = std::min(length_, total - 1) - first.used;
    fill_table(std::max<int64_t>(least, 0), most);
    int64_t load = 0;
    for (size_t i = 0; i < offered_.size(); ++i) {
      const int64_t size = sizes_[offered_[i]];
      const bool may_take = load + size <= most && ends_well(i + 1, load + size);
      const bool takes = may_take && (!ends_well(i + 1, load) || random_.below(2));
      Row& row = takes ? first : second;
      row.documents.push_back(offered_[i]);
      row.used += size;
      if (takes) load += size;
    }
  }

 private:
  void offer(Row& row) {
    Numbers& documents = row.documents;
    for (size_t count = std::min(kOffered, documents.size()); count; --count) {
      std::swap(documents[random_.below(documents.size())], documents.back());
      offered_.push_back(documents.back());
      row.used -= sizes_[documents.back()];
      documents.pop_back();
    }
  }

  void fill_table(int64_t least, int64_t most) {
    words_ = most / 64 + 1;
    table_.resize((offered_.size() + 1) * words_);
    uint64_t* last = line(offered_.size());
    std::fill_n(last, words_, 0);
    std::fill(last + least / 64, last + words_, ~uint64_t(0));
    last[least / 64] &= ~uint64_t(0) << least % 64;
    last[most / 64] &= ~uint64_t(0) >> (63 - most % 64);
    for (size_t i = offered_.size(); i-- > 0;) {
      const uint64_t* next = line(i + 1);
      uint64_t* own = line(i);
      std::copy_n(next, words_, own);
      const int64_t skip = sizes_[offered_[i]] / 64, shift = sizes_[offered_[i]] % 64;
      const int64_t count = words_ - skip;
      for (int64_t at = 0; at < count; ++at) own[at] |= next[at + skip] >> shift;
      if (!shift) continue;
      for (int64_t at = 0; at + 1 < count; ++at) own[at] |= next[at + skip + 1] << (64 - shift);
    }
  }

  uint64_t* line(size_t i) { return table_.data() + i * words_; }
  bool ends_well(size_t i, int64_t load) { return line(i)[load / 64] >> load % 64 & 1; }

  const int64_t* sizes_;
  int64_t length_, words_ = 0;
  Random& random_;
  Numbers offered_;
  std::vector<uint64_t> table_;
};

inline void exchange(std::vector<Row>& rows, const int64_t* sizes, int64_t length, Random& random) {
  Exchange exchange(sizes, length, random);
  Numbers pairs = up_to(rows.size());
  for (int round = 0; round < kRounds; ++round) {
    shuffle(pairs, random);
    for (size_t i = 1; i < pairs.size(); i += 2)
      exchange.between(rows[pairs[i - 1]], rows[pairs[i]]);
  }
}

// Writes where each document starts among all rows' tokens, and gives the tokens in each row.
// A row's documents keep their order, and rows are in that of their first documents.
// A seed other than 0 changes which documents share a row, but never the number of rows.
inline Numbers place(const int64_t* sizes, int64_t count, int64_t length, uint64_t seed,
                     int64_t* places) {
  if (length < 1 || (count && length > INT64_MAX / 2 / count)) {
    throw std::invalid_argument("the length is out of range");
  }
  if (std::any_of(sizes, sizes + count, [=](auto size) { return size < 1 || size > length; })) {
    throw std::invalid_argument("a document is empty, or longer than a row");
  }
  Random random{seed};
  Numbers order = up_to(count);
  if (seed) shuffle(order, random);
  std::vector<Row> rows = best_fit(sizes, std::move(order), length);
  if (seed) exchange(rows, sizes, length, random);

  Numbers row_of(count), number_of(rows.size(), -1), used;
  for (size_t row = 0; row < rows.size(); ++row) {
    for (const int64_t document : rows[row].documents) row_of[document] = row;
  }
  for (int64_t document = 0; document < count; ++document) {
    int64_t& number = number_of[row_of[document]];
    if (number < 0) {
      number = used.size();
      used.push_back(0);
    }
    places[document] = number * length + used[number];
    used[number] += sizes[document];
  }
  return used;
}

}  // namespace ringfeed::pack
