// The members of a tar archive: v7, ustar, GNU and PAX headers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace ringfeed::tar {

using Text = std::string_view;

constexpr size_t kBlock = 512;
// The most that headers and padding may add to one member, and to one sample.
constexpr size_t kMaxHeaderBytes = 1 << 20;

// Why a member can't be read. formats/tar puts each into words.
enum class Stop { kFine, kCut, kBadHeader, kLongHeader, kTooLong, kNoEnd, kAfterEnd };

// Offsets are in the data that it was read from. Only `body` is sure to lie inside that.
struct Member {
  std::string name;
  size_t body = 0;
  uint64_t size = 0;  // under 2^63
  bool regular = false, sparse = false, hard_link = false, symbolic_link = false;

  uint64_t end() const { return body + (size + kBlock - 1) / kBlock * kBlock; }
};

inline bool is_zero(Text bytes) {
  return bytes.empty() ||
         (!bytes[0] && !std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1));
}

inline Text until_nul(Text field) { return field.substr(0, field.find('\0')); }

inline bool parse_digits(Text digits, unsigned base, uint64_t& value) {
  value = 0;
  for (const char character : digits) {
    const unsigned digit = static_cast<unsigned>(character - '0');
    if (digit >= base || value > (uint64_t{INT64_MAX} - digit) / base) return false;
    value = value * base + digit;
  }
  return true;
}

// Octal between spaces, or big-endian base 256 after a byte of 0x80.
inline bool parse_number(Text field, uint64_t& value) {
  if (static_cast<uint8_t>(field[0]) == 0x80) {
    value = 0;
    for (const char byte : field.substr(1)) {
      if (value >> 55) return false;
      value = value << 8 | static_cast<uint8_t>(byte);
    }
    return true;
  }
  field = until_nul(field);
  while (!field.empty() && field.front() == ' ') field.remove_prefix(1);
  while (!field.empty() && field.back() == ' ') field.remove_suffix(1);
  return parse_digits(field, 8, value);
}

// The sum counts its own field as spaces. Some old writers summed signed bytes.
inline bool checksum_matches(Text header) {
  const Text field = header.substr(148, 8);
  uint64_t stored;
  if (!parse_number(field, stored)) return false;
  const auto* bytes = reinterpret_cast<const uint8_t*>(header.data());
  int sum = 8 * ' ';
  for (size_t i = 0; i < kBlock; ++i) sum += bytes[i];
  for (const char byte : field) sum -= static_cast<uint8_t>(byte);
  if (stored == static_cast<uint64_t>(sum)) return true;
  for (size_t i = 0; i < kBlock; ++i) {
    const bool in_field = i >= 148 && i < 156;
    if (bytes[i] >= 128 && !in_field) sum -= 256;
  }
  return stored == static_cast<uint64_t>(sum);
}

// What the headers before a member's own say in its place. Empty means that they don't.
struct Overrides {
  Text long_name, path, sparse_name, size;
  bool sparse = false;

  // Each PAX record is "<its whole length> <keyword>=<value>\n".
  bool add_pax(Text records) {
    while (!records.empty() && records[0]) {
      const size_t space = records.find(' ');
      uint64_t length;
      if (space == Text::npos || !parse_digits(records.substr(0, space), 10, length)) return false;
      if (length < space + 3 || length > records.size() || records[length - 1] != '\n') {
        return false;
      }
      const Text record = records.substr(space + 1, length - space - 2);
      const size_t equals = record.find('=');
      if (equals == Text::npos) return false;
      const Text keyword = record.substr(0, equals), value = record.substr(equals + 1);
      if (keyword == "path") path = value;
      if (keyword == "size") size = value;
      if (keyword == "GNU.sparse.name") sparse_name = value;
      sparse |= keyword.substr(0, 11) == "GNU.sparse.";
      records.remove_prefix(length);
    }
    return true;
  }

  void name(Text header, std::string& out) const {
    out.clear();
    for (const Text given : {sparse_name, path, long_name}) {
      if (given.empty()) continue;
      out = given;
      return;
    }
    // GNU's own format has another magic, and keeps times where ustar has the prefix.
    if (header.substr(257, 6) == Text("ustar\0", 6) && header[345]) {
      out.append(until_nul(header.substr(345, 155))).push_back('/');
    }
    out.append(until_nul(header.substr(0, 100)));
  }
};

// Reads the headers of the member that starts at `start`, which is at most the data's size.
inline Stop read_member(Text data, size_t start, Member& member) {
  Overrides overrides;
  for (size_t at = start;; at = member.end()) {
    if (data.size() - at < kBlock) return Stop::kCut;
    const Text header = data.substr(at, kBlock);
    if (!checksum_matches(header) || !parse_number(header.substr(124, 12), member.size)) {
      return Stop::kBadHeader;
    }
    const char type = header[156];
    member.body = at + kBlock;
    if (Text("LKxX").find(type) != Text::npos) {
      if (member.end() - start > kMaxHeaderBytes) return Stop::kLongHeader;
      if (member.end() > data.size()) return Stop::kCut;
      const Text body = data.substr(member.body, member.size);
      if (type == 'L') overrides.long_name = until_nul(body);
      if ((type == 'x' || type == 'X') && !overrides.add_pax(body)) return Stop::kBadHeader;
      continue;
    }
    if (!overrides.size.empty() && !parse_digits(overrides.size, 10, member.size)) {
      return Stop::kBadHeader;
    }
    // The map of an old sparse file may go on in blocks that its size leaves out.
    for (bool more = type == 'S' && header[482]; more; member.body += kBlock) {
      if (member.body - start > kMaxHeaderBytes) return Stop::kLongHeader;
      if (data.size() - member.body < kBlock) return Stop::kCut;
      more = data[member.body + 504];
    }
    if (type >= '1' && type <= '6') member.size = 0;  // links, devices and folders have no body
    member.regular = type == '0' || type == '\0' || type == '7' || type == 'S';
    member.hard_link = type == '1';
    member.symbolic_link = type == '2';
    member.sparse = overrides.sparse || type == 'S';
    overrides.name(header, member.name);
    return Stop::kFine;
  }
}

}  // namespace ringfeed::tar
