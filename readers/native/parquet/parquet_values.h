// The values of a column's pages: booleans, numbers and strings, plain or in a dictionary.
#pragma once

#include "common/buffer.h"
#include "common/utf8.h"
#include "parquet/parquet_pages.h"

namespace ringfeed::parquet {

constexpr size_t kStride = 1024;  // values at a time, so that they stay in the L1 cache

// Takes the bytes that follow their own length from the start of `rest`.
inline bool take_sized(Span& rest, Span& taken) {
  if (rest.size() < 4) return false;
  const uint32_t size = load<uint32_t>(rest.begin);
  if (size > rest.size() - 4) return false;
  taken = {rest.begin + 4, rest.begin + 4 + size};
  rest.begin = taken.end;
  return true;
}

enum class Content { kNumbers, kBooleans, kBytes, kText };

class Values {
 public:
  // `width` is that of a stored number.
  Values(Content content, size_t width)
      : width_(content == Content::kNumbers ? width : 0),
        is_text_(content == Content::kText),
        are_booleans_(content == Content::kBooleans) {}

  bool set_dictionary(Page page) {
    const PageHeader& header = page.header;
    if (header.encoding != kPlain && header.encoding != kPlainDictionary) return false;
    if (are_booleans_) return false;
    dictionary_ = std::move(page.body);
    entries_ = header.values;
    const Span bytes = dictionary_.bytes;
    if (entries_ > bytes.size() / std::max<size_t>(width_, 4)) return false;
    if (width_) return true;
    strings_.resize(entries_);
    Span rest = bytes;
    uint32_t sizes = 0;
    for (Entry& entry : strings_) {
      Span string;
      if (!take_sized(rest, string)) return false;
      entry = {static_cast<uint32_t>(string.begin - bytes.begin),
               static_cast<uint32_t>(string.size())};
      sizes |= entry.size;
    }
    if (!is_text_) return true;
    // Lengths under 128 are ASCII themselves, so short strings are checked all at once.
    if (sizes < 128) return utf8::is_valid(bytes.begin, rest.begin - bytes.begin);
    return std::all_of(strings_.begin(), strings_.end(), [&](Entry entry) {
      return utf8::is_valid(bytes.begin + entry.start, entry.size);
    });
  }

  // The values of a data page, whose bytes must stay until the next one.
  bool start(int64_t encoding, Span bytes) {
    plain_ = encoding == kPlain;
    rest_ = bytes;
    indices_ = {};
    if (are_booleans_) return start_booleans(encoding, bytes);
    if (plain_) {  // a writer gives up its dictionary for good, and a later index is declined
      dictionary_ = {};
      strings_ = std::vector<Entry>();
      entries_ = 0;
      return true;
    }
    if (!bytes.empty()) indices_ = {bytes.begin + 1, bytes.size() - 1, *bytes.begin};
    return encoding == kPlainDictionary || encoding == kRleDictionary;
  }

  // Up to `kStride` of them.
  template <class T>
  bool take_numbers(T* __restrict out, size_t count) {
    if constexpr (sizeof(T) == 4) {
      if (are_booleans_) return indices_.take(out, count);
    }
    if (plain_) {
      if (count * sizeof(T) > rest_.size()) return false;
      if (count) std::memcpy(out, rest_.begin, count * sizeof(T));
      rest_.begin += count * sizeof(T);
      return true;
    }
    uint32_t indices[kStride];
    if (!take_indices(indices, count)) return false;
    const uint8_t* const dictionary = dictionary_.bytes.begin;
#pragma GCC unroll 8
    for (size_t i = 0; i < count; ++i) out[i] = load<T>(dictionary + indices[i] * sizeof(T));
    return true;
  }

  // Appends up to `kStride` of them to `text`, and gives where each ends there.
  template <class Offset>
  bool take_strings(Offset* __restrict ends, size_t count, Buffer& text) {
    return plain_ ? take_plain(ends, count, text) : take_entries(ends, count, text);
  }

 private:
  static constexpr size_t kShort = 32;  // a string up to this long is copied with what follows it
  static constexpr size_t kMostText = INT32_MAX;

  struct Entry {
    uint32_t start, size;
  };

  static void copy(uint8_t* to, const uint8_t* from, size_t size, const uint8_t* end) {
    if (size <= kShort && static_cast<size_t>(end - from) >= kShort) {
      std::memcpy(to, from, kShort);
    } else {
      std::memcpy(to, from, size);
    }
  }

  bool start_booleans(int64_t encoding, Span bytes) {
    Span runs;
    if (plain_) indices_ = decltype(indices_)::of_bits(bytes);
    if (encoding == kRle && take_sized(bytes, runs)) indices_ = {runs.begin, runs.size(), 1};
    return plain_ || encoding == kRle;
  }

  bool take_indices(uint32_t* indices, size_t count) {
    if (!indices_.take(indices, count)) return false;
    const uint32_t entries = static_cast<uint32_t>(entries_);
    uint32_t outside = 0;  // gathered with no branch, so that the check vectorises
    for (size_t i = 0; i < count; ++i) outside |= indices[i] >= entries;
    return !outside;
  }

  template <class Offset>
  bool take_plain(Offset* __restrict ends, size_t count, Buffer& text) {
    const size_t first = text.size;
    Span rest = rest_, string;
    size_t size = first;
    bool starts_inside = false;  // a character, which would hide a string that ends inside one
    for (size_t i = 0; i < count; ++i) {
      if (!take_sized(rest, string)) return false;
      if (text.capacity - size <= string.size() + kShort) {
        text.size = size;
        text.room(string.size() + kShort);
      }
      copy(text.data + size, string.begin, string.size(), rest.end);
      starts_inside |= !string.empty() && (*string.begin & 0xC0) == 0x80;
      size += string.size();
      ends[i] = static_cast<Offset>(size);
    }
    rest_ = rest;
    text.size = size;
    if (size > kMostText) return false;
    if (!is_text_ || size == first) return true;
    return !starts_inside && utf8::is_valid(text.data + first, size - first);
  }

  template <class Offset>
  bool take_entries(Offset* __restrict ends, size_t count, Buffer& text) {
    uint32_t indices[kStride];
    if (!take_indices(indices, count)) return false;
    const Entry* const entries = strings_.data();
    size_t size = text.size;
    for (size_t i = 0; i < count; ++i)
      ends[i] = static_cast<Offset>(size += entries[indices[i]].size);
    if (size > kMostText) return false;
    uint8_t* to = text.room(size - text.size + kShort);
    const Span from = dictionary_.bytes;
    for (size_t i = 0; i < count; ++i) {
      const Entry entry = entries[indices[i]];
      copy(to, from.begin + entry.start, entry.size, from.end);
      to += entry.size;
    }
    text.size = size;
    return true;
  }

  size_t width_;
  bool is_text_, are_booleans_, plain_ = true;
  Span rest_;
  Runs<uint32_t, 32> indices_;
  Held dictionary_;
  size_t entries_ = 0;
  std::vector<Entry> strings_;
};

}  // namespace ringfeed::parquet
