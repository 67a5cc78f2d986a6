// Input: flags, the delimiter, a limit, then text. Every vector width must match a plain loop.
#include "lines/lines.h"

#include "check.h"

using namespace ringfeed;
using utf8::Simd;

namespace {

// By code point, unlike the kernels.
size_t first_invalid(const uint8_t* data, size_t size) {
  static const uint32_t kLeast[] = {0, 0, 0x80, 0x800, 0x10000};
  for (size_t at = 0; at < size;) {
    const size_t ones = __builtin_clz(~(uint32_t{data[at]} << 24));
    if (ones == 1 || ones > 4 || ones > size - at) return at;
    uint32_t point = data[at] & 0x7F >> ones;
    for (size_t i = 1; i < ones; ++i) {
      if (data[at + i] >> 6 != 2) return at;
      point = point << 6 | (data[at + i] & 0x3F);
    }
    if (point < kLeast[ones] || point > 0x10FFFF || point >> 11 == 0x1B) return at;
    at += ones ? ones : 1;
  }
  return size;
}

void check_split(const uint8_t* data, size_t size, lines::Rules rules, size_t max_rows) {
  const auto offsets = fuzz::exact<int32_t>(max_rows + 1);
  const auto values = fuzz::exact<uint8_t>(size);
  offsets[0] = 0;
  lines::Column column{offsets.get(), max_rows, values.get()};
  lines::Invalid invalid;
  try {
    invalid = lines::split(data, size, rules, column);
  } catch (const lines::TooManyLines&) {
    CHECK(max_rows <= lines::count(data, size, rules.delimiter));
    return;
  }
  size_t row = 0, bad = 0;
  for (size_t at = 0, end; at < size; at = end + 1) {
    end = lines::find(data, size, rules.delimiter, at);
    const size_t fault = rules.validate ? at + utf8::first_invalid(data + at, end - at) : end;
    if (fault < end) {
      CHECK(bad < invalid.size() && invalid[bad] == std::make_pair(row + bad, fault));
      ++bad;
      continue;
    }
    const bool has_cr = rules.strip_cr && end < size && end > at && data[end - 1] == '\r';
    const size_t kept = (has_cr ? end - 1 : end) - at;
    CHECK(row < column.rows && size_t(offsets[row + 1] - offsets[row]) == kept);
    CHECK(!std::memcmp(values.get() + offsets[row], data + at, kept));
    ++row;
  }
  CHECK(row == column.rows && bad == invalid.size());
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  if (size < 3) return 0;
  const uint8_t flags = input[0], delimiter = input[1], limit = input[2];
  size -= 3;
  const auto text = fuzz::exact_copy(input + 3, size);
  const uint8_t* data = text.get();

  size_t count = 0, last_end = 0, first_long = size;
  for (size_t at = 0; at < size; ++at) {
    if (data[at] == delimiter) {
      ++count;
      last_end = at + 1;
    } else if (at - last_end >= limit && first_long == size) {
      first_long = last_end;
    }
  }
  CHECK(lines::last_end(data, size, delimiter) == last_end);
  CHECK(lines::find_long(data, size, delimiter, limit) == first_long);
  const size_t fault = first_invalid(data, size);
  CHECK(utf8::first_invalid(data, size) == fault);
  for (const Simd simd : {Simd::kPortable, Simd::kAvx2, Simd::kAvx512}) {
    CHECK(utf8::is_valid(data, size, simd) == (fault == size));
    CHECK(lines::count(data, size, delimiter, simd) == count);
    // Only lines that end in LF have their CR stripped.
    const lines::Rules rules{delimiter, flags & 1 && delimiter == '\n', bool(flags & 2), simd};
    check_split(data, size, rules, flags & 4 ? limit : count + 1 + (flags >> 3) * 4);
  }
  return 0;
}
