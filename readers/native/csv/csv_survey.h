// What the columns of a sample hold.
#pragma once

#include "csv/csv_batch.h"

namespace ringfeed::csv {

// Whether a cell is a number but for a unit, a currency, or a minus that is written another way.
inline bool is_dressed_number(Text cell) {
  static constexpr Text kBefore[] = {" ", "-", "(", "\u2212", "$", "€", "£", "¥", "₹"};
  static constexpr Text kAfter[] = {" kg", " g",  " mg",  " lb",  " oz",  " km",  " m",  " cm",
                                    " mm", " ml", " ms",  " s",   " min", " h",   " kB", " MB",
                                    " GB", " kW", " kWh", " USD", " EUR", " GBP", "°C",  "°F",
                                    "%",   "$",   "€",    "£",    ")",    "-",    " "};
  const size_t size = cell.size();
  for (size_t last = 0; last != cell.size();) {
    last = cell.size();
    for (const Text mark : kBefore) {
      if (cell.substr(0, mark.size()) == mark) cell.remove_prefix(mark.size());
    }
    for (const Text mark : kAfter) {
      const bool ends = cell.size() > mark.size() && cell.substr(cell.size() - mark.size()) == mark;
      if (ends) cell.remove_suffix(mark.size());
    }
  }
  return cell.size() < size && classify(cell, {}) & (kInteger | kReal | kCommaNumber);
}

// Of one column, over any number of frames.
struct Tally {
  static constexpr size_t kFewWords = 16;

  uint32_t seen = 0;
  size_t numbers = 0, others = 0;
  std::vector<std::string> words;  // the other cells, each once, while they are few
  std::vector<std::string> nulls;  // the null values that it holds
  std::string grouping;            // the space in a cell that is a number but for that
  std::string dressed;             // the first cell that is a number but for its sign or unit
  bool is_text = false;            // and no mere column of numbers with a few words among them

  void add(Text cell, const Spelling& spelling) {
    const uint32_t kind = classify(cell, spelling);
    seen |= kind;
    if (kind & (kInteger | kReal)) ++numbers;
    if (!(kind & (kOther | kNullWord))) return;
    cell = trimmed(cell);
    if (kind & kNullWord) {
      if (!is_among(cell, nulls)) nulls.emplace_back(cell);
      return;
    }
    for (const char* space : {" ", "\u00A0", "\u202F"}) {
      const auto is_number = [&](char decimal) {
        return classify(cell, {decimal, {}, space}) & (kInteger | kReal);
      };
      if (cell.find(space) != Text::npos && (is_number('.') || is_number(','))) {
        grouping = space;
        return;
      }
    }
    if (is_dressed_number(cell)) {
      if (dressed.empty()) dressed = cell;
      ++numbers;
      return;
    }
    ++others;
    const bool is_id = Number(cell, spelling.decimal).form != Number::kNone;
    is_text = is_id || (others > 64 && others > numbers);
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
    for (size_t row = 0; tile.may_have_empty && row < tile.rows; ++row) {
      empty_rows += tile.is_empty(row);
    }
  }
  return empty_rows;
}

}  // namespace ringfeed::csv
