// Gathers strings or bytes for rows that are all runs of one.
#pragma once

#include <cstring>
#include <type_traits>

#include "gather/column.h"
#include "gather/rows.h"

namespace ringfeed {

// `T` is the type of the offsets. There must be a row, and `rows` must outlive this.
template <class T>
class Strings {
 public:
  Strings(const Columns& in, const Rows& rows)
      : first_(rows.runs.data()), last_(first_ + rows.runs.size() - 1) {
    sources_.reserve(in.size());
    for (const Column& c : in) {
      const T* offsets = c.buffer<T>(1) + c.offset;
      const T end = c.buffer<T>(1)[c.array->offset + c.array->length];
      sources_.push_back({offsets, c.buffer<uint8_t>(2), end});
    }
  }

  // The bytes of all the rows, or -1 if any is out of bounds.
  int64_t size() const {
    uint64_t total = 0;
    bool outside = false;
    for (const Run* run = first_; run <= last_; ++run) {
      __builtin_prefetch(offset(ahead(run, 2 * kAhead)));
      const T* at = offset(run);
      // No branch, for speed: bad offsets are rare, and one verdict at the end is enough.
      outside |= (at[0] < 0) | (at[1] < at[0]) | (at[1] > sources_[run->source].end);
      total += static_cast<U>(at[1]) - static_cast<U>(at[0]);
    }
    return outside ? -1 : static_cast<int64_t>(total);
  }

  void write_offsets(T* out) const {
    U total = 0;
    *out++ = 0;
    for (const Run* run = first_; run <= last_; ++run) {
      __builtin_prefetch(offset(ahead(run, 2 * kAhead)));
      const T* at = offset(run);
      total += static_cast<U>(at[1]) - static_cast<U>(at[0]);
      *out++ = total;
    }
  }

  void write_bytes(uint8_t* __restrict out, int64_t room) const {
    for (const Run* run = first_; run <= last_; ++run) {
      const Run* soon = ahead(run, kAhead);
      const uint8_t* text = sources_[soon->source].bytes;
      __builtin_prefetch(text + offset(soon)[0]);
      __builtin_prefetch(text + offset(soon)[1]);
      __builtin_prefetch(out + kWriteAhead, 1);
      const Source& source = sources_[run->source];
      const int64_t start = offset(run)[0], stop = offset(run)[1];
      // A mapped file may have been rewritten since `size` looked.
      if (start < 0 || stop < start || stop > source.end || stop - start > room) return;
      const int64_t length = stop - start;
      if (length <= kShort && room >= kShort && source.end - start >= kShort) {
        std::memcpy(out, source.bytes + start, kShort);  // the next row overwrites the excess
      } else if (length) {
        std::memcpy(out, source.bytes + start, length);
      }
      out += length;
      room -= length;
    }
  }

 private:
  using U = std::make_unsigned_t<T>;
  static constexpr int kAhead = 16, kShort = 32, kWriteAhead = 1024;

  struct Source {
    const T* offsets;
    const uint8_t* bytes;
    int64_t end;
  };

  const T* offset(const Run* run) const { return sources_[run->source].offsets + run->start; }
  const Run* ahead(const Run* run, ptrdiff_t by) const { return run + std::min(by, last_ - run); }

  const Run *first_, *last_;
  std::vector<Source> sources_;
};

}  // namespace ringfeed
