// Writes the columns of packed rows, each in one pass.
#pragma once

#include "stack/stack.h"

namespace ringfeed::pack {

// Document `i` takes `sizes[i]` slots from `places[i]` on, and a row's first `used` are all taken.
class PackedRows {
 public:
  PackedRows(const int64_t* places, const int64_t* sizes, int64_t documents, const int64_t* used,
             int64_t rows, int64_t length)
      : places_(places),
        sizes_(sizes),
        used_(used),
        documents_(documents),
        rows_(rows),
        length_(length) {
    require(length > 0 && rows <= INT64_MAX / 8 / length, "the length is out of range");
    for (int64_t i = 0; i < documents; ++i) {
      require(sizes[i] >= 0 && places[i] >= 0 && places[i] <= rows * length - sizes[i],
              "a document lies outside the rows");
    }
    for (int64_t row = 0; row < rows; ++row) {
      require(used[row] >= 0 && used[row] <= length, "a row is overfull");
    }
  }

  // Document `i` is `values[starts[i]:stops[i]]`, cut to its slots, or followed by `eos` to fill
  // them.
  template <class Word>
  void write_values(const int64_t* starts, const int64_t* stops, const uint8_t* values,
                    int64_t values_size, Word eos, Word pad, uint8_t* out, int64_t out_size) const {
    constexpr int64_t kWidth = sizeof(Word);
    require_size(out_size, kWidth);
    for (int64_t i = 0; i < documents_; ++i) {
      stack::check_span(starts[i], stops[i], values_size / kWidth);
      const int64_t copied = std::min(stops[i] - starts[i], sizes_[i]);
      uint8_t* to = out + places_[i] * kWidth;
      if (copied) std::memcpy(to, values + starts[i] * kWidth, copied * kWidth);
      for (int64_t at = copied; at < sizes_[i]; ++at) stack::store(to, at, eos);
    }
    write_padding(pad, out);
  }

  // A position counts from its document's start or, if that is in an earlier row, from its row's:
  // the model sees nothing before it, and no position reaches `length`.
  void write_positions(uint8_t* out, int64_t out_size) const {
    require_size(out_size, sizeof(int64_t));
    for (int64_t i = 0; i < documents_; ++i) {
      for (int64_t place = places_[i], end = place + sizes_[i]; place < end;) {
        const int64_t count = std::min(end - place, length_ - place % length_);
        for (int64_t at = 0; at < count; ++at) stack::store(out, place + at, at);
        place += count;
      }
    }
    write_padding(int64_t(0), out);
  }

  void write_mask(uint8_t* out, int64_t out_size) const {
    require_size(out_size, sizeof(int64_t));
    for (int64_t row = 0; row < rows_; ++row) write_run(int64_t(1), row, 0, used_[row], out);
    write_padding(int64_t(0), out);
  }

 private:
  static void require(bool condition, const char* problem) {
    if (!condition) throw std::invalid_argument(problem);
  }

  void require_size(int64_t size, int64_t width) const {
    require(size == rows_ * length_ * width, "the output has the wrong size");
  }

  template <class Word>
  void write_padding(Word pad, uint8_t* out) const {
    for (int64_t row = 0; row < rows_; ++row) write_run(pad, row, used_[row], length_, out);
  }

  template <class Word>
  void write_run(Word word, int64_t row, int64_t start, int64_t stop, uint8_t* out) const {
    out += row * length_ * sizeof(Word);
    for (int64_t at = start; at < stop; ++at) stack::store(out, at, word);
  }

  const int64_t *places_, *sizes_, *used_;
  int64_t documents_, rows_, length_;
};

}  // namespace ringfeed::pack
