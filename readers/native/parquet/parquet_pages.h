// The pages of one column chunk: their headers, checksums and compression.
#pragma once

#include <memory>
#include <vector>

#include "parquet/parquet.h"
#include "parquet/parquet_runs.h"

namespace ringfeed::parquet {

// Bytes that stay where they are for as long as any copy of `owner` lives.
struct Held {
  Span bytes;
  std::shared_ptr<void> owner;

  Held part(size_t start, size_t stop) const {
    return {{bytes.begin + start, bytes.begin + stop}, owner};
  }
};

// The file and the library calls that pages need. What they give may have any size.
struct Io {
  virtual ~Io() = default;
  virtual Held read(int64_t offset, size_t size) = 0;
  virtual Held inflate(int codec, const Held& stored, size_t size) = 0;
  virtual bool has_crc(const Held& stored, uint32_t crc) = 0;
};

// A fact that the header doesn't hold is -1.
struct PageHeader {
  enum Type { kData = 0, kDictionary = 2, kDataV2 = 3 };

  int64_t type = -1, size = -1, stored = -1, values = -1, encoding = -1;
  int64_t level_encoding = -1, repetition_encoding = -1;  // of a first-version page
  int64_t level_bytes = -1, repetition_bytes = -1;        // of a second-version one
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
      if (id == 4 && !second) repetition_encoding = value;
      if (id == 5 && second) level_bytes = value;
      if (id == 6 && second) repetition_bytes = value;
      return true;
    });
  }
};

struct Page {
  int64_t offset = 0;  // of its header
  PageHeader header;
  Held levels;  // of a second-version page, which doesn't compress them
  Held body;
};

class Pages {
 public:
  static constexpr int kUncompressed = 0, kSnappy = 1;

  Pages(int64_t start, int64_t stop, int codec)
      : start_(start),
        at_(start),
        stop_(stop),
        codec_(codec),
        is_read_whole_(start >= 0 && stop >= start && stop - start <= kSmall) {}

  // A small column is read at once, unless only some of its pages are wanted.
  void read_page_by_page() { is_read_whole_ = false; }

  // Pages of more bytes than this are declined.
  void limit(int64_t largest) { largest_ = std::min(largest, kLargest); }

  void jump(int64_t offset) {
    at_ = offset;
    head_.clear();
  }

  // Passes over a page, and gives only its header.
  bool pass(Io& io, Page& page) {
    Held stored;
    return read_stored(io, page, stored);
  }

  bool next(Io& io, Page& page) {
    Held stored;
    if (!read_stored(io, page, stored)) return false;
    const PageHeader& header = page.header;
    int64_t plain = 0;
    if (header.type == PageHeader::kDataV2) {
      if (std::min(header.level_bytes, header.repetition_bytes) < 0) return false;
      if (std::max(header.level_bytes, header.repetition_bytes) > kLargest) return false;
      plain = header.level_bytes + header.repetition_bytes;
      if (plain > std::min(header.size, header.stored)) return false;
      page.levels = stored.part(0, plain);
    }
    page.body = stored.part(plain, header.stored);
    const int64_t size = header.size - plain;
    if (codec_ != kUncompressed && header.compressed && !page.body.bytes.empty()) {
      if (codec_ == kSnappy && snappy_size(page.body.bytes.begin, page.body.bytes.size()) != size) {
        return false;
      }
      const size_t stored_size = page.body.bytes.size();
      page.body = codec_ == kSnappy && is_one_literal(page.body.bytes, size)
                      ? page.body.part(stored_size - size, stored_size)
                      : io.inflate(codec_, page.body, size);
    }
    return page.body.bytes.size() == static_cast<size_t>(size);
  }

 private:
  static constexpr int64_t kHeaderBytes = 256, kLongHeaderBytes = 16 << 10, kLargest = 512 << 20;
  static constexpr int64_t kSmall = 256 << 10;

  Held read_here(Io& io, size_t size) {
    if (!is_read_whole_) return io.read(at_, size);
    if (!whole_.owner) whole_ = io.read(start_, stop_ - start_);
    const size_t held = whole_.bytes.size(), from = at_ - start_;
    return whole_.part(std::min(from, held), std::min(from + size, held));
  }

  // A page is read with the next one's header, which saves a read.
  bool read_stored(Io& io, Page& page, Held& stored) {
    page = {};
    page.offset = at_;
    PageHeader& header = page.header;
    if (at_ < 0 || at_ >= stop_) return false;
    if (head_.empty()) keep_head(read_here(io, std::min(kHeaderBytes, stop_ - at_)).bytes);
    if (!read_header(header)) {  // its statistics may hold long strings
      keep_head(read_here(io, std::min(kLongHeaderBytes, stop_ - at_)).bytes);
      if (!read_header(header)) return false;
    }
    if (std::min(header.size, header.stored) < 0 || header.stored > stop_ - at_) return false;
    if (std::max(header.size, header.stored) > largest_) return false;
    const size_t size = std::min(header.stored + kHeaderBytes, stop_ - at_);
    const Held read = read_here(io, size);
    if (read.bytes.size() != size) return false;
    at_ += header.stored;
    keep_head(read.part(header.stored, size).bytes);
    stored = read.part(0, header.stored);
    if (at_ == stop_) whole_ = {};
    return !header.has_crc || io.has_crc(stored, static_cast<uint32_t>(header.crc));
  }

  void keep_head(Span bytes) { head_.assign(bytes.begin, bytes.end); }

  bool read_header(PageHeader& header) {
    Thrift in(head_.data(), head_.size());
    header = {};
    header.read(in);
    if (in.ok()) at_ += in.at() - head_.data();
    return in.ok();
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

  // Snappy stores a small page that it can't shorten as it is, after its size and a literal's tag.
  static bool is_one_literal(Span stored, size_t size) {
    if (size <= 256 || size > 65536) return false;
    const size_t lead = (size < 16384 ? 2 : 3) + 3;
    if (stored.size() != lead + size || stored.begin[lead - 4] >= 128) return false;
    return stored.begin[lead - 3] == 61 << 2 && load<uint16_t>(stored.begin + lead - 2) == size - 1;
  }

  int64_t start_, at_, stop_;
  int64_t largest_ = kLargest;
  int codec_;
  bool is_read_whole_;
  Held whole_;
  std::vector<uint8_t> head_;  // the bytes from `at_` on
};

}  // namespace ringfeed::parquet
