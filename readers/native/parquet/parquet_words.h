// The dictionary of an Arrow array of indices, whose rows may come from several row groups.
#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "common/buffer.h"

namespace ringfeed::parquet {

class Words {
 public:
  Buffer ends, text;  // an Arrow array of strings

  size_t count() const { return ends.size / 4 - 1; }

  Words() {
    ends.push<int32_t>(0);
    text.room(0);
  }

  // The first dictionary is kept as it is, and each later one adds the words that are new.
  bool add(const std::vector<std::string_view>& words) {
    std::unordered_map<std::string_view, uint32_t> known;
    size_t size = 0;
    for (const std::string_view word : words) size += word.size();
    if (text.size + size > INT32_MAX) return false;
    text.room(size);  // so that the known words stay where they are
    for (size_t i = 0; i < count(); ++i) known.try_emplace(at(i), i);
    const bool is_first = known.empty();
    numbers_.clear();
    for (const std::string_view word : words) {
      const size_t number = is_first ? count() : known.try_emplace(word, count()).first->second;
      if (!is_first) numbers_.push_back(number);
      if (number < count()) continue;
      text.append(word.data(), word.size());
      ends.push<int32_t>(text.size);
    }
    return true;
  }

  // Turns indices into the dictionary that was last added into indices of these words.
  void renumber(uint32_t* indices, size_t count) const {
    if (numbers_.empty()) return;
    for (size_t i = 0; i < count; ++i) indices[i] = numbers_[indices[i]];
  }

 private:
  std::string_view at(size_t index) const {
    const auto* const bounds = reinterpret_cast<const int32_t*>(ends.data) + index;
    return {reinterpret_cast<const char*>(text.data) + bounds[0], size_t(bounds[1] - bounds[0])};
  }

  std::vector<uint32_t> numbers_;
};

}  // namespace ringfeed::parquet
