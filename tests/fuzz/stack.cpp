// Stacking and padding of columns of every type and wrapping, whose offsets may be wrong.
#include "stack/stack.h"

#include "check.h"
#include "choices.h"
#include "stack/pad.h"

using namespace ringfeed::stack;
using fuzz::Choices;

namespace {

constexpr char kCodes[] = "cCsSiIlLeEfgbn";

Level level_of(Choices& choose, char code, int64_t length) {
  Level level{nullptr, nullptr, choose.below(10), length};
  const int64_t total = level.offset + length;
  if (code == 'n') return level;
  if (choose.flag()) level.validity = choose.bits(total);
  if (code == 'b') {
    level.data = choose.bits(total);
    return level;
  }
  uint8_t* data = choose.bytes(total * width_of(code));
  if (choose.flag()) {  // small values, which other types can hold
    for (int64_t at = 0; at < total * width_of(code); ++at) data[at] &= at % width_of(code) ? 0 : 1;
  }
  level.data = data;
  return level;
}

Column column_of(Choices& choose, char target, int64_t rows) {
  Column column;
  column.code = choose.flag() ? target : kCodes[choose.below(14)];
  column.wrap = Wrap(choose.below(4));
  column.masked = choose.flag();
  if (column.wrap == Wrap::kNone) {
    column.rows = column.values = level_of(choose, column.code, rows);
    return column;
  }
  column.rows = {nullptr, nullptr, choose.below(10), rows};
  int64_t items = column.rows.offset + rows;
  if (choose.flag()) column.rows.validity = choose.bits(items);
  if (column.wrap != Wrap::kSingle) {
    const int64_t shortest = choose.below(2), longest = choose.rarely() ? 2 : 1;
    std::vector<int64_t> offsets = choose.offsets(items, shortest, longest);
    items = offsets.back() + choose.below(2);
    choose.spoil(offsets);
    column.rows.data = choose.integers(offsets, column.wrap == Wrap::kList ? 4 : 8);
  }
  if (items && choose.rarely()) --items;
  column.values = level_of(choose, column.code, items);
  return column;
}

// The value of a row that needs no conversion, or null if it is missing.
const uint8_t* value_of(const Column& column, int64_t row) {
  const int64_t start = list_start(column, row);
  const bool is_empty = list_start(column, row + 1) == start;
  if (!is_valid(column.rows, row) || is_empty || !is_valid(column.values, start)) return nullptr;
  return column.values.data + (column.values.offset + start) * width_of(column.code);
}

void check_stack(Choices& choose) {
  const char code = kCodes[choose.below(13)];
  const int64_t rows = choose.below(8) ? choose.below(80) : choose.below(3 * kTileRows);
  std::vector<Column> columns(1 + choose.below(2 * kGroup));
  for (Column& column : columns) column = column_of(choose, code, rows);
  const int64_t width = width_of(code), count = columns.size(), size = rows * count * width;
  const uint8_t* fill = choose.below(4) ? choose.bytes(width) : nullptr;
  const auto out = fuzz::exact<uint8_t>(size);
  if (const auto failure = stack(columns, rows, code, fill, out.get(), size)) {
    CHECK(failure->column < count && 0 <= failure->row && failure->row < rows);
    return;
  }
  const uint8_t zero[8] = {};
  for (int64_t c = 0; c < count; ++c) {
    if (columns[c].code != code || code == 'b') continue;
    for (int64_t row = 0; row < rows; ++row) {
      const uint8_t* expected = value_of(columns[c], row);
      if (!expected) expected = fill ? fill : zero;
      CHECK(!std::memcmp(&out[(row * count + c) * width], expected, width));
    }
  }
}

void check_pad(Choices& choose) {
  const char from = kCodes[choose.below(12)], to = choose.flag() ? from : kCodes[choose.below(12)];
  const Conversion convert(from, to);
  const int64_t rows = choose.below(20), item = choose.below(5), length = choose.below(12);
  const int64_t width = convert.to_width, slots = length * item;
  std::vector<int64_t> offsets = choose.offsets(rows, 0, 14);
  const int64_t values_size = offsets.back() * item * convert.from_width;
  choose.spoil(offsets);
  const uint8_t *values = choose.bytes(values_size), *fill = choose.bytes(width);
  const Padding padding{length, choose.below(length + 2), choose.flag(), fill};
  const auto out = fuzz::exact<uint8_t>(rows * slots * width);
  if (choose.flag()) extremes(offsets.data(), rows);
  pad({offsets.data(), rows, values, values_size, item}, convert, padding, out.get(),
      rows * slots * width);
  for (int64_t at = 0; from == to && at < rows * slots; ++at) {
    const int64_t row = at / slots;
    const int64_t used = std::min(offsets[row + 1] - offsets[row], padding.kept) * item;
    const int64_t place = at % slots - (padding.left ? slots - used : 0);
    const bool is_value = 0 <= place && place < used;
    const uint8_t* expected = is_value ? values + (offsets[row] * item + place) * width : fill;
    CHECK(!std::memcmp(&out[at * width], expected, width));
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  Choices choose(input, size);
  try {
    if (choose.below(8)) {
      check_stack(choose);
    } else {
      check_pad(choose);
    }
  } catch (const std::invalid_argument&) {  // wrong offsets were refused
  }
  return 0;
}
