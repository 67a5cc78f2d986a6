// A row group's flat columns of 4- and 8-byte numbers, in the plain and dictionary encodings.
// Whatever else it meets, damage included, it declines, and the caller turns to pyarrow.
#pragma once

#include <optional>

#include "common/flat_batch.h"
#include "parquet/parquet_pages.h"

namespace ringfeed::parquet {

struct ColumnSpec {
  int64_t start, stop;
  int codec;
  bool wide, optional;  // 8 bytes rather than 4; may hold nulls
};

class NumberColumn {
 public:
  NumberColumn(const ColumnSpec& spec, int64_t rows)
      : pages_(spec.start, spec.stop, spec.codec),
        width_(spec.wide ? 8 : 4),
        optional_(spec.optional),
        unread_(rows) {}

  size_t width() const { return width_; }

  // `levels` has room for `rows` bytes, rounded up to a multiple of 8.
  bool take(Io& io, size_t rows, Buffers& out, uint8_t* levels, std::vector<uint8_t>& scratch) {
    for (size_t row = 0; row < rows;) {
      while (!left_) {
        if (!next_page(io, scratch)) return false;
      }
      const size_t count = std::min({rows - row, left_, kStride});
      const bool ok = width_ == 8 ? fill<uint64_t>(out, row, count, levels + row)
                                  : fill<uint32_t>(out, row, count, levels + row);
      if (!ok) return false;
      row += count;
      left_ -= count;
    }
    if (!out.nulls) return true;
    std::fill(levels + rows, levels + (rows + 7) / 8 * 8, 0);
    for (size_t row = 0; row < rows; row += 8) {  // gathers eight bytes' low bits into one
      out.validity[row / 8] = static_cast<uint8_t>(load<uint64_t>(levels + row) * kGather >> 56);
    }
    return true;
  }

 private:
  static constexpr size_t kStride = 1024;  // values at a time, so that they stay in the L1 cache
  static constexpr uint64_t kGather = 0x0102040810204080u;

  bool next_page(Io& io, std::vector<uint8_t>& scratch) {
    PageHeader header;
    if (!pages_.next(io, header, page_, scratch) || header.values < 0) return false;
    const bool first = std::exchange(first_, false);
    if (header.type == PageHeader::kDictionary) {
      if (!first || (header.encoding != kPlain && header.encoding != kPlainDictionary)) {
        return false;
      }
      entries_ = header.values;
      dictionary_.swap(page_);
      return entries_ <= header.size / width_;
    }
    if (header.values > unread_) return false;
    unread_ -= header.values;
    left_ = header.values;
    at_ = page_.data();
    end_ = at_ + header.size;
    size_t level_bytes = 0;
    if (header.type == PageHeader::kDataV2) {
      if (header.repetition_bytes) return false;
      level_bytes = header.level_bytes;
    } else if (optional_) {
      if (header.level_encoding != kRle || header.size < 4) return false;
      level_bytes = load<uint32_t>(at_);
      at_ += 4;
    }
    if (level_bytes > static_cast<size_t>(end_ - at_)) return false;
    levels_ = {at_, level_bytes, 1};
    at_ += level_bytes;
    plain_ = header.encoding == kPlain;
    if (plain_) {  // a writer gives up its dictionary for good, and a later index is declined
      dictionary_ = std::vector<uint8_t>();
      entries_ = 0;
    }
    indices_ = {};
    if (!plain_ && at_ < end_) indices_ = {at_ + 1, static_cast<size_t>(end_ - at_ - 1), *at_};
    return plain_ || header.encoding == kPlainDictionary || header.encoding == kRleDictionary;
  }

  template <class T>
  bool fill(Buffers& column, size_t row, size_t count, uint8_t* levels) {
    T* out = reinterpret_cast<T*>(column.values) + row;
    if (!optional_) return values(out, count);
    if (!levels_.take(levels, count)) return false;
    uint16_t present = 0;
    for (size_t i = 0; i < count; ++i) present += levels[i];
    if (present == count) return values(out, count);
    column.nulls += count - present;
    T dense[kStride + 1];
    dense[present] = 0;
    if (!values(dense, present)) return false;
    // A level of 0 or 1 is both the mask and the step, so that nulls cause no mispredictions.
    for (size_t i = 0, next = 0; i < count; ++i) {
      const T level = levels[i];
      out[i] = dense[next] & (0 - level);
      next += level;
    }
    return true;
  }

  template <class T>
  bool values(T* __restrict out, size_t count) {
    if (plain_) {
      if (count * sizeof(T) > static_cast<size_t>(end_ - at_)) return false;
      std::memcpy(out, at_, count * sizeof(T));
      at_ += count * sizeof(T);
      return true;
    }
    uint32_t indices[kStride];
    if (!indices_.take(indices, count)) return false;
    const uint32_t entries = static_cast<uint32_t>(entries_);
    uint32_t outside = 0;  // gathered with no branch, so that the check vectorises
    for (size_t i = 0; i < count; ++i) outside |= indices[i] >= entries;
    if (outside) return false;
    const uint8_t* dictionary = dictionary_.data();
#pragma GCC unroll 8
    for (size_t i = 0; i < count; ++i) out[i] = load<T>(dictionary + indices[i] * sizeof(T));
    return true;
  }

  Pages pages_;
  size_t width_;
  bool optional_, first_ = true, plain_ = true;
  int64_t unread_;                 // rows, in the pages to come
  size_t left_ = 0, entries_ = 0;  // rows of this page; values in the dictionary
  std::vector<uint8_t> page_, dictionary_;
  const uint8_t *at_ = nullptr, *end_ = nullptr;
  Runs<uint8_t, 1> levels_;
  Runs<uint32_t, 32> indices_;
};

class Numbers {
 public:
  Numbers(const std::vector<ColumnSpec>& specs, int64_t rows) {
    for (const ColumnSpec& spec : specs) columns_.emplace_back(spec, rows);
  }

  Numbers(const Numbers&) = delete;  // a column points into its own page

  // The next rows. Once it has declined, it always does.
  std::optional<FlatBatch> take(Io& io, size_t rows) {
    if (std::exchange(declined_, true)) return {};  // also if `io` throws
    constexpr auto aligned = FlatBatch::aligned;
    const size_t bitmap = aligned(rows / 8 + 1);
    size_t size = aligned(rows);
    for (const NumberColumn& column : columns_) size += bitmap + aligned(rows * column.width());
    FlatBatch batch{rows, std::vector<Buffers>(columns_.size()), nullptr};
    uint8_t* levels = batch.allocate(size);
    uint8_t* at = levels + aligned(rows);
    for (size_t i = 0; i < columns_.size(); ++i) {
      Buffers& out = batch.columns[i];
      out.validity = at;
      out.values = at + bitmap;
      at += bitmap + aligned(rows * columns_[i].width());
      if (!columns_[i].take(io, rows, out, levels, scratch_)) return {};
    }
    // The first pages are the dictionaries, which are often far larger than any later one.
    if (std::exchange(first_, false)) scratch_ = std::vector<uint8_t>();
    declined_ = false;
    return batch;
  }

 private:
  std::vector<NumberColumn> columns_;
  std::vector<uint8_t> scratch_;
  bool first_ = true, declined_ = false;
};

}  // namespace ringfeed::parquet
