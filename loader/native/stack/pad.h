// Pads ragged rows to one length, converting their values on the way.
#pragma once

#include "stack/stack.h"

namespace ringfeed::stack {

// Converts any number of values, and gives the index of the first that doesn't fit, or -1.
class Conversion {
 public:
  const int64_t from_width, to_width;

  Conversion(char from, char to)
      : from_width(width_of(from)),
        to_width(width_of(to)),
        run_(from == to ? nullptr : converter(from, to)) {}

  int64_t operator()(const uint8_t* from, uint8_t* to, int64_t count) const {
    if (!run_) {
      if (count) std::memcpy(to, from, count * to_width);
      return -1;
    }
    for (int64_t at = 0; at < count; at += kRun) {
      const int misfit =
          run_(from + at * from_width, to + at * to_width, std::min(kRun, count - at));
      if (misfit >= 0) return at + misfit;
    }
    return -1;
  }

 private:
  static constexpr int64_t kRun = 1 << 20;
  Converter run_;
};

// Row `i` is the items from `offsets[i]` up to the next offset, of `item_size` values each.
struct Ragged {
  const int64_t* offsets;
  int64_t rows;
  const uint8_t* values;
  int64_t values_size, item_size;
};

struct Padding {
  int64_t length;    // items in a padded row
  int64_t kept;      // items of a row at most, from its start
  bool left;         // the fill comes first
  const void* fill;  // one converted value
};

// The items in the shortest row and in the longest. Both are 0 if there is no row.
inline std::pair<int64_t, int64_t> extremes(const int64_t* offsets, int64_t rows) {
  int64_t shortest = rows ? INT64_MAX : 0, longest = 0;
  for (int64_t row = 0; row < rows; ++row) {
    check_span(offsets[row], offsets[row + 1], INT64_MAX);
    shortest = std::min(shortest, offsets[row + 1] - offsets[row]);
    longest = std::max(longest, offsets[row + 1] - offsets[row]);
  }
  return {shortest, longest};
}

template <class Word>
void pad_words(const Ragged ragged, const Conversion convert, const Padding padding, uint8_t* out) {
  const int64_t items = ragged.values_size / convert.from_width / ragged.item_size;
  const int64_t slots = padding.length * ragged.item_size;
  const Word fill = load<Word>(padding.fill, 0);
  for (int64_t row = 0; row < ragged.rows; ++row, out += slots * sizeof(Word)) {
    const int64_t start = ragged.offsets[row], end = ragged.offsets[row + 1];
    check_span(start, end, items);
    const int64_t used = std::min(end - start, padding.kept) * ragged.item_size;
    const uint8_t* from = ragged.values + start * ragged.item_size * convert.from_width;
    if (convert(from, out + (padding.left ? slots - used : 0) * sizeof(Word), used) >= 0) {
      throw std::invalid_argument("a value doesn't fit the output's type");
    }
    uint8_t* blank = out + (padding.left ? 0 : used) * sizeof(Word);
    for (int64_t at = 0; at < slots - used; ++at) store(blank, at, fill);
  }
}

// Writes each byte of `out` once.
inline void pad(const Ragged& ragged, const Conversion& convert, const Padding& padding,
                uint8_t* out, int64_t out_size) {
  if (padding.kept < 0 || padding.kept > padding.length || ragged.item_size < 0) {
    throw std::invalid_argument("a size is out of range");
  }
  int64_t size = convert.to_width;
  for (const int64_t factor : {ragged.rows, padding.length, ragged.item_size}) {
    if (__builtin_mul_overflow(size, factor, &size)) throw std::invalid_argument("too many values");
  }
  if (out_size != size) throw std::invalid_argument("the output has the wrong size");
  if (size == 0) return;
  with_word(convert.to_width,
            [&](auto word) { pad_words<decltype(word)>(ragged, convert, padding, out); });
}

}  // namespace ringfeed::stack
