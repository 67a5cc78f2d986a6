// TFRecord framing. A record is a u64 length, its masked CRC, the payload, and its masked CRC.
#pragma once

#include <stdexcept>
#include <tuple>
#include <vector>

#include "common/bytes.h"
#include "common/crc32c.h"

namespace ringfeed::tfrecord {

constexpr size_t kHeader = 12, kFooter = 4;

// The caller makes sure that a CRC follows `bytes`.
inline bool crc_matches(Span bytes) {
  const uint32_t crc = crc32c::compute(bytes.begin, bytes.size());
  return (crc >> 15 | crc << 17) + 0xA282EAD8 == load<uint32_t>(bytes.end);
}

// Each header gives the next one's place, so a walk waits for memory unless it guesses ahead.
inline void prefetch_header(Span rest, size_t stride) {
  if (stride < rest.size() / 8) __builtin_prefetch(rest.begin + 8 * stride);
}

enum class Stop { kFine, kHeaderCrc, kTooLong };

struct Cut {
  size_t end;  // of whole records
  Stop stop;   // what is wrong with the record at `end`
};

// The end of the first record that ends at or past `target`, or else of the last whole one.
inline Cut cut(Span data, size_t target, uint64_t max_record_bytes) {
  size_t end = 0;
  for (Span rest = data; rest.size() >= kHeader;) {
    if (!crc_matches({rest.begin, rest.begin + 8})) return {end, Stop::kHeaderCrc};
    const uint64_t size = load<uint64_t>(rest.begin);
    if (size > max_record_bytes) return {end, Stop::kTooLong};
    if (size > rest.size() || kHeader + size + kFooter > rest.size()) break;
    prefetch_header(rest, kHeader + size + kFooter);
    end += kHeader + size + kFooter;
    rest.begin = data.begin + end;
    if (end >= target) break;
  }
  return {end, Stop::kFine};
}

// Calls `visit(offset, payload)` for each record of a frame, which `cut` has already checked.
template <class Visit>
inline void for_each_record(Span frame, Visit&& visit) {
  for (Span rest = frame; !rest.empty();) {
    if (rest.size() < kHeader + kFooter ||
        load<uint64_t>(rest.begin) > rest.size() - kHeader - kFooter) {
      throw std::invalid_argument("a frame must hold whole records");
    }
    const Span payload{rest.begin + kHeader, rest.begin + kHeader + load<uint64_t>(rest.begin)};
    prefetch_header(rest, kHeader + payload.size() + kFooter);
    visit(static_cast<size_t>(rest.begin - frame.begin), payload);
    rest.begin = payload.end + kFooter;
  }
}

inline std::vector<int64_t> starts(Span frame) {
  std::vector<int64_t> found;
  for_each_record(frame, [&](size_t offset, Span) { found.push_back(offset); });
  return found;
}

inline size_t count_records(Span frame) {
  size_t count = 0;
  for_each_record(frame, [&](size_t, Span) { ++count; });
  return count;
}

// Fills the buffers of a large_binary array. Returns its length, and the offsets in the frame
// of the records that it leaves out for their CRC.
inline std::tuple<size_t, std::vector<size_t>> copy_payloads(Span frame, int64_t* offsets,
                                                             size_t offset_count, uint8_t* values,
                                                             size_t value_count) {
  if (!offset_count) throw std::invalid_argument("the buffers are too small");
  std::vector<size_t> damaged;
  size_t rows = 0, size = 0;
  offsets[0] = 0;
  for_each_record(frame, [&](size_t offset, Span payload) {
    if (!crc_matches(payload)) return damaged.push_back(offset);
    if (rows + 1 == offset_count || payload.size() > value_count - size) {
      throw std::invalid_argument("the buffers are too small");
    }
    if (!payload.empty()) std::memcpy(values + size, payload.begin, payload.size());
    size += payload.size();
    offsets[++rows] = size;
  });
  return {rows, std::move(damaged)};
}

}  // namespace ringfeed::tfrecord
