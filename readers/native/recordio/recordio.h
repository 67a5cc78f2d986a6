// RecordIO framing: where records end, and their parts joined.
#pragma once

#include <cstdint>
#include <vector>

#include "common/bytes.h"

namespace ringfeed::recordio {

constexpr uint32_t kMagic = 0xCED7230A;
constexpr size_t kHeaderBytes = 8;

enum Flag : uint32_t { kWhole, kFirst, kMiddle, kLast };

// dmlc's writer cuts a payload at each aligned magic number and drops it.
// SageMaker's cuts anywhere.
enum class Dialect : uint8_t { kUnknown, kDmlc, kSageMaker };

enum class Stop : uint8_t { kNone, kBadMagic, kBadFlag, kTooLong };

// Why a record is left out, though the next one can be found.
enum class Cause : uint8_t {
  kAmbiguous,
  kNotDmlc,
  kShortHeader,
  kMalformed,
  kNotUtf8,
  kWrongKind,
  kWrongCount,
  kInexact,
  kNoShape,
  kBadShape,
  kBadKeys,
  kTooWide
};

struct Fault {
  Cause cause;
  size_t offset = 0;
  int64_t column = -1;
  uint64_t found = 0;
};

struct Part {
  uint32_t flag, length;

  explicit Part(const uint8_t* header) {
    const auto word = load<uint32_t>(header + 4);
    flag = word >> 29;
    length = word & ((1u << 29) - 1);
  }
  size_t stored() const { return kHeaderBytes + (size_t{length} + 3) / 4 * 4; }
  bool ends_record() const { return flag == kWhole || flag == kLast; }
};

struct Cut {
  size_t end;
  Stop stop;
};

// The end of the first row that ends at or past `target`, or else of the last whole one. A row is
// `group` records, and `limit` bounds it from its first payload byte to its last.
inline Cut cut(Span data, size_t target, uint64_t limit, size_t group) {
  size_t end = 0, at = 0, records = 0;
  bool open = false;
  while (end < target && data.size() - at >= kHeaderBytes) {
    if (load<uint32_t>(data.begin + at) != kMagic) return {end, Stop::kBadMagic};
    const Part part(data.begin + at);
    if (part.flag > kLast || open != (part.flag >= kMiddle)) return {end, Stop::kBadFlag};
    if (at - end + part.length > limit) return {end, Stop::kTooLong};
    if (part.stored() > data.size() - at) break;
    at += part.stored();
    open = !part.ends_record();
    if (!open && ++records == group) {
      end = at;
      records = 0;
    }
  }
  return {end, Stop::kNone};
}

// The records of a frame that `cut` has accepted. Other bytes end it early, and harmlessly.
class Records {
 public:
  Records(Span frame, Dialect dialect) : frame_(frame), dialect_(dialect) {}

  // Moves to the next record, if there is one.
  bool next() {
    start_ = end_;
    while (frame_.size() - end_ >= kHeaderBytes) {
      const Part part(frame_.begin + end_);
      if (part.stored() > frame_.size() - end_) break;
      end_ += part.stored();
      if (part.ends_record()) return true;
    }
    return false;
  }

  size_t start() const { return start_; }
  size_t end() const { return end_; }

  // The record's bytes, valid until `next`. Throws a Fault if its parts can't be joined.
  Span payload() {
    const Span first = body(start_);
    if (Part(frame_.begin + start_).ends_record()) return first;
    if (dialect_ != Dialect::kSageMaker) {
      const bool possible = could_be_dmlc();
      if (possible && dialect_ == Dialect::kUnknown) throw Fault{Cause::kAmbiguous};
      if (!possible && dialect_ == Dialect::kDmlc) throw Fault{Cause::kNotDmlc};
    }
    joined_.clear();
    joined_.reserve(end_ - start_);
    for (size_t at = start_; at < end_; at += Part(frame_.begin + at).stored()) {
      if (at > start_ && dialect_ == Dialect::kDmlc) {
        joined_.insert(joined_.end(), {0x0A, 0x23, 0xD7, 0xCE});
      }
      joined_.insert(joined_.end(), body(at).begin, body(at).end);
    }
    return {joined_.data(), joined_.data() + joined_.size()};
  }

 private:
  Span body(size_t at) const {
    const uint8_t* begin = frame_.begin + at + kHeaderBytes;
    return {begin, begin + Part(frame_.begin + at).length};
  }

  bool could_be_dmlc() const {
    for (size_t at = start_; at < end_; at += Part(frame_.begin + at).stored()) {
      Span part = body(at);
      if (part.size() % 4 && !Part(frame_.begin + at).ends_record()) return false;
      for (; part.size() >= 4; part.begin += 4) {
        if (load<uint32_t>(part.begin) == kMagic) return false;
      }
    }
    return true;
  }

  Span frame_;
  Dialect dialect_;
  size_t start_ = 0, end_ = 0;
  std::vector<uint8_t> joined_;
};

// Where each row of `group` records starts.
inline std::vector<int64_t> starts(Span frame, size_t group) {
  std::vector<int64_t> found;
  size_t count = 0;
  for (Records records(frame, Dialect::kUnknown); group && records.next(); ++count) {
    if (count % group == 0) found.push_back(records.start());
  }
  return found;
}

}  // namespace ringfeed::recordio
