// The values of a column's pages: booleans, numbers and strings, in each of their encodings.
#pragma once

#include "common/buffer.h"
#include "common/utf8.h"
#include "parquet/parquet_encodings.h"
#include "parquet/parquet_numbers.h"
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

class Values {
 public:
  // `width` is that of a stored number, and 0 for strings and booleans.
  Values(Content content, size_t width) : content_(content), width_(width) {}

  bool set_dictionary(Page page) {
    const PageHeader& header = page.header;
    if (header.encoding != kPlain && header.encoding != kPlainDictionary) return false;
    if (are_booleans()) return false;
    dictionary_ = std::move(page.body);
    entries_ = header.values;
    is_converted_ = false;
    const Span bytes = dictionary_.bytes;
    if (entries_ > bytes.size() / (width_ ? width_ : 4)) return false;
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
    if (!is_text()) return true;
    // Lengths under 128 are ASCII themselves, so short strings are checked all at once.
    if (sizes < 128) return utf8::is_valid(bytes.begin, rest.begin - bytes.begin);
    return std::all_of(strings_.begin(), strings_.end(), [&](Entry entry) {
      return utf8::is_valid(bytes.begin + entry.start, entry.size);
    });
  }

  // A data page's `most` or fewer values, whose bytes must stay until the next one.
  bool start(int64_t encoding, Span bytes, size_t most) {
    has_indices_ = encoding == kPlainDictionary || encoding == kRleDictionary;
    has_sizes_ = encoding == kDeltaLengths || encoding == kDeltaPrefixes;
    rest_ = bytes;
    indices_ = {};
    if (are_booleans()) return start_booleans(encoding, bytes);
    if (has_indices_) {
      if (!bytes.empty()) indices_ = {bytes.begin + 1, bytes.size() - 1, *bytes.begin};
      return true;
    }
    dictionary_ = {};  // a writer gives it up for good, and a later index is declined
    strings_ = std::vector<Entry>();
    entries_ = 0;
    return encoding == kPlain || undo(encoding, most);
  }

  // Up to `kStride` of them.
  template <class T>
  bool take_numbers(T* __restrict out, size_t count) {
    if (!has_indices_) {
      if (count * width_ > rest_.size()) return false;
      rest_.begin += count * width_;
      return convert(content_, width_, rest_.begin - count * width_, count, out);
    }
    uint32_t indices[kStride];
    if (!take_indices(indices, count) || !has_converted_dictionary<T>()) return false;
    const uint8_t* const dictionary = dictionary_.bytes.begin;
#pragma GCC unroll 8
    for (size_t i = 0; i < count; ++i) out[i] = load<T>(dictionary + indices[i] * sizeof(T));
    return true;
  }

  bool take_booleans(uint8_t* out, size_t count) { return booleans_.take(out, count); }

  // Appends up to `kStride` of them to `text`, and gives where each ends there.
  template <class Offset>
  bool take_strings(Offset* __restrict ends, size_t count, Buffer& text) {
    if (has_indices_) return take_entries(ends, count, text);
    return has_sizes_ ? take_joined(ends, count, text) : take_plain(ends, count, text);
  }

  bool take_indices(uint32_t* indices, size_t count) {
    if (!indices_.take(indices, count)) return false;
    const uint32_t entries = static_cast<uint32_t>(entries_);
    uint32_t outside = 0;  // gathered with no branch, so that the check vectorises
    for (size_t i = 0; i < count; ++i) outside |= indices[i] >= entries;
    return !outside;
  }

  // The dictionary's strings, which stay until the next one.
  std::vector<std::string_view> words() const {
    std::vector<std::string_view> words;
    for (const Entry entry : strings_) {
      words.push_back(dictionary_.bytes.text().substr(entry.start, entry.size));
    }
    return words;
  }

 private:
  static constexpr size_t kShort = 32;  // a string up to this long is copied with what follows it
  static constexpr size_t kMostText = INT32_MAX;

  struct Entry {
    uint32_t start, size;
  };

  bool is_text() const { return content_ == Content::kText || content_ == Content::kWords; }
  bool are_booleans() const { return content_ == Content::kBooleans; }

  static void copy(uint8_t* to, const uint8_t* from, size_t size, const uint8_t* end) {
    if (size <= kShort && static_cast<size_t>(end - from) >= kShort) {
      std::memcpy(to, from, kShort);
    } else {
      std::memcpy(to, from, size);
    }
  }

  bool start_booleans(int64_t encoding, Span bytes) {
    Span runs;
    booleans_ = {};
    if (encoding == kPlain) booleans_ = decltype(booleans_)::of_bits(bytes);
    if (encoding == kRle && take_sized(bytes, runs)) booleans_ = {runs.begin, runs.size(), 1};
    return encoding == kPlain || encoding == kRle;
  }

  // Leaves plain numbers in `rest_`, or strings end to end whose sizes are in `sizes_`.
  bool undo(int64_t encoding, size_t most) {
    const auto undone = std::make_shared<Buffer>(), sizes = std::make_shared<Buffer>();
    bool ok = false;
    if (has_sizes_) {
      ok = !width_ && (encoding == kDeltaLengths ? undo_deltas<uint32_t>(rest_, most, *sizes)
                                                 : undo_prefixes(rest_, most, *sizes, *undone));
    } else if (encoding == kByteStreams) {
      ok = undo_streams(rest_, width_, *undone);
    } else if (encoding == kDeltas && content_ != Content::kBigEndianDecimals) {
      if (width_ == 4) ok = undo_deltas<uint32_t>(rest_, most, *undone);
      if (width_ == 8) ok = undo_deltas<uint64_t>(rest_, most, *undone);
    }
    sizes_ = held(sizes);
    undone_ = held(undone);
    if (encoding != kDeltaLengths) rest_ = undone_.bytes;
    return ok;
  }

  static Held held(const std::shared_ptr<Buffer>& buffer) {
    return {{buffer->data, buffer->data + buffer->size}, buffer};
  }

  template <class T>
  bool has_converted_dictionary() {
    const bool is_as_stored = content_ == Content::kNumbers && width_ == sizeof(T);
    if (is_as_stored || std::exchange(is_converted_, true)) return true;
    const auto entries = std::make_shared<Buffer>();
    const Held stored = std::exchange(dictionary_, {});
    const bool ok =
        convert(content_, width_, stored.bytes.begin, entries_, entries->extend<T>(entries_));
    dictionary_ = held(entries);
    return ok;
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
    if (!is_text() || size == first) return true;
    return !starts_inside && utf8::is_valid(text.data + first, size - first);
  }

  template <class Offset>
  bool take_joined(Offset* __restrict ends, size_t count, Buffer& text) {
    if (count * 4 > sizes_.bytes.size()) return false;
    size_t size = 0;
    bool starts_inside = false;
    for (size_t i = 0; i < count; ++i, sizes_.bytes.begin += 4) {
      const size_t own = load<uint32_t>(sizes_.bytes.begin);
      if (own > rest_.size() - size) return false;
      starts_inside |= own && (rest_.begin[size] & 0xC0) == 0x80;
      size += own;
      ends[i] = static_cast<Offset>(text.size + size);
    }
    if (!size) return true;
    if (text.size + size > kMostText) return false;
    text.append(rest_.begin, size);
    rest_.begin += size;
    return !is_text() || (!starts_inside && utf8::is_valid(rest_.begin - size, size));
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

  Content content_;
  size_t width_;
  bool has_indices_ = false, has_sizes_ = false, is_converted_ = false;
  Span rest_;
  Held undone_, sizes_;
  Runs<uint32_t, 32> indices_;
  Runs<uint8_t, 1> booleans_;
  Held dictionary_;
  size_t entries_ = 0;
  std::vector<Entry> strings_;
};

}  // namespace ringfeed::parquet
