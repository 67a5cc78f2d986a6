// A frame's samples as Arrow columns: one for the keys, and one for each field.
#pragma once

#include <map>
#include <utility>

#include "common/utf8.h"
#include "tar/tar_samples.h"

namespace ringfeed::tar {

constexpr Text kKeyColumn = "__key__";

// Why a sample is left out. `cause` is one of the keys that formats/tar puts into words.
struct Fault {
  const char* cause;
  size_t offset;  // of the member, in its frame
  std::string key, field;
};

// Where each value lies. It holds views of the frame.
class Columns {
 public:
  size_t rows = 0;
  std::vector<Fault> faults;
  std::vector<Fault> links;  // whose cause is "hard" or "symbolic"

  explicit Columns(Text frame, bool stem = false) {
    const auto visit = [&](size_t offset, const Member& member, Name name, bool opens) {
      if (opens) {
        open_.clear();
        dropped_ = false;
        keys_.emplace_back(name.key);
        ++rows;
      }
      if (dropped_) return;
      if (const char* cause = add(frame, member, name)) {
        faults.push_back({cause, offset, std::string(name.key), std::string(name.field)});
        drop_sample();
      }
    };
    const auto on_link = [&](size_t offset, const Member& member, Name name) {
      const char* const kind = member.hard_link ? "hard" : "symbolic";
      links.push_back({kind, offset, std::string(name.key), std::string(name.field)});
    };
    for_each_field(frame, stem, visit, on_link, [] {});
    Cells& keys = columns_[std::string(kKeyColumn)];
    for (size_t row = 0; row < rows; ++row) keys.emplace_back(row, keys_[row]);
  }

  Columns(const Columns&) = delete;

  // The bytes in each column that has a value, by name.
  std::map<std::string, size_t> sizes() const {
    std::map<std::string, size_t> sizes;
    for (const auto& [name, cells] : columns_) {
      for (const auto& cell : cells) sizes[name] += cell.second.size();
    }
    return sizes;
  }

  // Fills a large_binary array: `rows` bits, `rows + 1` offsets, and values. Returns its nulls.
  size_t fill(Text name, uint8_t* validity, int64_t* offsets, uint8_t* values, size_t room) const {
    static const Cells kNone;
    const auto found = columns_.find(name);
    const Cells& cells = found == columns_.end() ? kNone : found->second;
    std::fill_n(validity, (rows + 7) / 8, 0);
    size_t size = 0;
    offsets[0] = 0;
    for (size_t row = 0, next = 0; row < rows; ++row) {
      if (next < cells.size() && cells[next].first == row) {
        const Text value = cells[next++].second;
        if (value.size() > room - size) throw std::invalid_argument("the buffers are too small");
        if (!value.empty()) std::memcpy(values + size, value.data(), value.size());
        size += value.size();
        validity[row / 8] |= 1 << row % 8;
      }
      offsets[row + 1] = static_cast<int64_t>(size);
    }
    return rows - cells.size();
  }

 private:
  using Cells = std::vector<std::pair<size_t, Text>>;  // a row and its value, in order

  // Returns the cause of a fault, or null.
  const char* add(Text frame, const Member& member, Name name) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(member.name.data());
    if (!utf8::is_valid(bytes, member.name.size())) return "utf8";
    if (member.sparse) return "sparse";
    if (name.field == kKeyColumn) return "repeated";
    auto found = columns_.find(name.field);
    if (found == columns_.end()) found = columns_.emplace(name.field, Cells()).first;
    Cells& cells = found->second;
    if (!cells.empty() && cells.back().first == rows - 1) return "repeated";
    cells.emplace_back(rows - 1, frame.substr(member.body, member.size));
    open_.push_back(&cells);
    return nullptr;
  }

  void drop_sample() {
    for (Cells* cells : open_) cells->pop_back();
    keys_.pop_back();
    --rows;
    dropped_ = true;
  }

  std::map<std::string, Cells, std::less<>> columns_;
  std::vector<std::string> keys_;
  std::vector<Cells*> open_;  // the columns that the current sample has a value in
  bool dropped_ = false;
};

}  // namespace ringfeed::tar
