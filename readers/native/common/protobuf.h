// Protobuf's wire format. Nothing here reads outside the span that it is given.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/bytes.h"
#include "common/utf8.h"

namespace ringfeed::protobuf {

// Thrown for bytes that are not a message.
struct Malformed {};

[[noreturn, gnu::cold, gnu::noinline]] inline void malformed() { throw Malformed{}; }

enum Type : uint32_t { kVarint, kFixed64, kDelimited, kGroup, kGroupEnd, kFixed32 };

constexpr uint32_t tag(uint32_t number, Type type) { return number << 3 | type; }

constexpr size_t kMaxMessageBytes = INT32_MAX;
constexpr int kMaxGroupDepth = 64;
constexpr uint64_t kHighBits = 0x8080808080808080;

// Takes a varint off the front of `in`.
[[gnu::always_inline]] inline uint64_t take_varint(Span& in) {
  if (__builtin_expect(!in.empty() && *in.begin < 0x80, 1)) return *in.begin++;
  uint64_t value = 0;
  for (int shift = 0; shift < 70 && !in.empty(); shift += 7) {
    const uint64_t byte = *in.begin++;
    value |= (byte & 0x7F) << shift;
    if (byte < 0x80) return value;
  }
  malformed();
}

[[gnu::always_inline]] inline Span take_bytes(Span& in, uint64_t size) {
  if (size > in.size()) malformed();
  in.begin += size;
  return {in.begin - size, in.begin};
}

// The value of a varint of up to 8 bytes, given as a word whose other bytes are zero.
inline uint64_t squeeze_varint(uint64_t word) {
  word = (word & 0x007F007F007F007F) | (word & 0x7F007F007F007F00) >> 1;
  word = (word & 0x00003FFF00003FFF) | (word & 0x3FFF00003FFF0000) >> 2;
  return (word & 0x0FFFFFFF) | (word >> 32) << 28;
}

// Calls `visit(value)` for each varint of a packed run.
template <class Visit>
inline void for_each_varint(Span run, Visit&& visit) {
  while (run.size() >= 8) {
    const uint64_t word = load<uint64_t>(run.begin), ends = ~word & kHighBits;
    if (ends) {
      run.begin += __builtin_ctzll(ends) / 8 + 1;
      visit(squeeze_varint(word & (ends ^ (ends - 1))));
    } else {
      visit(take_varint(run));
    }
  }
  while (!run.empty()) visit(take_varint(run));
}

// Checks a packed run, and counts its varints. Their lengths are unpredictable, so their last
// bytes are summed rather than branched on.
inline size_t count_varints(Span run) {
  size_t count = 0, open = 0;  // `open` bytes of the current varint have been seen
  for (; run.size() >= 8; run.begin += 8) {
    const uint64_t ends = ~load<uint64_t>(run.begin) & kHighBits;
    open += ends ? __builtin_ctzll(ends) / 8 : 8;
    if (open > 9) malformed();
    if (ends) open = __builtin_clzll(ends) / 8;
    count += (ends >> 7) * 0x0101010101010101 >> 56;
  }
  for (; !run.empty(); ++run.begin) {
    const bool last = *run.begin < 0x80;
    count += last;
    open = last ? 0 : open + 1;
    if (open > 9) malformed();
  }
  if (open) malformed();
  return count;
}

// A number's body is its encoding, so it reads as a packed run of one.
struct Field {
  uint32_t tag;
  Span body;
};

inline Span take_undelimited(Span& in, uint64_t key, int depth) {
  if (key < 8 || key > UINT32_MAX) malformed();
  const uint8_t* start = in.begin;
  switch (key & 7) {
    case kVarint:
      take_varint(in);
      return {start, in.begin};
    case kFixed64:
      return take_bytes(in, 8);
    case kFixed32:
      return take_bytes(in, 4);
    case kGroup:
      if (depth == kMaxGroupDepth) malformed();
      for (uint64_t inner; (inner = take_varint(in)) != key + 1;) {
        if ((inner & 7) == kDelimited) {
          take_bytes(in, take_varint(in));
        } else {
          take_undelimited(in, inner, depth + 1);
        }
      }
      return {start, in.begin};
    default:
      malformed();
  }
}

// Takes a field of any type off the front of a message.
[[gnu::always_inline]] inline Field take_field(Span& in) {
  const uint64_t key = take_varint(in);
  if (__builtin_expect((key & 7) == kDelimited && key >= 8 && key <= UINT32_MAX, 1)) {
    return {static_cast<uint32_t>(key), take_bytes(in, take_varint(in))};
  }
  Span rest = in;  // a copy, so that the caller's span can stay in registers
  const Span body = take_undelimited(rest, key, 0);
  in = rest;
  return {static_cast<uint32_t>(key), body};
}

// Calls `visit(body)` for each occurrence of a string or message field.
template <class Visit>
[[gnu::always_inline]] inline void for_each(Span message, uint32_t number, Visit&& visit) {
  while (!message.empty()) {
    const Field field = take_field(message);
    if (field.tag == tag(number, kDelimited)) visit(field.body);
  }
}

// The key of a map's entry: its last field 1, or the empty string.
inline Span entry_key(Span entry) {
  Span key{entry.begin, entry.begin};
  for_each(entry, 1, [&](Span body) { key = body; });
  return key;
}

// Whether the bytes may be a `string`.
inline bool is_utf8(Span text) { return utf8::is_valid(text.begin, text.size()); }

}  // namespace ringfeed::protobuf
