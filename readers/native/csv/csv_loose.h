// Dialects that the fast parser doesn't take. They are framed here, and rewritten as plain CSV.
#pragma once

#include <stdexcept>

#include "csv/csv.h"

namespace ringfeed::csv {

constexpr int kNoEscape = -1;
constexpr Text kAbsent =
    "\xEF\xBF\xBF"
    "absent";  // a cell that a row lacks. U+FFFF is no character

struct LooseDialect {
  std::string delimiter;  // none means any run of spaces and tabs
  int quote = '"';
  bool stray_quotes = false;
  int escape = kNoEscape;  // it protects a quote, itself, a delimiter or a line feed
  bool skip_spaces = false;
};

// Reads one record after another.
class LooseRecords {
 public:
  LooseRecords(Text data, const LooseDialect& dialect) : data_(data), dialect_(dialect) {}

  size_t size() const { return ends_.size(); }
  Text cell(size_t index) const {
    const size_t begin = index ? ends_[index - 1] : 0;
    return Text(text_).substr(begin, ends_[index] - begin);
  }

  // Takes the cells of the record at `start`. It gives the LF that ends it, or the data's size.
  Found read(size_t start) {
    text_.clear();
    ends_.clear();
    for (at_ = start;;) {
      if (dialect_.skip_spaces || dialect_.delimiter.empty()) pass_blanks();
      if (at_ < data_.size() && is_quote(at_)) {
        if (const Stop stop = add_quoted(); stop != Stop::kNone) {
          ends_.push_back(text_.size());
          return {at_, stop};
        }
      }
      while (!ends_cell(at_)) add_character();
      ends_.push_back(text_.size());
      const size_t delimiter = delimiter_at(at_);
      at_ += delimiter;
      if (!delimiter || (dialect_.delimiter.empty() && ends_record(at_))) {
        return {std::min(data_.find('\n', at_), data_.size()), Stop::kNone};
      }
    }
  }

 private:
  bool is_quote(size_t at) const { return static_cast<uint8_t>(data_[at]) == dialect_.quote; }

  void pass_blanks() {
    const bool tabs = dialect_.delimiter.empty();
    while (at_ < data_.size() && (data_[at_] == ' ' || (tabs && data_[at_] == '\t'))) ++at_;
  }

  // The size of the delimiter here, or 0.
  size_t delimiter_at(size_t at) const {
    const std::string& mark = dialect_.delimiter;
    if (mark.empty()) return std::min(data_.find_first_not_of(" \t", at), data_.size()) - at;
    const bool starts = at < data_.size() && data_[at] == mark[0];
    return starts && data_.substr(at, mark.size()) == mark ? mark.size() : 0;
  }

  // A few CRs may precede the line feed.
  bool ends_record(size_t at) const {
    for (int returns = 0; returns < 8 && at < data_.size() && data_[at] == '\r'; ++returns) ++at;
    return at == data_.size() || data_[at] == '\n';
  }

  bool ends_cell(size_t at) const { return ends_record(at) || delimiter_at(at); }

  void add_character() {
    if (static_cast<uint8_t>(data_[at_]) == dialect_.escape && at_ + 1 < data_.size()) {
      const char next = data_[at_ + 1];
      const bool delimits =
          dialect_.delimiter.empty() ? next == ' ' : next == dialect_.delimiter[0];
      if (is_quote(at_ + 1) || next == data_[at_] || next == '\n' || delimits) ++at_;
    }
    text_ += data_[at_++];
  }

  Stop add_quoted() {
    const size_t open = at_++, before = text_.size();
    bool closed = false, multiline = false;
    while (!closed && at_ < data_.size() && !(dialect_.stray_quotes && data_[at_] == '\n')) {
      if (!is_quote(at_)) {
        multiline |= data_[at_] == '\n';
        add_character();
      } else if (++at_ < data_.size() && is_quote(at_)) {
        text_ += data_[at_++];
      } else {
        closed = true;
      }
    }
    if (dialect_.stray_quotes && !(closed && ends_cell(at_))) {  // so the quote is plain text
      at_ = open;
      text_.resize(before);
      return Stop::kNone;
    }
    if (!closed) return Stop::kInQuote;
    if (ends_cell(at_)) return Stop::kNone;
    if (!multiline) {  // if text follows, the quotes are a part of it
      size_t next = at_;
      while (!ends_cell(next) && data_[next] == ' ') ++next;
      if (!ends_cell(next)) text_.replace(before, Text::npos, data_.substr(open, at_ - open));
      return Stop::kNone;
    }
    const bool may_be_cut = data_.find('\n', at_) == Text::npos;  // in the middle of a delimiter
    return may_be_cut ? Stop::kNone : Stop::kRunaway;
  }

  const Text data_;
  const LooseDialect& dialect_;
  size_t at_ = 0;
  std::string text_;
  std::vector<size_t> ends_;
};

// As the plain `cut`.
inline Found cut(Text data, size_t target, bool final, size_t limit, const LooseDialect& dialect) {
  LooseRecords records(data, dialect);
  size_t end = 0;
  while (end < std::min(target, data.size())) {
    const Found record = records.read(end);
    if (record.end - end > limit) return {end, Stop::kTooLong};
    if (record.stop != Stop::kNone) return {end, record.stop};
    if (record.end == data.size()) return {final ? data.size() : end, Stop::kNone};
    end = record.end + 1;
  }
  return {end, Stop::kNone};
}

inline std::vector<int64_t> starts(Text data, const LooseDialect& dialect) {
  LooseRecords records(data, dialect);
  std::vector<int64_t> found;
  for (size_t at = 0, end; at < data.size(); at = end + 1) {
    end = records.read(at).end;
    if (data.substr(at, end - at).find_first_not_of('\r') != Text::npos) found.push_back(at);
  }
  return found;
}

// What is done to rows that aren't as the header says.
struct Mending {
  size_t width = 1;
  bool pads = false;             // a short row gets kAbsent cells
  bool drops_last_cell = false;  // if it is empty, and one too many
  bool drops_empty_rows = false;
};

inline void append_cell(Text cell, bool alone, std::string& out) {
  if (cell.find_first_of(",\"\r\n") == Text::npos && !(alone && cell.empty())) {
    out += cell;
    return;
  }
  out += '"';
  for (const char c : cell) out.append(c == '"' ? 2 : 1, c);
  out += '"';
}

// A frame in the default dialect. Each record stays on its line.
inline std::string tidy(Text data, const LooseDialect& dialect, const Mending& mending) {
  LooseRecords records(data, dialect);
  std::string out;
  out.reserve(data.size() + data.size() / 8);
  for (size_t at = 0, end; at < data.size(); at = end + 1, out += '\n') {
    end = records.read(at).end;
    size_t cells = records.size();
    const Text blanks = mending.width > 1 && cells == 1 ? " \t\r" : "\r";
    if (data.substr(at, end - at).find_first_not_of(blanks) == Text::npos) continue;
    if (mending.drops_last_cell && cells == mending.width + 1 && records.cell(cells - 1).empty()) {
      --cells;
    }
    bool is_empty = mending.drops_empty_rows;
    for (size_t i = 0; is_empty && i < cells; ++i) is_empty = records.cell(i).empty();
    if (is_empty) continue;
    for (size_t i = 0; i < cells; ++i) {
      if (i) out += ',';
      append_cell(records.cell(i), cells == 1, out);
    }
    for (; mending.pads && cells < mending.width; ++cells) (out += ',') += kAbsent;
    if (out.size() > kMaxFrameBytes) throw std::length_error("the rows are too short to pad");
  }
  return out;
}

}  // namespace ringfeed::csv
