// Finds the cells of a few rows at a time, so that each column is then read from the cache.
#pragma once

#include <stdexcept>
#include <vector>

#include "csv/csv.h"

namespace ringfeed::csv {

struct Fault {
  enum Cause { kCellCount, kMisfit, kNotUtf8, kEscapedQuote, kEmptyRow } cause;
  size_t row;     // its offset in the frame
  size_t number;  // how many cells there are, or which column is at fault
  std::string cell;
};

// A row is `width + 1` bounds, and cell `i` lies strictly between bounds `i` and `i + 1`.
// So a frame's first bound is -1, which wraps.
class Tile {
 public:
  Tile(Text data, size_t width, const Dialect& dialect, bool vectors)
      : data(data), stride(width + 1), dialect_(dialect), vectors_(vectors) {
    if (!width || data.size() > kMaxFrameBytes) throw std::length_error("not a frame of CSV");
    capacity_ = std::min(std::max<size_t>(8, kBounds / stride / 4 * 4), data.size() / width + 1);
    bounds_.resize(capacity_ * stride + 64);  // a block's cells are written before they're counted
  }

  // Moves on to the next rows. Blank ones are left out, as are those that it adds to `faults`.
  bool next(std::vector<Fault>& faults) {
    const size_t first = at_;
    size_t shortest = SIZE_MAX;
    for (rows = 0; rows < capacity_ && at_ < data.size();) {
      uint32_t* const row = &bounds_[rows * stride];
      const size_t start = at_;
      row[0] = static_cast<uint32_t>(start - 1);
      size_t cells = stride - 1, end;
      escaped_ = false;
      if (!split_plain(start, row, end)) {
        cells = split(start, dialect_, row, end);
        if (cells != stride - 1 && dialect_.stray_quotes) {
          cells =
              split(start, {dialect_.delimiter, kNoQuote, true, dialect_.skip_spaces}, row, end);
        }
      }
      at_ = std::min(end + 1, data.size());
      while (end > start && data[end - 1] == '\r') --end;  // text mode on Windows doubles it
      if (end == start) continue;
      if (escaped_) {
        faults.push_back({Fault::kEscapedQuote, start, cells, {}});
      } else if (cells == stride - 1) {
        row[cells] = static_cast<uint32_t>(end);
        shortest = std::min(shortest, end - start);
        ++rows;
      } else if (data.substr(start, end - start).find_first_not_of(" \t\r") != Text::npos) {
        faults.push_back({Fault::kCellCount, start, cells, {}});
      }
    }
    text = data.substr(first, at_ - first);
    may_have_empty = shortest + 2 == stride || dialect_.skip_spaces;
    return at_ > first;
  }

  const uint32_t* bounds(size_t row, size_t column) const {
    return &bounds_[row * stride + column];
  }
  uint32_t start(size_t row) const { return *bounds(row, 0) + 1; }

  Text raw(size_t row, size_t column) const {
    const uint32_t* const bound = bounds(row, column);
    uint32_t begin = bound[0] + 1;
    while (dialect_.skip_spaces && begin < bound[1] && data[begin] == ' ') ++begin;
    return {data.data() + begin, bound[1] - begin};
  }

  // Whether a row is delimiters alone.
  bool is_empty(size_t row) const {
    for (size_t column = 0; column + 1 < stride; ++column) {
      if (!raw(row, column).empty()) return false;
    }
    return stride > 2;
  }

  // The view lasts until the next call.
  Text cell(size_t row, size_t column) { return unquote(raw(row, column), dialect_, scratch_); }

  void drop(const std::vector<bool>& dropped) {
    size_t kept = 0;
    for (size_t row = 0; row < rows; ++row) {
      if (!dropped[row]) std::memmove(&bounds_[kept++ * stride], bounds(row, 0), 4 * stride);
    }
    rows = kept;
  }

  const Text data;
  const size_t stride;
  Text text;  // of these rows
  size_t rows = 0;
  bool may_have_empty = false;  // if not, no row `is_empty`, which is dear to ask of each

 private:
  static constexpr size_t kBounds = 2560;

  size_t split(size_t start, const Dialect& dialect, uint32_t* row, size_t& end) {
    size_t cells = 0;
    end = split_record(data, start, dialect, escaped_, [&](size_t at) {
      if (++cells < stride) row[cells] = static_cast<uint32_t>(at);
    });
    return cells;
  }

  // False if the row has the wrong number of cells, or a doubtful quote. Its last bound stays
  // unset.
  bool split_plain([[maybe_unused]] size_t at, [[maybe_unused]] uint32_t* row,
                   [[maybe_unused]] size_t& end) const {
#if defined(__x86_64__)
    if (vectors_) return split_plain_avx2(at, row, end);
#endif
    return false;
  }

#if defined(__x86_64__)
  __attribute__((target("avx2"))) static uint64_t matches(const char* block, char byte) {
    const auto* halves = reinterpret_cast<const __m256i*>(block);
    const __m256i wanted = _mm256_set1_epi8(byte);
    const uint32_t low =
        _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256(halves), wanted));
    const uint32_t high =
        _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256(halves + 1), wanted));
    return low | uint64_t{high} << 32;
  }

  __attribute__((target("avx2,bmi,popcnt"))) bool split_plain_avx2(size_t at, uint32_t* row,
                                                                   size_t& end) const {
    uint32_t* out = row + 1;
    uint32_t* const last = row + stride - 1;
    const char delimiter = dialect_.delimiter;
    const char quote = dialect_.quote == kNoQuote ? '\n' : dialect_.quote;
    while (at + 64 <= data.size() && out <= last) {
      const char* const block = data.data() + at;
      __builtin_prefetch(block + 1024);
      const uint64_t stops = matches(block, '\n') | matches(block, quote);
      uint64_t ends = matches(block, delimiter) & (stops - 1) & ~stops;
      uint32_t* const next = out + _mm_popcnt_u64(ends);
      do {  // eight at a time, whatever is left, which spares a mispredicted branch
        for (int i = 0; i < 8; ++i, ends = _blsr_u64(ends)) {
          uint32_t bound = static_cast<uint32_t>(at + _tzcnt_u64(ends));
          asm("" : "+r"(bound));  // gathering these into a vector is slower than storing each
          *out++ = bound;
        }
      } while (ends);
      out = next;
      if (!stops) {
        at += 64;
        continue;
      }
      end = at + _tzcnt_u64(stops);
      if (data[end] == '\n') return out == last;
      if (dialect_.stray_quotes || end != out[-1] + 1) return false;
      at = find_close(data, end, false).close + 1;
      if (data[at - 2] == '\\') return false;
    }
    return false;
  }
#endif

  const Dialect dialect_;
  [[maybe_unused]] const bool vectors_;
  size_t capacity_, at_ = 0;
  bool escaped_ = false;  // in the last row that was split
  std::vector<uint32_t> bounds_;
  std::string scratch_;
};

}  // namespace ringfeed::csv
