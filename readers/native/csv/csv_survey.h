// What the columns of a sample hold.
#pragma once

#include "csv/csv_batch.h"

namespace ringfeed::csv {

// Of one column, over any number of frames.
struct Tally {
  static constexpr size_t kFewWords = 4;

  uint32_t seen = 0;
  size_t numbers = 0, others = 0;
  std::vector<std::string> words;  // the other cells, each once, while they are few
  std::string grouping;            // the space in a cell that is a number but for that
  bool is_text = false;            // and no mere column of numbers with a few words among them

  void add(Text cell, const Spelling& spelling) {
    const uint32_t kind = classify(cell, spelling);
    seen |= kind;
    if (kind & (kInteger | kReal)) ++numbers;
    if (!(kind & kOther)) return;
    cell = trimmed(cell);
    for (const char* space : {" ", "\u00A0", "\u202F"}) {
      const auto is_number = [&](char decimal) {
        return classify(cell, {decimal, {}, space}) & (kInteger | kReal);
      };
      if (cell.find(space) != Text::npos && (is_number('.') || is_number(','))) {
        grouping = space;
        return;
      }
    }
    ++others;
    const size_t first = cell.find_first_not_of("+-.");
    is_text = (first != Text::npos && is_digit(cell[first])) || (others > 64 && others > numbers);
    if (is_among(cell, words)) return;
    is_text |= words.size() == kFewWords || cell.size() > 80;
    if (!is_text) words.emplace_back(cell);
  }
};

// Adds a frame to the tally of each of the plan's columns, and counts its rows of delimiters alone.
// Rows with a fault don't count.
inline size_t survey(const Plan& plan, Text data, const std::vector<Tally*>& tallies) {
  size_t empty_rows = 0;
  std::vector<Fault> faults;
  for (Tile tile(data, plan.width, plan.dialect, plan.vectors); tile.next(faults); faults.clear()) {
    for (size_t i = 0; i < plan.columns.size(); ++i) {
      Tally& tally = *tallies.at(i);
      for (size_t row = 0; row < tile.rows && !tally.is_text; ++row) {
        tally.add(tile.cell(row, plan.columns[i].cell), plan.spelling);
      }
    }
    for (size_t row = 0; row < tile.rows; ++row) {
      if (*tile.bounds(row, plan.width) - tile.start(row) == plan.width - 1) ++empty_rows;
    }
  }
  return empty_rows;
}

}  // namespace ringfeed::csv
