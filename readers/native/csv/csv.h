// CSV's syntax: where records and cells end, and what a quoted cell holds.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "lines/lines.h"

namespace ringfeed::csv {

constexpr int kNoQuote = -1;
constexpr size_t kMaxFrameBytes = (size_t{1} << 31) - 1;  // Arrow's string offsets are int32

struct Dialect {
  char delimiter = ',';
  int quote = '"';  // an ASCII character, or kNoQuote
  // Every LF ends a record, and a quote is text unless it encloses a whole cell on one line.
  bool stray_quotes = false;
  bool skip_spaces = false;  // those that start a cell. The delimiter is then no space
};

using Text = std::string_view;

inline const uint8_t* bytes(Text text) { return reinterpret_cast<const uint8_t*>(text.data()); }

// The first `a` or `b` at or after `at`, or the size. It is inlined, since most cells are short.
inline size_t find_either(Text data, size_t at, char a, char b) {
#if defined(__x86_64__)
  for (; at + 16 <= data.size(); at += 16) {
    const __m128i block = _mm_loadu_si128(reinterpret_cast<const __m128i*>(data.data() + at));
    const __m128i found =
        _mm_cmpeq_epi8(block, _mm_set1_epi8(a)) | _mm_cmpeq_epi8(block, _mm_set1_epi8(b));
    if (const int mask = _mm_movemask_epi8(found)) return at + __builtin_ctz(mask);
  }
#endif
  while (at < data.size() && data[at] != a && data[at] != b) ++at;
  return at;
}

struct Quoted {
  size_t close;  // the closing quote, or the size if there is none
  bool multiline;
};

inline Quoted find_close(Text data, size_t open, bool stop_at_lf) {
  const char quote = data[open];
  bool multiline = false;
  for (size_t at = open + 1;; ++at) {
    at = find_either(data, at, quote, multiline ? quote : '\n');
    if (at == data.size()) return {at, multiline};
    if (data[at] == '\n') {
      if (stop_at_lf) return {data.size(), true};
      multiline = true;
    } else if (at + 1 < data.size() && data[at + 1] == quote) {
      ++at;
    } else {
      return {at, multiline};
    }
  }
}

inline bool ends_cell(Text data, size_t at, const Dialect& dialect) {
  if (at < data.size() && data[at] == dialect.delimiter) return true;
  while (at < data.size() && data[at] == '\r') ++at;
  return at == data.size() || data[at] == '\n';
}

enum class Stop {
  kNone,
  kInQuote,  // the data ends inside a quoted cell
  kRunaway,  // a quote closes on a later line, in the middle of a cell: it has swallowed rows
  kTooLong,
};

struct Found {
  size_t end;
  Stop stop;
};

// Whether the byte at `at` is the first of a cell, in the record that begins at `start`.
inline bool starts_cell(Text data, size_t start, size_t at, const Dialect& dialect) {
  while (dialect.skip_spaces && at > start && data[at - 1] == ' ') --at;
  return at == start || data[at - 1] == dialect.delimiter;
}

// The LF that ends the record at `start`, or the size. Its first `plain` bytes hold no LF or quote.
inline Found find_record_end(Text data, size_t start, const Dialect& dialect, size_t plain = 0) {
  const bool quotes = dialect.quote != kNoQuote && !dialect.stray_quotes;
  for (size_t at = start + plain;; ++at) {
    at = find_either(data, at, '\n', quotes ? dialect.quote : '\n');
    if (at == data.size() || data[at] == '\n') return {at, Stop::kNone};
    if (!starts_cell(data, start, at, dialect)) continue;
    const Quoted quoted = find_close(data, at, false);
    at = quoted.close;
    if (at == data.size()) return {at, Stop::kInQuote};
    if (quoted.multiline && !ends_cell(data, at + 1, dialect)) return {at, Stop::kRunaway};
  }
}

// A `Cut`, with the reason why the record at `end` isn't whole.
inline Found cut(Text data, size_t target, bool final, size_t limit, const Dialect& dialect) {
  const bool quotes = dialect.quote != kNoQuote && !dialect.stray_quotes;
  size_t end = 0;
  while (end < std::min(target, data.size())) {
    Text plain = data.substr(end, std::min(target - end, limit));
    if (quotes) plain = plain.substr(0, plain.find(static_cast<char>(dialect.quote)));
    const size_t whole = lines::last_end(bytes(plain), plain.size(), '\n');
    end += whole;
    if (end >= std::min(target, data.size())) break;
    const Found record = find_record_end(data, end, dialect, plain.size() - whole);
    if (record.end - end > limit) return {end, Stop::kTooLong};
    if (record.stop != Stop::kNone) return {end, record.stop};
    if (record.end == data.size()) return {final ? data.size() : end, Stop::kNone};
    end = record.end + 1;
  }
  return {end, Stop::kNone};
}

// Where the data's last lines start, if they hold delimiters and no text. Otherwise the size.
inline size_t rows_end(Text data, Text delimiter) {
  if (delimiter.size() != 1) return data.size();
  const char marks[] = {delimiter[0], ' ', '\r', '\n'};
  const size_t last = data.find_last_not_of(Text(marks, 4));
  const size_t end = last == Text::npos ? 0 : std::min(data.find('\n', last), data.size() - 1) + 1;
  return data.find(delimiter[0], end) == Text::npos ? data.size() : end;
}

// Where each record that isn't empty starts.
inline std::vector<int64_t> starts(Text data, const Dialect& dialect) {
  std::vector<int64_t> found;
  for (size_t at = 0, end; at < data.size(); at = end + 1) {
    end = find_record_end(data, at, dialect).end;
    if (data.substr(at, end - at).find_first_not_of('\r') != Text::npos) found.push_back(at);
  }
  return found;
}

// Calls `on_end` with the end of each cell of the record at `at`, and returns the last. It sets
// `escaped` where a quote closes in the middle of a cell, after a backslash.
template <class OnEnd>
size_t split_record(Text data, size_t at, const Dialect& dialect, bool& escaped, OnEnd&& on_end) {
  for (;; ++at) {
    while (dialect.skip_spaces && at < data.size() && data[at] == ' ') ++at;
    if (at < data.size() && static_cast<uint8_t>(data[at]) == dialect.quote) {
      const size_t close = find_close(data, at, dialect.stray_quotes).close;
      if (!dialect.stray_quotes || (close < data.size() && ends_cell(data, close + 1, dialect))) {
        at = close;
        escaped |=
            close < data.size() && data[close - 1] == '\\' && !ends_cell(data, close + 1, dialect);
      }
    }
    at = find_either(data, at, dialect.delimiter, '\n');
    on_end(at);
    if (at == data.size() || data[at] == '\n') return at;
  }
}

// What a cell holds: a view of it, or of `scratch`. If text follows the closing quote, the
// quotes are a part of that text.
inline Text unquote(Text cell, const Dialect& dialect, std::string& scratch) {
  if (cell.empty() || static_cast<uint8_t>(cell[0]) != dialect.quote) return cell;
  const char quote = cell[0];
  size_t at = 1;
  while (at < cell.size() && cell[at] != quote) ++at;
  if (at + 1 == cell.size()) return cell.substr(1, at - 1);
  const size_t close = find_close(cell, 0, false).close;
  if (dialect.stray_quotes && close + 1 != cell.size()) return cell;
  if (cell.find_first_not_of(' ', close + 1) != Text::npos) return cell;
  scratch.resize(cell.size());
  char* out = scratch.data();
  // Of a doubled quote, the second is stepped over with no branch.
  for (at = 1; at < close; at += 1 + (cell[at] == quote)) *out++ = cell[at];
  for (at = close + 1; at < cell.size(); ++at) *out++ = cell[at];
  return {scratch.data(), static_cast<size_t>(out - scratch.data())};
}

}  // namespace ringfeed::csv
