// Walks a frame's lines: validates their UTF-8, passes over blank ones, and notes the bad ones.
#pragma once

#include "json/json_text.h"

namespace ringfeed::json {

// Validated at a time, so that the parser finds these bytes in the cache.
inline constexpr size_t kStrideBytes = 24 << 10;

// Just past the first line feed, or `end`.
inline Text line_end(Text at, Text end) {
  const void* found = at < end ? std::memchr(at, '\n', end - at) : nullptr;
  return found ? static_cast<Text>(found) + 1 : end;
}

// Where the value starts on each line that isn't blank.
inline std::vector<int64_t> starts(Text data, size_t size) {
  std::vector<int64_t> found;
  Cursor cursor(utf8::Simd::kPortable);
  cursor.end = data + size;
  for (cursor.at = data; cursor.at < cursor.end; cursor.at = line_end(cursor.at, cursor.end)) {
    if (cursor.next() != '\n') found.push_back(cursor.at - data);
  }
  return found;
}

// Calls `row(cursor)` at each line's opening brace or, if rows are `bare`, at its value, to read up
// to the line's end. If that throws a Refusal, `undo()` follows. Without `keep_going`, the first
// fault is the last.
template <class Row, class Undo>
std::vector<Fault> for_each_row(Text data, size_t size, bool keep_going, bool bare,
                                utf8::Simd widest, Row&& row, Undo&& undo) {
  std::vector<Fault> faults;
  Cursor cursor(widest);
  const Text end = data + size;
  size_t index = 0;
  for (Text line = data; line < end;) {
    cursor.end = line_end(line + std::min<size_t>(kStrideBytes, end - line), end);
    const bool valid = utf8::is_valid(line, cursor.end - line, widest);
    for (; line < cursor.end; ++index) {
      try {
        if (!valid) {
          const size_t length = line_end(line, end) - line;
          const size_t bad = utf8::first_invalid(line, length);
          if (bad < length) throw Refusal{Cause::kNotUtf8, line + bad};
        }
        cursor.at = line;
        if (const uint8_t first = cursor.next(); first == '{' || (bare && first != '\n')) {
          row(cursor);
        } else if (first != '\n') {
          throw Refusal{Cause::kNotObject, cursor.at};
        }
        line = cursor.at < end ? cursor.at + 1 : cursor.at;
      } catch (const Refusal& refusal) {
        undo();
        const size_t start = line - data, at = refusal.at - data;
        const size_t stop = refusal.end ? refusal.end - data : at;
        faults.push_back({refusal.cause, index, start, at, stop, refusal.node});
        if (!keep_going) return faults;
        line = line_end(line, end);
      }
    }
  }
  return faults;
}

}  // namespace ringfeed::json
