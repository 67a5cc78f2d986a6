// The pages of one column chunk: their headers, checksums and compression.
#pragma once

#include <vector>

#include "parquet/parquet.h"
#include "parquet/parquet_runs.h"

namespace ringfeed::parquet {

// The file and the library calls that pages need. Each is false unless it did just what was asked.
struct Io {
  virtual ~Io() = default;
  virtual bool read(int64_t offset, uint8_t* out, size_t size) = 0;
  virtual bool inflate(int codec, const uint8_t* in, size_t stored, uint8_t* out, size_t size) = 0;
  virtual bool has_crc(const uint8_t* data, size_t size, uint32_t crc) = 0;
};

// A fact that the header doesn't hold is -1.
struct PageHeader {
  enum Type { kData = 0, kDictionary = 2, kDataV2 = 3 };

  int64_t type = -1, size = -1, stored = -1, values = -1, encoding = -1;
  int64_t level_encoding = -1;                      // of a first-version page
  int64_t level_bytes = -1, repetition_bytes = -1;  // of a second-version one
  int64_t crc = 0;
  bool has_crc = false, compressed = true;

  void read(Thrift& in) {
    int64_t described = -1;
    in.fields([&](int id, int kind) {
      if (kind == Thrift::kStruct && (id == 5 || id == 7 || id == 8)) {
        if (described >= 0) in.fail();
        if (id == 5) described = kData;
        if (id == 7) described = kDictionary;
        if (id == 8) described = kDataV2;
        read_details(in, described);
        return true;
      }
      if (kind != Thrift::kI32 || id < 1 || id > 4) return false;
      const int64_t value = in.integer();
      if (id == 1) type = value;
      if (id == 2) size = value;
      if (id == 3) stored = value;
      if (id == 4) {
        crc = value;
        has_crc = true;
      }
      return true;
    });
    if (described != type) in.fail();
  }

 private:
  void read_details(Thrift& in, int64_t described) {
    const bool second = described == kDataV2;
    in.fields([&](int id, int kind) {
      if (second && id == 7 && kind == Thrift::kFalse) compressed = false;
      if (kind != Thrift::kI32) return false;
      const int64_t value = in.integer();
      if (id == 1) values = value;
      if (id == (second ? 4 : 2)) encoding = value;
      if (id == 3 && !second) level_encoding = value;
      if (id == 5 && second) level_bytes = value;
      if (id == 6 && second) repetition_bytes = value;
      return true;
    });
  }
};

class Pages {
 public:
  static constexpr int kUncompressed = 0, kSnappy = 1;

  Pages(int64_t start, int64_t stop, int codec) : at_(start), stop_(stop), codec_(codec) {}

  // The next page's header, and in `body` its bytes, decompressed and followed by padding.
  bool next(Io& io, PageHeader& header, std::vector<uint8_t>& body, std::vector<uint8_t>& scratch) {
    if (at_ < 0 || at_ >= stop_) return false;
    if (head_.empty() && !fetch(io, head_, 0)) return false;
    Thrift in(head_.data(), head_.size());
    header = {};
    header.read(in);
    if (!in.ok()) return false;
    at_ += in.at() - head_.data();
    const int64_t size = header.size, stored = header.stored;
    if (std::min(size, stored) < 0 || std::max(size, stored) > kLargest) return false;
    if (stored > stop_ - at_ || !fetch(io, scratch, stored)) return false;
    at_ += stored;
    head_.assign(scratch.begin() + stored, scratch.end());
    const uint8_t* data = scratch.data();
    if (header.has_crc && !io.has_crc(data, stored, static_cast<uint32_t>(header.crc))) {
      return false;
    }

    int64_t plain = header.type == PageHeader::kDataV2 ? header.level_bytes : 0;
    if (plain < 0 || plain > std::min(size, stored)) return false;
    if (codec_ == kUncompressed || !header.compressed) plain = stored;
    if (plain == stored && size != stored) return false;
    body.resize(size + kPadding);
    std::copy_n(data, plain, body.data());
    if (plain == stored) return true;
    if (codec_ == kSnappy && snappy_size(data + plain, stored - plain) != size - plain) {
      return false;
    }
    return io.inflate(codec_, data + plain, stored - plain, body.data() + plain, size - plain);
  }

 private:
  static constexpr int64_t kHeaderBytes = 256, kLargest = 64 << 20;

  // `size` bytes, and with them the next header, which saves a read.
  bool fetch(Io& io, std::vector<uint8_t>& out, int64_t size) {
    out.resize(std::min(size + kHeaderBytes, stop_ - at_));
    return io.read(at_, out.data(), out.size());
  }

  // Arrow's Snappy codec doesn't report filling only part of its output.
  static int64_t snappy_size(const uint8_t* data, int64_t stored) {
    int64_t size = 0;
    for (int64_t i = 0; i < std::min<int64_t>(stored, 5); ++i) {
      size |= static_cast<int64_t>(data[i] & 127) << 7 * i;
      if (data[i] < 128) return size;
    }
    return -1;
  }

  int64_t at_, stop_;
  int codec_;
  std::vector<uint8_t> head_;  // the bytes from `at_` on
};

}  // namespace ringfeed::parquet
