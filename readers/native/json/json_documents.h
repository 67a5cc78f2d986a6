// Rewrites JSON documents as JSON Lines, in place, so that each row keeps its offset.
// It follows only strings and brackets. The parser then checks each row.
#pragma once

#include <array>

#include "json/json_text.h"

namespace ringfeed::json {

// A bit for each of 64 bytes.
struct Marks {
  uint64_t quotes = 0, backslashes = 0, opens = 0, closes = 0, commas = 0, feeds = 0;

  static Marks portable(Text block) {
    Marks marks;
    for (int i = 0; i < 64; ++i) {
      const uint8_t c = block[i];
      marks.quotes |= uint64_t{c == '"'} << i;
      marks.backslashes |= uint64_t{c == '\\'} << i;
      marks.opens |= uint64_t{c == '{' || c == '['} << i;
      marks.closes |= uint64_t{c == '}' || c == ']'} << i;
      marks.commas |= uint64_t{c == ','} << i;
      marks.feeds |= uint64_t{c == '\n'} << i;
    }
    return marks;
  }

#if defined(__x86_64__)
  __attribute__((target("avx2"))) static uint64_t equal(__m256i low, __m256i high, char byte) {
    const __m256i wanted = _mm256_set1_epi8(byte);
    const uint32_t first = _mm256_movemask_epi8(_mm256_cmpeq_epi8(low, wanted));
    const uint32_t second = _mm256_movemask_epi8(_mm256_cmpeq_epi8(high, wanted));
    return first | uint64_t{second} << 32;
  }

  __attribute__((target("avx2"))) static Marks avx2(Text block) {
    const __m256i low = load(block), high = load(block + 32);
    const __m256i curl = _mm256_set1_epi8(0x20);  // it turns square brackets into braces
    return {equal(low, high, '"'),
            equal(low, high, '\\'),
            equal(low | curl, high | curl, '{'),
            equal(low | curl, high | curl, '}'),
            equal(low, high, ','),
            equal(low, high, '\n')};
  }
#endif
};

// Why a document can't be read past some byte. formats/json.py puts each into words.
enum class Stop { kFine, kSyntax, kAfterArray, kTooDeep, kNotArray, kNoField, kCut };

class Documents {
 public:
  // Rows that follow another with no byte between, by their place in the last call's data.
  std::vector<int64_t> crowded;
  Stop stop = Stop::kFine;

  // With the spellings of a `field`, the rows are the items of that member of each object.
  explicit Documents(std::vector<std::string> field, utf8::Simd widest = utf8::Simd::kAvx512)
      : field_(std::move(field)), avx2_(utf8::usable(widest) != utf8::Simd::kPortable) {}

  // Rewrites a stream's next bytes. It returns how many precede a `stop`.
  size_t rewrite(uint8_t* data, size_t size) {
    crowded.clear();
    size_t at = 0;
    while (at < size && stop == Stop::kFine) {
      if (state_ == kItems || state_ == kObject || state_ == kOther) {
        at += run(data + at, size - at, offset_ + at);
      } else if (step(data[at], at)) {
        ++at;
      }
    }
    offset_ += at;
    return at;
  }

  void finish() {
    if (stop == Stop::kFine && state_ != kTop && state_ != kEnd) stop = Stop::kCut;
  }

 private:
  enum State {
    kTop,     // between documents
    kItems,   // in the array of rows
    kObject,  // in an object that is a row
    kEnd,     // after an array that was the whole file
    kMember,  // before a member, in an object that has the field
    kKey,
    kColon,
    kValue,
    kOther,  // in the value of another member
  };

  static bool is_space(uint8_t c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }

  // What isn't a row becomes blank lines, which are short whatever its size.
  static uint8_t blank(uint64_t offset) { return offset % 4096 ? ' ' : '\n'; }

  bool fail(Stop why) {
    stop = why;
    return false;
  }

  // One byte outside any value. False leaves it to the next state.
  bool step(uint8_t& byte, size_t at) {
    const uint8_t c = byte;
    const uint64_t offset = offset_ + at;
    if (state_ == kTop && offset < 3 && c == uint8_t("\xEF\xBB\xBF"[offset])) return true;
    if (state_ != kKey && is_space(c)) {
      byte = std::exchange(in_line_, false) ? '\n' : blank(offset);
      return true;
    }
    if (state_ == kTop && c == '{' && field_.empty()) {
      if (std::exchange(in_line_, false)) crowded.push_back(at);
      state_ = kObject;
      has_rows_ = true;
      return false;
    }
    if (state_ == kValue && !is_field_) {
      state_ = kOther;
      return false;
    }
    if (!take(c)) return false;
    byte = state_ == kItems ? '\n' : blank(offset);
    return true;
  }

  bool take(uint8_t c) {
    switch (state_) {
      case kTop:
        if (c == '[' && !field_.empty()) return fail(Stop::kNoField);
        if (c != '{' && (c != '[' || has_rows_)) return fail(Stop::kSyntax);
        state_ = c == '[' ? kItems : kMember;
        has_rows_ = false;
        return true;
      case kMember:
        if (c == '}' && !has_rows_) return fail(Stop::kNoField);
        if (c != '"' && c != ',' && c != '}') return fail(Stop::kSyntax);
        if (c != ',') state_ = c == '"' ? kKey : kTop;
        key_.clear();
        return true;
      case kKey:
        if (c == '"' && !escaped_) {
          is_field_ = std::find(field_.begin(), field_.end(), key_) != field_.end();
          state_ = kColon;
        } else if (key_.size() < kLongestKey) {
          key_ += static_cast<char>(c);
        }
        escaped_ = c == '\\' && !escaped_;
        return true;
      case kColon:
        state_ = kValue;
        return c == ':' || fail(Stop::kSyntax);
      case kValue:
        state_ = kItems;
        has_rows_ = true;
        return c == '[' || fail(Stop::kNotArray);
      default:
        return fail(Stop::kAfterArray);
    }
  }

  // Goes on in an array of rows, a row or another member, to its end or the data's.
  size_t run(uint8_t* data, size_t size, uint64_t offset) {
    const State state = state_;
    size_t at = 0;
    while (at < size && state_ == state && stop == Stop::kFine) {
      at += block(data + at, std::min<size_t>(64, size - at));
    }
    if (state == kOther) {
      for (size_t i = 0; i < at; ++i) data[i] = blank(offset + i);
    }
    return at;
  }

  Marks marks_of(Text data, size_t size) const {
    std::array<uint8_t, 64> padded;
    if (size < 64) {
      padded.fill(' ');
      data = static_cast<Text>(std::memcpy(padded.data(), data, size));
    }
#if defined(__x86_64__)
    if (avx2_) return Marks::avx2(data);
#endif
    return Marks::portable(data);
  }

  // The bytes that are in strings, each with its opening quote.
  uint64_t strings_in(const Marks& marks, size_t size) {
    uint64_t escaped = std::exchange(escaped_, false);
    for (uint64_t left = marks.backslashes & ~escaped; left;) {
      const uint64_t backslash = left & -left;
      escaped |= backslash << 1;
      escaped_ = backslash >> (size - 1);
      left &= ~(backslash | backslash << 1);
    }
    uint64_t inside = marks.quotes & ~escaped;
    for (int shift = 1; shift < 64; shift *= 2) inside ^= inside << shift;
    if (in_string_) inside = ~inside;
    in_string_ = inside >> 63;
    return inside;
  }

  // Up to 64 bytes. It returns how many it took.
  size_t block(uint8_t* data, size_t size) {
    const Marks marks = marks_of(data, size);
    const uint64_t strings = strings_in(marks, size);
    const uint64_t broken = marks.feeds & strings;  // a quote is missing, so all else is in doubt
    const uint64_t brackets = ((marks.opens | marks.closes) & ~strings) | broken;
    const uint64_t commas = marks.commas & ~strings;
    const State state = state_;
    size_t taken = size;
    for (uint64_t ahead = UINT64_MAX, events;
         (events = ahead & (depth_ ? brackets : brackets | commas));) {
      const int at = __builtin_ctzll(events);
      const uint64_t bit = uint64_t{1} << at;
      ahead &= ~(bit | (bit - 1));
      const bool took = bit & broken ? fail(Stop::kSyntax) : mark(data[at]);
      if (state_ != state || stop != Stop::kFine) {
        taken = at + took;
        in_string_ = escaped_ = false;
        break;
      }
    }
    for (uint64_t feeds = marks.feeds; feeds; feeds &= feeds - 1) {
      if (const size_t at = __builtin_ctzll(feeds); at < taken) data[at] = ' ';
    }
    return taken;
  }

  // A bracket, or a comma outside all brackets. False leaves it to the next state.
  bool mark(uint8_t& byte) {
    if (byte == '{' || byte == '[') return ++depth_ <= kMaxDepth || fail(Stop::kTooDeep);
    if (depth_) {
      if (!--depth_ && state_ == kObject) {
        state_ = kTop;
        in_line_ = true;
      }
      return true;
    }
    if (state_ == kOther) {
      state_ = kMember;
      return false;
    }
    if (byte == '}') return fail(Stop::kSyntax);
    if (byte == ']') state_ = field_.empty() ? kEnd : kMember;
    byte = '\n';
    return true;
  }

  static constexpr size_t kLongestKey = 1 << 16;

  const std::vector<std::string> field_;
  [[maybe_unused]] const bool avx2_;
  State state_ = kTop;
  uint64_t offset_ = 0;  // of the next call's data
  int depth_ = 0;
  bool in_string_ = false, escaped_ = false;
  bool in_line_ = false;  // a row has ended, and its line hasn't
  bool has_rows_ = false, is_field_ = false;
  std::string key_;
};

}  // namespace ringfeed::json
